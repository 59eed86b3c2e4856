"""A third of the exact models give the same posterior with their data in ``pm.Data``.

Other tests compare the models without containers with PyMC's density.
"""

import numpy as np
import pytest

import pymc_conjugate as pmc
from tests.blocks.test_families import ALONE, JOINT
from tests.blocks.test_gaussian import MODELS
from tests.support.containers import move_data_to_containers
from tests.support.oracle import build_model

CASES = {
    f"{group}: {name}": declare
    for group, cases in {"alone": ALONE, "joint": JOINT, "Gaussian": MODELS}.items()
    for name, declare in list(cases.items())[::3]
    # pm.Data holds no missing values, and the helper cannot copy a Potential with two names.
    if not name.startswith(("missing", "one potential"))
}


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("declare", CASES.values(), ids=CASES)
def test_containers_do_not_change_the_posterior(declare):
    original = build_model(declare)
    actual, expected = map(pmc.exact_posterior, (move_data_to_containers(original), original))
    assert set(actual.mean) == set(expected.mean)
    for name in expected.mean:
        np.testing.assert_allclose(actual.mean[name], expected.mean[name], atol=1e-9)
        np.testing.assert_allclose(actual.sd[name], expected.sd[name], atol=1e-9)
