"""A short simulation-based calibration; benchmarks/calibration.py runs the long one."""

import pytest

from benchmarks.calibration import (
    SIMULATIONS,
    compute_p_values,
    compute_ranks,
    is_calibrated,
    simulate_gamma_layer,
)

FIT_COUNTS = {"exact": 20, "independence": 50, "gibbs": 5, "latent": 8}
# Quadrature or dense algebra checks these kinds elsewhere, so fewer fits suffice.
SHORT_FIT_COUNTS = dict.fromkeys(
    ["logistic_regression", "season", "intrinsic_lattice", "stick_breaking", "weighted_likelihood"],
    15,
)


def check_calibration(simulate, route, fits, **arguments):
    ranks = compute_ranks(simulate, route, fits, **arguments)
    return is_calibrated(compute_p_values(ranks).values())


@pytest.mark.parametrize(
    ("route", "name"), [(route, name) for route in SIMULATIONS for name in SIMULATIONS[route]]
)
def test_ranks_are_uniform(route, name):
    fit_count = SHORT_FIT_COUNTS.get(name, FIT_COUNTS[route])
    assert check_calibration(SIMULATIONS[route][name], route, fit_count, tune=150)


def test_nuts_on_the_collapsed_model(disable_compilation):
    assert check_calibration(simulate_gamma_layer, "nuts", 15, nuts_sampler="pymc", tune=60)


@pytest.mark.parametrize(
    ("route", "name"), [("independence", "gamma_layer"), ("latent", "latent_poisson")]
)
def test_fit_to_mismatched_data_is_detected(route, name):
    simulate = SIMULATIONS[route][name]

    def simulate_mismatched(rng):
        return simulate(rng)[0], simulate(rng)[1]

    assert not check_calibration(simulate_mismatched, route, FIT_COUNTS[route])
