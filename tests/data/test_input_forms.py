"""The same data give the same posterior, in any container."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from scipy import sparse

import pymc_conjugate as pmc
from tests.pairs.cases import assert_close

pytestmark = pytest.mark.usefixtures("disable_compilation")

X = np.array([[1, 120, 0], [1, 100, 1], [1, 127, 1], [1, 3, 0], [1, 50, 1]])
y, NAMES = np.array([100, 90, 127, 5, 60]), ["one", "size", "flag"]
frame, DIAGONAL = pd.DataFrame(X, columns=NAMES), np.array([1.0, 2.0, 3.0])
line, scalars = pmc.LinearRegression(np.zeros(3), DIAGONAL, 2, 3), pmc.NormalGamma(0, 1, 2, 3)
MU = np.linalg.solve(np.diag(DIAGONAL) + X.T @ X, X.T @ y)


def to_labelled_array(df):
    return xr.DataArray(df.to_numpy(), dims=["row", "column"], coords={"column": list(df)})


FRAMES = [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas, to_labelled_array, xr.Dataset]


@pytest.mark.parametrize(
    ("outcome", "design"),
    [
        (y.tolist(), X.tolist()),
        (y.astype("int8"), X.astype("int8")),
        (y.astype(">f4"), np.asfortranarray(X, "float16")),
        (np.ma.array(y), np.ma.array(X, mask=False)),
        (pd.Series(y, dtype="Int8"), frame.astype({"size": "UInt8", "flag": "boolean"})),
        (pd.Series(map(Decimal, y.tolist())), frame.astype({"size": object, "flag": bool})),
        (pd.DataFrame({"y": y}), frame.astype({"size": "category", "one": "int8[pyarrow]"})),
        (pl.Series(y), pl.from_pandas(frame).cast({"flag": pl.Boolean, "size": pl.Decimal(9, 2)})),
        (pa.chunked_array([y]), pa.Table.from_pandas(frame)),
        (xr.DataArray(y, dims="row"), to_labelled_array(frame).T),
        (y, sparse.coo_matrix(X.astype("int8"))),
    ],
)
def test_containers_agree(outcome, design):
    assert_close(line.update(outcome, X=design).mu, MU)
    assert_close(line.update(outcome, X=design, groups=["a"] * 5).mu, MU[None])
    assert_close(line.path(outcome, X=design).last.mu, MU)


@pytest.mark.parametrize("convert", FRAMES)
def test_columns_are_aligned_by_name(convert):
    first, later = convert(frame[:2]), frame[2:][["flag", "one", "size"]]
    start = line.update(y[:2], X=first)
    merged = line.statistics(y[:2], X=first) + line.statistics(y[2:], X=convert(later))
    for actual in (
        start.update(y[2:], X=convert(later)),
        start.update(line.statistics(y[2:], X=convert(later))),
        start.update(y[2], X=later.iloc[0]).update(y[3:], X=X[3:]),
        line.update(merged),
    ):
        assert_close(actual.mu, MU)
        assert list(actual.summary().index) == [*(f"coefficients[{x}]" for x in NAMES), "tau"]
        assert list(actual.draw(2)["coefficients_dim_0"]) == NAMES
        assert_close(actual.predictive(X=convert(later)).mean, X[2:] @ MU)
    with pytest.raises(ValueError, match=r"missing \['size'\]"):
        start.update(y[2:], X=convert(later.drop(columns="size")))
    with pytest.raises(ValueError, match=r"extra \['more'\]"):
        start.update(y[2:], X=convert(later.assign(more=1)))


def test_a_named_prior_sets_the_order():
    mu, backwards = pd.Series(0.0, NAMES), frame[NAMES[::-1]]
    precision = pd.DataFrame(np.diag(DIAGONAL), NAMES, NAMES).iloc[::-1, [1, 0, 2]]
    assert_close(pmc.LinearRegression(mu, precision, 2, 3).update(y, backwards).mu, MU)
    assert_close(
        pmc.ops.linear_regression_posterior(mu, precision, 2, 3, y, backwards)[0].eval(), MU
    )
    assert_close(line.update(y, pd.DataFrame(X)[[2, 0, 1]]).mu, MU)


def test_outcome_and_batch_columns_are_aligned():
    for prior, read in [
        (pmc.NormalInverseWishart(np.zeros(3), 1, 3, np.eye(3)), "Psi"),
        (pmc.DirichletMultinomial(DIAGONAL), "a"),
        (pmc.GammaPoisson(DIAGONAL, 1), "alpha"),
    ]:
        start, later = prior.update(frame[:2]), frame[2:][["flag", "one", "size"]]
        for actual in (start.update(later), start.update(prior.statistics(later))):
            assert_close(getattr(actual, read), getattr(prior.update(X), read))
            assert actual.summary().index[1].endswith("[size]")


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: pd.Categorical(x, ["a", "b", "c"]),
        lambda x: pd.Series(x, dtype=pd.CategoricalDtype(["a", "b", "c"])),
        lambda x: pl.Series(x, dtype=pl.Enum(["a", "b", "c"])),
        lambda x: pl.Series(x, dtype=pl.Categorical),
    ],
)
def test_category_labels(convert):
    post = pmc.DirichletCategorical([1, 1, 1]).update(convert(["c", "a", "c", "b"]))
    post = post.update(pd.Categorical(["c", "b"], ["c", "b"])).update(
        ["c", None], nan_policy="omit"
    )
    assert post.mean["p"].to_series().to_dict() == pytest.approx({"a": 0.2, "b": 0.3, "c": 0.5})
    assert_close(post.predictive().logp("c"), np.log(0.5))
    with pytest.raises(ValueError, match=r"holds \['d'\]"):
        post.update(["d"])


def test_numbers_as_category_labels():
    assert list(pmc.DirichletCategorical([1, 1, 1]).update(pd.Categorical([2, 0, 2])).a) == [
        2,
        1,
        3,
    ]
    with pytest.raises(ValueError, match="below the 3 categories"):
        pmc.DirichletCategorical([1, 1, 1]).update(pd.Categorical([1, 2, 3]))
    die = pmc.DirichletCategorical(pd.Series(1, index=[1, 2, 3]))
    assert list(die.update(1).update([3, 3]).a) == [2, 1, 3]


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a", "b"],
        [2**60 + 1, 2**60, 2**60 + 1],
        [True, False, True],
        [datetime.date(2020, 1, day) for day in (2, 1, 2)],
    ],
)
def test_group_labels_in_any_container(labels, tmp_path):
    pair = pmc.GammaPoisson(1, 1)
    for convert in (list, np.array, pd.Series, pd.Categorical, pl.Series):
        pair.update([1, 2, 3], groups=convert(labels)).save(tmp_path / "pair.json")
        pair = pmc.load(tmp_path / "pair.json")
    pair = pair.update([1, 2, 3, 9], groups=pl.Series([*labels, None]), nan_policy="omit")
    assert list(pair.alpha) == [13, 25]
    assert pair.sel(labels[1]).alpha == 13


@pytest.mark.parametrize(
    "values",
    [
        [1, None, 0],
        np.ma.array([1, 7, 0], mask=[0, 1, 0]),
        pd.Series([1, None, 0], dtype="Int64"),
        pd.Series([True, None, False], dtype="boolean"),
        pd.Series([1, pd.NA, 0], dtype=object),
        pd.Series([1, None, 0], dtype="category"),
        pl.Series([True, None, False]),
        pl.DataFrame({"k": [1, None, 0]}),
    ],
)
def test_missing_values_in_any_container(values):
    with pytest.raises(ValueError, match=r"k\[1\].* \(1 missing value\)"):
        pmc.BetaBernoulli(1, 1).update(values)
    post = pmc.BetaBernoulli(1, 1).update(values, nan_policy="omit")
    assert (post.alpha, post.beta) == (2, 2)


def test_missing_values_in_a_sparse_design():
    design, outcome = sparse.csr_array(np.r_[X, [[0, np.nan, 0]]]), np.r_[y, 1]
    with pytest.raises(ValueError, match=r"X\[5, 1\] is nan"):
        line.update(outcome, design)
    assert_close(line.update(outcome, design, nan_policy="omit").mu, MU)


@pytest.mark.parametrize("convert", FRAMES[:3])
@pytest.mark.parametrize(
    ("column", "error", "message"),
    [
        (list("12345"), TypeError, "column 'size' holds text"),
        (pd.Categorical(list("abcde")), TypeError, "column 'size' holds text"),
        (pd.date_range("2020", periods=5), TypeError, "column 'size' holds dates"),
        ([1, 2, np.inf, 4, 5], ValueError, r"X\[2, 1\], in column 'size', is inf"),
    ],
)
def test_invalid_columns_are_named(convert, column, error, message):
    with pytest.raises(error, match=message):
        line.update(y, X=convert(frame.assign(size=column)))


def test_rows_in_different_orders_are_rejected():
    with pytest.raises(ValueError, match="same row labels in different orders"):
        line.update(pd.Series(y)[::-1], X=frame)


def test_xarray_arguments_align_by_dim():
    k, n = xr.DataArray([[0, 1], [2, 3]], dims=["day", "arm"]), xr.DataArray([1, 9], dims="day")
    assert list(pmc.BetaBinomial([1, 1], 1).update(k, n).beta) == [9, 7]
