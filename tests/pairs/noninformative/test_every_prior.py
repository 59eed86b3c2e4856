"""Each flat or Jeffreys prior has the density that the manual states, and works as any pair."""

import pickle

import numpy as np
import pytest
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.pairs import CATALOGUE
from pymc_conjugate.pairs.core import PairInterface, get_spec
from tests.pairs.cases import CASES, assert_close, draw_unknowns


def scale_logp(*values):
    """The log of det(x) ** (-(d + 1) / 2) for the last unknown x, which may be a scalar."""
    matrix = np.atleast_2d(values[-1])
    return -(len(matrix) + 1) / 2 * np.linalg.slogdet(matrix)[1]


def constant_logp(*values):
    return 0.0


# Half the log determinant of the Fisher information, where it is not that of a scale.
JEFFREYS = {
    "NormalNormal": constant_logp,
    "MvNormalMvNormal": constant_logp,
    "LinearGaussian": constant_logp,
    "NormalLogNormal": constant_logp,
    "VonMisesVonMises": constant_logp,
    "BetaBinomial": lambda p: -np.log(p * (1 - p)) / 2,
    "BetaBernoulli": lambda p: -np.log(p * (1 - p)) / 2,
    "BetaGeometric": lambda p: -np.log(p**2 * (1 - p)) / 2,
    "BetaNegativeBinomial": lambda p: -np.log(p**2 * (1 - p)) / 2,
    "DirichletCategorical": lambda p: -np.log(p).sum() / 2,
    "DirichletMultinomial": lambda p: -np.log(p).sum() / 2,
    "GammaPoisson": lambda rate: -np.log(rate) / 2,
}
NONINFORMATIVE_CASES = [
    pytest.param(case, name, id=f"{case.name}-{name}")
    for case in CASES
    for name in ("flat", "jeffreys")
    # A design with fewer rows than unknowns leaves them improper.
    if f"_{name}" in vars(case.pair_type) and case.variant != "-wide"
]


def build_prior(case, name, **options):
    pair, values = case.pair, case.hyperparameters
    declared = get_spec(case.pair_type).hyperparameters
    known = {k: x for k, x in values.items() if declared[k].is_constant or k in ("N", "found")}
    fixed = "".join(declared[key].argument.core for key in known)
    sizes = {axis: n for axis, n in PairInterface(pair).state.sizes.items() if axis not in fixed}
    return getattr(case.pair_type, name)(**sizes, **known, **options)


def assert_same(actual, expected):
    assert actual.hyperparameters.keys() == expected.hyperparameters.keys()
    for name, value in expected.hyperparameters.items():
        assert_close(actual.hyperparameters[name], value)


@pytest.mark.parametrize(("case", "name"), NONINFORMATIVE_CASES)
def test_the_posterior_is_the_likelihood_times_the_stated_density(case, name):
    posterior, copies = build_prior(case, name).update(**case.get_rows()), 1
    if not posterior.is_proper:
        posterior, copies = posterior.update(**case.get_rows()), 2
    density = constant_logp if name == "flat" else JEFFREYS.get(case.pair_type.__name__, scale_logp)
    points = [draw_unknowns(posterior, seed) for seed in range(3)]
    differences = [
        posterior.logp(*x) - copies * case.log_likelihood(x) - density(*x) for x in points
    ]
    assert np.isfinite(differences).all()
    assert np.ptp(differences) < 1e-8


@pytest.mark.parametrize(("case", "name"), NONINFORMATIVE_CASES)
def test_streams_and_files(case, name, tmp_path):
    def round_trip(pair):
        pair.save(tmp_path / "pair.json")
        return pickle.loads(pickle.dumps(pmc.load(tmp_path / "pair.json")))

    prior, rows = build_prior(case, name), case.get_rows()
    posterior = prior.update(prior.statistics(**rows) + prior.statistics(**rows))
    # The ordinary constructor accepts a proper posterior, and agrees with it from then on.
    plain = case.pair_type(**posterior.hyperparameters)
    assert_close(round_trip(posterior).log_marginal(**rows), plain.log_marginal(**rows))
    assert_same(posterior.path(**rows).last, plain.update(**rows))
    early = round_trip(round_trip(prior).update(**case.get_rows(slice(1))))
    assert_same(early.update(**case.get_rows(slice(1, None))).update(**rows), posterior)
    assert_same(posterior.update(**rows, discount=0).update(**rows), posterior)
    assert prior.update(**case.get_rows(slice(0))).is_proper == prior.is_proper
    assert posterior.update(**case.get_rows(slice(0)), discount=0).is_proper == prior.is_proper
    grouped = prior.update(**rows, groups="a").update(**case.get_rows(slice(1)), groups="b")
    assert_same(round_trip(grouped).update(**rows, groups="a").sel("a"), posterior)
    batch = round_trip(build_prior(case, name, batch_shape=2))
    stacked = {key: np.asarray(x)[:, None] for key, x in case.data.items()} | case.shared
    both = batch.update(**stacked).update(**stacked)
    assert_close(both.log_marginal(**stacked), np.full(2, plain.log_marginal(**rows)))


def test_the_catalogue_defines_noninformative_priors():
    assert [pair_type for pair_type in CATALOGUE if "_flat" not in vars(pair_type)] == []
    without = [pair_type for pair_type in CATALOGUE if "_jeffreys" not in vars(pair_type)]
    assert without == [pmc.BetaBinomialHyperGeometric]


def test_proper_priors_keep_their_evidence():
    assert_close(pmc.BetaBinomial.flat().log_marginal(2, n=10), -np.log(11))
    exact = stats.betabinom.logpmf(2, 10, 0.5, 0.5)
    assert_close(pmc.BetaBinomial.jeffreys().log_marginal(2, n=10), exact)
    shares = pmc.DirichletCategorical.jeffreys(k=["red", "green", "blue"])
    assert_close(shares.log_marginal(["blue"]), -np.log(3))
    assert_close(shares.update(["blue"]).a, [0.5, 0.5, 1.5])
