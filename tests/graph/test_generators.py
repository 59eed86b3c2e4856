"""Each generator that draws variables without observed descendants, against its log density."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.distributions import Wishart
from pymc_conjugate.distributions.population import ShiftedBetaBinomial
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import compute_initial_point, compute_total_log_density
from pymc_conjugate.graph.forward import TESTED_GENERATORS, draw_forward
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace

pytestmark = pytest.mark.usefixtures("disable_compilation")

DRAW_COUNT = 4000
COV = np.array([[2.0, 0.9], [0.9, 0.7]])
OTHER_COV = np.array([[0.5, -0.3], [-0.3, 3.0]])
ADJACENCY = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
DISTRIBUTIONS = [
    lambda: pm.Normal("x", 1, 3),
    lambda: pm.HalfNormal("x", 3),
    lambda: pm.LogNormal("x", 1, 0.4),
    lambda: pm.StudentT("x", 4, mu=1, sigma=3),
    lambda: pm.Uniform("x", -1, 3),
    lambda: pm.Triangular("x", lower=-1, c=0, upper=4),
    lambda: pm.Gamma("x", 3, 5),
    lambda: pm.InverseGamma("x", 3, 5),
    lambda: pm.Exponential("x", 3),
    lambda: pm.Pareto("x", 3, 2),
    lambda: pm.Gumbel("x", 1, 3),
    lambda: pm.Cauchy("x", 1, 3),
    lambda: pm.Laplace("x", 1, 3),
    lambda: pm.Logistic("x", 1, 3),
    lambda: pm.VonMises("x", 0.5, 9, default_transform=None),
    lambda: pm.Beta("x", 2, 5),
    lambda: pm.TruncatedNormal("x", 1, 2, lower=0, upper=6),
    lambda: pm.TruncatedNormal("x", 1, 2, lower=30),
    lambda: pm.Wald("x", mu=2, lam=5),
    lambda: pm.SkewNormal("x", mu=1, sigma=3, alpha=-4),
    lambda: pm.SkewStudentT("x", a=2, b=5, mu=1, sigma=3),
    lambda: pm.Rice("x", nu=4, sigma=2),
    lambda: pm.Moyal("x", 1, 3),
    lambda: pm.Kumaraswamy("x", 2, 5),
    lambda: pm.AsymmetricLaplace("x", kappa=2, mu=1, b=3),
    lambda: pm.HalfCauchy("x", 3),
    lambda: pm.HalfStudentT("x", nu=4, sigma=3),
    lambda: pm.Weibull("x", 2, 5),
    lambda: pm.ExGaussian("x", mu=1, sigma=2, nu=5),
    lambda: pm.MvNormal("x", [1, -1], COV),
    lambda: pm.MvStudentT("x", nu=4, mu=[1, -1], scale=COV),
    lambda: pm.MatrixNormal("x", np.eye(2), rowcov=COV, colcov=OTHER_COV),
    lambda: pm.KroneckerNormal("x", np.arange(4.0), covs=[COV, OTHER_COV], sigma=0.6),
    lambda: pm.Dirichlet("x", [2, 3, 7]),
    lambda: pm.StickBreakingWeights("x", alpha=3, K=2),
    lambda: pm.ZeroSumNormal("x", 3, shape=3),
    lambda: pm.Wishart("x", nu=5, V=COV),
    lambda: Wishart("x", 4.5, COV),
    lambda: pmc.InverseWishart("x", 4.5, COV),
    lambda: pm.NormalMixture("x", [0.3, 0.7], [-1, 1], [2, 0.7]),
    lambda: pm.GaussianRandomWalk("x", 1, 3, init_dist=pm.Normal.dist(2, 0.5), steps=2),
    lambda: pm.MvGaussianRandomWalk(
        "x", [1, 0], cov=COV, init_dist=pm.MvNormal.dist([0, 2], OTHER_COV), steps=1
    ),
    lambda: pm.Bernoulli("x", 0.3),
    lambda: pm.Binomial("x", 7, 0.3),
    lambda: pm.BetaBinomial("x", alpha=2, beta=5, n=7),
    lambda: pm.Poisson("x", 3),
    lambda: pm.NegativeBinomial("x", mu=3, alpha=2),
    lambda: pm.Geometric("x", 0.3),
    lambda: pm.HyperGeometric("x", N=20, k=7, n=9),
    lambda: pm.Categorical("x", [0.2, 0.5, 0.3]),
    lambda: pm.DiscreteUniform("x", -2, 3),
    lambda: pm.DiscreteWeibull("x", 0.8, 1.5),
    lambda: pm.Multinomial("x", 3, [0.2, 0.5, 0.3]),
    lambda: pm.DirichletMultinomial("x", 3, [2, 3, 7]),
    lambda: pm.ZeroInflatedPoisson("x", 0.7, 3),
    lambda: pm.Censored("x", pm.Poisson.dist(3), lower=2, upper=5),
    lambda: pm.DiracDelta("x", 3),
    lambda: ShiftedBetaBinomial("x", 2, 5, 7, 3),
]


def compute_discrepancy(declare):
    """The largest z-score of statistics whose mean is 0 if the draws follow the log density."""
    with pm.Model() as model:
        declare()
    graph, rv = ModelGraph(model), model["x"]
    draws = draw_forward(EvaluationContext(graph, {}), rv, np.random.default_rng(0), DRAW_COUNT)
    if "int" in rv.dtype:
        values, counts = np.unique(draws, axis=0, return_counts=True)
        mass = np.exp(compute_total_log_density(EvaluationContext(graph, {rv: values}), [rv]))
        assert mass.sum() == pytest.approx(1, abs=0.005)
        p_values = [
            stats.binomtest(k, DRAW_COUNT, p).pvalue for k, p in zip(counts, mass, strict=True)
        ]
        return stats.norm.isf(min(p_values) / 2)

    # Stein's identity: E[f(u) * score(u) + grad f(u)] = 0, here for f = 1 and f = tanh.
    space = UnconstrainedSpace(graph, [rv], compute_initial_point(graph, [rv]))
    vectors = space.unconstrain(EvaluationContext(graph, {rv: draws}))

    def compute_logp(vectors):
        point, log_jacobian = space.constrain(vectors)
        return compute_total_log_density(point, [rv]) + log_jacobian

    identity, scale = np.eye(space.dimension), stats.iqr(vectors, axis=0)
    differences = [compute_logp(vectors + h) - compute_logp(vectors - h) for h in 1e-5 * identity]
    score = np.column_stack(differences) / 2e-5
    bounded = np.tanh((vectors - np.median(vectors, axis=0)) / scale)
    products = bounded[:, None] * score[..., None] + identity * ((1 - bounded**2) / scale)[:, None]
    statistics = np.column_stack([score, products.reshape(DRAW_COUNT, -1)])
    return np.max(np.abs(statistics.mean(axis=0)) / stats.sem(statistics))


@pytest.fixture(scope="module")
def declarations_by_type():
    declarations = {}
    for declare in DISTRIBUTIONS:
        with pm.Model() as model:
            declare()
        declarations.setdefault(type(model["x"].owner.op), []).append(declare)
    return declarations


@pytest.mark.parametrize(
    "op_type", sorted(TESTED_GENERATORS, key=str), ids=lambda op_type: op_type.__name__
)
def test_generator_matches_density(op_type, declarations_by_type):
    for declare in declarations_by_type[op_type]:
        assert compute_discrepancy(declare) < 4.5


def test_discrepancy_detects_wrong_generator(monkeypatch):
    op_type = type(pm.Gumbel.dist(0, 1).owner.op)
    monkeypatch.setattr(
        op_type, "rng_fn", lambda _, rng, mu, beta, size: rng.gumbel(mu, 1.15 * beta, size)
    )
    assert compute_discrepancy(lambda: pm.Gumbel("x", 1, 3)) > 4.5


@pytest.mark.parametrize(
    "declare",
    [
        lambda: pm.Truncated("x", pm.Exponential.dist(1), lower=50),
        lambda: pm.Mixture(
            "x", [0.5, 0.5], [pm.Truncated.dist(pm.Exponential.dist(1), lower=50), pm.Normal.dist()]
        ),
        lambda: pm.LKJCholeskyCov("x", n=2, eta=2, sd_dist=pm.Normal.dist(), compute_corr=False),
    ],
    ids=["Truncated", "component", "signed sd_dist"],
)
@pytest.mark.filterwarnings("ignore:.*transform")
def test_untested_generator_is_not_used(declare):
    with pm.Model():
        declare()
        assert pmc.explain().sampled == {"x"}


def test_car_is_drawn_from_its_density_and_not_from_its_generator():
    with pm.Model():
        pm.CAR("x", np.zeros(3), ADJACENCY, 0.5, 9.0)
        draws = pmc.sample(chains=4, random_seed=1, quiet=True).posterior["x"].values
    variances = np.diag(np.linalg.inv(9 * (np.diag(ADJACENCY.sum(axis=0)) - 0.5 * ADJACENCY)))
    assert draws.var(axis=(0, 1)) == pytest.approx(variances, rel=4 * np.sqrt(2 / 4000))
