"""Bambi models give the results of Bambi's own `fit`."""

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_conjugate as pmc

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:bambi")
FAMILIES = {
    "gaussian": "y ~ x + (x | g)",
    "bernoulli": "binary ~ x + (1 | g)",
    "poisson": "count ~ bs(x, df=4) + (1 | g)",
    "negativebinomial": "count ~ x + (1 | g)",
}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x, group = rng.normal(20, 1, 120), np.arange(120) % 8
    predictor = 0.5 * (x - 20) + rng.normal(0, 0.7, 8)[group]
    return pd.DataFrame(
        {
            "x": x,
            "g": np.array(list("hgfedcba"))[group],
            "y": predictor + rng.normal(size=120),
            "binary": rng.binomial(1, special.expit(predictor)),
            "count": rng.negative_binomial(4, 4 / (4 + np.exp(1 + predictor))),
        }
    )


@pytest.fixture(scope="module")
def known_noise(frame):
    """A regression with known noise, and its marginal and posterior by dense algebra."""
    priors = {"Intercept": bmb.Prior("Normal", mu=0, sigma=2), "sigma": 1.5}
    model = bmb.Model("y ~ x", frame, priors=priors | {"x": bmb.Prior("Normal", mu=0, sigma=2)})
    design = np.c_[np.ones(120), frame.x - frame.x.mean()]
    covariance = np.linalg.inv(np.eye(2) / 4 + design.T @ design / 1.5**2)
    shift = np.array([[1, -frame.x.mean()], [0, 1]])
    mean = shift @ covariance @ design.T @ frame.y / 1.5**2
    marginal_covariance = 4 * design @ design.T + 1.5**2 * np.eye(120)
    return model, mean, np.sqrt(np.diag(shift @ covariance @ shift.T)), marginal_covariance


@pytest.mark.parametrize("family", FAMILIES)
def test_sample_matches_fit(family, frame):
    model = bmb.Model(FAMILIES[family], frame, family=family)
    actual = pmc.sample(model=model, random_seed=1, quiet=True)
    method = "pymc" if "bs(" in FAMILIES[family] else "nutpie"  # nutpie fails on Bambi's splines.
    expected = model.fit(
        inference_method=method, tune=400, chains=2, cores=1, random_seed=1, progressbar=False
    )
    assert {name: x.dims for name, x in actual.posterior.items()} == {
        name: x.dims for name, x in expected.posterior.items()
    }
    errors = [az.mcse(x.posterior.to_dataset()) for x in (actual, expected)]
    means = [x.posterior.to_dataset().mean(("chain", "draw")) for x in (actual, expected)]
    z_scores = abs(means[0] - means[1]) / np.hypot(*errors)
    assert all(z.max() < 5 for z in z_scores.values())
    model.predict(actual, kind="response", data=frame.head(3), random_seed=1)
    assert actual.posterior_predictive.sizes["__obs__"] == 3


def test_exact_results_have_the_intercept_at_zero(known_noise, frame):
    model, mean, sd, covariance = known_noise
    exact = pmc.exact_posterior(model)
    assert_allclose([exact.mean["Intercept"], exact.mean["x"]], mean)
    assert_allclose([exact.sd["Intercept"], exact.sd["x"]], sd)
    assert "Intercept_centered" not in model.backend.model.named_vars
    expected = stats.multivariate_normal(cov=covariance).logpdf(frame.y)
    assert_allclose(pmc.log_evidence(model), expected)
    assert pmc.compare_evidence({"only": model})["probability"].item() == 1
    assert pmc.explain(model).route == "exact"
    assert {x.name for x in pmc.ConjugateStep(model=model).vars} == {"Intercept", "x"}


def test_draws_are_converted_back_for_loo_and_validate(known_noise, frame):
    model, mean, sd, covariance = known_noise
    idata = pmc.sample(model=model, random_seed=1, quiet=True)
    assert abs(idata.posterior["Intercept"].mean() - mean[0]) < 4 * sd[0] / np.sqrt(4000)
    assert pmc.validate(idata, model).passed
    assert pmc.validate(idata.posterior.to_dataset(), model).passed
    precision = np.linalg.inv(covariance)
    scales = np.diag(precision) ** -0.5
    expected = stats.norm.logpdf(precision @ frame.y * scales**2, 0, scales)
    assert_allclose(pmc.loo(idata, model).elpd_i, expected)
    with pytest.raises(ValueError, match="whether its intercept is centred"):
        pmc.validate({name: x.values for name, x in idata.posterior.items()}, model)


def test_group_terms_are_validated_and_recovered(frame):
    model = bmb.Model("y ~ x + (1 | g)", frame)
    idata = pmc.sample(model=model, random_seed=1, quiet=True)
    assert pmc.validate(idata, model).passed
    assert {rv.name for rv in pmc.collapse(model).free_RVs} == {"sigma", "1|g_sigma"}
    scales = az.from_dict({"posterior": {x: idata.posterior[x] for x in ("sigma", "1|g_sigma")}})
    recovered = pmc.recover(scales, model, random_seed=2)
    assert set(recovered.posterior) == set(idata.posterior)
    assert pmc.validate(recovered, model).passed
    predictions = bmb.interpret.predictions(
        model, idata, conditional={"x": [19.0, 21.0], "g": ["a"]}
    )
    effects = idata.posterior.to_dataset().mean(("chain", "draw"))
    expected = effects["Intercept"] + effects["1|g"].sel(g__factor_dim="a") + 19 * effects["x"]
    assert predictions.summary["estimate"].iloc[0] == pytest.approx(expected.item())


def test_arguments_of_fit(frame):
    model = bmb.Model("y ~ x + (1 | g)", frame)
    options = {"model": model, "chains": 1, "quiet": True}
    posterior = pmc.sample(5, omit_offsets=False, include_response_params=True, **options).posterior
    assert {"1|g_offset", "mu"} <= set(posterior)
    assert list(pmc.sample(5, var_names=["Intercept"], **options).posterior) == ["Intercept"]
    with pytest.raises(ValueError, match="var_names has"):
        pmc.sample(5, var_names=["intercept"], **options)
