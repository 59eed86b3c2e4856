"""Interrupts, warm-up draws and initial values in `run_gibbs`."""

import numpy as np
import pymc as pm
import pytest

import pymc_conjugate as pmc
from pymc_conjugate.collapsed import factors
from pymc_conjugate.progress import SILENT, Progress
from pymc_conjugate.routes.gibbs.run import run_gibbs

TRUE_LABELS = np.repeat([0, 1], 20)


class InterruptingProgress(Progress):
    def __init__(self, stage, count):
        super().__init__()
        self.interrupt_at = stage, count

    def show(self, stage, done, total):
        if (stage, done) == self.interrupt_at:
            raise KeyboardInterrupt


def sample_rates(draws=20, progress=SILENT, **options):
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, 0.1, shape=2)
        z = pm.Categorical("z", [0.5, 0.5], shape=40)
        pm.Poisson("y", rate[z], observed=np.array([3, 60])[TRUE_LABELS])
    schedule = pmc.explain(model, route="gibbs").state
    rng = np.random.default_rng(0)
    result = run_gibbs(schedule, rng, 4, draws, (rate,), progress, tune=12, **options)
    return result[rate].reshape(4, -1, 2)


def test_interrupt_returns_completed_draws():
    actual = sample_rates(progress=InterruptingProgress("Sampling", 7))
    np.testing.assert_array_equal(actual, sample_rates()[:, :7])


def test_interrupt_in_warmup_propagates():
    with pytest.raises(KeyboardInterrupt):
        sample_rates(progress=InterruptingProgress("Warming up", 3))


def test_warmup_sweeps_precede_draws():
    actual = sample_rates(keep_warmup=True)
    np.testing.assert_array_equal(actual[:, 12:], sample_rates())
    assert len(np.unique(actual[:, :12])) == 4 * 12 * 2


@pytest.mark.parametrize(
    "make_initvals",
    [
        lambda order: {"rate": np.array([3.0, 60.0])[order]},
        lambda order: {"rate_log__": np.log([3.0, 60.0])[order]},
        lambda order: {"z": order[TRUE_LABELS]},
    ],
)
def test_initvals_select_component_order(make_initvals):
    orders = np.array([[0, 1], [1, 0], [1, 0], [0, 1]])
    rates = sample_rates(initvals=[make_initvals(order) for order in orders])
    np.testing.assert_array_equal(rates.mean(axis=1).argsort(axis=1), orders)


@pytest.mark.parametrize("is_overflow", [False, True])
def test_non_finite_density_is_checked_against_pymc(monkeypatch, is_overflow):
    """The evaluator's density is zero above 0.5, where PyMC's is zero only with the Potential."""
    with pm.Model() as model:
        location = pm.StudentT("location", 4)
        pm.Normal("y", location, tau=pm.Gamma("tau", 2, 2), observed=[0.2, -0.4])
        if not is_overflow:
            pm.Potential("bound", pm.math.switch(location > 0.5, -np.inf, 0.0))
    evaluate = factors.compute_total_log_density
    monkeypatch.setattr(
        factors,
        "compute_total_log_density",
        lambda point, terms: np.where(point[location] > 0.5, np.nan, evaluate(point, terms)),
    )
    options = {"model": model, "route": "gibbs", "tune": 20, "random_seed": 0, "quiet": True}
    if is_overflow:
        with pytest.raises(ValueError, match="`location` is not finite where PyMC's is"):
            pmc.sample(30, **options)
    else:
        assert 0.3 < pmc.sample(30, **options).posterior["location"].max() <= 0.5
