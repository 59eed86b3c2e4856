"""Models as references. The draws come from NumPy, dense algebra and grids."""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from pymc.model.transform.optimization import freeze_model
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.blocks.base import Conditional
from pymc_conjugate.blocks.family import FamilyConditional

pytestmark = pytest.mark.usefixtures("disable_compilation")

SIZE = (4, 1000)
EFFECTS = np.array([28, 8, -3, 7, -1, 1, 18, 12.0])
STANDARD_ERRORS = np.array([15, 10, 16, 11, 9, 11, 10, 18.0])
SCHOOLS = list("abcdefgh")


def draw_from_grid(rng, logp, *axes):
    """Draw from a density on a regular grid, uniformly within each grid cell."""
    grids = np.meshgrid(*axes, indexing="ij")
    cells = rng.choice(grids[0].size, SIZE, p=special.softmax(logp(*grids)).ravel())
    steps = (axis[1] - axis[0] for axis in axes)
    return [
        x.flat[cells] + h * rng.uniform(-0.5, 0.5, SIZE) for x, h in zip(grids, steps, strict=True)
    ]


def draw_eight_schools(rng, min_tau=0.0, is_tau_lagged=False):
    def compute_mu_conditional(tau):
        weights = 1 / (tau[..., None] ** 2 + STANDARD_ERRORS**2)
        precision = 1 / 25 + weights.sum(axis=-1)
        return weights, precision, weights @ EFFECTS / precision

    def logp(tau):
        weights, precision, mean = compute_mu_conditional(tau)
        fit = np.log(weights).sum(axis=-1) - weights @ EFFECTS**2 + precision * mean**2
        return (fit - np.log(precision)) / 2 + stats.halfcauchy(0, 5).logpdf(tau)

    (tau,) = draw_from_grid(rng, logp, min_tau + np.arange(0.005, 100, 0.01))
    _, precision, mean = compute_mu_conditional(tau)
    mu = rng.normal(mean, precision**-0.5)
    prior = tau[..., None] ** -2
    variance = 1 / (prior + STANDARD_ERRORS**-2)
    theta = rng.normal(
        variance * (prior * mu[..., None] + EFFECTS / STANDARD_ERRORS**2), variance**0.5
    )
    return {"mu": mu, "tau": np.roll(tau, 1, axis=1) if is_tau_lagged else tau, "theta": theta}


@pytest.fixture(scope="module")
def schools():
    with pm.Model(coords={"school": SCHOOLS}) as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), dims="school")
        pm.Normal("y", theta, STANDARD_ERRORS, observed=EFFECTS)
    return model


def test_a_hierarchical_model_is_checked_in_full(schools):
    draws = draw_eight_schools(np.random.default_rng(0))
    report = pmc.validate(draws, schools)
    assert report.passed, report
    assert not report.unchecked
    assert report.detectable_shift < 0.11
    assert report.to_dataframe().loc[["tau", "theta[c] | rest"], "check"].tolist() == [
        "marginal",
        "conditional",
    ]
    labelled = xr.Dataset(
        {name: (("chain", "draw", "school")[: x.ndim], x) for name, x in draws.items()},
        {"school": SCHOOLS},
    )
    reordered = labelled.isel(school=slice(None, None, -1)).transpose("school", ...)
    assert pmc.validate(reordered, freeze_model(schools)).table.equals(report.table)
    renamed = pmc.validate(reordered.rename(school="site"), schools)
    assert renamed.table.equals(report.table)
    figure = report.plot()
    figure.canvas.draw()
    plt.close(figure)


def test_faults_in_a_hierarchical_model_are_named(schools):
    rng = np.random.default_rng(1)
    report = pmc.validate(draw_eight_schools(rng, min_tau=0.3), schools)
    assert (report.verdict, report.worst) == ("fail", "tau")
    assert "too high" in repr(report)

    table = pmc.validate(draw_eight_schools(rng, is_tau_lagged=True), schools).table
    assert table.loc[["tau", "theta[a] | rest"], "verdict"].tolist() == ["pass", "fail"]

    draws = draw_eight_schools(rng)
    draws["theta"][..., 3] += 0.15 * draws["tau"]
    report = pmc.validate(draws, schools)
    assert (report.verdict, report.worst) == ("fail", "theta[d] | rest")


@pytest.mark.parametrize(
    ("name", "index", "value", "phrase"),
    [
        ("tau", np.s_[0, 5], -1.0, "tau has draws outside"),
        ("tau", np.s_[0, 5], 1e4, "too far out"),
        ("tau", np.s_[2], 3.0, "tau has a frozen chain"),
        ("theta", np.s_[0, 5, 2], np.nan, "theta has NaN"),
        ("mu", np.s_[0, 5], np.inf, "mu has NaN or infinite"),
    ],
)
def test_defects_fail(schools, name, index, value, phrase):
    draws = draw_eight_schools(np.random.default_rng(2))
    draws[name][index] = value
    report = pmc.validate(draws, schools)
    assert report.verdict == "fail"
    assert phrase in repr(report)
    assert phrase in report._repr_html_()


def test_selection_renaming_and_bad_input(schools):
    draws = draw_eight_schools(np.random.default_rng(3))
    with schools:
        report = pmc.validate({"scale": draws["tau"]}, var_names="tau", names={"tau": "scale"})
    assert (report.passed, report.unchecked, report.worst) == (True, ("mu", "theta"), "scale")
    for invalid_draws, error, message in [
        ({"tau": draws["tau"]}, KeyError, "no variable 'mu'"),
        (draws | {"theta": draws["theta"][..., :7]}, ValueError, r"shape \(chain, draw, 8\)"),
        (draws | {"mu": draws["mu"][:2]}, ValueError, "same chains and draws"),
    ]:
        with pytest.raises(error, match=message):
            pmc.validate(invalid_draws, schools)
    with pytest.raises(TypeError, match="reference must be"):
        pmc.validate(draws, draws)


def test_three_correlated_hyperparameters_by_quadrature():
    x, y = np.array([2.0, 3, 3.5, 4, 5, 6]), np.array([1.0, 2.5, 1.5, 3, 3.5, 3])
    with pm.Model() as model:
        line = pm.Laplace("a", 0, 1) + pm.Normal("b", 0, 1) * x
        pm.Logistic("y", line, pm.Uniform("s", 0.3, 1), observed=y)

    def logp(a, b, s):
        fit = sum(stats.logistic.logpdf(v, a + b * u, s) for u, v in zip(x, y, strict=True))
        return fit - np.abs(a) - b**2 / 2

    rng, axes = np.random.default_rng(4), [(-7, 7, 200), (-1.5, 2.5, 200), (0.305, 0.995, 70)]
    draws = dict(
        zip("abs", draw_from_grid(rng, logp, *(np.linspace(*x) for x in axes)), strict=True)
    )
    report = pmc.validate(draws, model)
    assert report.passed, report
    assert not report.unchecked
    table = pmc.validate(draws | {"a": rng.permuted(draws["a"], axis=1)}, model).table
    assert table.loc[["a", "b", "a + b"], "verdict"].tolist() == ["pass", "pass", "fail"]


def test_draws_beyond_the_quadratures_nodes_in_a_heavy_tail():
    with pm.Model() as model:
        pm.Potential("nothing", 0 * pm.StudentT("t", 2, shape=2).sum())
    draws = np.random.default_rng(11).standard_t(2, (*SIZE, 2))
    # One run in sixteen has a draw this far out.
    draws[0, 0, 0] = stats.t(2).isf(4e-6)
    for seed in range(4):
        assert (report := pmc.validate({"t": draws}, model, random_seed=seed)).passed, report
    assert pmc.validate({"t": 1.15 * draws}, model).verdict == "fail"


def test_quadrature_of_a_simplex_with_a_potential():
    with pm.Model() as model:
        p = pm.Dirichlet("p", [1, 1, 1])
        pm.Potential("tilt", 3 * pm.math.log(p[0]))
    draws = np.random.default_rng(5).dirichlet([4, 1, 1], SIZE)
    report = pmc.validate({"p": draws}, model)
    assert report.passed, report
    exact = report.table.loc["p[0]", ["exact_mean", "exact_q5"]].astype(float)
    np.testing.assert_allclose(exact, [2 / 3, stats.beta(4, 2).ppf(0.05)], atol=3e-3)
    draws[0, 0] *= 0.9
    assert "outside its support" in repr(pmc.validate({"p": draws}, model))


def test_what_cannot_be_checked_is_listed(monkeypatch):
    counts, rng = np.array([0, 3, 8, 2]), np.random.default_rng(6)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 1 + pm.Poisson("shape", 1, shape=4), 2), observed=counts)
    shape = rng.integers(1, 3, (*SIZE, 4))
    draws = {"shape": shape, "rate": rng.gamma(1 + shape + counts, 1 / 3)}
    report = pmc.validate(draws, model)
    assert report.verdict == "inconclusive", report
    assert set(report.table["verdict"]) == {"pass"}
    assert "Not checked: the marginal of shape: `shape` (Poisson) has no finite" in repr(report)
    with pytest.raises(AssertionError, match="marginal of shape could not be checked"):
        pmc.testing.assert_posterior_matches(draws, model)
    assert pmc.validate(draws | {"rate": 1.1 * draws["rate"]}, model).verdict == "fail"
    monkeypatch.setattr(FamilyConditional, "whiten", Conditional.whiten)
    with pytest.raises(pmc.NotConjugateError, match="rate: there is no joint check"):
        pmc.validate(draws, model)


def test_var_names_narrows_the_claim_to_variables_with_checked_marginals():
    """`regime` is from its prior, so `rate` has a correct conditional and a wrong marginal."""
    rng = np.random.default_rng(12)
    with pm.Model() as model:
        rate = pm.Gamma("rate", 1 + 20 * pm.Poisson("regime", 0.5), 1)
        pm.Poisson("y", rate, observed=25)
        pm.Normal("forecast", rate, 1)
        pm.Binomial("k", 10, pm.Beta("p", 1, 1), observed=2)
    regime = rng.poisson(0.5, SIZE)
    rate = rng.gamma(26 + 20 * regime, 0.5)
    draws = {
        "regime": regime,
        "rate": rate,
        "forecast": rng.normal(rate),
        "p": rng.beta(3, 9, SIZE),
    }
    for var_names in (None, "rate", "forecast", ["p", "regime"]):
        report = pmc.validate(draws, model, var_names=var_names)
        assert report.verdict == "inconclusive", report
        assert "marginal of regime could not be checked" in repr(report)
    assert pmc.testing.assert_posterior_matches(draws, model, var_names="p").passed


def test_var_names_includes_the_variables_conditioned_on(schools):
    rng = np.random.default_rng(1)
    for min_tau, verdict in ((0.3, "fail"), (0.0, "pass")):
        draws = draw_eight_schools(rng, min_tau)
        assert pmc.validate(draws, schools, var_names="theta").verdict == verdict


def test_prior_draws_of_a_nonconjugate_vector_fail():
    rng = np.random.default_rng(13)
    with pm.Model() as model:
        log_rate = pm.Normal("log_rate", pm.Normal("mu"), 1, shape=5)
        pm.Poisson("y", pm.math.exp(log_rate), observed=np.full(5, 90))
    mu = rng.normal(size=SIZE)
    draws = {"mu": mu, "log_rate": rng.normal(mu[..., None], 1, (*SIZE, 5))}
    assert pmc.validate(draws, model).verdict == "fail"


@pytest.mark.parametrize(("max_states", "correct_verdict"), [(16, "pass"), (15, "inconclusive")])
def test_a_mixtures_labels(monkeypatch, max_states, correct_verdict):
    """Labels that are too many to enumerate are checked only given the rest."""
    monkeypatch.setattr("pymc_conjugate.collapsed.enumeration.MAX_STATE_COUNT", max_states)
    rng, y = np.random.default_rng(10), np.array([-1.5, -0.2, 0.4, 2.0])
    with pm.Model() as model:
        z = pm.Categorical("z", [0.3, 0.7], shape=4)
        pm.Normal("y", pm.Normal("mu", [-1, 1], 1)[z], 1, observed=y)
    states = np.array(list(np.ndindex(2, 2, 2, 2)))
    fits = [stats.multivariate_normal(2 * z - 1, np.eye(4) + (z[:, None] == z)) for z in states]
    for odds, verdict in ((7 / 3, correct_verdict), (1, "fail")):
        logs = [fit.logpdf(y) for fit in fits] + states.sum(axis=1) * np.log(odds)
        z = rng.choice(states, SIZE, p=special.softmax(logs))
        members = z[..., None] == [0, 1]
        precision = 1 + members.sum(axis=-2)
        mu = rng.normal((y @ members + [-1, 1]) / precision, precision**-0.5)
        report = pmc.validate({"z": z, "mu": mu}, model)
        assert report.verdict == verdict
    assert report.worst.startswith("z[")


def test_variables_with_no_observed_descendants():
    rng = np.random.default_rng(7)
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, 1)
        pm.Poisson("y", rate, observed=[3, 5])
        pm.Laplace("echo", pm.Poisson("next", rate), 1)
    rate = rng.gamma(10, 1 / 3, SIZE)
    count = rng.poisson(rate)
    draws = {"rate": rate, "next": count, "echo": rng.laplace(count)}
    report = pmc.validate(draws, pmc.exact_posterior(model))
    assert report.passed, report
    assert not report.unchecked
    assert pmc.validate(draws | {"rate": rng.permuted(rate, axis=1)}, model).verdict == "fail"
    assert "outside" in repr(pmc.validate(draws | {"next": count + 0.5}, model))


def test_a_prior_alone_is_checked_jointly():
    rng, cov = np.random.default_rng(9), np.array([[1, 0.5], [0.5, 1]])
    with pm.Model() as model:
        pm.MvNormal("x", np.zeros(2), pm.LogNormal("scale") * cov)
    scale = rng.lognormal(size=SIZE)
    for sampled, verdict in ((cov, "pass"), (np.eye(2), "fail")):
        x = np.sqrt(scale)[..., None] * rng.multivariate_normal([0, 0], sampled, SIZE)
        report = pmc.validate({"scale": scale, "x": x}, model)
        assert (report.verdict, report.unchecked) == (verdict, ())


def test_every_kind_of_block_in_one_model():
    rng = np.random.default_rng(8)
    group, y, vectors = np.arange(9) % 3, rng.normal(size=9), rng.normal(size=(9, 2))
    with pm.Model() as model:
        walk = pm.GaussianRandomWalk("walk", init_dist=pm.Normal.dist(), shape=9)
        pm.Normal("a", walk + pm.ZeroSumNormal("zero", shape=3)[group], 1, observed=y)
        sd = pm.InverseGamma("v", 3, [1, 2, 3]) ** 0.5
        pm.Normal("b", (sd * pm.Normal("z", shape=3))[group], sd[group], observed=y)
        tau = pm.Wishart("tau", nu=4, V=np.eye(2))
        pm.MvNormal("c", pm.MvNormal("mu", np.zeros(2), tau=tau), tau=tau, observed=vectors)
        pm.Categorical("d", pm.Dirichlet("p", np.ones((2, 3)))[group % 2], observed=group)
    exact = pmc.exact_posterior(model)
    draws = {name: x.values for name, x in exact.draw(1000, chains=4, random_seed=8).items()}
    report = pmc.validate(draws, exact)
    assert report.passed, report
    assert not report.unchecked
    for name in ("zero", "v", "tau"):
        wrong = pmc.validate(draws | {name: rng.permutation(draws[name], axis=1)}, exact)
        assert wrong.verdict == "fail"
        assert name in wrong.worst or "| rest" in wrong.worst
    draws["zero"][0, 0] += 0.01
    assert "zero has draws outside" in repr(pmc.validate(draws, exact))
