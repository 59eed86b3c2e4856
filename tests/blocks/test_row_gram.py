"""The solver for more coefficients than observations, against dense algebra."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.blocks.gaussian.row_gram import RowGramBlock
from pymc_conjugate.errors import ConjugacyError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext

ROWS, COLUMNS = 20, 110
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(ROWS, COLUMNS)), RNG.normal(3, 2, ROWS)
WEIGHTS = np.linspace(0.5, 2, ROWS)


def build_regression(*, is_centred=True, build_noise=lambda: pm.HalfNormal("sigma") * WEIGHTS):
    with pm.Model() as model:
        local = pm.HalfCauchy("local", 1, shape=COLUMNS)
        if is_centred:
            beta = pm.Normal("beta", 0.1, local)
        else:
            beta = pm.Deterministic("beta", 0.1 + local * pm.Normal("z", shape=COLUMNS))
        pm.Normal("y", pm.Normal("a", 2, 3) + X @ beta, build_noise(), observed=Y)
    return model


@pytest.mark.parametrize("is_centred", [True, False])
def test_marginal_and_draws_match_dense_algebra(is_centred):
    model, rng, count = build_regression(is_centred=is_centred), np.random.default_rng(1), 2000
    (update,) = pmc.explain(model).state.blocks
    assert isinstance(update.block, RowGramBlock)
    local, sigma = rng.lognormal(-2, 1.5, (2, COLUMNS)), np.array([0.3, 2.0])
    point = EvaluationContext(update.block.graph, {model["local"]: local, model["sigma"]: sigma})
    conditional, design = update.block.condition_on(point), np.c_[np.ones(ROWS), X]
    prior_mean = np.r_[2, np.full(COLUMNS, 0.1)]
    for index in range(2):
        prior_cov = np.diag(np.r_[3, local[index]] ** 2)
        data_cov = design @ prior_cov @ design.T + np.diag(sigma[index] * WEIGHTS) ** 2
        expected = stats.multivariate_normal(design @ prior_mean, data_cov).logpdf(Y)
        np.testing.assert_allclose(conditional.log_marginal[index], expected)
        gain = np.linalg.solve(data_cov, design @ prior_cov).T
        mean, cov = (
            prior_mean + gain @ (Y - design @ prior_mean),
            prior_cov - gain @ design @ prior_cov,
        )
        values = conditional.take(np.full(count, index)).draw(Random(rng), count)
        draws = point.take([index]).with_values(values)
        deviations = np.c_[draws[model["a"]], draws[model["beta"]]] - mean
        # The fitted values are the directions in which the posterior differs from the prior.
        for matrix in np.eye(COLUMNS + 1), design:
            scores = np.linalg.solve(
                np.linalg.cholesky(matrix @ cov @ matrix.T), matrix @ deviations.T
            )
            assert np.abs(scores.mean(axis=1)).max() < 4.5 / np.sqrt(count)
            assert np.abs(np.cov(scores) - np.eye(len(scores))).max() < 6.5 / np.sqrt(count)


def test_several_noise_scales_are_rejected():
    model = build_regression(
        build_noise=lambda: pm.HalfNormal("sigma", shape=2)[np.arange(ROWS) % 2]
    )
    (update,) = pmc.explain(model).state.blocks
    with pytest.raises(ConjugacyError, match="different scales"):
        RowGramBlock(update.block)
