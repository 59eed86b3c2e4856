"""Series and lattice priors, against dense algebra on covariances and a Kalman filter."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse, special, stats

import pymc_conjugate as pmc
from benchmarks.workloads import wheat_field
from pymc_conjugate.blocks.gaussian import lattices
from pymc_conjugate.blocks.gaussian.terms import build_gaussian_term
from pymc_conjugate.collapsed.partition import partition_model
from pymc_conjugate.graph import reference
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph

pytestmark = pytest.mark.usefixtures("disable_compilation")

SIZE = 24
DATA = np.random.default_rng(0).normal(size=SIZE)
SUM = np.tri(SIZE)
COV = np.array([[1.0, 0.4], [0.4, 0.5]])


def build_lattice(height, width):
    rows, columns = (sparse.eye_array(n, k=1) + sparse.eye_array(n, k=-1) for n in (height, width))
    return sparse.csr_array(sparse.kronsum(columns, rows))


W = build_lattice(4, 6).toarray()
WEIGHTED = W * np.add.outer(np.arange(SIZE), np.arange(SIZE)) / 10 + np.eye(SIZE)
ISLANDS = linalg.block_diag(*[build_lattice(3, 4).toarray()] * 2)


def compute_ar_moments(rho, sigma, mean, cov, constant=0.0, size=SIZE):
    """Propagate the mean and the loadings on independent normals through the recursion."""
    order = len(rho)
    means = np.r_[mean, np.zeros(size - order)]
    loadings = linalg.block_diag(np.linalg.cholesky(cov), sigma * np.eye(size - order))
    for t in range(order, size):
        means[t] = constant + means[t - order : t] @ rho[::-1]
        loadings[t] += rho[::-1] @ loadings[t - order : t]
    return means, loadings @ loadings.T


def compute_car_covariance(weights, alpha, tau):
    return np.linalg.inv(tau * (np.diag(weights.sum(axis=0)) - alpha * weights))


def declare_panel():
    rho, initial = [[0.5], [-0.7]], pm.Normal.dist(0, 2)
    return pm.AR("x", rho, [0.3, 1.1], init_dist=initial, shape=(2, SIZE // 2)).ravel()


def declare_vector_walk(name="x", **kwargs):
    initial = pm.MvNormal.dist([1, 2], 2 * COV)
    return pm.MvGaussianRandomWalk(
        name, [0.1, -0.2], cov=COV, init_dist=initial, shape=(SIZE // 2, 2), **kwargs
    )


def declare_ar(name="x", **kwargs):
    initial = pm.MvNormal.dist([1, -1], COV)
    return pm.AR(
        name, [0.3, 0.6, -0.2], 0.7, init_dist=initial, constant=True, shape=SIZE, **kwargs
    )


def declare_walk(name="x", size=SIZE, **kwargs):
    return pm.GaussianRandomWalk(
        name, 0, 0.3, init_dist=pm.Normal.dist(0, 0.3), shape=size, **kwargs
    )


def declare_car(name="x", **kwargs):
    return pm.CAR(name, np.ones(SIZE), W, 0.9, 2.0, **kwargs)


STEPS = np.arange(SIZE // 2)
PRIORS = {
    "AR": (declare_ar, compute_ar_moments([0.6, -0.2], 0.7, [1, -1], COV, 0.3)),
    "AR from a walk": (
        lambda: pm.AR(
            "x",
            [0.5, 0.2],
            tau=4,
            init_dist=pm.GaussianRandomWalk.dist(init_dist=pm.Normal.dist(), steps=1),
            shape=SIZE,
        ),
        compute_ar_moments([0.5, 0.2], 0.5, [0, 0], [[1, 1], [1, 2]]),
    ),
    "panel": (
        declare_panel,
        (
            np.zeros(SIZE),
            linalg.block_diag(
                *(
                    compute_ar_moments([rho], sigma, [0], [[4]], size=SIZE // 2)[1]
                    for rho, sigma in [(0.5, 0.3), (-0.7, 1.1)]
                )
            ),
        ),
    ),
    "vector walk": (
        lambda: declare_vector_walk().ravel(),
        (
            (np.array([1, 2]) + np.outer(STEPS, [0.1, -0.2])).ravel(),
            np.kron(2 + np.minimum.outer(STEPS, STEPS), COV),
        ),
    ),
    "walk": (declare_walk, (np.zeros(SIZE), 0.09 * SUM @ SUM.T)),
    "summed walk": (
        lambda: declare_walk().cumsum() + declare_walk("level"),
        (np.zeros(SIZE), 0.09 * SUM @ (SUM @ SUM.T + np.eye(SIZE)) @ SUM.T),
    ),
    "triple sum": (
        lambda: (0.1 * pm.Normal("x", shape=SIZE)).cumsum().cumsum().cumsum(),
        (np.zeros(SIZE), 0.01 * SUM @ SUM @ SUM @ (SUM @ SUM @ SUM).T),
    ),
    "CAR": (declare_car, (np.ones(SIZE), compute_car_covariance(W, 0.9, 2.0))),
    "weighted sparse CAR": (
        lambda: pm.CAR("x", np.zeros(SIZE), sparse.csr_matrix(WEIGHTED), -0.6, 0.5),
        (np.zeros(SIZE), compute_car_covariance(WEIGHTED, -0.6, 0.5)),
    ),
    "banded tau": (
        lambda: pm.MvNormal("x", np.ones(SIZE), tau=5 * np.eye(SIZE) - W),
        (np.ones(SIZE), np.linalg.inv(5 * np.eye(SIZE) - W)),
    ),
}


@pytest.mark.parametrize("name", PRIORS)
def test_latent_prior_matches_dense_algebra(name):
    declare, (mean, cov) = PRIORS[name]
    observed = np.delete(np.arange(SIZE - 3), [4, 5])
    with pm.Model():
        pm.Normal("y", pm.Deterministic("f", declare())[observed], 0.5, observed=DATA[observed])
        exact = pmc.exact_posterior()
    marginal = cov[np.ix_(observed, observed)] + np.eye(len(observed)) / 4
    gain = np.linalg.solve(marginal, cov[observed]).T
    assert_allclose(exact.mean["f"], mean + gain @ (DATA - mean)[observed], atol=1e-7)
    assert_allclose(exact.sd["f"] ** 2, np.diag(cov - gain @ cov[observed]), rtol=1e-6)
    expected = stats.multivariate_normal(mean[observed], marginal).logpdf(DATA[observed])
    assert_allclose(exact.log_evidence, expected)


@pytest.mark.parametrize("weights", [W, ISLANDS], ids=["connected", "islands"])
def test_icar_matches_dense_algebra(weights):
    is_observed = np.arange(SIZE) % 7 > 0
    with pm.Model():
        field = pm.ICAR("x", weights, 0.7, zero_sum_stdev=0.01)
        pm.Normal("y", field[is_observed], 0.5, observed=DATA[is_observed])
        exact = pmc.exact_posterior()
        with pytest.raises(pmc.ImproperError, match="improper prior"):
            pmc.log_evidence()
    precision = (np.diag(weights.sum(axis=0)) - weights) / 0.49 + (0.01 * SIZE) ** -2
    cov = np.linalg.inv(precision + np.diag(4 * is_observed))
    assert_allclose(exact.mean["x"], cov @ (4 * is_observed * DATA), atol=1e-10)
    assert_allclose(exact.sd["x"] ** 2, np.diag(cov))


def test_collapsed_icar_matches_dense_algebra():
    with pm.Model() as model:
        field = pm.Uniform("a") * pm.ICAR("x", W, zero_sum_stdev=0.01)
        pm.Normal("y", field, 0.5, observed=DATA)
    logp = pmc.collapse(model).compile_logp(jacobian=False, mode="FAST_COMPILE")
    cov = np.linalg.inv(np.diag(W.sum(axis=0)) - W + (0.01 * SIZE) ** -2)
    actual = [logp({"a_interval__": special.logit(a)}) for a in (0.2, 0.9)]
    covs = (a**2 * cov + np.eye(SIZE) / 4 for a in (0.2, 0.9))
    # PyMC's density lacks a constant.
    assert_allclose(
        np.diff(actual), np.diff([stats.multivariate_normal.logpdf(DATA, cov=x) for x in covs])
    )


@pytest.mark.parametrize("is_intrinsic", [False, True])
def test_banded_lattice_with_unobserved_nodes_matches_dense_algebra(is_intrinsic):
    weights, rng = build_lattice(9, 30).toarray(), np.random.default_rng(3)
    size, degrees = len(weights), np.diag(weights.sum(axis=0))
    observed = rng.integers(size - 20, size=300)
    data = rng.normal(1e4, 1, len(observed))
    with pm.Model() as model:
        if is_intrinsic:
            field, precision = pm.ICAR("x", weights), degrees - weights + (0.001 * size) ** -2
        else:
            field, precision = pm.CAR("x", np.zeros(size), weights, 0.9, 1), degrees - 0.9 * weights
        pm.Normal("y", pm.Flat("level") + field[observed], 0.5, observed=data)
    design = np.c_[np.eye(size)[observed], np.ones(len(observed))]
    cov = np.linalg.inv(linalg.block_diag(precision, 0) + 4 * design.T @ design)
    mean, variance = (cov @ design.T @ (4 * (data - 1e4)))[:-1], np.diag(cov)[:-1]
    (block,) = partition_model(ModelGraph(model)).blocks
    exact = pmc.exact_posterior(model)
    draws = pmc.sample(500, model=model, chains=2, random_seed=1, quiet=True).posterior["x"]
    assert block.system.ordering.band
    assert_allclose(exact.mean["x"], mean, atol=1e-8)
    assert_allclose(exact.sd["x"] ** 2, variance)
    assert_allclose(draws.mean(["chain", "draw"]), mean, atol=5 * np.sqrt(variance.max() / 1000))
    assert_allclose(draws.var(["chain", "draw"]), variance, rtol=5 * np.sqrt(2 / 1000))


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    ("name", "declare"),
    [
        ("AR", declare_ar),
        ("walk", declare_walk),
        ("vector walk", declare_vector_walk),
        ("CAR", declare_car),
    ],
)
def test_observed_term_with_missing_entries(name, declare):
    mean, cov = PRIORS[name][1]
    is_missing = np.isin(np.arange(SIZE), [0, 7, 8, SIZE - 1])
    data = np.where(is_missing, np.nan, DATA)
    with pm.Model():
        declare("y", observed=data.reshape(-1, 2) if name == "vector walk" else data)
        exact = pmc.exact_posterior()
    marginal, residual = cov[np.ix_(~is_missing, ~is_missing)], (DATA - mean)[~is_missing]
    expected = mean + cov[:, ~is_missing] @ np.linalg.solve(marginal, residual)
    assert_allclose(exact.mean["y_unobserved"], expected[is_missing])
    assert_allclose(exact.log_evidence, stats.multivariate_normal(cov=marginal).logpdf(residual))


def test_observed_autoregression_is_a_regression_on_its_lags():
    with pm.Model():
        rho = pm.Normal("rho", 0, 0.5, shape=3)
        pm.AR("y", rho, 0.8, init_dist=pm.Normal.dist(0, 2), constant=True, observed=DATA)
        exact = pmc.exact_posterior()
    design = np.column_stack([np.ones(SIZE - 2), DATA[1:-1], DATA[:-2]])
    marginal = design @ design.T / 4 + 0.64 * np.eye(SIZE - 2)
    assert_allclose(exact.mean["rho"], design.T @ np.linalg.solve(marginal, DATA[2:]) / 4)
    expected = stats.multivariate_normal(cov=marginal).logpdf(DATA[2:])
    assert_allclose(exact.log_evidence, expected + stats.norm(0, 2).logpdf(DATA[:2]).sum())


ORDER = np.random.default_rng(1).permutation(SIZE)
CHAIN = build_lattice(1, SIZE).toarray()[np.ix_(ORDER, ORDER)]


def compute_kalman_logp(transition, step_cov, initial_cov, loading, noise, data):
    """The log likelihood of a state-space model with zero means. NaN marks a missing value."""
    mean, cov, total = np.zeros(len(loading)), initial_cov, 0.0
    for value in data:
        if not np.isnan(value):
            variance, error = loading @ cov @ loading + noise**2, value - loading @ mean
            gain = cov @ loading / variance
            total -= (np.log(2 * np.pi * variance) + error**2 / variance) / 2
            mean, cov = mean + gain * error, cov - np.outer(gain, gain) * variance
        mean, cov = transition @ mean, transition @ cov @ transition.T + step_cov
    return total


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("slope_sd", [0.1, 1e-4])
def test_long_trend_and_cycle_match_a_kalman_filter_and_stay_sparse(slope_sd):
    size, rng = 1200, np.random.default_rng(2)
    data = rng.normal(0, slope_sd, size).cumsum().cumsum() + rng.normal(size=size)
    data[100:150] = data[-20:] = np.nan
    with pm.Model() as model:
        slope = pm.GaussianRandomWalk("slope", 0, slope_sd, init_dist=pm.Normal.dist(), shape=size)
        cycle = pm.AR("cycle", 0.8, 0.3, init_dist=pm.Normal.dist(0, 0.5), shape=size)
        pm.Normal("y", slope.cumsum() + cycle, 0.7, observed=data)
    transition = np.array([[1, 1, 0], [0, 1, 0], [0, 0, 0.8]])
    step_cov, initial_cov = (
        linalg.block_diag(np.full((2, 2), a**2), b**2) for a, b in [(slope_sd, 0.3), (1, 0.5)]
    )
    expected = compute_kalman_logp(transition, step_cov, initial_cov, np.r_[1, 0, 1], 0.7, data)
    assert_allclose(pmc.log_evidence(model), expected, rtol=1e-8)
    (block,) = partition_model(ModelGraph(model)).blocks
    assert block.dense_size < 200
    assert block.system.row_entry_count < 100 * size


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_trend_and_season_match_a_kalman_filter_and_keep_their_band():
    size, rng = 600, np.random.default_rng(4)
    data = rng.normal(0, 0.05, size).cumsum().cumsum() + rng.normal(size=size) + 1000
    data[100:110] = data[-6:] = np.nan
    with pm.Model() as model:
        slope = pm.GaussianRandomWalk("slope", 0, 0.05, init_dist=pm.Normal.dist(), shape=size)
        initial = pm.Normal.dist(shape=11)
        season = pm.AR("season", -np.ones(11), 0.2, init_dist=initial, shape=size + 10)[10:]
        pm.Normal("y", pm.Normal("first", 0, 1000) + slope.cumsum() + season, 0.7, observed=data)
    lags = np.vstack([-np.ones(11), np.eye(10, 11)])
    transition = linalg.block_diag([[1, 1], [0, 1]], lags)
    step_cov = linalg.block_diag(np.full((2, 2), 0.05**2), np.diag(0.2**2 * np.eye(11)[0]))
    initial_cov = linalg.block_diag([[1 + 1e6, 1], [1, 1]], np.eye(11))
    loading = np.eye(13)[0] + np.eye(13)[2]
    expected = compute_kalman_logp(transition, step_cov, initial_cov, loading, 0.7, data)
    assert_allclose(pmc.log_evidence(model), expected, rtol=1e-8)
    (block,) = partition_model(ModelGraph(model)).blocks
    assert block.system.ordering.band.width < 40


# Each has a function that declares it and one that gives its covariance, for 0 < a < 1.
HIERARCHICAL_PRIORS = {
    "AR": (
        lambda a: pm.AR("x", a, a + 1, init_dist=pm.Normal.dist(0, 1 / a), shape=SIZE),
        lambda a: compute_ar_moments([a], a + 1, [0], [[a**-2]])[1],
    ),
    "vector walk": (
        lambda a: pm.MvGaussianRandomWalk(
            "x", 0, cov=a * COV, init_dist=pm.MvNormal.dist(0, COV), shape=(SIZE // 2, 2)
        ).ravel(),
        lambda a: np.kron(1 + a * np.minimum.outer(STEPS, STEPS), COV),
    ),
    "CAR": (
        lambda a: pm.CAR("x", np.zeros(SIZE), W, 2 * a - 1, 3 * a),
        lambda a: compute_car_covariance(W, 2 * a - 1, 3 * a),
    ),
    "trend": (
        lambda a: pm.GaussianRandomWalk(
            "x", 0, a, init_dist=pm.Normal.dist(0, a), shape=SIZE
        ).cumsum(),
        lambda a: a**2 * SUM @ SUM @ SUM.T @ SUM.T,
    ),
    "scaled tau": (
        lambda a: pm.MvNormal("x", tau=(3 * np.eye(SIZE) - CHAIN) / a),
        lambda a: a * np.linalg.inv(3 * np.eye(SIZE) - CHAIN),
    ),
    "sparse tau": (
        lambda a: pm.MvNormal("x", tau=2 * np.eye(SIZE) - a * CHAIN),
        lambda a: np.linalg.inv(2 * np.eye(SIZE) - a * CHAIN),
    ),
}


def build_hierarchical_model(name):
    with pm.Model() as model:
        pm.Normal("y", HIERARCHICAL_PRIORS[name][0](pm.Uniform("a")), 0.5, observed=DATA)
    return model


def compute_marginal_covariance(name, a):
    return HIERARCHICAL_PRIORS[name][1](a) + np.eye(SIZE) / 4


def compute_grid_likelihoods(name, kept=slice(None)):
    """Gauss-Legendre nodes for ``a``, and the likelihood of the ``kept`` data times each weight."""
    nodes, weights = special.roots_sh_legendre(40)
    covs = (compute_marginal_covariance(name, a)[kept][:, kept] for a in nodes)
    return nodes, weights * [stats.multivariate_normal(cov=x).pdf(DATA[kept]) for x in covs]


@pytest.mark.parametrize("name", [x for x in HIERARCHICAL_PRIORS if x != "trend"])
def test_unknown_parameter_matches_quadrature(name):
    model = build_hierarchical_model(name)
    nodes, masses = compute_grid_likelihoods(name)
    evidence = pmc.log_evidence(model, draws=2000, random_seed=1)
    assert abs(evidence - np.log(masses.sum())) < 4 * evidence.se < 0.1
    idata = pmc.sample(500, model=model, chains=2, random_seed=1, quiet=True)
    draws = idata.posterior["a"].values
    assert idata.posterior.attrs["conjugate_route"] == "independence"
    assert abs(draws.mean() - nodes @ masses / masses.sum()) < 4 * draws.std() / np.sqrt(400)
    # The importance weights of the first element of the AR have infinite variance.
    expected = np.log(masses.sum() / compute_grid_likelihoods(name, slice(-1))[1].sum())
    assert_allclose(pmc.loo(idata, model).elpd_i[-1], expected, atol=0.03)


def test_pilot_covers_the_tail_in_which_a_field_replaces_the_noise():
    pilot = pmc.explain(wheat_field()).state
    x, logq = pilot.proposal.draw(np.random.default_rng(0), 2000)
    weights = special.softmax(pilot.density(x) - logq)
    assert len(x) * weights.max() < 10


@pytest.mark.parametrize("name", ["scaled tau", "sparse tau"])
def test_sparse_tau_gives_sparse_rows(name):
    (block,) = partition_model(ModelGraph(build_hierarchical_model(name))).blocks
    assert block.system.row_entry_count <= 4 * SIZE


@pytest.mark.parametrize("name", HIERARCHICAL_PRIORS)
def test_collapsed_density_matches_dense_algebra(name):
    collapsed = pmc.collapse(build_hierarchical_model(name))
    logp = collapsed.compile_logp(jacobian=False, mode="FAST_COMPILE")
    # `collapse` follows PyMC's density, which lacks the constant of a CAR.
    omitted = np.log(W.sum(axis=0) / (2 * np.pi)).sum() / 2 if name == "CAR" else 0.0
    for a in 0.2, 0.9:
        expected = stats.multivariate_normal(cov=compute_marginal_covariance(name, a)).logpdf(DATA)
        assert_allclose(logp({"a_interval__": special.logit(a)}) + omitted, expected)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_large_lattice_determinant_matches_its_dense_value(monkeypatch, convert):
    monkeypatch.setattr(lattices, "_MAX_EIGENVALUE_COUNT", 0)
    monkeypatch.setattr(reference, "_MAX_DENSE_CAR_SIZE", 0)
    with pm.Model():
        pm.Normal("y", pm.CAR("x", np.zeros(SIZE), convert(WEIGHTED), 0.8, 2.0), 0.5, observed=DATA)
        evidence = pmc.log_evidence()
    cov = compute_car_covariance(WEIGHTED, 0.8, 2.0) + np.eye(SIZE) / 4
    assert_allclose(evidence, stats.multivariate_normal(cov=cov).logpdf(DATA))


def test_interpolated_lattice_determinant_matches_its_eigenvalues(monkeypatch):
    monkeypatch.setattr(lattices, "_MAX_EIGENVALUE_COUNT", 0)
    with pm.Model() as model:
        pm.CAR("x", np.zeros(SIZE), WEIGHTED, pm.Uniform("alpha", -1, 1), 1.0)
    graph = ModelGraph(model)
    alpha = np.r_[np.tanh(np.linspace(-7, 7, 99)), -1.0, 1.0, 2.0, np.nan]
    point = EvaluationContext(graph, {graph.model["alpha"]: alpha})
    actual = build_gaussian_term(graph, graph.model["x"]).compute_log_jacobian(point)
    eigenvalues = linalg.eigvalsh(WEIGHTED, np.diag(WEIGHTED.sum(axis=0)))
    expected = np.log1p(-alpha[:99, None] * eigenvalues).sum(axis=1) / 2
    assert_allclose(actual, np.r_[expected, np.full(4, -np.inf)], rtol=0, atol=1e-8)


@pytest.mark.parametrize("diagonal", [3.0, 1.0], ids=["definite", "indefinite"])
def test_reference_density_of_a_large_sparse_tau_matches_pymc(monkeypatch, diagonal):
    monkeypatch.setattr(reference, "_MAX_DENSE_PRECISION_SIZE", 0)
    monkeypatch.setattr(reference, "_MAX_SPARSE_FRACTION", 0.2)
    tau, value = diagonal * np.eye(SIZE) - CHAIN, np.array([DATA, DATA**2])
    with pm.Model() as model:
        pm.MvNormal("x", np.arange(SIZE) / 10, tau=tau, shape=value.shape)
    graph = ModelGraph(model)
    (x,) = graph.free
    if diagonal > 2:
        monkeypatch.setattr(np.linalg, "inv", None)
    actual = reference.compute_reference_logp(graph, [x], {x: value[None]}).logp
    if diagonal > 2:
        normal = stats.multivariate_normal(np.arange(SIZE) / 10, linalg.inv(tau))
        assert_allclose(actual, normal.logpdf(value).sum())
    else:
        assert not np.isfinite(actual)


def test_loo_of_observed_series_leaves_out_one_series():
    data, size = DATA.reshape(3, -1), SIZE // 3
    with pm.Model() as model:
        rho = pm.Normal("rho", shape=1)
        pm.AR("y", rho, 0.8, init_dist=pm.Normal.dist(0, 2), observed=data, shape=(3, size))
    lags, targets = data[:, :-1].ravel(), data[:, 1:].ravel()
    cov, rest = np.outer(lags, lags) + 0.64 * np.eye(len(lags)), slice(size - 1, None)
    expected = stats.multivariate_normal(cov=cov).logpdf(targets) + stats.norm(0, 2).logpdf(DATA[0])
    expected -= stats.multivariate_normal(cov=cov[rest, rest]).logpdf(targets[rest])
    idata = pmc.sample(50, model=model, chains=2, random_seed=1, quiet=True)
    assert_allclose(pmc.loo(idata, model).elpd_i[0], expected)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("missing_count", [0, 2])
def test_loo_of_observed_vectors_with_a_sparse_tau(missing_count):
    tau, data = 3 * np.eye(SIZE) - CHAIN, np.array([DATA, DATA**2])
    data[0, :missing_count] = np.nan
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("level"), tau=tau, observed=data)
    cov, kept = 1 + np.kron(np.eye(2), np.linalg.inv(tau)), slice(missing_count, None)
    expected = stats.multivariate_normal(cov=cov[kept, kept]).logpdf(data.ravel()[kept])
    expected -= stats.multivariate_normal(cov=cov[SIZE:, SIZE:]).logpdf(data[1])
    idata = pmc.sample(50, model=model, chains=2, random_seed=1, quiet=True)
    assert_allclose(pmc.loo(idata, model).elpd_i[0], expected)


@pytest.mark.parametrize(
    "declare",
    [
        declare_ar,
        declare_car,
        lambda: pm.ICAR("x", W),
        lambda: declare_vector_walk().ravel(),
        lambda: declare_walk().cumsum(),
        lambda: pm.MvNormal("x", tau=3 * np.eye(SIZE) - CHAIN),
    ],
    ids=["AR", "CAR", "ICAR", "vector walk", "trend", "sparse tau"],
)
def test_validate_detects_shrunken_draws(declare):
    with pm.Model() as model:
        pm.Normal("y", declare(), 0.5, observed=DATA)
    idata = pmc.sample(500, model=model, chains=2, random_seed=1, quiet=True)
    assert pmc.validate(idata, model).passed
    idata.posterior["x"] = 0.8 * idata.posterior["x"]
    assert not pmc.validate(idata, model).passed


@pytest.mark.parametrize(
    ("declare", "reason"),
    [
        (lambda: pm.AR("x", 0.5, init_dist=pm.Laplace.dist(0, 1), shape=SIZE), "AR, is not conj"),
        (lambda: pm.CAR("x", np.zeros(SIZE), W - 0.1, 0.1, 1), "not symmetric and nonnegative"),
        (lambda: pm.CAR("x", np.zeros(SIZE), pm.HalfNormal("w") * W, 0.5, 1), "on unknowns"),
    ],
)
def test_unsupported_prior_is_refused(declare, reason):
    with pm.Model(), pytest.raises(pmc.NotConjugateError, match=reason):
        pm.Normal("y", declare(), observed=DATA)
        pmc.exact_posterior()
