"""Draws with correct marginals and a wrong joint distribution."""

import numpy as np
import pytest
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.validation import whiten
from tests.pairs.cases import CASES

COV = np.array([[2.0, 0.9, 0.0], [0.9, 1.0, -0.4], [0.0, -0.4, 1.0]])
SIZE = (4, 1000)


def permute_elementwise(draws, rng):
    """Permute each element's draws independently, which preserves only the marginals."""
    return {name: rng.permuted(np.asarray(x), axis=1) for name, x in draws.items()}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.pair_type.__name__ + case.variant)
def test_every_pair_passes_its_own_draws_with_nothing_unchecked(case):
    posterior = case.pair_type(**case.hyperparameters).update(**case.data, **case.shared)
    draws = posterior.draw(1000, chains=4, random_seed=1)
    report = pmc.validate(draws, posterior, false_alarm_rate=0.01 / len(CASES))
    assert report.passed, report
    assert not report.unchecked


def make_normal_gamma_case(rng):
    tau = rng.gamma(2, 1 / 3, SIZE)
    return pmc.NormalGamma(1, 4, 2, 3), {"mu": rng.normal(1, (4 * tau) ** -0.5), "tau": tau}


def make_vector_case(rng):
    draws = rng.multivariate_normal([1, 2, 3], COV, SIZE)
    return pmc.MvNormalMvNormal([1, 2, 3], COV, noise_cov=np.eye(3)), {"mu": draws}


def make_dirichlet_case(rng):
    return pmc.DirichletCategorical([0.3, 2, 5]), {"p": rng.dirichlet([0.3, 2, 5], SIZE)}


def make_wishart_case(rng):
    draws = stats.wishart(4.5, COV).rvs(SIZE, random_state=rng)
    return pmc.WishartMvNormal(4.5, COV, mu=np.zeros(3)), {"tau": draws}


def make_normal_inverse_wishart_case(rng):
    cov = stats.invwishart(5, COV).rvs(SIZE, random_state=rng)
    mu = 1 + (np.linalg.cholesky(cov / 2) @ rng.normal(size=(*SIZE, 3, 1)))[..., 0]
    return pmc.NormalInverseWishart(np.ones(3), 2, 5, COV), {"mu": mu, "cov": cov}


@pytest.mark.parametrize(
    "case",
    [
        make_normal_gamma_case,
        make_vector_case,
        make_dirichlet_case,
        make_wishart_case,
        make_normal_inverse_wishart_case,
    ],
)
def test_scipys_draws_pass_until_permuted(case):
    rng = np.random.default_rng(1)
    reference, draws = case(rng)
    assert (report := pmc.validate(draws, reference)).passed, report
    assert pmc.validate({k: x.astype("float32") for k, x in draws.items()}, reference).passed
    table = (report := pmc.validate(permute_elementwise(draws, rng), reference)).table
    assert report.verdict == "fail"
    assert (table.dropna(subset="ess").query("check == 'marginal'")["verdict"] == "pass").all()


@pytest.mark.parametrize(("size", "pair"), [(3, (0, 2)), (300, (17, 290)), (1100, (740, 760))])
def test_one_false_correlation_is_named(size, pair):
    draws = np.random.default_rng(2).normal(size=(2, 600, size))
    draws[..., pair[1]] = 0.3 * draws[..., pair[0]] + np.sqrt(1 - 0.3**2) * draws[..., pair[1]]
    report = pmc.validate({"mu": draws}, pmc.NormalNormal(np.zeros(size), 1, noise_sigma=1))
    assert report.table.loc["corr(mu[{}], mu[{}])".format(*pair), "verdict"] == "fail"
    assert bool(report.unchecked) == (size > 1000)


def test_dependence_without_correlation():
    z = np.random.default_rng(3).normal(size=(*SIZE, 2))
    z[..., 1] = np.sign(z[..., 1]) * np.abs(z[..., 0])
    report = pmc.validate({"mu": z}, pmc.NormalNormal([0, 0], 1, noise_sigma=1))
    assert report.table.loc["log density", "verdict"] == "fail"


def test_sparse_dirichlet():
    reference = pmc.DirichletCategorical([1e-3, 1e-2, 1e-3, 0.5])
    assert (report := pmc.validate(reference.draw(4000, random_seed=4), reference)).passed, report


@pytest.mark.parametrize(
    ("case", "change"),
    [
        (make_dirichlet_case, lambda p: 0.99 * p),
        (make_wishart_case, lambda tau: tau + np.tri(3, k=-1)),
        (make_wishart_case, lambda tau: np.ones((3, 3)) * 3 - 2 * np.eye(3)),
    ],
)
def test_one_draw_that_breaks_a_constraint_fails(case, change):
    reference, draws = case(np.random.default_rng(5))
    (values,) = draws.values()
    values[1, 7] = change(values[1, 7])
    assert "outside its support" in repr(pmc.validate(draws, reference))


def test_a_distribution_without_a_rule_is_listed(monkeypatch):
    reference, draws = make_vector_case(np.random.default_rng(6))
    monkeypatch.setattr(whiten, "_WHITENERS", {})
    assert "no joint check" in pmc.validate(draws, reference).unchecked[0]
