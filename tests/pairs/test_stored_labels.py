"""Labels of every type keep their values in every container and in saved files."""

import datetime
import uuid
from decimal import Decimal
from fractions import Fraction

import dask.dataframe as dd
import dateutil.tz
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import pymc_conjugate as pmc
from tests.pairs.cases import assert_close

DAYS = pd.date_range("2026-03-28", periods=2, freq="2D")
prior = pmc.GammaPoisson(1, 1)

CONTAINERS = {
    "array": lambda x: x,
    "chunked": lambda x: pa.chunked_array([x[:1], x[1:]]),
    "dictionary": lambda x: pa.chunked_array(
        [x[:1].dictionary_encode(), x[1:].dictionary_encode()]
    ),
    "encoded nulls": lambda x: x.dictionary_encode(null_encoding="encode"),
    "record batch": lambda x: pa.record_batch({"x": x}),
    "polars": pl.Series,
    "pandas array": pd.arrays.ArrowExtensionArray,
    "pandas index": lambda x: pd.Index(pd.arrays.ArrowExtensionArray(x)),
    "pandas dictionary": lambda x: pd.Series(pd.arrays.ArrowExtensionArray(x.dictionary_encode())),
}


@pytest.mark.parametrize("convert", CONTAINERS.values(), ids=CONTAINERS)
def test_arrow_backed_columns_keep_values_and_nulls(convert):
    for labels, arrow_type in [
        (["a", "b"], None),
        ([2**53, 2**53 + 1], None),
        ([2**64 - 2, 2**64 - 1], pa.uint64()),
        (list(DAYS.tz_localize("Europe/Oslo")), None),
    ]:
        column = convert(pa.array([labels[1], None, labels[0], labels[1]], arrow_type))
        posterior = prior.update([1, 2, 4, 8], groups=column, nan_policy="omit")
        assert list(map(str, posterior.groups)) == list(map(str, labels))
        assert_close(posterior.alpha, [5, 10])
    assert prior.update(convert(pa.array([3, None, 5, 3])), nan_policy="omit").alpha == 12
    shares = pmc.DirichletCategorical(pd.Series({"b": 1.0, "a": 1.0}))
    assert_close(
        shares.update(convert(pa.array(["a", None, "b", "a"])), nan_policy="omit").a, [2, 3]
    )


def test_ordered_dictionary_names_the_categories():
    order = ["small", "medium", "large"]
    column = pa.array(pd.Categorical(["large", "small", "large"], order, ordered=True))
    for data in (
        column,
        pa.chunked_array([column]),
        pd.Series(pd.arrays.ArrowExtensionArray(column)),
    ):
        posterior = pmc.DirichletCategorical([1, 2, 3]).update(data)
        assert_close(posterior.a, [2, 2, 5])
        assert list(posterior.mean["p_dim_0"]) == order


def test_groups_beside_a_frame_keep_their_time_zone():
    days = DAYS.tz_localize("Asia/Tokyo")
    counts = pl.DataFrame({"a": [1, 2], "b": [4, 8]})
    posterior = prior.update(counts, groups=pl.Series(pd.Series(days)))
    assert posterior.groups.equals(days)
    assert posterior.sel("2026-03-30").alpha == 11


def test_signed_and_unsigned_groups_merge_exactly():
    posterior = prior.update([1, 2], groups=np.array([2**60, -1]))
    posterior = posterior.update([4], groups=np.array([2**60 + 1], "uint64"))
    assert posterior.groups.tolist() == [-1, 2**60, 2**60 + 1]
    assert_close(posterior.alpha, [3, 2, 5])


@pytest.mark.parametrize("partition_count", [1, 2, 4])
def test_dask_row_labels_follow_the_rule_for_pandas(partition_count):
    counts = pd.Series(np.arange(8))

    def update(exposure):
        lazy = [dd.from_pandas(x, partition_count, sort=False) for x in (counts, exposure)]
        return prior.update(*lazy, progressbar=False)

    with pytest.raises(ValueError, match="counts and exposure have the same row labels"):
        update((counts + 1).iloc[np.roll(np.arange(8), 4)])
    assert update(pd.Series(2.0, index=range(100, 108))).beta == 17


@pytest.mark.parametrize(
    "labels",
    [
        pd.IntervalIndex.from_breaks([-np.inf, 0, np.inf]),
        pd.IntervalIndex.from_arrays(DAYS.tz_localize("CET"), DAYS.shift(1).tz_localize("CET")),
        pd.period_range("2026-01-01", periods=2, freq="W"),
        pd.period_range("2026-01-01", periods=2, freq="Q-NOV"),
        DAYS.tz_localize("dateutil/America/New_York"),
        DAYS.tz_localize(dateutil.tz.tzutc()),
        DAYS.tz_localize(dateutil.tz.tzoffset("IST", 19800)),
        DAYS.tz_localize(datetime.timezone(datetime.timedelta(hours=-3), "BRT")),
        DAYS.as_unit("ns") + pd.Timedelta(1, "ns"),
        pd.to_timedelta([-1, 5], unit="ns"),
        pd.Index(DAYS.date),
        pd.Index([datetime.time(9), datetime.time(17, 30)]),
        pd.Index([Decimal("0.10"), Decimal("1e30")]),
        pd.Index([Fraction(1, 3), Fraction(1, 2)]),
        pd.Index([uuid.UUID(int=1), uuid.UUID(int=2)]),
        pd.Index([b"\x00", b"\xff"]),
        pd.Index([2**70, 2**70 + 1]),
        pd.Index([2**64 - 2, 2**64 - 1], dtype="uint64"),
        pd.Index([2**60, 2**60 + 1], dtype="Int64"),
        pd.Index([0.1, np.inf], dtype="float32"),
        pd.Index(["1", "nan"]),
        pd.CategoricalIndex(pd.cut([1, 30], [0, 18, np.inf])),
        pd.MultiIndex.from_arrays([["a", "b"], DAYS]),
    ],
    ids=lambda labels: f"{labels.dtype}-{labels.inferred_type}",
)
def test_saved_labels_match_later_data(labels, tmp_path):
    path, counts = tmp_path / "pair.json", pd.Series([1, 5], labels)
    prior.update(counts.values, groups=labels).save(path)
    assert_close(pmc.load(path).update([5, 1], groups=labels[::-1]).alpha, [3, 11])
    pmc.GammaPoisson(counts, 1).save(path)
    assert_close(pmc.load(path).update(counts.iloc[::-1]).alpha, [2, 10])


@pytest.mark.parametrize("labels", [[frozenset("a"), frozenset("b")], [1j, 2j]])
def test_save_rejects_other_labels_before_writing(labels, tmp_path):
    prior.save(tmp_path / "pair.json")
    with pytest.raises((TypeError, ValueError), match=r"frozenset|1j"):
        pmc.GammaPoisson(pd.Series([1, 2], labels), 1).save(tmp_path / "pair.json")
    assert pmc.load(tmp_path / "pair.json").alpha == 1


def test_xarray_time_zone_and_polars_128_bit_integers():
    days = DAYS.tz_localize("Asia/Tokyo")
    posterior = prior.update(pl.Series([1, 5], dtype=pl.Int128), groups=xr.DataArray(days))
    assert posterior.groups.equals(days)
    assert_close(posterior.alpha, [2, 6])
