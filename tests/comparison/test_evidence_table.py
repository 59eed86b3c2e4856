"""The table of Bayes factors."""

import numpy as np
import pymc as pm
import pytest
from scipy import integrate, special, stats

import pymc_conjugate as pmc

pytestmark = pytest.mark.usefixtures("disable_compilation")

Y = np.array([0.0, 2, 1, 4])


def build_normal_model(y=Y, name="y"):
    with pm.Model() as model:
        pm.Normal(name, pm.Normal("mu", 0, 2), 1, observed=y)
    return model


def test_table_against_scipy():
    with pm.Model() as split:
        sigma = pm.HalfNormal("sigma", 2)
        pm.Normal("late", 0, sigma, observed=Y[2:])
        pm.Normal("early", 0, sigma, observed=Y[:2])
    integral, _ = integrate.quad(
        lambda s: stats.norm(0, s).pdf(Y).prod() * stats.halfnorm(0, 2).pdf(s), 0, 20, epsabs=0
    )
    log_evidences = np.array(
        [stats.multivariate_normal(cov=4 + np.eye(4)).logpdf(Y), np.log(integral)]
    )
    models = {"mean": build_normal_model(), "scale": split}
    table = pmc.compare_evidence(models, prior={"scale": 1, "mean": 9}, random_seed=0)
    assert list(table.index) == ["mean", "scale"]
    exact_se, se = table["se"]
    assert exact_se == 0 < se < 0.01
    np.testing.assert_allclose(table["log_evidence"], log_evidences, atol=4 * se)
    np.testing.assert_allclose(
        table["bayes_factor"], np.exp(log_evidences - log_evidences[0]), rtol=4 * se
    )
    expected = special.softmax(log_evidences + np.log([0.9, 0.1]))
    np.testing.assert_allclose(table["probability"], expected, rtol=4 * se)


def test_names_and_dtypes_of_the_data_do_not_matter():
    table = pmc.compare_evidence(
        {"a": build_normal_model(), "b": build_normal_model(Y.astype("int32"), "z")}
    )
    assert list(table["probability"]) == [0.5, 0.5]


def test_refusals():
    with pm.Model() as counts:
        pm.Poisson("y", pm.Gamma("rate", 1, 1), observed=Y)
    with pm.Model() as flat:
        pm.Normal("y", pm.Flat("mu"), 1, observed=Y)
    with build_normal_model() as penalised:
        pm.Potential("penalty", -(penalised["mu"] ** 2))
    for other, message in [
        (build_normal_model(Y[:3]), "4 and 3 observed"),
        (build_normal_model(Y + 1e-9), "values differ"),
        (build_normal_model(Y[::-1]), "another order"),
        (counts, "counts"),
        (flat, "in model 'other'.*improper"),
        (penalised, "Potential"),
        (pm.Model(), "no observed data"),
    ]:
        with pytest.raises(ValueError, match=message):
            pmc.compare_evidence({"one": build_normal_model(), "other": other})
    for prior in ({"b": 1}, {"a": -1}, {"a": np.nan}):
        with pytest.raises(ValueError, match="prior"):
            pmc.compare_evidence({"a": build_normal_model()}, prior=prior)
    with pytest.raises(TypeError, match="dict"):
        pmc.compare_evidence([build_normal_model()])
