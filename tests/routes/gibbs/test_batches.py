"""Crossed factors, whose chains split into branches and run on threads."""

import numpy as np
import pymc as pm
import pytest
from scipy import linalg, special

import pymc_conjugate as pmc
from pymc_conjugate.routes.gibbs import batches
from pymc_conjugate.routes.gibbs.metropolis import MetropolisUpdate
from pymc_conjugate.routes.gibbs.run import run_gibbs
from pymc_conjugate.samplers.diagnostics import diagnose_variable
from pymc_conjugate.threads import limit_cores
from tests.routes.gibbs.test_run import InterruptingProgress

RNG = np.random.default_rng(0)
INDICES = RNG.integers(24, size=600), RNG.integers(20, size=600)
Y = RNG.normal(RNG.normal(0, 0.3, 24)[INDICES[0]] + RNG.normal(0, 0.3, 20)[INDICES[1]])


@pytest.fixture(autouse=True)
def low_size_limits(monkeypatch):
    monkeypatch.setattr("pymc_conjugate.routes.crossed_factors.MAX_SMALL_FACTOR_SIZE", 10)
    monkeypatch.setattr("pymc_conjugate.routes.crossed_factors._MAX_DENSE_SIZE", 2)
    monkeypatch.setattr(batches, "_MIN_THREAD_NANOSECONDS", 0)


def sample_scale(draws, cores, interrupt_at=None):
    with pm.Model() as model:
        scale = pm.Uniform("scale", 0.05, 1)
        first, second = pm.Normal("a", 0, scale, shape=24), pm.Normal("b", 0, 0.3, shape=20)
        pm.Normal("y", pm.Normal("mean") + first[INDICES[0]] + second[INDICES[1]], observed=Y)
    schedule, rng = pmc.explain(model, route="gibbs").state, np.random.default_rng(1)
    progress = InterruptingProgress("Sampling", interrupt_at)
    with limit_cores(cores):
        result = run_gibbs(schedule, rng, 4, draws, (scale,), progress, must_mix=True)
    return result[scale].reshape(4, -1)


def test_threaded_branches_match_quadrature_for_any_core_count():
    draws = sample_scale(203, cores=1)
    first, second = (np.equal.outer(x, x) for x in INDICES)
    # With the scale's matrix diagonalised against the rest, each grid point takes linear time.
    eigenvalues, vectors = linalg.eigh(first * 1.0, 1 + 0.09 * second + np.eye(len(Y)))
    grid = np.linspace(0.05, 1, 400)
    variances = 1 + grid[:, None] ** 2 * eigenvalues
    weights = special.softmax(-(np.log(variances) + (Y @ vectors) ** 2 / variances).sum(1) / 2)
    error = draws.std() / np.sqrt(diagnose_variable(draws).ess)
    assert abs(draws.mean() - weights @ grid) < 4 * error < 0.02
    assert len(np.unique(draws)) > draws.size / 2
    assert not np.intersect1d(draws[0], draws[1]).size
    # There are 4 branches, of which 20 draws each are complete at the interrupt.
    completed = (np.array([0, 50, 101, 152])[:, None] + np.arange(20)).ravel()
    np.testing.assert_array_equal(sample_scale(203, 3, interrupt_at=80), draws[:, completed])


@pytest.mark.parametrize("is_centred", [False, True])
@pytest.mark.parametrize("nested", [0, 1])
def test_scale_of_a_small_factor_is_updated_with_the_factor_nested_in_it(nested, is_centred):
    with pm.Model() as model:
        scale = pm.HalfNormal("scale")
        effects = (
            pm.Normal("c", 0, scale, shape=4) if is_centred else scale * pm.Normal("c", shape=4)
        )
        mean = effects[INDICES[nested] % 4]
        for name, index in zip("ab", INDICES, strict=True):
            mean += pm.Normal(name, 0, pm.HalfNormal(f"sd_{name}"), shape=len(set(index)))[index]
        pm.Normal("y", mean, pm.HalfNormal("noise"), observed=Y)
    updates = pmc.explain(model, route="gibbs").state.updates
    assert all(isinstance(x, MetropolisUpdate) for x in updates)
    groups = [{rv.name for rv in x.variables} for x in updates]
    assert sorted(name for x in groups for name in x) == ["noise", "scale", "sd_a", "sd_b"]
    assert any({"scale", f"sd_{'ab'[nested]}"} <= x for x in groups)


def test_offsets_are_subtracted_before_screening():
    rng = np.random.default_rng(2)
    offsets, deviations = rng.normal(0, 30, (4, 200)), rng.normal(size=(4, 200, 50))
    deviations[0, :, 17] += 3
    actual = diagnose_variable(deviations + offsets[..., None], offsets)
    np.testing.assert_allclose(actual, diagnose_variable(deviations), rtol=1e-3)
    assert actual.rhat > 1.2
