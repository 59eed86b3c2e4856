"""Labelled arguments are aligned by label, in any order."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import pymc_conjugate as pmc
from tests.pairs.cases import assert_close

scalars = pmc.NormalGamma(0, 1, 2, 1)
vectors = pmc.NormalWishart([0, 0], 1, 3, np.eye(2))
frame = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": [10.0, 20.0, 60.0]})
orders = st.permutations(range(3))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from([[0, 1, 2], [101, 205, 7], ["x", "y", "z"]]), orders, orders)
def test_members_and_categories_with_any_labels(labels, first, second):
    counts = pd.Series([1, 20, 300], index=labels)
    one, two = counts.iloc[first], counts.iloc[second]
    batch, shares = pmc.GammaPoisson(np.ones(3), 1), pmc.DirichletMultinomial(np.ones(3))
    for prior, name in [(batch, "alpha"), (shares, "a")]:
        merged = prior.update(prior.statistics(one) + prior.statistics(two))
        for post in (merged, prior.update(one).update(two)):
            assert_close(getattr(post, name), 1 + 2 * one.to_numpy())
    assert_close(pmc.GammaPoisson(one, 1).update(two).alpha, 2 * one.to_numpy())


def test_row_numbers_match_by_position_but_a_changed_member_is_rejected():
    post = pmc.GammaPoisson([1, 1], 1).update(pd.Series([1, 20], index=[4, 5]))
    assert_close(post.update(pd.Series([1, 20], index=[6, 7])).alpha, [3, 41])
    with pytest.raises(ValueError, match=r"missing \[4\]; extra \[6\]"):
        post.update(pd.Series([1, 20], index=[5, 6]))


def test_a_series_by_column_beside_a_frame():
    assert_close(scalars.statistics(frame, weights=pd.Series({"b": 1, "a": 0})).mean, 30)
    assert_close(scalars.statistics(frame, groups=pd.Series({"b": "B", "a": "A"})).mean, [2, 30])
    with pytest.raises(ValueError, match=r"weights must have the columns.*extra \['c'\]"):
        scalars.statistics(frame, weights=pd.Series({"b": 1, "c": 0}))


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("rows", [2, 3])
def test_a_series_by_row_beside_a_frame(library, rows):
    counts = library.DataFrame(frame[:rows].to_dict("list"))
    post = pmc.GammaPoisson([1, 1], 1).update(counts, exposure=library.Series([1, 100, 5][:rows]))
    assert_close(post.beta, [1 + sum([1, 100, 5][:rows])] * 2)


def test_xarray_labels_on_a_later_dimension():
    y = xr.DataArray(frame, dims=["day", "arm"])
    groups = xr.DataArray(["B", "A"], coords={"arm": ["b", "a"]})
    assert_close(scalars.statistics(y, groups=groups).mean, [2, 30])
    assert_close(scalars.statistics(y, weights=groups == "B").mean, 30)


def test_lists_of_rows_keep_their_masks_and_labels():
    masked = list(np.ma.array([[1.0, 999.0], [2.0, 3.0]], mask=[[0, 1], [0, 0]]))
    assert_close(vectors.statistics(masked, nan_policy="omit").mean, [2, 3])
    rows = [frame.iloc[0], frame.iloc[2][["b", "a"]]]
    assert_close(vectors.statistics(rows).mean, [2, 35])


def test_a_huge_predictive_covariance_is_rejected():
    new = pmc.LinearRegression([0, 0], 1, 2, 1).predictive(np.ones((1_000_000, 2)))
    with pytest.raises(MemoryError, match=r"8,000\.0 GB"):
        _ = new.cov
