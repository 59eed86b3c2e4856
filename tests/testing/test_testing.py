"""The reference problems, and real samplers on them."""

import pickle

import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.testing import PROBLEMS, Problem, assert_posterior_matches


def run_many_chains(problem):
    """Return the last states of 1,000 Metropolis chains, whose steps adapt to the population."""
    rng = np.random.default_rng(0)
    x = rng.normal(0, 0.3, (1000, problem.dimension))
    logp = problem.logp(x)
    for _ in range(50 * problem.dimension):
        proposed = x + (rng.permutation(x) - rng.permutation(x)) * 1.2 / problem.dimension**0.5
        proposed_logp = problem.logp(proposed)
        is_accepted = proposed_logp - logp > -rng.exponential(size=len(x))
        x[is_accepted], logp[is_accepted] = proposed[is_accepted], proposed_logp[is_accepted]
    return problem.constrain(x.reshape(4, 250, -1))


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_problem_is_checked_in_full(name):
    problem = PROBLEMS[name]
    if name in ("logistic_regression", "poisson_mixed"):
        idata = run_many_chains(problem)
    else:
        idata = pmc.sample(model=problem.model, chains=4, random_seed=0, progressbar=False)
    report = assert_posterior_matches(idata, problem, false_alarm_rate=0.01 / len(PROBLEMS))
    assert not report.unchecked
    origin = np.zeros(problem.dimension)
    assert np.isfinite(problem.logp(origin))
    assert problem.constrain(origin).keys() == {rv.name for rv in problem.model.free_RVs}


def test_a_custom_sampler_and_its_missing_jacobian():
    problem, rng = PROBLEMS["beta_binomial"], np.random.default_rng(0)

    def run_metropolis(logp):
        x, path = np.zeros((20, 1)), []
        for _ in range(700):
            proposed = x + 1.7 * rng.normal(size=x.shape)
            is_accepted = logp(proposed) - logp(x) > -rng.exponential(size=len(x))
            path.append(x := np.where(is_accepted[:, None], proposed, x))
        return problem.constrain(np.stack(path[50:], axis=1))

    assert_posterior_matches(run_metropolis(problem.logp), problem)
    with pytest.raises(AssertionError, match="p is wrong: its mean is too low"):
        draws = run_metropolis(lambda x: stats.binom.logpmf(2, 10, problem.constrain(x)["p"]))
        assert_posterior_matches(draws, problem)


def test_an_inconclusive_run_does_not_match():
    draws = {"p": np.random.default_rng(1).beta(3, 9, (2, 50))}
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        assert_posterior_matches(draws, PROBLEMS["beta_binomial"])


def test_the_gradient_is_that_of_the_density():
    problem = PROBLEMS["eight_schools_centred"]
    x, steps = np.random.default_rng(2).normal(size=10), 1e-6 * np.eye(10)
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        logp, gradient = problem.logp_and_grad(x)
    assert logp == pytest.approx(problem.logp(x))
    finite_differences = (problem.logp(x + steps) - problem.logp(x - steps)) / 2e-6
    np.testing.assert_allclose(gradient, finite_differences, atol=1e-6)
    with pytest.raises(ValueError, match="last axis of length 10"):
        problem.logp(x[:9])


@pytest.mark.usefixtures("disable_compilation")
def test_a_problem_from_a_model():
    y = np.array([0.3, -1.2, 2.0])
    with pm.Model() as model:
        sigma, mu = pm.HalfNormal("sigma"), pm.Normal("mu")
        pm.StudentT("y", 4, mu=mu, sigma=sigma, observed=pm.Data("data", y))
        problem = Problem.from_model()
    pm.set_data({"data": y + 5}, model)

    def compute_logp(vector):
        values = problem.constrain(vector)
        sigma, mu = values["sigma"], values["mu"]
        prior = stats.halfnorm.logpdf(sigma) + np.log(sigma) + stats.norm.logpdf(mu)
        return prior + stats.t.logpdf(y, 4, mu, sigma).sum()

    x = np.array([0.4, -0.3])
    logp, gradient = pickle.loads(pickle.dumps(problem)).logp_and_grad(x)
    assert (logp, problem.logp(x)) == pytest.approx((compute_logp(x),) * 2)
    expected = [(compute_logp(x + h) - compute_logp(x - h)) / 2e-6 for h in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(gradient, expected, atol=1e-6)
    with model:
        pm.Bernoulli("k", 0.5)
    with pytest.raises(ValueError, match=r"\['k'\] are discrete"):
        Problem.from_model(model)


@pytest.mark.usefixtures("disable_compilation")
def test_a_problem_whose_density_has_a_loop():
    with pm.Model() as model:
        path = pytensor.scan(
            lambda x, rho: x * rho,
            outputs_info=np.float64(1),
            non_sequences=pm.Normal("rho"),
            n_steps=3,
            return_updates=False,
        )
        pm.Normal("y", path, observed=np.ones(3))
    rho = np.array([[0.5], [-0.2]])
    expected = stats.norm.logpdf(rho[:, 0]) + stats.norm.logpdf(1, rho ** [1, 2, 3]).sum(axis=1)
    np.testing.assert_allclose(Problem.from_model(model).logp(rho), expected)


@pytest.mark.parametrize(
    ("name", "sampler", "target_accept", "passes"),
    [
        ("eight_schools_centred", "nutpie", 0.8, False),
        ("eight_schools_noncentred", "numpyro", 0.95, True),
    ],
)
def test_nuts_on_eight_schools(name, sampler, target_accept, passes):
    model = PROBLEMS[name].model
    idata = pm.sample(
        model=model,
        chains=4,
        cores=1,
        nuts_sampler=sampler,
        target_accept=target_accept,
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
    )
    assert (report := pmc.validate(idata, model)).passed == passes, report
