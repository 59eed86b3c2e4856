"""Likelihoods that are reduced in chunks or by cell: their posteriors, and their memory."""

import tracemalloc

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.blocks import likelihood
from pymc_conjugate.blocks.merged_rows import MIN_ROW_COUNT, MergedNormalTerm
from pymc_conjugate.collapsed.exact import ExactPosterior

pytestmark = pytest.mark.usefixtures("disable_compilation")
GROUP_COUNT = 6


def draw_groups(rng, row_count=MIN_ROW_COUNT):
    """The last group is empty, and the one before has a single row."""
    return np.append(rng.integers(GROUP_COUNT - 2, size=row_count - 1), GROUP_COUNT - 2)


def solve_as_sample_does(model):
    """Return the posterior, and whether rows were merged."""
    partition = pmc.explain(model, route="exact").partition
    terms = partition.blocks[0].system.design.terms
    return ExactPosterior(partition), any(isinstance(x, MergedNormalTerm) for x in terms)


COVARIATES = {
    "integer": (lambda rng: rng.integers(-2, 3, MIN_ROW_COUNT, dtype="int8"), True),
    "boolean": (lambda rng: rng.random(MIN_ROW_COUNT) < 0.3, True),
    "integer-valued float": (lambda rng: rng.integers(3, size=MIN_ROW_COUNT) * 1.0, True),
    "halves": (lambda rng: rng.integers(3, size=MIN_ROW_COUNT) / 2, False),
    "distinct": (lambda rng: rng.permutation(MIN_ROW_COUNT), False),
}


@pytest.mark.parametrize(("draw_covariate", "is_mergeable"), COVARIATES.values(), ids=COVARIATES)
def test_merged_regression_matches_dense_algebra(draw_covariate, is_mergeable):
    rng = np.random.default_rng(0)
    group, x = draw_groups(rng), draw_covariate(rng)
    sigma = np.arange(1.0, GROUP_COUNT + 1)
    y = rng.normal(group + 0.5 * x, sigma[group])
    with pm.Model() as model:
        index = pm.Data("index", group - GROUP_COUNT)
        tau = pm.Gamma("tau", 2, 3)
        beta = pm.Normal("beta", 0, tau=tau, shape=GROUP_COUNT + 1)
        mean = pm.Deterministic("mean", beta[:-1][index]) + beta[-1] * pm.Data("x", x)
        pm.Normal("y", mean, (sigma / tau**0.5)[index], observed=y)
    posterior, is_merged = solve_as_sample_does(model)
    design = np.column_stack([np.eye(GROUP_COUNT)[group], x]) / sigma[group, None]
    target = y / sigma[group]
    expected = np.linalg.solve(design.T @ design + np.eye(GROUP_COUNT + 1), design.T @ target)
    rate = 3 + (np.sum((target - design @ expected) ** 2) + expected @ expected) / 2
    assert is_merged == is_mergeable
    assert_allclose(posterior.mean["beta"], expected, atol=1e-8)
    assert_allclose(posterior.mean["tau"], (2 + len(y) / 2) / rate, rtol=1e-9)


# Each maps covariates, coefficients and groups to a mean. It works on arrays and on tensors.
MEANS = {
    "matrix": (lambda X, b, group: X @ b[:3], True),
    "intercept and offset": (lambda X, b, group: b[3] - X @ b[:3] / 2 + X[:, 0] ** 2, True),
    "column of ones": (lambda X, b, group: np.insert(X, 1, 1, axis=1) @ b[:4], True),
    "only a column of ones": (lambda X, b, group: np.ones((len(X), 1)) @ b[:1], True),
    "sum of products": (lambda X, b, group: (X * b[:3]).sum(axis=1), True),
    "groups": (lambda X, b, group: b[3:][group] + X @ b[:3], True),
    "covariate of a group": (lambda X, b, group: b[3:][group] + b[0] * (0.1 * group), True),
    "indicator": (lambda X, b, group: b[0] * X[:, 0] + b[1] * (X[:, 1] > 0), True),
    "float32": (lambda X, b, group: X.astype("float32") @ b[:3], True),
    "slope per group": (lambda X, b, group: b[3:][group] * X[:, 0], False),
    "collinear": (lambda X, b, group: (X[:, :1] + 1e-4 * X) @ b[:3], False),
    "far from zero": (lambda X, b, group: (X[:, :1] + 1e7) @ b[:1], False),
}


@pytest.mark.parametrize(("compute_mean", "is_mergeable"), MEANS.values(), ids=MEANS)
def test_continuous_covariates_match_least_squares(compute_mean, is_mergeable):
    rng, size = np.random.default_rng(0), 3 + GROUP_COUNT
    group, X = draw_groups(rng), rng.normal(1, [1, 10, 0.1], (MIN_ROW_COUNT, 3))
    y = rng.normal(X.sum(axis=1) + group)
    with pm.Model() as model:
        tau = pm.Gamma("tau", 2, 3)
        beta = pm.Normal("beta", 0, tau=tau, shape=size)
        pm.Normal("y", compute_mean(X, beta, group), tau=tau, observed=y)
    posterior, is_merged = solve_as_sample_does(model)
    offset = compute_mean(X, np.zeros(size), group)
    design = np.column_stack([compute_mean(X, b, group) - offset for b in np.eye(size)])
    stacked, target = np.vstack([design, np.eye(size)]), np.pad(y - offset, (0, size))
    expected, (squares,), *_ = np.linalg.lstsq(stacked, target, rcond=0)
    variance = (3 + squares / 2) / (1 + len(y) / 2)
    assert is_merged == is_mergeable
    assert_allclose(posterior.mean["beta"], expected, rtol=1e-7, atol=1e-11)
    assert_allclose(posterior.mean["tau"], (2 + len(y) / 2) / (3 + squares / 2), rtol=1e-9)
    covariance = variance * np.linalg.inv(stacked.T @ stacked)
    assert_allclose(posterior.sd["beta"], covariance.diagonal() ** 0.5, rtol=1e-6)


@pytest.mark.parametrize(("offset", "is_mergeable"), [(0, True), (1e4, True), (1e9, False)])
def test_one_precision_per_group_matches_normal_gamma(offset, is_mergeable):
    rng = np.random.default_rng(0)
    group = draw_groups(rng)
    y = offset + rng.normal(group, 1 + group)
    with pm.Model() as model:
        tau = pm.Gamma("tau", 2, 3, shape=GROUP_COUNT)
        mu = pm.Normal("mu", offset, tau=tau)
        pm.Normal("y", mu[group], tau=tau[group], observed=y)
    posterior, is_merged = solve_as_sample_does(model)
    counts, sums, squares = (np.bincount(group, (y - offset) ** k, GROUP_COUNT) for k in range(3))
    rate = 3 + (squares - sums**2 / (counts + 1)) / 2
    assert is_merged == is_mergeable
    assert_allclose(posterior.mean["mu"] - offset, sums / (counts + 1), atol=1e-6)
    assert_allclose(posterior.mean["tau"], (2 + counts / 2) / rate, rtol=1e-6)


def test_single_mean_is_merged_and_keeps_its_loo():
    y = np.random.default_rng(0).normal(3, 2, MIN_ROW_COUNT)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 2), 2, observed=y)
    posterior, is_merged = solve_as_sample_does(model)
    assert is_merged
    assert_allclose(posterior.mean["mu"], y.sum() / (len(y) + 1))
    left_out = stats.norm((y.sum() - y) / len(y), 2 * np.sqrt(1 + 1 / len(y)))
    assert_allclose(pmc.loo(model=model).elpd, left_out.logpdf(y).sum())


def declare_rates(rng, group):
    exposure = rng.uniform(1, 2, len(group))
    rate = pm.Gamma("x", 2, 1, shape=GROUP_COUNT)
    pm.Poisson("y", rate[group] * exposure, observed=rng.poisson(exposure))


def declare_probabilities(rng, group):
    """Some rows have the complement of a probability, and some a constant."""
    p, trials = pm.Beta("x", 2, 1, shape=GROUP_COUNT)[group], rng.integers(1, 9, len(group))
    p = pm.math.switch(trials > 7, 0.5, pm.math.switch(trials > 4, 1 - p, p))
    pm.Binomial("y", trials, p, observed=rng.binomial(trials, 0.3))


def declare_categories(rng, group):
    shares = pm.Dirichlet("x", np.ones((GROUP_COUNT, 5)))
    pm.Categorical("y", shares[group], observed=rng.integers(5, size=len(group)))


def declare_vectors(rng, group):
    counts = rng.multinomial(4, [0.2, 0.3, 0.5], len(group))
    pm.Multinomial("y", 4, pm.Dirichlet("x", np.ones(3)), observed=counts)


def declare_bounds(rng, group):
    upper = pm.Pareto("x", 3, 0.1, shape=GROUP_COUNT)
    pm.Uniform("y", 0, upper[group], observed=rng.uniform(0, 1 + group))


def declare_directions(rng, group):
    direction = pm.VonMises("x", 0, 1, shape=GROUP_COUNT)
    pm.VonMises("y", direction[group], 2, observed=rng.vonmises(group / 3, 2))


def declare_means(rng, group):
    tau = pm.Gamma("tau", 2, 2)
    mu = pm.Normal("x", 0, tau=tau, shape=GROUP_COUNT)
    pm.Normal("y", mu[group], tau=tau, observed=rng.normal(group))


def declare_regression(rng, group):
    X = rng.normal(size=(len(group), 2))
    mean = pm.Normal("x", shape=GROUP_COUNT)[group] + X @ pm.Normal("beta", shape=2)
    pm.Normal("y", mean, 1, observed=rng.normal(group))


def declare_hierarchical_means(rng, group):
    mu = pm.Normal("x", 0, pm.HalfNormal("scale"), shape=GROUP_COUNT)
    pm.Normal("y", mu[group], pm.HalfNormal("noise"), observed=rng.normal(group))


def build_model(declare, row_count):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        declare(rng, draw_groups(rng, row_count))
    return model


@pytest.mark.parametrize(
    "declare",
    [
        *(declare_rates, declare_probabilities, declare_categories),
        *(declare_vectors, declare_bounds, declare_directions),
    ],
)
def test_chunks_give_the_posterior_of_a_single_pass(declare, monkeypatch):
    model = build_model(declare, 211)
    expected = pmc.exact_posterior(model)
    monkeypatch.setattr(likelihood, "_CHUNK_ELEMENTS", 35)
    actual = pmc.exact_posterior(model)
    assert_allclose(actual.mean["x"], expected.mean["x"], rtol=1e-12, atol=1e-14)
    assert_allclose(float(actual.log_evidence), float(expected.log_evidence), rtol=1e-12)


def test_grouped_categories_match_their_counts():
    rng = np.random.default_rng(0)
    group, labels = draw_groups(rng, 100), rng.integers(5, size=100)
    with pm.Model() as model:
        pm.Categorical("y", pm.Dirichlet("x", np.ones((GROUP_COUNT, 5)))[group], observed=labels)
    counts = np.ones((GROUP_COUNT, 5))
    np.add.at(counts, (group, labels), 1)
    assert_allclose(pmc.exact_posterior(model).mean["x"], counts / counts.sum(axis=1)[:, None])


@pytest.mark.parametrize(
    ("declare", "column_count"),
    [
        (declare_rates, 3),
        (declare_categories, 2),
        (declare_means, 2),
        (declare_regression, 4),
        (declare_hierarchical_means, 2),
    ],
)
def test_memory_per_row_is_at_most_twice_the_data(declare, column_count):
    # A sampled model also reserves 30 MB that it never touches, whatever its size.
    row_count = 1_200_000 if declare is declare_hierarchical_means else 500_000
    pmc.sample(10, model=build_model(declare, 50), chains=1, quiet=True)  # Imports and caches.
    model = build_model(declare, row_count)
    tracemalloc.start()
    try:
        pmc.sample(10, model=model, chains=1, random_seed=0, quiet=True)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes / row_count < 2 * 8 * column_count
