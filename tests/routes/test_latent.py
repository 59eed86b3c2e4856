"""The route for latent Gaussian models, against quadrature of SciPy's densities."""

import io

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate import progress
from pymc_conjugate.routes import latent
from pymc_conjugate.samplers import short_chains
from pymc_conjugate.samplers.diagnostics import compute_ess

pytestmark = pytest.mark.usefixtures("disable_compilation")

GROUP = np.array([0, 0, 0, 1, 1, 2])
X = np.array([-1.0, 0.3, 1.2, -0.4, 0.8, 0.1])
COUNTS = np.array([0, 2, 5, 0, 1, 3])
POSITIVE = np.array([0.4, 1.1, 2.5, 0.7, 1.3, 0.9])
OUTLIERS = np.array([-0.8, 0.1, 25.0, 0.2, 1.0, 0.4])
CUTS = np.array([-np.inf, -0.5, 1.0, np.inf])


def make_bernoulli_case(y, prior_scale=1.0):
    return (
        lambda eta: pm.Bernoulli("y", logit_p=eta, observed=y),
        lambda eta: special.log_expit(np.where(y, eta, -eta)),
        prior_scale,
    )


def make_poisson_case(y, prior_scale=1.0):
    return (
        lambda eta: pm.Poisson("y", POSITIVE * pt.exp(eta), observed=y),
        lambda eta: stats.poisson.logpmf(y, POSITIVE * np.exp(eta)),
        prior_scale,
    )


# A likelihood, its log density in SciPy, and the scale of the effects' half-normal prior.
CASES = {
    "poisson": make_poisson_case(COUNTS),
    "all_zero_counts": make_poisson_case(0 * COUNTS),
    "variance_near_zero": make_poisson_case(COUNTS, 1e-3),
    "separation": make_bernoulli_case(GROUP == 0, 2.0),
    "constant_response": make_bernoulli_case(np.ones(6, int)),
    "large_variance": make_bernoulli_case(np.array([1, 1, 1, 0, 1, 0]), 5.0),
    "ordinal": (
        lambda eta: pm.OrderedLogistic("y", eta, CUTS[1:3], observed=COUNTS % 3, compute_p=False),
        lambda eta: np.log(
            special.expit(CUTS[COUNTS % 3 + 1] - eta) - special.expit(CUTS[COUNTS % 3] - eta)
        ),
        1.0,
    ),
    "log_scale": (
        lambda eta: pm.Normal("y", 0, pt.exp(eta / 2), observed=POSITIVE),
        lambda eta: stats.norm.logpdf(POSITIVE, 0, np.exp(eta / 2)),
        1.0,
    ),
    "outlier": (
        lambda eta: pm.StudentT("y", nu=4, mu=eta, sigma=1, observed=OUTLIERS),
        lambda eta: stats.t.logpdf(OUTLIERS, 4, eta),
        0.5,
    ),
}


def build_model(declare_likelihood, prior_scale=1.0, is_centred=False):
    with pm.Model() as model:
        slope, scale = pm.Normal("slope"), pm.HalfNormal("scale", prior_scale)
        if is_centred:
            effect = pm.Normal("effect", 0, scale, shape=3)
        else:
            effect = pm.Deterministic("effect", scale * pm.Normal("z", shape=3))
        declare_likelihood(slope * X + effect[GROUP])
    return model


def sample(model, draws=500, **arguments):
    arguments = {"route": "latent", "random_seed": 1, "quiet": True} | arguments
    return pmc.sample(draws, model=model, **arguments)


def assert_mean(draws, expected):
    draws = np.asarray(draws)
    standard_error = draws.std() / np.sqrt(compute_ess(draws[..., None])[0])
    assert abs(draws.mean() - expected) < 4.5 * standard_error


@pytest.mark.parametrize("name", CASES)
def test_moments_match_quadrature(name):
    declare_likelihood, compute_logp, prior_scale = CASES[name]
    slope, z = np.linspace(-4.5, 4.5, 31), np.linspace(-5, 5, 101)
    scale = prior_scale * (np.arange(30) + 0.5) * 0.15
    effect = scale[:, None] * z
    with np.errstate(divide="ignore"):
        rows = compute_logp(slope[:, None, None, None] * X + effect[..., None])
    groups = [np.exp(rows[..., g == GROUP].sum(axis=-1)) * stats.norm.pdf(z) for g in range(3)]
    prior = stats.norm.pdf(slope)[:, None] * stats.norm.pdf(scale / prior_scale)
    weights = (prior * groups[1].sum(axis=-1) * groups[2].sum(axis=-1))[..., None] * groups[0]
    weights /= weights.sum()
    model = build_model(declare_likelihood, prior_scale, is_centred=name != "poisson")
    posterior = sample(model)["posterior"]
    for draws, values in [
        (posterior["slope"], slope[:, None, None]),
        (posterior["scale"], scale[:, None]),
        (posterior["effect"][..., 0], effect),
    ]:
        for power in 1, 2:
            assert_mean(draws**power, np.sum(weights * values**power))


def test_likelihood_parameter_and_shared_effect_match_quadrature():
    with pm.Model() as model:
        level, alpha = pm.Normal("level"), pm.LogNormal("alpha", 0, 0.7)
        pm.NegativeBinomial("y", mu=pt.exp(level), alpha=alpha, observed=np.tile(COUNTS, 3))
        pm.Bernoulli("flag", logit_p=level * X, observed=COUNTS > 1)
        pm.Normal("reading", level, 2, observed=X)
    level, log_alpha = np.linspace(-3, 4, 141)[:, None, None], np.linspace(-4, 4, 81)[:, None]
    alpha = np.exp(log_alpha)
    rows = 3 * stats.nbinom.logpmf(COUNTS, alpha, alpha / (alpha + np.exp(level)))
    rows += stats.bernoulli.logpmf(COUNTS > 1, special.expit(level * X))
    rows += stats.norm.logpdf(X, level, 2)
    prior = stats.norm.logpdf(level) + stats.norm.logpdf(log_alpha, 0, 0.7)
    weights = special.softmax(prior + rows.sum(axis=-1, keepdims=True))
    posterior = sample(model)["posterior"]
    for power in 1, 2:
        assert_mean(posterior["level"] ** power, np.sum(weights * level**power))
        assert_mean(np.log(posterior["alpha"]) ** power, np.sum(weights * log_alpha**power))


@pytest.mark.parametrize(
    ("declare_likelihood", "compute_logp"),
    [
        (
            lambda eta: pm.Binomial("y", 6, pm.math.invprobit(eta), observed=COUNTS),
            lambda eta: stats.binom.logpmf(COUNTS, 6, special.ndtr(eta)),
        ),
        (
            lambda eta: pm.Gamma("y", 3, 3 / pt.exp(eta), observed=POSITIVE),
            lambda eta: stats.gamma.logpdf(POSITIVE, 3, scale=np.exp(eta) / 3),
        ),
        (
            lambda eta: pm.Beta("y", mu=pt.sigmoid(eta), nu=5, observed=POSITIVE / 3),
            lambda eta: stats.beta.logpdf(POSITIVE / 3, *(5 * special.expit([eta, -eta]))),
        ),
        (
            lambda eta: pm.ZeroInflatedPoisson("y", 0.9, pt.exp(eta), observed=COUNTS),
            lambda eta: np.log(0.9 * stats.poisson.pmf(COUNTS, np.exp(eta)) + 0.1 * (COUNTS == 0)),
        ),
        (
            lambda eta: pm.Censored("y", pm.Normal.dist(eta), 0, None, observed=COUNTS / 2),
            lambda eta: np.where(
                COUNTS, stats.norm.logpdf(COUNTS / 2, eta), special.log_ndtr(-eta)
            ),
        ),
    ],
    ids=["probit", "gamma", "beta", "zero_inflated", "censored"],
)
def test_lp_matches_scipy(declare_likelihood, compute_logp):
    idata = sample(build_model(declare_likelihood, 0.5), 5)
    slope, scale, z = (idata["posterior"][name].values for name in ("slope", "scale", "z"))
    eta = slope[..., None] * X + scale[..., None] * z[..., GROUP]
    expected = compute_logp(eta).sum(axis=-1) + stats.norm.logpdf(z).sum(axis=-1)
    expected += stats.norm.logpdf(slope) + stats.halfnorm.logpdf(scale, 0, 0.5) + np.log(scale)
    np.testing.assert_allclose(idata["sample_stats"]["lp"], expected, atol=1e-6)


def build_two_mode_model():
    with pm.Model() as model:
        location = pm.Normal("location", 1, 10)
        pm.StudentT("y", nu=2, mu=location, sigma=0.3, observed=[-5, -5.1, 5, 5.1])
    return model


def build_sign_symmetric_model():
    with pm.Model() as model:
        effect = pm.Normal("scale", 0.1, 2) * pm.Normal("z", shape=6)
        pm.Poisson("y", pt.exp(2 + effect), observed=[1, 40, 3, 90, 8, 0])
    return model


def build_outlying_group_model():
    """By quadrature, the first effect is near 12 with probability 0.996, and else near 1."""
    rng, group = np.random.default_rng(1), np.repeat(np.arange(60), 3)
    y = rng.normal(size=60)[group] + 0.2 * rng.standard_t(4, 180) + 12 * (group == 0)
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mean", 0, 5), pm.HalfNormal("scale", 2), shape=60)
        pm.StudentT("y", nu=4, mu=effect[group], sigma=pm.HalfNormal("noise"), observed=y)
    return model


def build_all_zero_group_model():
    """By quadrature, a low rate explains the first group's zeros with probability 0.24."""
    rng, group = np.random.default_rng(1), np.repeat(np.arange(40), 20)
    y = rng.poisson(np.exp(4 + 0.3 * rng.normal(size=40))[group]) * (rng.random(800) < 0.8)
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mean", 4, 2), pm.HalfNormal("scale"), shape=40)
        pm.ZeroInflatedPoisson("y", psi=0.9, mu=pt.exp(effect[group]), observed=y * (group > 0))
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (build_outlying_group_model, "several modes"),
        (build_all_zero_group_model, "several modes"),
        (build_two_mode_model, "several modes"),
        (build_sign_symmetric_model, "several modes"),
        (
            lambda: build_model(lambda x: pm.Poisson("y", 1.5 + x, observed=COUNTS)),
            "zero or undefined",
        ),
        (
            lambda: build_model(lambda x: pm.Poisson("y", pt.exp(x).cumsum(), observed=COUNTS)),
            "each row separately",
        ),
        (
            lambda: build_model(lambda x: pm.Poisson("y", pt.special.softmax(x), observed=COUNTS)),
            "several elements",
        ),
    ],
)
def test_unsuitable_model_is_refused(build, reason):
    with pytest.raises(ValueError, match=reason):
        pmc.explain(build(), route="latent")


def test_dispersion_beside_an_effect_per_row_is_refused():
    y = np.append(np.random.default_rng(0).poisson(5, 59), 90)
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mean"), pm.HalfNormal("scale"), shape=60)
        pm.NegativeBinomial("y", pt.exp(effect), pm.Exponential("alpha", 0.1), observed=y)
    assert "confounded with `alpha`" in get_refusal(model)


def get_refusal(model):
    plan = pmc.explain(model)
    assert plan.route != "latent"
    return next(x.reason for x in plan.rejections if x.route == "latent")


def test_large_scale_tail_under_binary_data_is_refused():
    """By quadrature, 2% of the scale's mass is above 30, where the chains put 0.2%."""
    rng, group = np.random.default_rng(17), np.repeat(np.arange(14), 3)
    y = rng.binomial(1, special.expit(4 * rng.normal(size=14)[group]))
    with pm.Model() as model:
        effect = pm.HalfCauchy("scale", 2.5) * pm.Normal("z", shape=14)
        pm.Bernoulli("y", logit_p=effect[group], observed=y)
    assert "too narrow at large prior scales" in get_refusal(model)


def test_unidentified_scale_is_refused_before_sampling():
    """With one binary row per effect and no intercept, the scale's posterior is its prior."""
    y = np.random.default_rng(0).integers(2, size=200)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.HalfNormal("scale", 5) * pm.Normal("z", shape=200), observed=y)
    assert "too narrow at large prior scales" in get_refusal(model)


def declare_counts_in_groups():
    """Declare an independent part, which makes a model too large for the independence route."""
    rng, group = np.random.default_rng(2), np.arange(120) % 40
    effect = pm.Normal("effect", pm.Normal("mean"), pm.HalfNormal("scale"), shape=40)
    counts = rng.poisson(np.exp(2 + 0.7 * rng.normal(size=40)[group]))
    pm.Poisson("counts", pt.exp(effect[group]), observed=counts)


@pytest.mark.parametrize("degrees_of_freedom", [1, 3])
def test_separated_coefficient_with_a_heavy_tailed_prior_is_refused(degrees_of_freedom):
    """The likelihood tends to 1, so the posterior has the polynomial tail of the prior."""
    is_treated = np.arange(20) % 4 == 0
    with pm.Model() as model:
        declare_counts_in_groups()
        contrast = pm.StudentT("contrast", degrees_of_freedom, mu=0, sigma=2.5)
        predictor = pm.Normal("level", 0, 2) + contrast * is_treated
        pm.Bernoulli("y", logit_p=predictor, observed=np.arange(20) % 2 == 0)
    assert "heavier tail than the proposal" in get_refusal(model)


def test_scale_of_a_separated_coefficient_in_few_rows_is_refused():
    """The scale affects under a tenth of the rows, and has the tail of its prior."""
    is_treated = np.arange(20) % 4 == 0
    with pm.Model() as model:
        declare_counts_in_groups()
        contrast = pm.Normal("contrast", 0, pm.HalfCauchy("contrast_scale", 1))
        predictor = pm.Normal("level", 0, 2) + contrast * is_treated
        pm.Bernoulli("y", logit_p=predictor, observed=np.arange(20) % 2 == 0)
    assert "too narrow at large prior scales" in get_refusal(model)


def test_dispersion_with_few_rows_is_refused_under_the_joint_update():
    """The chains would put no draws in the outer 0.5% of the posterior of `level`."""
    with pm.Model() as model:
        walk = pm.GaussianRandomWalk("walk", 0, 0.2, init_dist=pm.Normal.dist(), shape=120)
        pm.Poisson("counts", pt.exp(walk), observed=np.tile(COUNTS, 20))
        shape, level = pm.HalfCauchy("shape", 5), pm.Normal("level", 0, 10)
        pm.Gamma("y", shape, shape / pt.exp(level), observed=[1.0, 1.3, 0.9])
    assert "too narrow at large dispersions" in get_refusal(model)


@pytest.mark.parametrize("is_binary", [False, True])
def test_apex_of_a_cone_under_vague_priors_matches_quadrature(is_binary):
    """Separated data and all-zero counts each restrict two coefficients to a cone."""
    x = np.linspace(-1, 1, 20)
    with pm.Model() as model:
        predictor = pm.Normal("level", 0, 100) + pm.Normal("slope", 0, 100) * x
        if is_binary:
            pm.Bernoulli("y", logit_p=predictor, observed=x > 0.2)
            declare_counts_in_groups()
        else:
            pm.Poisson("y", pt.exp(predictor), observed=np.zeros(20))
    level, slope = np.meshgrid(np.arange(-399.5, 20), np.arange(-399.0, 400, 2))
    eta = level[..., None] + slope[..., None] * x
    rows = (
        special.log_expit(np.where(x > 0.2, eta, -eta)) if is_binary else -np.exp(eta.clip(max=9))
    )
    weights = special.softmax(rows.sum(axis=-1) - (level**2 + slope**2) / 2e4)
    threshold = -5 if is_binary else -20
    draws = sample(model, 1000)["posterior"]["level"].values
    expected = weights[level > threshold].sum()
    assert np.mean(draws > threshold) == pytest.approx(
        expected, abs=4 * np.sqrt(3 * expected / 4000)
    )


def test_flat_priors_match_the_conjugate_posterior():
    """Under a flat prior on its logarithm, a Poisson rate has a Gamma posterior."""
    counts = np.array([3, 1, 4, 2, 6, 3_000_000])
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Flat("level", shape=3)[GROUP]), observed=counts)
    draws = sample(model)["posterior"]["level"]
    for index, total in enumerate(np.bincount(GROUP, counts)):
        expected = stats.loggamma(total, -np.log(np.sum(index == GROUP)))
        assert_mean(draws[..., index], expected.mean())
        assert_mean((draws[..., index] - expected.mean()) ** 2, expected.var())


@pytest.mark.parametrize(
    "declare_likelihood",
    [
        lambda eta: pm.Poisson("y", pt.exp(eta), observed=COUNTS * (GROUP != 1)),
        lambda eta: pm.Bernoulli("y", logit_p=eta, observed=[0, 1, 0, 1, 1, 1]),
        lambda eta: pm.Bernoulli("y", pm.math.invprobit(eta), observed=[0, 1, 0, 1, 1, 1]),
    ],
    ids=["poisson", "logit", "probit"],
)
def test_separation_under_a_flat_prior_is_refused(declare_likelihood):
    with pm.Model() as model:
        declare_likelihood(pm.Flat("level") + pm.Flat("contrast") * (GROUP > 0) * (GROUP != 2))
    with pytest.raises(ValueError, match=r"may be improper|zero or undefined"):
        pmc.explain(model, route="latent")


def test_potentials_match_the_conjugate_posterior():
    """The Potentials are a censored exponential likelihood, and a Gamma prior in the logarithm."""
    times = np.linspace(0.01, 0.1, 50)
    with pm.Model() as model:
        log_rate = pm.Flat("log_rate")
        pm.Exponential("y", pt.exp(log_rate), observed=POSITIVE)
        pm.Potential("censored", (-times * pt.exp(log_rate)).sum())
        pm.Potential("prior", 2 * log_rate - pt.exp(log_rate))
    expected = stats.loggamma(6 + 2, -np.log(POSITIVE.sum() + times.sum() + 1))
    draws = sample(model)["posterior"]["log_rate"]
    for power in 1, 2:
        assert_mean(draws**power, expected.moment(power))


def test_gaussian_process_with_one_count_per_input_is_accepted():
    inputs = np.linspace(0, 10, 30)
    y = np.random.default_rng(0).poisson(np.exp(1 + np.sin(inputs)))
    with pm.Model() as model:
        kernel = pm.LogNormal("variance", 0, 0.3) * pm.gp.cov.Matern52(1, pm.Gamma("length", 9, 6))
        field = pm.gp.Latent(cov_func=kernel).prior("field", inputs[:, None])
        pm.Poisson("y", pt.exp(field), observed=y)
    assert pmc.explain(model).route == "latent"


def test_explain_describes_the_route():
    text = " ".join(str(pmc.explain(build_model(CASES["poisson"][0]), route="latent")).split())
    assert "Route: latent (Metropolis-corrected proposals from a Gaussian approximation" in text
    assert "z 3 sampled latent Gaussian, in the linear predictor of `y`" in text
    assert "scale 1 sampled a hyperparameter" in text


@pytest.mark.parametrize("delay", [0.0, np.inf])
def test_progress_bar_appears_after_a_delay(delay, monkeypatch):
    monkeypatch.setattr("pymc.progress_bar.rich_progress.stderr", output := io.StringIO())
    monkeypatch.setattr(progress, "_DELAY", delay)
    sample(build_model(CASES["poisson"][0]), 20, quiet=False, compute_convergence_checks=False)
    for stage in "Gaussian approximation", "Pilot run", "Warm-up", "Sampling":
        assert (stage in output.getvalue()) == (delay == 0)


def test_mixed_model_takes_the_route_by_default():
    rng = np.random.default_rng(0)
    group = np.arange(200) % 40
    y = rng.poisson(np.exp(1 + 0.5 * rng.normal(size=40)[group]))
    with pm.Model(coords={"group": np.arange(40)}) as model:
        effect = pm.Normal("effect", pm.Normal("mean"), pm.HalfNormal("scale"), dims="group")
        pm.Poisson("y", pt.exp(effect)[pm.Data("index", group)], observed=y)
        pm.Normal("new", effect[0])
    assert pmc.explain(model).reasons["effect"].startswith("latent Gaussian")
    options = {"tune": 7, "discard_tuned_samples": False, "initvals": {"scale": 3.0}}
    idata = sample(model, 33, route=None, chains=3, **options)
    assert idata["posterior"].attrs["conjugate_route"] == "latent"
    assert dict(idata["posterior"]["effect"].sizes) == {"chain": 3, "draw": 33, "group": 40}
    assert idata["warmup_posterior"]["new"].shape == (3, 7)


def test_single_chain_still_compares_four_starts(monkeypatch):
    shapes, has_converged = [], short_chains._has_converged
    monkeypatch.setattr(
        short_chains, "_has_converged", lambda x: shapes.append(x.shape) or has_converged(x)
    )
    posterior = sample(build_model(CASES["poisson"][0]), 100, chains=1)["posterior"]
    assert posterior["scale"].shape == (1, 100)
    assert shapes[0][1] == 4


def test_interrupt_keeps_the_completed_draws(monkeypatch):
    run_short_chains = latent.run_short_chains

    def run_until_interrupt(target, tuning, layout, rng, record, *arguments):
        def record_or_interrupt(chains, index, sweep):
            if index == 3:
                raise KeyboardInterrupt
            record(chains, index, sweep)

        return run_short_chains(target, tuning, layout, rng, record_or_interrupt, *arguments)

    monkeypatch.setattr(latent, "run_short_chains", run_until_interrupt)
    posterior = sample(build_model(CASES["poisson"][0]), 1000)["posterior"]
    assert 0 < posterior.sizes["draw"] < 1000
    assert np.all(np.abs(posterior["z"]) < 6) and np.all(posterior["z"] != 0)
