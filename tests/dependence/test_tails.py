"""`summary` reports only moments that exist. Expected counts follow from the densities' tails."""

import numpy as np
import pymc as pm
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import pymc_conjugate as pmc
from pymc_conjugate.dependence import tail_bounds

pytestmark = pytest.mark.usefixtures("disable_compilation")


def declare_student(df):
    precision = pm.Gamma("precision", df / 2, df / 2)
    location = pm.Normal("location", 0, tau=precision)
    pm.Normal("y", location, tau=precision, observed=0.0)
    return location  # Student-t with df + 1 degrees of freedom.


def declare_odds(b):
    p = pm.Beta("p", 3, b)
    return p / (1 - p)


def declare_sparse_product():
    design = pytensor.sparse.as_sparse_variable(scipy.sparse.csr_matrix(np.eye(2)))
    return pytensor.sparse.dot(design, pm.Gamma("g", 9, 1, shape=(2, 1)))


# Each expression, and how many of its mean and sd exist.
CASES = {
    "shifted reciprocal": (lambda: 1 + 1 / pm.Gamma("g", [0.7, 1, 1.5, 2, 9], 1), [0, 0, 1, 1, 2]),
    "indexed reciprocal": (lambda: 1 + 1 / pm.Gamma("g", [0.7, 9], 1)[[1, 0]], [2, 0]),
    "summed reciprocal": (lambda: (1 / pm.Gamma("g", [0.7, 9], 1)).sum(), [0]),
    "normal ratio": (lambda: pm.Normal("a") / pm.Normal("b", 50, 1), [0]),
    "gamma ratio": (lambda: pm.Gamma("a", 2, 1) / pm.Gamma("b", [1, 2, 30], 1), [0, 1, 2]),
    "odds": (lambda: declare_odds([1, 2, 20]), [0, 1, 2]),
    "log odds": (lambda: pt.log(declare_odds(0.5)), [2]),
    "exp of normal": (lambda: pt.exp(np.ones((2, 3)) @ pm.Normal("b", shape=3)), [2, 2]),
    "exp of student": (lambda: pt.exp(declare_student(100)), [0]),
    "exp of gamma": (lambda: pt.exp(pm.Gamma("g", 2, [0.9, 1.5, 9])), [0, 1, 2]),
    "square of student": (lambda: declare_student(2) ** 2, [1]),
    "sigmoid of student": (lambda: pt.sigmoid(declare_student(0.1)), [2]),
    "clipped ratio": (lambda: pt.clip(1 / pm.Normal("b"), -3, 3), [2]),
    "cauchy": (lambda: 2 * pm.Cauchy("c", 0, 1) + pm.HalfCauchy("h", 1), [0]),
    "student": (lambda: pm.StudentT("t", [1, 2, 9], mu=pm.Normal("m")), [0, 1, 2]),
    "half student": (lambda: pm.HalfStudentT("t", [2, 9], 1), [1, 2]),
    "scale mixture": (lambda: pm.Logistic("x", 0, pm.InverseGamma("s", [0.9, 9], 1)), [0, 2]),
    "lognormal mixture": (lambda: pm.LogNormal("x", 0, pm.InverseGamma("s", 50, 5)), [0]),
    "no rule, light tails": (lambda: pm.SkewNormal("x", alpha=2), [2]),
    "no rule, sparse product": (declare_sparse_product, [2, 2]),
    "no rule, heavy tails": (lambda: pt.linalg.inv(pm.Normal("x", shape=(2, 2)))[0, 0], [0]),
}


@pytest.mark.parametrize(("declare", "expected"), CASES.values(), ids=CASES)
def test_summary_reports_only_existing_moments(declare, expected):
    with pm.Model():
        pm.Deterministic("value", declare())
        table = pmc.exact_posterior().summary("value")
    assert np.isfinite(table[["mean", "sd"]]).sum(axis=1).tolist() == expected
    assert np.isfinite(table[["eti89_lb", "eti89_ub"]]).all(axis=None)


def test_summary_marks_rows_from_draws():
    with pm.Model():
        rate = pm.Gamma("rate", 2, 1)
        pm.Poisson("k", rate, observed=[3, 4])
        pm.Deterministic("no_events", pt.exp(-rate))
        exact = pmc.exact_posterior()
    table = exact.summary()
    assert table["draws"].to_dict() == {"rate": 0, "no_events": 40_000}
    mean, sd = table.loc["no_events", ["mean", "sd"]]
    assert mean == pytest.approx((3 / 4) ** 9, abs=4 * sd / 200)
    assert "draws" not in exact.summary("rate")


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.floats(0.1, 20), st.floats(0.1, 5), st.floats(-10, -0.1))
def test_negative_power_of_a_gamma_variable(shape, exponent, factor):
    """``E[g ** -q]`` is finite exactly for ``q < shape``."""
    with np.errstate(all="ignore"):
        gamma = tail_bounds.make_bounds(0, low_order=shape, rate=1)
        power = tail_bounds.raise_to_power(gamma, tail_bounds.make_constant(-exponent))
        assert tail_bounds.scale(power, factor).moment_order == pytest.approx(shape / exponent)
