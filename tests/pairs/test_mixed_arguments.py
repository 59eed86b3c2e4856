"""Tensors mix with arrays, and no result shares memory with an argument."""

import copy

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest

import pymc_conjugate as pmc
from tests.pairs.cases import (
    CASES,
    assert_close,
    compile_function,
    draw_unknowns,
    every_case,
    parametrize_cases,
)

pytestmark = pytest.mark.usefixtures("disable_compilation")


@every_case
def test_each_argument_alone_can_be_a_tensor(case):
    """The expected evidence is prior times likelihood over posterior, with SciPy's densities."""
    posterior = case.pair.update(**case.get_rows())
    point = draw_unknowns(posterior)
    expected = case.log_prior(case.hyperparameters, point) + case.log_likelihood(point)
    expected -= case.log_prior(posterior.hyperparameters, point)
    for name, value in (case.hyperparameters | case.get_rows()).items():
        arguments = (
            case.hyperparameters
            | case.get_rows()
            | {name: pytensor.shared(np.asarray(value, float))}
        )
        prior = case.pair_type(**{key: arguments.pop(key) for key in case.hyperparameters})
        assert_close(compile_function([], prior.log_marginal(**arguments))(), expected, rtol=1e-7)


@parametrize_cases([case for case in CASES if case.get_known_arguments()])
def test_predictive_copies_its_arguments(case):
    known = {name: np.array(x, float) for name, x in case.get_known_arguments().items()}
    predictive = case.pair.predictive(**known)
    for x in known.values():
        x[...] = np.nan
    assert_close(predictive.logp(case.observed), case.pair.log_marginal(**case.get_rows()))


def test_predictive_copies_a_series():
    exposure = pd.Series([1.0, 3.0], ["a", "b"])
    predictive = pmc.GammaPoisson([2, 2], 1).predictive(exposure)
    exposure.iloc[:] = 0.0
    assert_close(predictive.mean, [2, 6])


def test_graphs_copy_arrays():
    counts, exposure = np.array([0.0, 0.0]), np.array([1.0, 2.0])
    with pm.Model() as model:
        prior = pmc.GammaPoisson(pm.Data("alpha", 2.0), 1)
        prior.observe("counts", counts, exposure)
    evidence = prior.log_marginal(pytensor.shared(counts.copy()), exposure)
    counts[:], exposure[:] = 5, 7
    assert_close(evidence.eval(), -2 * np.log(4))
    assert_close(model.logp().eval(), -2 * np.log(4))


def test_state_cannot_be_changed_through_results():
    prior = copy.deepcopy(pmc.GammaPoisson([1.0, 2.0], 1))
    for pair in (prior, prior.update([1, 1])):
        with pytest.raises(ValueError, match="read-only"):
            pair.alpha[0] = 9
        pair.marginals.clear()
        assert list(pair.mean) == ["rate"]
