"""Pairs that users define, against quadrature of SciPy's densities."""

import pickle

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy
from numpy.testing import assert_allclose
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph.template import DistributionTemplate
from tests.support.custom_pairs import GammaPrior, MinimalWaldShape, WaldShape

pytestmark = pytest.mark.usefixtures("disable_compilation")

X = np.array([0.8, 1.9, 1.1, 3.2, 0.6, 1.4])
GROUP = np.array([0, 1, 0, 1, 1, 0])


class PowerShape(GammaPrior):
    prior = WaldShape.prior

    @staticmethod
    def statistic(xp, x):
        return {"alpha": 1, "beta": -xp.log(x)}

    @staticmethod
    def log_base(xp, x):
        return -xp.log(x)

    @staticmethod
    def likelihood(a):
        return pm.Beta.dist(a, 1)


class UnskewedMean(pmc.ExponentialFamily):
    """A real unknown, with hyperparameters that are not PyMC's."""

    @staticmethod
    def statistic(xp, x, sigma):
        return {"chi": x / sigma**2, "nu": sigma**-2}

    @staticmethod
    def log_base(xp, x, sigma):
        return -((x / sigma) ** 2) / 2 - xp.log(np.sqrt(2 * np.pi) * sigma)

    @staticmethod
    def log_normalizer(xp, chi, nu):
        return chi**2 / (2 * nu) - xp.log(nu) / 2

    @staticmethod
    def prior(chi, nu):
        return pm.Normal.dist(chi / nu, tau=nu)

    @staticmethod
    def likelihood(centre, sigma):
        return pm.SkewNormal.dist(0, centre, sigma)


@pytest.fixture
def register():
    pairs = []
    yield lambda pair: pairs.append(pmc.register_pair(pair))
    for pair in pairs:
        pmc.unregister_pair(pair)


def integrate_posterior(prior, likelihood):
    """The log evidence, and the posterior mean."""
    grid = np.linspace(*prior.ppf([1e-14, 1 - 1e-14]), 6001)
    joint = prior.pdf(grid) * likelihood(grid[:, None]).prod(axis=1)
    evidence, first_moment = scipy.integrate.simpson([joint, grid * joint], x=grid)
    return np.log(evidence), first_moment / evidence


def integrate_wald(x, mu=1.5, w=1.0, alpha=3, beta=2):
    return integrate_posterior(
        stats.gamma(alpha, scale=1 / beta),
        lambda lam: stats.invgauss.pdf(x, mu / (lam * w), scale=lam * w),
    )


@pytest.mark.parametrize("pair_type", [MinimalWaldShape, WaldShape])
def test_updating_merging_and_evidence(pair_type, tmp_path):
    prior, (evidence, mean) = pair_type(3, beta=2), integrate_wald(X)
    assert prior.log_marginal(X, 1.5) == pytest.approx(evidence)
    prior.update(X[:2], mu=1.5).save(tmp_path / "pair.json")
    for posterior in [
        prior.update(X[0], mu=1.5).update([], mu=1.5).update(X[1:], mu=1.5),
        prior.update(prior.statistics(X[:2], 1.5) + prior.statistics(X[2:], 1.5)),
        prior.update([*X, np.nan], mu=1.5, nan_policy="omit"),
        prior.update(np.tile(X, 2), mu=1.5, weights=np.full(12, 0.5)),
        pickle.loads(pickle.dumps(pmc.load(tmp_path / "pair.json"))).update(X[2:], mu=1.5),
    ]:
        assert posterior.alpha / posterior.beta == pytest.approx(mean)
    assert prior.path(X, mu=1.5).logp.sum() == pytest.approx(evidence)
    assert prior.predictive(mu=1.5).logp(X[0]) == pytest.approx(integrate_wald(X[:1])[0], abs=1e-6)
    grouped = [integrate_wald(X[i == GROUP])[0] for i in range(2)]
    assert_allclose(prior.log_marginal(X, mu=1.5, groups=GROUP), grouped, atol=1e-6)
    batch = pair_type([3, 4], 2).log_marginal(X[:, None].repeat(2, axis=1), mu=1.5)
    assert_allclose(batch, [evidence, integrate_wald(X, alpha=4)[0]])


@pytest.mark.parametrize("pair_type", [MinimalWaldShape, WaldShape])
def test_observe(pair_type):
    with pm.Model() as model:
        pair_type(pm.Flat("alpha"), 2).observe("y", X, mu=pm.Flat("mu"))
    logp, point = model.compile_logp(), {"alpha": 3.0, "mu": 1.5}
    assert logp(point) == pytest.approx(integrate_wald(X)[0])
    assert logp({"alpha": -0.5, "mu": 1.5}) == -np.inf
    derivative = (integrate_wald(X, mu=2.0001)[0] - integrate_wald(X, mu=1.9999)[0]) / 2e-4
    assert model.compile_dlogp()(point | {"mu": 2.0})[1] == pytest.approx(derivative, rel=1e-5)


def test_the_distributions_give_draws_and_summaries():
    pair, reference = PowerShape([3, 5], 2), stats.gamma([3, 5], scale=0.5)
    assert_allclose(pair.mean["a"], reference.mean())
    assert_allclose(
        [pair.logp(1.2), pair.logp(pt.constant(1.2)).eval()], [reference.logpdf(1.2)] * 2
    )
    with pm.Model():
        a, y = pair.to_pymc(), pair.observe("y", np.full((2, 2), 0.5))
    assert_allclose(pm.logp(a, 1.2).eval(), reference.logpdf(1.2))
    symbolic = pm.draw(y, 400, random_seed=1)[:, 0, 0]
    for draws in (pair.predictive().draw(400, random_seed=1)[:, 0], symbolic):
        assert stats.kstest(-np.log(draws), stats.lomax(3, scale=2).cdf).pvalue > 0.001
    with pytest.raises(TypeError, match="no prior"):
        MinimalWaldShape(3, 2).draw()


def test_a_registered_pair_is_solved_exactly(register):
    w = np.arange(1.0, 7.0)
    with pm.Model() as model:
        lam = pm.Gamma("lam", [3, 4, 5], 2)
        pm.Wald("y", 1.5, (lam[GROUP] * w)[:4], observed=X[:4])
        pm.Wald("z", 1.5, lam[GROUP[4:]] * w[4:], observed=X[4:])
        pm.Beta("shares", pm.Gamma("a", 3, 2), 1, observed=X / 4)
        pm.SkewNormal("levels", 0, pm.Normal("centre", -1, 2), 0.7, observed=-X)
    assert pmc.explain(model).collapsed == set()
    for pair in (WaldShape, PowerShape, UnskewedMean):
        register(pair)
    assert pmc.explain(model).reasons["lam"] == "the registered WaldShape"
    evidence, means = zip(
        *(integrate_wald(X[i == GROUP], w=w[i == GROUP], alpha=3 + i) for i in range(3)),
        integrate_posterior(stats.gamma(3, scale=0.5), lambda a: stats.beta.pdf(X / 4, a, 1)),
        integrate_posterior(stats.norm(-1, 2), lambda centre: stats.norm.pdf(-X, centre, 0.7)),
        strict=True,
    )
    exact = pmc.exact_posterior(model)
    assert_allclose(np.hstack(list(exact.mean.values())), means, rtol=1e-6)
    assert float(exact.log_evidence) == pytest.approx(sum(evidence))
    draws = pmc.sample(2000, chains=2, model=model, random_seed=1, progressbar=False).posterior
    for name in ("lam", "a", "centre"):
        error = draws[name].mean(["chain", "draw"]) - exact.mean[name]
        assert (abs(error) < 4 * exact.sd[name] / 4000**0.5).all()
    wins = np.bincount(draws["lam"].values.argmax(-1).ravel()) / 4000
    assert_allclose(exact.prob_best("lam", higher_is_better=True), wins, atol=0.035)


def test_a_registered_pair_with_an_unknown_parameter(register):
    register(WaldShape)
    with pm.Model() as model:
        pm.Wald("y", pm.Uniform("mu", 1, 3), pm.Gamma("lam", 3, 2), observed=X)
    collapsed = pmc.collapse(model)
    logp = collapsed.compile_logp(jacobian=False)({"mu_interval__": 0.0})
    assert logp == pytest.approx(integrate_wald(X, mu=2)[0] - np.log(2))
    grid = np.linspace(1, 3, 21)
    evidence, means = np.transpose([integrate_wald(X, mu) for mu in grid])
    total, *moments = scipy.integrate.simpson(np.exp(evidence) * [grid**0, grid, means], x=grid)
    idata = pmc.sample(2000, chains=2, model=model, random_seed=1, progressbar=False)
    for name, moment in zip(["mu", "lam"], moments, strict=True):
        draws = idata.posterior[name]
        assert abs(draws.mean() - moment / total) < 4 * draws.std() / 1500**0.5


@pytest.mark.parametrize(
    ("child", "reason"),
    [
        (lambda a: pm.Wald("y", 1.5, a + 1, observed=X), "through"),
        (lambda a: pm.Wald("y", 1.5, pt.minimum(a, 500), observed=X), "minimum"),
        (lambda a: pm.Wald("y", 1.5, a**2, observed=X), "power 1"),
        (lambda a: pm.Wald("y", a, a, observed=X), "power 0"),
        (lambda a: pm.Wald("y", 1.5, a, alpha=0.1, observed=X), "constant 0"),
        (lambda a: pm.Beta("y", a, 1 + 1e-9, observed=X / 4), "constant 1"),
        (lambda a: pm.Beta("y", a, pm.HalfNormal("b"), observed=X / 4), "constant 1"),
        (lambda a: pm.Beta("y", 2 * a, 1, observed=X / 4), "no other factor"),
        (lambda a: [pm.Wald("y", 1, a, observed=X), pm.Potential("p", -a)], "uses it too"),
        (lambda a: pm.Censored("y", pm.Wald.dist(1.5, a), None, 3.2, observed=X), "not conjugate"),
    ],
)
def test_non_conjugate_variants_are_rejected(register, child, reason):
    register(WaldShape), register(PowerShape)
    with pm.Model():
        child(pm.Gamma("a", 3, 2))
        with pytest.raises(pmc.NotConjugateError, match=reason):
            pmc.exact_posterior()


def test_a_real_unknown_is_not_assumed_positive(register):
    register(UnskewedMean)
    with pm.Model():
        pm.SkewNormal("y", 0, abs(pm.Normal("centre", 50, 1)), 1, observed=X / 4)
        with pytest.raises(pmc.NotConjugateError, match="abs"):
            pmc.exact_posterior()


@pytest.mark.parametrize(
    "overrides",
    [
        {"statistic": lambda xp, x: {"alpha": 0.5, "beta": -xp.log(x)}},
        {"log_base": lambda xp, x: 0},
        {"log_normalizer": lambda xp, alpha, beta: xp.gammaln(alpha) + alpha * xp.log(beta)},
        {"prior": lambda alpha, beta: pm.Gamma.dist(alpha, 1 / beta)},
    ],
)
def test_an_incorrect_definition_is_rejected(register, overrides):
    wrong = type("Wrong", (PowerShape,), overrides)
    with pytest.raises(ValueError, match="does not match"):
        wrong(3, 1).update(X / 4)
    register(wrong)
    with pm.Model():
        pm.Beta("y", pm.Gamma("a", 3, 1), 1, observed=X / 4)
        with pytest.raises(pmc.NotConjugateError, match="did not match PyMC"):
            pmc.exact_posterior()


def test_invalid_definitions_and_data():
    def make_subclass(**overrides):
        return type("Changed", (PowerShape,), overrides)

    shifted = make_subclass(likelihood=lambda a: pm.Beta.dist(a + 1, 1))
    custom = make_subclass(likelihood=lambda a: pm.LogitNormal.dist(a, 1))
    for call, message in [
        (lambda: pmc.register_pair(custom), "CustomDist"),
        (lambda: GammaPrior(1, 1), "must define statistic and log_base"),
        (lambda: pmc.register_pair(MinimalWaldShape), "needs prior"),
        (lambda: pmc.register_pair(shifted), "cannot be found in models"),
        (lambda: pmc.register_pair(make_subclass(log_base=lambda xp, x: np.sinc(x))), "from xp"),
        (lambda: make_subclass(statistic=lambda xp, x: x)(1, 1).update(0.5), "dict with the keys"),
        (lambda: make_subclass(log_normalizer=lambda xp, mean: mean), "other names"),
        (lambda: make_subclass(domains={"x": "big"}), "domains"),
        (lambda: PowerShape(-0.5, 1), "alpha must be positive"),
        (lambda: UnskewedMean(0, -1), "normaliser is finite"),
        (lambda: PowerShape(1, 1).update([0.5, 2]), "support"),
        (lambda: PowerShape(1, 1).update([0.5, 0]), "finite"),
        (lambda: MinimalWaldShape(1e17, 1e17).log_marginal(X, 1.5), "lost to rounding"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_template_rejects_an_untested_generator():
    template = DistributionTemplate(
        lambda rate: pm.Truncated.dist(pm.Exponential.dist(rate), 1, 2), ["rate"]
    )
    with pytest.raises(UnsupportedGraphError, match="not known to match its density"):
        template.draw(np.random.default_rng(0), {"rate": np.array(1.0)}, (3,))
