"""Leave-one-out with Gaussian effects under other likelihoods, against exact refits."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.comparison import effect_integrals
from tests.blocks.test_structured_priors import PRIORS, SIZE
from tests.support.mixed_models import BERNOULLI, POISSON, RandomIntercepts

pytestmark = pytest.mark.usefixtures("disable_compilation")

DRAW_COUNT = 2000
KERNEL = np.exp(-(np.abs(np.subtract.outer(np.arange(SIZE), np.arange(SIZE)) / 3) ** 1.5))
DENSE_PRIOR = lambda: pm.MvNormal("x", np.ones(SIZE), KERNEL), (np.ones(SIZE), KERNEL)
PROBLEMS = {
    "one count": (POISSON, [1] * 16, 3.0, 1.0),
    "few counts": (POISSON, [1, 2, 3] * 5, 1.0, 1.5),
    "binary": (BERNOULLI, [1, 2, 3] * 5, 0.0, 5.0),
}


def assert_densities(result, expected, sd=0.7):
    """``sd`` bounds the standard deviation of each unit's log weights."""
    assert result.pareto_k.max() < 0.7
    np.testing.assert_allclose(result.elpd_i, expected, atol=4 * sd / np.sqrt(DRAW_COUNT))


def compute_refits(problem, labels):
    refits = [problem.compute_log_evidence(labels != x) for x in np.unique(labels)]
    return problem.compute_log_evidence() - np.array(refits)


@pytest.mark.parametrize("name", PROBLEMS)
def test_random_intercepts_equal_refits(name):
    problem = RandomIntercepts(*PROBLEMS[name])
    draws = problem.draw_posterior(DRAW_COUNT)
    by_row = compute_refits(problem, np.arange(len(problem.y)))
    by_group = compute_refits(problem, problem.group)
    for is_centred in False, True:
        model = problem.build_model(is_centred)
        assert_densities(pmc.loo(draws, model), by_row)
        assert_densities(pmc.loo(draws, model, groups=problem.group), by_group)


def test_discordant_rows_of_one_group_equal_refits():
    """Without either row, the effect moves by many posterior standard deviations."""
    problem = RandomIntercepts(POISSON, [2] * 12, 2.0, 1.5)
    problem.y[problem.group == 0] = 1, 80
    problem.row_logp = POISSON.compute_logp(problem.effects, problem.y[:, None])
    result = pmc.loo(problem.draw_posterior(DRAW_COUNT), problem.build_model())
    is_checked = problem.group == 0
    expected = compute_refits(problem, np.arange(24))[is_checked]
    np.testing.assert_allclose(result.elpd_i[is_checked], expected, atol=0.15)


def test_three_nodes_are_unbiased(monkeypatch):
    monkeypatch.setattr(effect_integrals, "_build_lattice", lambda _: np.arange(3)[:, None] / 3)
    problem = RandomIntercepts(*PROBLEMS["binary"])
    result = pmc.loo(
        problem.draw_posterior(DRAW_COUNT), problem.build_model(), groups=problem.group
    )
    assert_densities(result, compute_refits(problem, problem.group))


def observe_uncensored(name, mean, sigma, y):
    """No value is censored, so the likelihood is Gaussian, which the library does not detect."""
    pm.Censored(name, pm.Normal.dist(mean, sigma), -99, None, observed=y)


def draw_gaussian_posterior(mean, cov, design, sigma, y):
    marginal = design @ cov @ design.T + sigma**2 * np.eye(len(y))
    gain = np.linalg.solve(marginal, design @ cov).T
    draws = np.random.default_rng(1).multivariate_normal(
        mean + gain @ (y - design @ mean), cov - gain @ design @ cov, (2, DRAW_COUNT // 2)
    )
    return draws, marginal


def compute_dense_refits(mean, cov, y, labels):
    """The label -1 marks rows that are never left out."""

    def compute_logp(kept):
        return stats.multivariate_normal(mean[kept], cov[kept][:, kept]).logpdf(y[kept])

    return [compute_logp(labels > -2) - compute_logp(labels != x) for x in range(labels.max() + 1)]


@pytest.mark.parametrize("name", ["AR", "CAR", "dense"])
def test_structured_prior_equals_dense_algebra(name):
    declare, (mean, cov) = (PRIORS | {"dense": DENSE_PRIOR})[name]
    y = np.random.default_rng(0).multivariate_normal(mean, cov + 0.01 * np.eye(SIZE))
    with pm.Model() as model:
        observe_uncensored("y", declare(), 0.1, y)
    draws, marginal = draw_gaussian_posterior(mean, cov, np.eye(SIZE), 0.1, y)
    for labels in np.arange(SIZE), np.arange(SIZE) // 4:
        result = pmc.loo({"x": draws}, model, groups=None if labels[1] else labels)
        assert_densities(result, compute_dense_refits(mean, marginal, y, labels), sd=1.0)


def test_correlated_slopes_with_a_second_likelihood_equal_dense_algebra():
    rng, group = np.random.default_rng(0), np.arange(18) % 6
    x, block = rng.normal(size=18), np.array([[1.0, 0.5], [0.5, 0.8]])
    design = np.zeros((20, 6, 2))
    design[np.arange(18), group] = np.c_[np.ones(18), x]
    design[[18, 19], [0, 1], 0] = 1
    design, cov = design.reshape(20, 12), np.kron(np.eye(6), block)
    y = rng.normal(design @ rng.multivariate_normal(np.zeros(12), cov), 0.3)
    with pm.Model() as model:
        effect = pm.MvNormal("effect", np.zeros(2), block, shape=(6, 2))
        observe_uncensored("other", effect[:2, 0], 0.3, y[18:])
        observe_uncensored("y", effect[group, 0] + effect[group, 1] * x, 0.3, y[:18])
    draws, marginal = draw_gaussian_posterior(np.zeros(12), cov, design, 0.3, y)
    for labels, groups in (np.arange(18), None), (group, group):
        result = pmc.loo({"effect": draws.reshape(2, -1, 6, 2)}, model, var_name="y", groups=groups)
        expected = compute_dense_refits(np.zeros(20), marginal, y, np.append(labels, [-1, -1]))
        assert_densities(result, expected, sd=1.0)


@pytest.mark.parametrize(
    ("declare", "groups"),
    [
        (lambda: pm.Flat("effect", shape=26), np.arange(26)),
        (lambda: pm.ZeroSumNormal("effect", shape=26), np.arange(26)),
        (lambda: pm.Normal("effect", shape=26), np.arange(26) // 13),
    ],
    ids=["flat", "zero sum", "too many"],
)
def test_own_effects_that_cannot_be_integrated_are_refused(declare, groups):
    draws = np.random.default_rng(0).normal(size=(2, 50, 26))
    with pm.Model(), pytest.raises(pmc.NotConjugateError, match="affects only one group"):
        pm.Poisson("y", pm.math.exp(declare()), observed=np.ones(26, int))
        pmc.loo({"effect": draws - draws.mean(axis=-1, keepdims=True)}, groups=groups)
