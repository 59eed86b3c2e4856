"""``pm.sample_posterior_predictive`` after `observe` conditions on the data that were fitted."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from pymc.model.fgraph import clone_model
from pymc.model.transform.optimization import freeze_model
from scipy import stats

import pymc_conjugate as pmc
from tests.pairs.cases import assert_mean, assert_moments, every_case

pytestmark = pytest.mark.usefixtures("disable_compilation")

COUNTS, EXPOSURE = np.array([31, 58, 12]), np.array([1.0, 2.0, 0.5])


def make_trace(model, draw_count=300, **values):
    """A trace that repeats ``values``, with the groups that record the model's current data."""
    posterior = {name: np.full((1, draw_count), x) for name, x in values.items()}
    trace = pm.to_inference_data(prior={"placeholder": np.zeros(1)}, model=model)
    del trace["prior"]
    trace["posterior"] = xr.Dataset(
        {name: (("chain", "draw"), x) for name, x in posterior.items()},
        {"chain": [0], "draw": np.arange(draw_count)},
    )
    return trace


def predict(trace, model, name="y", **options):
    draws = pm.sample_posterior_predictive(
        trace, model, random_seed=1, progressbar=False, return_inferencedata=False, **options
    )[name]
    return draws.reshape(-1, *draws.shape[2:])


def assert_gamma_poisson(draws, alpha, beta, exposure):
    expected = stats.nbinom(alpha, beta / (beta + np.asarray(exposure)))
    assert_moments(draws, expected.mean(), expected.std())


def build_container_model():
    with pm.Model(coords={"row": range(3)}) as model:
        counts = pm.Data("counts", COUNTS, dims="row")
        exposure = pm.Data("exposure", EXPOSURE, dims="row")
        pair = pmc.GammaPoisson(2, pm.HalfNormal("beta"))
        pair.observe("y", counts, exposure=exposure, dims="row")
    return model


def set_new_rows(model):
    pm.set_data({"counts": [0, 0], "exposure": [4.0, 0.1]}, model, coords={"row": [7, 8]})


@every_case
def test_every_pair_predicts_given_its_data(case):
    """The members of a batch are independent replicates of the predictive."""
    copies, hypers = 1500, case.scale_hyperparameters(1.0)
    first = next(iter(hypers))
    with pm.Model() as model:
        hypers[first] = pm.Normal("scale") * np.stack([hypers[first]] * copies)
        case.pair_type(**hypers).observe("y", **case.get_rows(np.tile([[0], [3]], copies)))
    draws = predict([{"scale": 1.0}], model)[0].swapaxes(0, 1)
    expected = case.pair.update(**case.get_rows([0, 3])).predictive(
        **case.get_known_arguments([0, 3])
    )
    case.assert_predicted(draws, expected)


@every_case
def test_every_pair_predicts_within_groups(case):
    """Each group holds the same two rows, so the groups are replicates of the predictive."""
    copies = 500
    groups = np.tile(np.arange(copies)[::-1], 2)
    rows = case.get_rows(np.repeat([0, 3], copies))
    with pm.Model() as model:
        case.pair_type(**case.scale_hyperparameters(pm.Normal("scale"))).observe(
            "y", **rows, groups=groups
        )
    draws = predict([{"scale": 1.0}], model)[0]
    assert draws.shape == next(iter(rows.values())).shape
    expected = case.pair.update(**case.get_rows([0, 3])).predictive(
        **case.get_known_arguments([0, 3])
    )
    case.assert_predicted(np.stack(np.split(draws, 2), axis=1), expected)


def test_grouped_posterior_predicts_old_and_new_groups():
    pair = pmc.GammaPoisson(2, 1).update([100, 7], groups=["b", "z"])
    with pm.Model() as model:
        observed = pair.observe("y", COUNTS, exposure=EXPOSURE, groups=["b", "a", "b"])
    prior_shape, prior_rate = np.array([102, 2, 102]), np.array([2, 1, 2])
    assert_gamma_poisson(pm.draw(observed, 300, random_seed=1), prior_shape, prior_rate, EXPOSURE)
    shape, rate = prior_shape + np.array([43, 58, 43]), prior_rate + np.array([1.5, 2, 1.5])
    assert_gamma_poisson(predict([{}] * 300, model), shape, rate, EXPOSURE)
    with pytest.raises(ValueError, match="cannot be replaced"):
        pm.logp(observed, COUNTS + 1).eval()


def test_groups_of_one_vector_keep_its_shape():
    with pm.Model(coords={"row": range(3)}) as model:
        pmc.LinearGaussian([0.0], 1.0).observe(
            "y", [3.0, 8.0, 6.0], A=np.ones((3, 1)), noise_cov=1.0, groups=[1, 0, 1], dims="row"
        )
    assert_moments(predict([{}] * 300, model), np.array([3, 4, 3]), np.sqrt([4 / 3, 1.5, 4 / 3]))


def test_user_defined_pair():
    """Under ``Beta(a, 1)``, ``-log(x)`` is exponential with rate ``a``."""

    class GammaPower(pmc.ExponentialFamily):
        @staticmethod
        def statistic(xp, x):
            return {"alpha": 1, "beta": -xp.log(x)}

        @staticmethod
        def log_base(xp, x):
            return -xp.log(x)

        @staticmethod
        def log_normalizer(xp, alpha, beta):
            return xp.gammaln(alpha) - alpha * xp.log(beta)

        @staticmethod
        def prior(alpha, beta):
            return pm.Gamma.dist(alpha, beta)

        @staticmethod
        def likelihood(a):
            return pm.Beta.dist(a, 1)

    with pm.Model() as model:
        GammaPower(pm.HalfNormal("alpha"), 0.1).observe("y", np.exp(-np.full(10, 2.0)))
    draws = -np.log(predict([{"alpha": 3.0}] * 300, model)[:, 0])
    assert stats.kstest(draws, stats.lomax(13, scale=20.1).cdf).pvalue > 0.001


@pytest.mark.parametrize("sample", [pm.sample, pmc.sample], ids=["pm", "pmc"])
def test_sampled_trace_matches_written_out_model(sample):
    y = np.array([20.0, 21, 19, 20.5])
    with pm.Model() as model:
        pmc.NormalNormal(pm.Normal("center"), 3.0, noise_sigma=2.0).observe("y", y)
        options = {"step": pm.Metropolis()} if sample is pm.sample else {}
        trace = sample(300, tune=100, chains=1, random_seed=1, quiet=True, **options)
    assert list(trace.posterior) == ["center"]
    precision = 1 / 9 + len(y) / 4
    mean = (trace.posterior["center"].values[0] / 9 + y.sum() / 4) / precision
    residuals = predict(trace, model) - mean[:, None]
    assert_mean(residuals, np.zeros(4))
    assert_mean(residuals[:, :, None] * residuals[:, None, :], 1 / precision + 4 * np.eye(4))


@pytest.mark.parametrize("has_free_variable", [False, True])
def test_constant_hyperparameters(has_free_variable):
    with pm.Model() as model:
        observed = pmc.GammaPoisson(2, 1).observe("y", COUNTS, exposure=EXPOSURE)
        if has_free_variable:
            pm.Normal("unrelated")
        prior = pm.sample_prior_predictive(300, random_seed=1)
    trace = [{"unrelated": 0.0} if has_free_variable else {}] * 300
    assert_gamma_poisson(predict(trace, model), 103, 4.5, EXPOSURE)
    assert_gamma_poisson(prior.prior_predictive["y"].values[0], 2, 1, EXPOSURE)
    assert_gamma_poisson(pm.draw(observed, 300, random_seed=1), 2, 1, EXPOSURE)
    if has_free_variable:
        assert_gamma_poisson(predict(prior["prior"], model), 2, 1, EXPOSURE)


def test_out_of_sample_prediction_conditions_on_fitted_data():
    model = build_container_model()
    trace = make_trace(model, beta=1.5)
    set_new_rows(model)
    for copy in (model, clone_model(model)):
        assert_gamma_poisson(predict(trace, copy), 103, 5, [4, 0.1])
    pm.sample_posterior_predictive(
        trace, model, predictions=True, extend_inferencedata=True, progressbar=False, random_seed=2
    )
    assert_gamma_poisson(trace.predictions["y"].values[0], 103, 5, [4, 0.1])
    assert_gamma_poisson(predict(trace["posterior"], model), 103, 5, [4, 0.1])


def test_refit_conditions_on_new_data():
    model = build_container_model()
    set_new_rows(model)
    assert_gamma_poisson(predict(make_trace(model, beta=1.5), model), 2, 5.6, [4, 0.1])


def test_regression_at_new_inputs():
    rng = np.random.default_rng(0)
    design, new_design = rng.normal(size=(20, 2)), rng.normal(size=(3, 2))
    y = design @ [5.0, -3.0] + rng.normal(size=20)
    with pm.Model() as model:
        pair = pmc.LinearRegression([0, 0], 0.5, 2, 1)
        pair.observe("y", pm.Data("response", y), X=pm.Data("X", design))
        trace = make_trace(model, unused=0.0)
        pm.set_data({"response": np.zeros(3), "X": new_design})
    cov = np.linalg.inv(0.5 * np.eye(2) + design.T @ design)
    mean = cov @ design.T @ y
    variance = (2 + y @ (y - design @ mean)) / 24 * (1 + np.diag(new_design @ cov @ new_design.T))
    expected = stats.t(24, new_design @ mean, np.sqrt(variance))
    assert_moments(predict(trace, model), expected.mean(), expected.std())


def test_numba_backend():
    model = build_container_model()
    draws = predict(make_trace(model, beta=1.5), model, backend="numba")
    assert_gamma_poisson(draws, 103, 5, EXPOSURE)


def test_observed_parent_is_conditioned_at_its_data():
    with pm.Model() as model:
        exposure = pm.Uniform("exposure", 9.99, 10.01, observed=np.full(3, 0.5))
        pmc.GammaPoisson(2, 1).observe("y", COUNTS, exposure=exposure)
    assert_gamma_poisson(predict([{}] * 300, model), 103, 2.5, np.full(3, 10))


def test_samples_without_replacement_share_one_population():
    """The two samples exhaust the population, so the number of successes is known to be 6."""
    with pm.Model() as model:
        pmc.BetaBinomialHyperGeometric(1, 1, N=10).observe("y", [1, 5], n=[4, 6])
    draws, expected = predict([{}] * 300, model), stats.hypergeom(10, 6, 4)
    assert np.all(draws.sum(axis=1) == 6)
    assert_moments(draws[:, 0], expected.mean(), expected.std())


def test_variable_added_after_the_fit_keeps_its_prior():
    model = build_container_model()
    trace = make_trace(model, beta=1.5)
    with model:
        pmc.GammaPoisson(2, model["beta"]).observe("later", COUNTS)
    assert_gamma_poisson(predict(trace, model, "later"), 2, 1.5, np.ones(3))


def test_frozen_model_does_not_share_a_function_between_predictives():
    with pm.Model() as model:
        pmc.GammaPoisson(2, 1).observe("y", COUNTS)
    frozen = freeze_model(model)
    with pytest.raises(ValueError, match="frozen model"):
        pm.sample_prior_predictive(2, frozen)
    with pytest.raises(ValueError, match="frozen model"):
        predict([{}], frozen)
    with pm.Model() as model:
        pmc.GammaPoisson(2, pm.HalfNormal("beta")).observe("y", COUNTS)
    frozen = freeze_model(model)
    pm.sample_prior_predictive(2, frozen, var_names=["y"])
    assert_gamma_poisson(predict([{"beta": 1.0}] * 300, frozen), 103, 4, np.ones(3))


def test_unknown_fitted_values_raise():
    model = build_container_model()
    trace = make_trace(model, 2, beta=1.5)
    with pytest.raises(ValueError, match="posterior draws of `beta`"):
        predict(trace, model, sample_vars=["beta", "y"])
    with pytest.raises(ValueError, match="frozen model"):
        predict(trace, freeze_model(model))
    assert_gamma_poisson(predict([{"beta": 1.5}] * 300, model), 103, 5, EXPOSURE)
    set_new_rows(model)
    with pytest.raises(ValueError, match="trace does not record"):
        predict([{"beta": 1.5}], model)
    with pytest.raises(ValueError, match="predictions=True"):
        predict(trace, model, extend_inferencedata=True)
    with pm.Model() as other:
        pmc.GammaPoisson(2, pm.HalfNormal("beta")).observe("y", [0, 0, 0])
    with pytest.raises(ValueError, match="differ from those in the trace"):
        predict(trace, other)
