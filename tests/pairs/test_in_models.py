"""`observe` and `to_pymc`, for every pair."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytest
from pymc.model.fgraph import clone_model
from pymc.model.transform.optimization import freeze_dims_and_data, freeze_model
from pytensor.graph.basic import Constant
from scipy import stats

import pymc_conjugate as pmc
from tests.pairs.cases import (
    CASES,
    PYTHON_MODE,
    assert_close,
    assert_mean,
    compile_function,
    draw_unknowns,
    every_batchable_case,
    every_case,
    parametrize_cases,
)
from tests.support.graphs import iterate_variables

pytestmark = pytest.mark.usefixtures("disable_compilation")

some_cases = parametrize_cases([c for c in CASES if c.name in ("BetaBinomial", "NormalWishart")])


def observe_hierarchical(case, data, **options):
    """Observe data in a model in which the free variable ``s`` scales every hyperparameter."""
    s = pm.Normal("s", 1.0, 1e-9)
    pair = case.pair_type(**case.scale_hyperparameters(s))
    return pair.observe("obs", **data, **options)


def compute_data_logp(model, s=1.3):
    return compile_function(model.value_vars, model.logp([model["obs"]]))(s)


def get_max_constant_size(model):
    return max(
        np.size(x.data) for x in iterate_variables([model.logp()]) if isinstance(x, Constant)
    )


def compute_expected_logp(case, index=slice(None), s=1.3):
    return case.pair_type(**case.scale_hyperparameters(s)).log_marginal(**case.get_rows(index))


@every_case
def test_observe_is_the_log_marginal_at_a_cost_independent_of_n(case):
    many = np.arange(3000) % 6
    with pm.Model() as model:
        observed = observe_hierarchical(case, case.get_rows(many))
    assert model.observed_RVs == [observed]
    assert_close(compute_data_logp(model), compute_expected_logp(case, many))
    assert get_max_constant_size(model) < 100


def test_unknown_scalar_noise_and_frozen_containers_cost_nothing_per_row():
    A, y = np.random.default_rng(0).normal(size=(3000, 2)), np.linspace(0, 1, 3000)
    prior = pmc.LinearGaussian([0, 0], 2.0)
    with pm.Model() as model:
        prior.observe("obs", pm.Data("y", y), A=pm.Data("A", A), noise_cov=pm.Normal("s"))
    frozen = freeze_dims_and_data(model)
    for copy in (model, frozen):
        assert_close(compute_data_logp(copy), prior.log_marginal(y, A=A, noise_cov=1.3))
    assert get_max_constant_size(frozen) < 100


@every_case
def test_observe_follows_data_containers(case):
    with pm.Model() as model:
        containers = {name: pm.Data(name, case.get_rows()[name]) for name in case.data}
        observed = observe_hierarchical(case, containers | case.shared)
        logp = compile_function(model.value_vars, model.logp([observed]))
        assert_close(logp(1.3), compute_expected_logp(case))
        gradient = pytensor.grad(model.logp([observed]), model.value_vars[0])
        derivative = (logp(1.3 + 1e-6) - logp(1.3 - 1e-6)) / 2e-6
        assert_close(compile_function(model.value_vars, gradient)(1.3), derivative, rtol=1e-6)
        assert logp(-1.0) == -np.inf
        pm.set_data({name: case.get_rows([0, 3])[name] for name in case.data})
    assert_close(logp(1.3), compute_expected_logp(case, [0, 3]))
    assert pm.draw(observed, mode=PYTHON_MODE).shape == case.observed[:2].shape


@every_case
def test_observe_simulates_the_predictive(case):
    copies = 4000
    hyperparameters = case.scale_hyperparameters(1.0)
    first = next(iter(hyperparameters))
    hyperparameters[first] = np.stack([hyperparameters[first]] * copies)
    with pm.Model():
        index = np.tile([[0], [3]], copies)
        observed = case.pair_type(**hyperparameters).observe("obs", **case.get_rows(index))
    draws = pm.draw(observed, random_seed=1, mode=PYTHON_MODE).swapaxes(0, 1)
    new = case.pair.predictive(**case.get_known_arguments([0, 3]))
    case.assert_predicted(draws, new)


def test_simulated_observations_share_their_unknowns():
    with pm.Model():
        pmc.NormalNormal([0.0], 3.0, noise_sigma=1.0).observe("y", np.zeros(3))
        draws = pm.sample_prior_predictive(1000, random_seed=0).prior_predictive["y"].values[0]
    assert_mean(draws[:, :, None] * draws[:, None, :], 9.0 + np.eye(3))


@some_cases
def test_observe_with_pymcs_tools(case):
    dims = ("row", "column")[: case.observed.ndim]
    with pm.Model(coords={"row": list("abcdef"), "column": ["u", "v"]}) as model:
        observe_hierarchical(case, case.get_rows(), dims=dims)
        idata = pm.sample_prior_predictive(4, random_seed=0)
        idata["posterior"] = idata.prior.dataset.assign(s=idata.prior["s"] * 0 + 1.3)
        new = pm.sample_posterior_predictive(idata, progressbar=False, random_seed=0)
        pm.compute_log_likelihood(idata, progressbar=False)
    assert idata.prior_predictive["obs"].dims == ("chain", "draw", *dims)
    assert new.posterior_predictive["obs"].dims == ("chain", "draw", *dims)
    assert_close(idata.observed_data["obs"].values, case.observed)
    assert_close(idata.log_likelihood["obs"].values, np.full((1, 4), compute_expected_logp(case)))
    assert case.pair_type.__name__ in model.str_repr()
    pickled = cloudpickle.loads(cloudpickle.dumps(model))
    for copy in (clone_model(model), freeze_dims_and_data(model), freeze_model(model), pickled):
        assert_close(compute_data_logp(copy), compute_expected_logp(case))


def test_freezing_containers_keeps_the_likelihood():
    with pm.Model(coords={"row": range(4), "group": range(2)}) as model:
        k = pm.Data("k", [[1, 2], [0, 3], [3, 3], [2, 0]], dims=("row", "group"))
        s = pm.Normal("s", dims="group")
        pmc.BetaBinomial(s, 2.0).observe("obs", k, n=3, dims=("row", "group"))
    expected = pmc.BetaBinomial([1.0, 4.0], 2.0).log_marginal(k.get_value(), n=3).sum()
    for copy in (model, freeze_dims_and_data(model)):
        assert_close(compute_data_logp(copy, [1.0, 4.0]), expected)


def test_posterior_predictive_follows_the_hyperparameters():
    with pm.Model():
        pmc.NormalNormal(pm.Normal("centre"), 0.01, noise_sigma=0.01).observe("y", np.zeros(3))
        trace = [{"centre": 50.0}, {"centre": -50.0}]
        new = pm.sample_posterior_predictive(trace, progressbar=False, random_seed=0)
    # The prior weighs as much as each of the three observations.
    assert_close(new.posterior_predictive["y"].values[0], [[12.5] * 3, [-12.5] * 3], atol=0.1)


def test_observe_rejects_invalid_data_in_containers():
    with pm.Model() as model:
        with pytest.raises(ValueError, match=r"k\[1\] is 2.5"):
            pmc.BetaBinomial(1, 1).observe("y", pm.Data("fraction", [1.0, 2.5]), n=3)
        with pytest.raises(ValueError, match=r"at most n.*k\[1\] is 4"):
            pmc.BetaBinomial(1, 1).observe("y", pm.Data("large", [1, 4]), n=3)
        with pytest.raises(ValueError, match=r"k has shape \(\)"):
            pmc.BetaBinomial(1, 1).observe("y", 1, n=[3, 4])
    assert not model.observed_RVs


def test_fractions_set_later_are_not_rounded():
    with pm.Model() as model:
        pmc.GammaPoisson(pm.Normal("s"), 1).observe("obs", pm.Data("k", [1.0, 2.0]))
        pm.set_data({"k": [1.5, 2.0]})
    assert compute_data_logp(model) == -np.inf


def compute_joint_logp(pair, point):
    with pm.Model() as model:
        variables = pair.to_pymc()
    variables = variables if isinstance(variables, tuple) else (variables,)
    model = pm.model.transform.conditioning.remove_value_transforms(model)
    values = [model.rvs_to_values[model[x.name]] for x in variables]
    return compile_function(values, model.logp())(*point)


@every_case
def test_to_pymc_gives_the_log_marginal_by_bayes_rule(case):
    posterior = case.pair.update(**case.get_rows())
    point = draw_unknowns(posterior)
    ratio = compute_joint_logp(case.pair, point) - compute_joint_logp(posterior, point)
    assert_close(ratio + case.log_likelihood(point), case.pair.log_marginal(**case.get_rows()))


@every_batchable_case
def test_to_pymc_of_a_batch(case):
    batch = case.pair_type(
        **{k: np.stack([x, 2 * x]) for k, x in case.scale_hyperparameters(1.0).items()}
    )
    point = draw_unknowns(batch)
    expected = sum(
        case.log_prior(case.scale_hyperparameters(i + 1), [x[i] for x in point]) for i in range(2)
    )
    assert_close(compute_joint_logp(batch, point), expected)


@every_batchable_case
def test_to_pymc_draws_match_moments(case):
    posterior, copies = case.pair.update(**case.get_rows()), 1500
    stacked = {name: np.stack([x] * copies) for name, x in posterior.hyperparameters.items()}
    with pm.Model() as model:
        case.pair_type(**stacked).to_pymc()
    for variable, draws in zip(model.free_RVs, pm.draw(model.free_RVs, random_seed=0), strict=True):
        marginal = posterior.marginals[variable.name]
        case.assert_moments(draws, marginal.mean, marginal.sd)


@every_case
def test_to_pymc_of_tensors_starts_at_a_finite_point(case):
    with pm.Model() as model:
        s = pm.Normal("s", 1.3)
        pair = case.pair_type(**case.scale_hyperparameters(s))
        pair.update(**case.get_rows()).to_pymc()
    point = model.initial_point()
    assert np.isfinite(compile_function(model.value_vars, model.logp())(**point))


def test_to_pymc_names_and_dims():
    prior = pmc.NormalWishart([0, 0], 1, 3.5, np.eye(2))
    with pm.Model(coords={"a": ["x", "y"], "b": ["x", "y"]}) as model:
        prior.to_pymc("m", "t", dims={"m": "a", "t": ("a", "b")})
        prior.to_pymc("m2", "t2", dims="a")
        with pytest.raises(TypeError, match="mu, tau"):
            prior.to_pymc("only")
        with pytest.raises(ValueError, match="typo"):
            prior.to_pymc("m3", "t3", dims={"typo": "a"})
    assert model.named_vars_to_dims == {"m": ("a",), "t": ("a", "b"), "m2": ("a",)}


def test_observe_is_precise_under_an_ill_conditioned_posterior():
    time = 1e4 + np.arange(12.0)
    X, y = np.vander(time, 3), np.random.default_rng(0).normal(size=12)
    posterior = pmc.LinearRegression.jeffreys(p=3).update(y[:-1], X=X[:-1])
    with pm.Model() as model:
        posterior.observe("y", y[-1:], X=X[-1:])
    # The classical prediction does not depend on where time starts.
    centred = np.vander(time - 1e4, 3)
    fit, (squares,), *_ = np.linalg.lstsq(centred[:-1], y[:-1])
    leverage = centred[-1] @ np.linalg.solve(centred[:-1].T @ centred[:-1], centred[-1])
    expected = stats.t(8, centred[-1] @ fit, np.sqrt(squares / 8 * (1 + leverage))).logpdf(y[-1])
    assert model.logp().eval() == pytest.approx(expected, abs=1e-6)


def test_constant_data_are_reduced_once_and_another_value_is_reduced_again(monkeypatch):
    with pm.Model() as model:
        rv = pmc.GammaPoisson(2, beta := pm.Flat("beta")).observe("obs", [3, 0])
    calls, log_marginal = [], pmc.GammaPoisson.log_marginal
    monkeypatch.setattr(
        pmc.GammaPoisson, "log_marginal", lambda *a, **k: calls.append(a) or log_marginal(*a, **k)
    )

    def compute_expected(counts):
        first, second = counts
        return stats.nbinom(2, 1.3 / 2.3).logpmf(first) + stats.nbinom(2 + first, 2.3 / 3.3).logpmf(
            second
        )

    for _ in range(2):
        assert_close(compute_data_logp(model), compute_expected([3, 0]))
    assert len(calls) == 1
    assert_close(compile_function([beta], pm.logp(rv, [1, 5]))(1.3), compute_expected([1, 5]))
    copy = cloudpickle.loads(cloudpickle.dumps(model))
    assert_close(compute_data_logp(copy), compute_expected([3, 0]))
