"""The suite's models give the same results with their data in ``pm.Data``."""

import numpy as np
import pymc as pm
import pytest
from pymc.distributions.transforms import CholeskyCovTransform
from pytensor.compile import Mode, SharedVariable
from pytensor.graph.traversal import ancestors

import pymc_conjugate as pmc
from tests.collapsed.test_collapse import assert_collapses, compile_evaluator
from tests.support.containers import move_data_to_containers
from tests.support.models import CASES

pytestmark = [
    pytest.mark.usefixtures("disable_compilation"),
    pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning"),
]
SHORT_RUN = {"draws": 5, "tune": 10, "chains": 2, "cores": 1, "random_seed": 1, "quiet": True}
SHORT_RUN["compile_kwargs"] = {"mode": Mode("py", None)}
SHORT_RUN["nuts"] = {"max_treedepth": 2, "early_max_treedepth": 2}


def add_non_conjugate_terms(model):
    """Non-conjugate terms with arrays as parameters, observations and bounds."""
    with model:
        slope = pm.TruncatedNormal("extra_slope", np.array([0.1, 0.2]), lower=np.array([-1.0, -2]))
        logit = np.array([[1.0, 2], [0.5, -1], [0, 3]]) @ slope
        pm.Bernoulli("extra_outcome", logit_p=logit, observed=[1, 0, 1])
    return model


def assert_equal_collapsed_logp(original):
    actual, expected = pmc.collapse(move_data_to_containers(original)), pmc.collapse(original)
    recorded_data = {x.name for x in actual.data_vars}
    assert set(actual.named_vars) == set(expected.named_vars) | recorded_data
    logp = actual.logp()
    assert not [x for x in ancestors([logp]) if isinstance(x, SharedVariable) and x.name]
    point = {
        name: x + 0.3 if x.dtype.kind == "f" else x for name, x in expected.initial_point().items()
    }
    np.testing.assert_allclose(
        compile_evaluator(actual, logp)(**point),
        compile_evaluator(expected, expected.logp())(**point),
    )


def assert_lp_matches(original, route=None):
    """``lp`` from the model with containers is PyMC's log density of the model without them."""
    model = move_data_to_containers(original)
    idata = pmc.sample(
        model=model, route=route, idata_kwargs={"include_transformed": True}, **SHORT_RUN
    )
    point = {x.name: idata.posterior[x.name].values[-1, -1] for x in original.value_vars}
    for rv, transform in original.rvs_to_transforms.items():
        # PyMC cannot build the logp of a Wishart whose transform takes its size from a random V.
        if isinstance(transform, CholeskyCovTransform):
            original.rvs_to_transforms[rv] = CholeskyCovTransform(
                idata.posterior[rv.name].shape[-1]
            )
    (expected,) = compile_evaluator(original, original.logp())(**point)
    assert idata.sample_stats["lp"].values[-1, -1] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_collapse_and_default_route(name):
    original, compute_marginal = CASES[name]()
    assert_collapses(move_data_to_containers(original), compute_marginal, check_gradient=False)
    assert_lp_matches(original)


@pytest.mark.parametrize("route", ["gibbs", "nuts"])
def test_containers_in_non_conjugate_terms(route):
    assert_lp_matches(add_non_conjugate_terms(CASES["pumps"]().model), route)


def test_collapse_with_containers_in_non_conjugate_terms():
    assert_equal_collapsed_logp(add_non_conjugate_terms(CASES["eight_schools"]().model))


def test_observations_that_are_cast_from_a_container():
    with pm.Model() as model:
        counts = pm.Data("counts", np.array([1, 4], "int32"))
        pm.Logistic("y", pm.Normal("location"), observed=counts)
        pm.Poisson("k", pm.Gamma("rate", 1, 1), observed=0)
    expected = -0.5 * np.log(2 * np.pi) - np.log(2 + 2 * np.cosh([1, 4])).sum() - np.log(2)
    assert pmc.collapse(model).compile_logp()({"location": 0.0}) == pytest.approx(expected)
