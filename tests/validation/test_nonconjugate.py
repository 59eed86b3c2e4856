"""Models with no closed form that `validate` can find, but whose posterior the tests know."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, special, stats

import pymc_conjugate as pmc
from pymc_conjugate.collapsed.partition import partition_model
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.validation.discrete import _whiten_states
from pymc_conjugate.validation.gradient import ModelGradient
from pymc_conjugate.validation.reference import ModelReference
from pymc_conjugate.validation.stein import _check_batch

pytestmark = pytest.mark.usefixtures("disable_compilation")

SIZE = (4, 1000)
COUNTS = np.array([1, 3, 2, 4, 6, 5])


def build_reference(model):
    return ModelReference(partition_model(ModelGraph(model)))


@pytest.mark.parametrize(("size", "method"), [(5, "importance sampling"), (31, "Stein identities")])
def test_faults_of_a_continuous_vector(size, method):
    """The potential makes each element Gamma(6, 1)."""
    with pm.Model() as model:
        pm.Potential("tilt", 4 * pt.log(pm.Gamma("x", 2, 1, shape=size)).sum())
    reference, rng = build_reference(model), np.random.default_rng(0)
    x = rng.gamma(6, size=(*SIZE, size))
    report = pmc.validate({"x": x}, reference)
    assert (report.verdict, report.references) == ("pass", {"x": method}), report
    assert f"Reference for x: {method}, which cannot see" in repr(report)
    assert repr(pickle.loads(pickle.dumps(report))) == repr(report)
    log_x = np.log(x[..., 1])
    two_points = log_x.mean() + log_x.std() * rng.choice([-1, 1], SIZE)
    for wrong, phrase in [
        (np.exp(log_x + 0.15 * log_x.std()), "too high"),
        (np.exp(log_x.mean() + 0.88 * (log_x - log_x.mean())), "too small"),
        (rng.gamma(5, size=SIZE), "too low"),
        (np.exp(two_points + rng.normal(0, 0.01, SIZE)), ""),
        (rng.gamma(2, size=SIZE), ""),
    ]:
        draws = x.copy()
        draws[..., 1] = wrong
        report = pmc.validate({"x": draws}, reference)
        assert (report.verdict, report.worst) == ("fail", "x[1]"), report
        assert phrase in repr(report)


def test_importance_sampling_finds_a_false_correlation_and_counts_its_own_error():
    with pm.Model() as model:
        pm.Potential("tilt", -(pm.Normal("x", shape=6) ** 2).sum() / 2)
    reference, rng = build_reference(model), np.random.default_rng(1)
    cov = np.eye(6) + 0.15 * (np.eye(6, k=5) + np.eye(6, k=-5))
    report = pmc.validate({"x": rng.multivariate_normal(np.zeros(6), cov / 2, SIZE)}, reference)
    assert report.verdict == "fail"
    assert report.worst in ("x[0] + x[5]", "x[0] - x[5]")
    rows = report._rows.iloc[:6]
    np.testing.assert_allclose(rows["exact_sd"], 0.5**0.5, rtol=0.01)
    # The reference's cdf is as accurate as the ECDF of ``reference_size`` exact draws.
    for rule, _ in reference.get_quadrature(4000, rng).elements[model["x"]].values():
        distance = np.abs(rule.levels - stats.norm(0, 0.5**0.5).cdf(rule.values)).max()
        assert 0.1 < distance * rule.reference_size**0.5 < stats.kstwobign.isf(0.001)


def test_stein_identities_find_a_shift_along_a_ridge():
    cov = 0.99 + 0.01 * np.eye(32)
    with pm.Model() as model:
        x = pm.Flat("x", shape=32)
        pm.Potential("ridge", -x @ np.linalg.inv(cov) @ x / 2)
    reference = build_reference(model)
    draws = np.random.default_rng(2).multivariate_normal(np.zeros(32), cov, SIZE)
    assert pmc.validate({"x": draws}, reference).passed
    report = pmc.validate({"x": draws + 0.15}, reference)
    assert report.verdict == "fail"
    assert report.table.loc[report.worst, "check"] == "stein joint"


@pytest.mark.parametrize("rho", [0.0, 0.8, -0.6])
def test_stein_false_alarms(rho):
    """Each row is a run on the log of an exponential variable, whose gradient is skewed."""
    noise = np.random.default_rng(3).normal(size=(300, 4, 600)) * np.sqrt(1 - rho**2)
    x = np.log(-special.log_ndtr(signal.lfilter([1], [1, -rho], noise)[..., 100:]))
    sd = np.pi / np.sqrt(6)
    rows = _check_batch((x + np.euler_gamma) / sd, (1 - np.exp(x)) * sd, 1.0)
    assert rows["is_heavy_tailed"].mean() < 0.05
    assert (rows[["p_mean", "p_sd", "p_shape"]] < 0.01).sum().max() <= stats.binom.isf(
        0.002, 300, 0.01
    )


def test_a_heavy_tailed_gradient_is_inconclusive():
    """In a centred funnel the gradient, -x / scale**2, has no variance."""
    with pm.Model() as model:
        x = pm.Normal("x", 0, pm.HalfNormal("scale"), shape=31)
        pm.Potential("flat", 0 * x.sum())
    rng = np.random.default_rng(4)
    scale = np.abs(rng.normal(size=SIZE))
    draws = {"scale": scale, "x": scale[..., None] * rng.normal(size=(*SIZE, 31))}
    report = pmc.validate(draws, model)
    assert report.verdict == "inconclusive"
    assert "has heavy tails" in repr(report)


@pytest.mark.parametrize(
    ("log_weight", "phrase"), [(3.0, "discontinuous"), (-np.inf, "zero or undefined")]
)
def test_a_likelihood_that_the_gradient_omits_does_not_pass(log_weight, phrase):
    """These draws satisfy the Stein identities of the prior, or break them although correct."""
    with pm.Model() as model:
        pm.Potential("step", pt.switch(pm.Normal("x", shape=31)[0] < -0.5, log_weight, 0.0))
    x = np.random.default_rng(5).normal(size=(*SIZE, 31))
    if log_weight < 0:
        x[..., 0] = stats.truncnorm(-0.5, np.inf).rvs(SIZE, random_state=5)
    with pytest.raises(pmc.NotConjugateError, match=phrase):
        pmc.validate({"x": x}, model)


def test_stein_identities_with_a_kink_a_simplex_and_a_discrete_variable():
    with pm.Model() as model:
        p, x = pm.Dirichlet("p", [2, 2, 2]), pm.Laplace("x", 0, 1, shape=30)
        pm.Potential("tilt", 3 * pt.log(p[0]) - pt.abs(x[0]) * pm.Bernoulli("k", 0.5))
        pm.Normal("forecast", x[0])
    rng = np.random.default_rng(6)
    k, x = (rng.random(SIZE) < 1 / 3).astype(int), rng.laplace(size=(*SIZE, 30))
    x[..., 0] /= 1 + k
    draws = {"p": rng.dirichlet([5, 2, 2], SIZE), "x": x, "k": k, "forecast": rng.normal(x[..., 0])}
    report = pmc.validate(draws, reference := build_reference(model))
    assert report.passed, report
    assert report.references["k"] == "conditional enumeration"
    wrong = pmc.validate(draws | {"p": rng.dirichlet([2, 2, 2], SIZE)}, reference)
    assert wrong.verdict == "fail"
    assert wrong.worst.startswith("p[coordinate")
    with pytest.raises(pmc.NotConjugateError, match="var_names omits"):
        pmc.validate(draws, model, var_names="x")


@pytest.mark.parametrize("max_elements", [0, np.inf], ids=["one at a time", "vectorised"])
def test_the_gradient_of_a_logistic_regression(monkeypatch, max_elements):
    monkeypatch.setattr(
        "pymc_conjugate.validation.gradient._MAX_INTERPRETED_ELEMENTS", max_elements
    )
    rng = np.random.default_rng(7)
    X, y, b = rng.normal(size=(9, 2)), np.arange(9) % 2, rng.normal(0, 30, (5, 2))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=X @ pm.Flat("b", shape=2), observed=y)
    gradient = ModelGradient(ModelGraph(model), {model["b"]: (2,)}, len(b))
    expected = special.log_expit((2 * y - 1) * (b @ X.T)).sum(axis=1)
    np.testing.assert_allclose(gradient.compute_logp(b), expected)
    np.testing.assert_allclose(gradient.compute_gradient(b), (y - special.expit(b @ X.T)) @ X)


@pytest.mark.parametrize(
    ("is_conjugate", "method"), [(True, "enumeration"), (False, "conditional enumeration")]
)
def test_a_change_point(is_conjugate, method):
    with pm.Model() as model:
        rate, is_after = (
            pm.Gamma("rate", 3, 1, shape=2),
            np.arange(6) >= pm.DiscreteUniform("t", 1, 5),
        )
        pm.Poisson("y", pt.switch(is_after, rate[1], rate[0]), observed=COUNTS)
        if not is_conjugate:
            pm.Potential("flat", 0 * rate.sum())
    states, rng = np.arange(1, 6), np.random.default_rng(8)
    before = COUNTS.cumsum()[:5]
    shapes = 3 + np.column_stack([before, COUNTS.sum() - before])
    rates = 1 + np.column_stack([states, 6 - states])
    posterior = special.softmax((special.gammaln(shapes) - shapes * np.log(rates)).sum(axis=1))
    for probabilities, verdict in ((np.full(5, 0.2), "fail"), (posterior, "pass")):
        index = rng.choice(5, SIZE, p=probabilities)
        draws = {"t": states[index], "rate": rng.gamma(shapes[index], 1 / rates[index])}
        report = pmc.validate(draws, model)
        assert (report.verdict, report.references["t"]) == (verdict, method), report
    plt.close(report.plot(max_panels=1))
    if is_conjugate:
        assert report.table.loc["t", "exact_mean"] == pytest.approx(posterior @ states)


def test_enumeration_finds_a_wrong_dependence():
    with pm.Model() as model:
        a, b = pm.Bernoulli("a", 0.5), pm.Categorical("b", np.ones(3) / 3)
        pm.Normal("y", a - b, observed=0)
    rng = np.random.default_rng(9)
    table = stats.norm.pdf(np.arange(2)[:, None] - np.arange(3))
    a, b = np.divmod(rng.choice(6, SIZE, p=table.ravel() / table.sum()), 3)
    assert pmc.validate({"a": a, "b": b}, model).passed
    assert pmc.validate({"b": b}, model, var_names="b").passed
    report = pmc.validate({"a": rng.permuted(a, axis=1), "b": b}, model)
    assert report.verdict == "fail"
    assert report.table.loc[["a", "b"], "verdict"].tolist() == ["pass", "pass"]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(0, 100))
def test_whitened_states_are_sequential_conditionals(lengths, seed):
    rng = np.random.default_rng(seed)
    table, joint = np.array(list(np.ndindex(*lengths))), rng.uniform(0.1, 1, lengths)
    state, jitter = rng.choice(table), rng.uniform(0.1, 0.9, len(lengths))
    scores, _ = _whiten_states(table - 2, np.log(joint).reshape(1, -1), state[None] - 2, jitter)
    for value, fraction, score in zip(state, jitter, scores[0], strict=True):
        pmf = joint.reshape(len(joint), -1).sum(axis=1) / joint.sum()
        assert special.ndtr(score) == pytest.approx(pmf[:value].sum() + fraction * pmf[value])
        joint = joint[value]
