"""The Gibbs models give the same draws with their data in ``pm.Data``."""

import numpy as np
import pymc as pm
import pytest

import pymc_conjugate as pmc
from tests.routes.gibbs.test_geweke import CASES, low_factor_size_limits  # noqa: F401
from tests.support.containers import move_data_to_containers


@pytest.mark.parametrize("case", CASES)
def test_containers_do_not_change_the_draws(case):
    model, prior, simulate = case(np.random.default_rng(0), 2)
    original = pm.observe(model, {"y": simulate(prior)[0]})
    actual, expected = (
        pmc.sample(5, tune=10, chains=2, model=x, route="gibbs", random_seed=0, quiet=True)
        for x in (move_data_to_containers(original), original)
    )
    for name, draws in expected.posterior.items():
        np.testing.assert_allclose(actual.posterior[name], draws, atol=1e-6)
