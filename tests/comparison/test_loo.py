"""Leave-one-out against refits, dense algebra and quadrature."""

import itertools

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.blocks.base import Block
from pymc_conjugate.blocks.family import FamilyBlock
from pymc_conjugate.collapsed import enumeration
from pymc_conjugate.gaussian import covariance

pytestmark = pytest.mark.usefixtures("disable_compilation")

RNG = np.random.default_rng(0)
N = 6
X, Y, VECTORS = RNG.normal(size=(N, 2)), RNG.normal(2, 3, N), RNG.normal(1, 2, (N, 2))
GROUP, COUNTS = np.array([0, 0, 1, 1, 1, 2]), np.array([3, 0, 5, 2, 9, 1])
COV = np.array([[2.0, 0.7], [0.7, 1.0]])
EFFECTS = np.array([28, 8, -3, 7, -1, 1, 18, 12.0])
ERRORS = np.array([15, 10, 16, 11, 9, 11, 10, 18.0])


def declare_binomial(k):
    p = pm.Beta("p", 2, 7, shape=3)[GROUP[k]]
    pm.Binomial("y", 10, pm.math.switch(X[k, 0] > 0, p, 1 - p), observed=COUNTS[k])


def declare_partly_fixed(k):
    p = pm.math.switch(GROUP[k] == 1, 0.3, pm.Beta("p", 2, 7))
    pm.NegativeBinomial("y", n=3, p=p, observed=COUNTS[k])


def declare_poisson(k):
    rate = pm.Gamma("rate", [1, 2, 3], 5)
    pm.Poisson("y", rate[GROUP[k]] * np.exp(X[k, 0]), observed=COUNTS[k])
    pm.Exponential("other", rate, observed=[0.5, 1, 2])


def declare_dominated(k):
    times = np.array([1e-3, 2e-3, 1e13, 4e-3, 1e-3, 5e-3])
    pm.Exponential("y", pm.Gamma("rate", 2, 1e-3), observed=times[k])


def declare_categorical(k):
    p = pm.Dirichlet("p", [[1, 2, 3], [0.5, 1, 1], [4, 1, 1]])
    pm.Categorical("y", p[GROUP[k]], observed=COUNTS[k] % 3)


def declare_multinomial(k):
    counts = np.column_stack([COUNTS, GROUP, COUNTS[::-1]])[k]
    pm.Multinomial("y", counts.sum(axis=1), pm.Dirichlet("p", [1, 2, 3])[::-1], observed=counts)


def declare_regression(k):
    mean = X[k] @ pm.Normal("b", [1, -1], 2) + pm.ZeroSumNormal("a", shape=3)[GROUP[k]]
    pm.Normal("y", mean + pm.Flat("c"), 1 + GROUP[k], observed=Y[k])


def declare_shifted(k):
    pm.Normal("y", pm.Normal("mu", 1e9, 5), 2, observed=1e9 + Y[k])


def declare_lognormal(k):
    tau = pm.Gamma("tau", 2, 3)
    pm.LogNormal("y", pm.Normal("mu", 0, tau=tau), tau=2 * tau, observed=np.exp(Y[k]))


def declare_grouped_variances(k):
    sd = pm.InverseGamma("v", 2, [1, 2, 3]) ** 0.5
    pm.Normal("y", (sd * pm.Normal("z", shape=3))[GROUP[k]], sd[GROUP[k]], observed=Y[k])


def declare_shared_precision(k):
    tau = pm.Gamma("tau", 2, 3)
    pm.Normal("other", pm.Normal("mu", 0, tau=tau), tau=tau, observed=Y)
    pm.Poisson("y", tau, observed=COUNTS[k])


def declare_vectors(k):
    pm.MvNormal("y", pm.Normal("mu", 0, 2, shape=(3, 2))[GROUP[k]], COV, observed=VECTORS[k])


def declare_scaled_vectors(k):
    v = pm.InverseGamma("v", 3, 2)
    pm.MvNormal("y", pm.Normal("mu", 0, v**0.5, shape=2), v * COV, observed=VECTORS[k])


def declare_diagonal_vectors(k):
    pm.MvNormal("y", pm.Normal("mu", 0, 2, shape=2), np.diag([2.0, 3]), observed=VECTORS[k])


def declare_elementwise_variances(k):
    v = pm.InverseGamma("v", 3, [2, 5])
    pm.MvNormal("y", pm.Normal("mu", 0, v**0.5), v * np.eye(2), observed=VECTORS[k])


def declare_named_dims(k):
    pm.modelcontext(None).add_coords({"row": range(len(k)), "group": list("abc")})
    group, y = (pmd.as_xtensor(x[k], dims=("row",)) for x in (GROUP, Y))
    pmd.Normal("y", pmd.Normal("a", 0, 2, dims="group").isel(group=group), 2, observed=y)


def declare_walks(k):
    sd = pm.InverseGamma("v", 3, 2) ** 0.5
    drift, start = pm.Normal("drift", 0, sd), pm.Normal.dist(0, 2 * sd)
    pm.GaussianRandomWalk("y", drift, sd, init_dist=start, observed=np.c_[VECTORS, Y][k])


def declare_zero_sums(k):
    centred = np.c_[VECTORS, -VECTORS.sum(axis=1)][k]
    pm.ZeroSumNormal("y", pm.InverseGamma("v", 3, 2) ** 0.5, observed=centred)


def declare_matrices(k):
    cov = pmc.InverseWishart("cov", nu=4, Psi=COV)
    mean = pm.MatrixNormal("mean", np.zeros((2, 2)), rowcov=np.eye(2), colcov=cov)
    data = np.stack([VECTORS, X], axis=1)[k]
    pm.MatrixNormal("y", mean, rowcov=COV, colcov=cov, observed=data)


def declare_wishart(k):
    pm.MvNormal("y", [1, 0], tau=pm.Wishart("tau", nu=4, V=COV), observed=VECTORS[k])


def declare_normal_wishart(k):
    cov = pmc.InverseWishart("cov", nu=4, Psi=COV)
    pm.MvNormal("y", pm.MvNormal("mu", [1, 0], 2 * cov), 3 * cov, observed=VECTORS[k])


MODELS = [
    *(
        declare_binomial,
        declare_partly_fixed,
        declare_poisson,
        declare_dominated,
        declare_categorical,
        declare_multinomial,
        declare_shifted,
        declare_lognormal,
    ),
    *(
        declare_grouped_variances,
        declare_shared_precision,
        declare_vectors,
        declare_scaled_vectors,
        declare_wishart,
        declare_normal_wishart,
    ),
    *(
        declare_diagonal_vectors,
        declare_elementwise_variances,
        declare_named_dims,
        declare_walks,
        declare_zero_sums,
        declare_matrices,
    ),
]


def build_model(declare, rows):
    with pm.Model() as model:
        declare(np.asarray(rows))
    return model


@pytest.mark.parametrize("declare", MODELS)
def test_exact_densities_equal_refits(declare, monkeypatch):
    def compute_evidence(rows):
        return pmc.log_evidence(build_model(declare, rows))

    all_rows, checked_rows = np.arange(N), [0, 2, 5]
    model, log_evidence = build_model(declare, all_rows), compute_evidence(all_rows)
    left_out = [log_evidence - compute_evidence(np.delete(all_rows, i)) for i in checked_rows]
    repeated = compute_evidence(np.append(all_rows, 2)) - log_evidence
    for pairs in (0, np.inf):
        monkeypatch.setattr(covariance, "count_entry_pairs", lambda *_, pairs=pairs: pairs)
        result = pmc.loo(model=model, var_name="y")
        np.testing.assert_allclose(result.elpd_i[checked_rows], left_out, atol=2e-6)
        assert (result.p_loo_i + result.elpd_i)[2] == pytest.approx(repeated, abs=2e-6)
        assert result.pareto_k is None


def compute_dense_loo(y, mean, cov):
    """Each element's density given the others."""
    precision = np.linalg.inv(cov)
    variance = 1 / np.diagonal(precision)
    return stats.norm(0, variance**0.5).logpdf(precision @ (y - mean) * variance)


def test_flat_and_zero_sum_priors_against_dense_algebra():
    cov = 4 * X @ X.T + (GROUP[:, None] == GROUP) - 1 / 3 + np.diag((1.0 + GROUP) ** 2) + 1e8
    result = pmc.loo(model=build_model(declare_regression, range(N)))
    np.testing.assert_allclose(result.elpd_i, compute_dense_loo(Y, X @ [1, -1], cov), atol=1e-5)


@settings(derandomize=True, max_examples=10, deadline=None)
@given(st.integers(0, 1000), st.floats(-3, 6), st.floats(-8, 8))
def test_regression_at_any_scale(seed, log_prior, log_unit):
    rng, prior, unit = np.random.default_rng(seed), np.exp(log_prior), np.exp(log_unit)
    design, y = rng.normal(size=(7, 3)), unit * rng.normal(size=7)
    with pm.Model():
        pm.Normal("y", design @ pm.Normal("b", 0, prior * unit, shape=3), unit, observed=y)
        result = pmc.loo()
    cov = unit**2 * (prior**2 * design @ design.T + np.eye(7))
    np.testing.assert_allclose(result.elpd_i, compute_dense_loo(y, 0, cov), atol=1e-7)


@pytest.fixture(scope="module")
def schools():
    """The model, draws of tau from a grid, and each school's density by refitting on that grid."""
    with pm.Model(coords={"school": list("abcdefgh")}) as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 10), dims="school")
        pm.Normal("y", theta, ERRORS, observed=EFFECTS, dims="school")
    grid = np.linspace(0.05, 49.95, 500)

    def compute_log_joint(k):
        covs = (25 + np.diag(tau**2 + ERRORS[k] ** 2) for tau in grid)
        fits = [stats.multivariate_normal(cov=cov).logpdf(EFFECTS[k]) for cov in covs]
        return fits + stats.halfnorm(0, 10).logpdf(grid)

    log_evidence, rng = compute_log_joint(np.arange(8)), np.random.default_rng(1)
    refits = [special.logsumexp(compute_log_joint(np.arange(8) != i)) for i in range(8)]
    tau = rng.choice(grid, (4, 1000), p=special.softmax(log_evidence)) + rng.uniform(
        -0.05, 0.05, (4, 1000)
    )
    return model, {"tau": tau}, special.logsumexp(log_evidence) - refits


@pytest.mark.filterwarnings("ignore:.*Pareto k")
@pytest.mark.parametrize("pairs", [0, np.inf])
def test_hierarchical_model_equals_refits(schools, pairs, monkeypatch):
    monkeypatch.setattr(covariance, "count_entry_pairs", lambda *_: pairs)
    model, draws, expected = schools
    size = 100 if pairs else 1000
    result = pmc.loo({"tau": draws["tau"][:, :size]}, model)
    # The log densities vary over the draws with an sd below 0.3.
    np.testing.assert_allclose(result.elpd_i, expected, atol=4 * 0.3 / np.sqrt(4 * size))
    assert list(result.elpd_i.school) == list("abcdefgh")


@pytest.mark.filterwarnings("ignore:.*Pareto k")
def test_arviz_compares_the_results(schools):
    model, draws, expected = schools
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 0, 5), ERRORS, observed=EFFECTS)
        pooled = pmc.loo()
    table = az.compare({"partial": pmc.loo(draws, model), "pooled": pooled}, round_to="none")
    assert table.loc["partial", "elpd"] == pytest.approx(expected.sum(), abs=0.05)
    dense = compute_dense_loo(EFFECTS, 0, 25 + np.diag(ERRORS**2))
    assert table.loc["pooled", "elpd"] == pytest.approx(dense.sum())
    assert "elpd_loo" in repr(pooled)


def test_with_nothing_to_integrate_it_is_arviz_loo():
    with pm.Model() as model:
        pm.StudentT("y", 4, mu=pm.Logistic("mu", 0, 5), sigma=3, observed=Y)
    mu = np.random.default_rng(2).normal(Y.mean(), 1.2, (4, 500))
    likelihood = stats.t(4, mu[..., None], 3).logpdf(Y)
    idata = az.from_dict({"posterior": {"mu": mu}, "log_likelihood": {"y": likelihood}})
    actual, expected = pmc.loo(idata, model), az.loo(idata)
    for name in ("elpd", "se", "p", "elpd_i", "pareto_k", "good_k", "n_samples"):
        np.testing.assert_allclose(actual[name], expected[name])


def test_a_sampled_label_selects_the_element():
    with pm.Model() as model:
        change = pm.DiscreteUniform("change", 0, N)
        rate = pm.Gamma("rate", 2, 1, shape=2)[(np.arange(N) >= change).astype(int)]
        pm.Poisson("y", rate, observed=COUNTS)

    def compute_evidence(change, included):
        parts = (
            COUNTS[included & side] for side in (np.arange(N) < change, np.arange(N) >= change)
        )
        return sum(
            special.gammaln(2 + k.sum())
            - (2 + k.sum()) * np.log(1 + len(k))
            - special.gammaln(k + 1).sum()
            for k in parts
        )

    log_evidence, *refits = np.array(
        [[compute_evidence(c, np.arange(N) != i) for c in range(N + 1)] for i in range(-1, N)]
    )
    result = pmc.loo(model=model)
    assert result.pareto_k is None
    expected = special.logsumexp(log_evidence) - special.logsumexp(refits, axis=1)
    np.testing.assert_allclose(result.elpd_i, expected, atol=1e-10)


@pytest.mark.filterwarnings("ignore:.*missing values")
@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("correlation", [0.0, 0.4])
def test_missing_entries_are_integrated_out(correlation, is_scaled):
    data, cov = np.c_[VECTORS, Y], np.diag([2.0, 1, 3]) + correlation
    data[0, 1] = data[2, :2] = data[3] = np.nan
    with pm.Model():
        v = pm.InverseGamma("v", 3, 3) if is_scaled else 1.0
        pm.MvNormal("y", pm.Normal("mu", 0, 2 * v**0.5, shape=3), v * cov, observed=data)
        result = pmc.loo()
    joint = np.kron(np.eye(N), cov) + np.kron(np.full((N, N), 4), np.eye(3))

    def compute_evidence(row):
        included = (~np.isnan(data) & (np.arange(N) != row)[:, None]).ravel()
        distribution = stats.multivariate_t(
            None, joint[included][:, included], 6 if is_scaled else np.inf
        )
        return distribution.logpdf(data.ravel()[included])

    # A row whose entries are all missing is not an observation.
    expected = [compute_evidence(-1) - compute_evidence(row) for row in (0, 1, 2, 4, 5)]
    np.testing.assert_allclose(result.elpd_i, expected, atol=1e-9)


@pytest.mark.filterwarnings("ignore:.*missing values")
def test_imputed_entries_are_never_counted_as_data():
    data = np.where(np.eye(N, 2), np.nan, VECTORS)
    with pm.Model(), pytest.raises(pmc.NotConjugateError, match="missing entries"):
        pm.MvStudentT("y", 4, mu=pm.Normal("mu", shape=2), scale=COV, observed=data)
        pmc.loo()
    with pm.Model(), pytest.raises(pmc.NotConjugateError, match="other data depend"):
        y = pm.MvNormal("y", pm.Normal("mu", shape=2), COV, observed=data)
        pm.Normal("z", y[:, 0], observed=Y)
        pmc.loo()


@pytest.mark.parametrize("label_index", [np.arange(N), GROUP], ids=["own label", "shared label"])
def test_a_mixture_equals_refits(label_index, monkeypatch):
    y, count = np.array([-3.1, -2.2, 2.5, 3.3, 2.9, -2.6]), len(set(label_index))
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", [3, 3]), shape=count)
        pm.Normal("y", pm.Normal("mu", [-3, 3], 0.5)[z[label_index]], 1, observed=y)

    def compute_evidence(included):
        return special.logsumexp(
            [
                special.betaln(3 + sum(z), 3 + count - sum(z))
                + stats.multivariate_normal(
                    6 * x - 3, np.eye(len(x)) + (x[:, None] == x) / 4
                ).logpdf(y[included])
                for z in itertools.product([0, 1], repeat=count)
                for x in [np.array(z)[label_index[included]]]
            ]
        )

    idata = pmc.sample(model=model, route="gibbs", chains=4, random_seed=0, progressbar=False)
    expected = [
        compute_evidence(np.arange(N)) - compute_evidence(np.arange(N) != i) for i in range(N)
    ]
    # The log densities vary over the draws with an sd below 0.5.
    np.testing.assert_allclose(pmc.loo(model=model).elpd_i, expected, atol=1e-9)
    monkeypatch.setattr(enumeration, "MAX_STATE_COUNT", 1)
    np.testing.assert_allclose(pmc.loo(idata, model).elpd_i, expected, atol=4 * 0.5 / 4000**0.5)


def test_labels_that_rule_an_observation_out():
    detections = np.array([[0, 0, 0], [0, 1, 0], [1, 1, 0]])
    with pm.Model():
        present = pm.Bernoulli("present", 0.6, shape=(3, 1))
        pm.Bernoulli("y", 0.3 * present, observed=detections)
        result = pmc.loo()
    detection_probability = 0.3 * 0.6 * 0.7**2 / (0.6 * 0.7**2 + 0.4)
    expected = [[1 - detection_probability] * 3, [0.7, detection_probability, 0.7], [0.3, 0.3, 0.7]]
    np.testing.assert_allclose(np.exp(result.elpd_i), expected)


def test_discrete_variables_that_are_not_summed_out_are_refused():
    with pm.Model(), pytest.raises(pmc.NotConjugateError, match="own element of `n`"):
        pm.Normal("y", pm.Poisson("n", 3, shape=N), 20, observed=Y)
        pmc.loo({"n": np.random.default_rng(4).poisson(3, (2, 500, N))})


def test_several_observed_variables_are_joined():
    model = build_model(declare_poisson, range(N))
    parts = [pmc.loo(model=model, var_name=name).elpd_i for name in ("other", "y")]
    np.testing.assert_array_equal(pmc.loo(model=model).elpd_i, np.concatenate(parts))


def test_a_block_without_a_formula_falls_back_on_draws(monkeypatch):
    model = build_model(declare_binomial, range(N))
    exact = pmc.loo(model=model)
    monkeypatch.setattr(FamilyBlock, "build_leave_one_out", Block.build_leave_one_out)
    with pytest.raises(pmc.NotConjugateError, match="Give draws"):
        pmc.loo(model=model)
    draws = pmc.exact_posterior(model).draw(5000, chains=2, random_seed=0)
    with pytest.warns(UserWarning, match="draws are used|Pareto k"):
        result = pmc.loo(draws, model)
    reliable = result.pareto_k.values < 0.5
    assert reliable.any()
    np.testing.assert_allclose(result.elpd_i[reliable], exact.elpd_i[reliable], atol=0.1)


def test_bad_input(schools):
    model, draws, _ = schools
    for arguments, options, error, message in [
        ((None, model), {}, ValueError, "draws of `tau`"),
        ((model,), {}, TypeError, "model=model"),
        ((draws, model), {"var_name": "theta"}, ValueError, "not an observed"),
        (({"tau": draws["tau"][:, :5]}, model), {}, ValueError, "needs 25 draws"),
        (({"tau": -draws["tau"]}, model), {}, ValueError, "outside its support"),
        ((None, pm.Model()), {}, ValueError, "no observations"),
    ]:
        with pytest.raises(error, match=message):
            pmc.loo(*arguments, **options)


def test_an_observation_that_alone_fixes_a_variable():
    with pm.Model(), pytest.raises(pmc.ImproperError, match="flat prior"):
        pm.Normal("y", pm.Flat("a", shape=3)[GROUP], 1, observed=Y)
        pmc.loo()
    with pm.Model(), pytest.raises(pmc.NotConjugateError, match="rounding error"):
        pm.Normal("y", pm.Normal("a", 0, 1e9, shape=3)[GROUP], 1, observed=Y)
        pmc.loo()


def test_one_draw_with_no_noise_does_not_make_a_flat_intercept_improper():
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(4, 6)), np.r_[1e-7, rng.uniform(0.5, 1, 39)]
    with pm.Model() as model:
        mean = pm.Flat("a") + X @ pm.Normal("b", shape=6)
        pm.Normal("y", mean, pm.HalfNormal("noise"), observed=[0.1, 1, -1, 2])
    with pytest.raises(pmc.NotConjugateError, match="rounding error"):
        pmc.loo({"noise": noise[None]}, model)


@pytest.mark.parametrize("width", [3, 40])
def test_crossed_effects_and_a_walk_equal_dense_algebra(width):
    """Large enough to be eliminated in several levels, and at 40 predictors to be diagonalised."""
    rng, rows = np.random.default_rng(0), 150
    X, y, time = rng.normal(size=(rows, width)), rng.normal(size=rows), np.arange(rows) // 2
    group = rng.integers(25, size=rows)
    with pm.Model() as model:
        scale = pm.HalfNormal("scale")
        walk = pm.Normal("steps", 0, 0.2, shape=75).cumsum()[time]
        effect = pm.Normal("effect", 0, np.linspace(0.5, 1, 25), shape=25)[group]
        pm.Normal("y", X @ pm.Normal("b", 0, scale, shape=width) + walk + effect, 1, observed=y)
    cov = 0.49 * X @ X.T + 0.04 * (np.minimum(time[:, None], time) + 1) + np.eye(rows)
    cov += (group[:, None] == group) * np.linspace(0.5, 1, 25)[group] ** 2
    result = pmc.loo({"scale": np.full((2, 20), 0.7)}, model)
    np.testing.assert_allclose(result.elpd_i, compute_dense_loo(y, 0, cov), atol=1e-8)
