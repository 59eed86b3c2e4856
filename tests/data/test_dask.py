"""Dask collections give the answer of the same data in memory."""

import os

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import pymc_conjugate as pmc
from tests.pairs.cases import assert_close, every_case
from tests.pairs.test_contract import assert_same_pair

rng = np.random.default_rng(0)
frame = pd.DataFrame(rng.normal(size=(2000, 3)), columns=["y", "a", "b"])
frame["site"] = np.arange(2000) // 700
y, X = frame["y"].to_numpy(), frame[["a", "b"]].to_numpy()
line = pmc.LinearRegression([0, 0], 1, 2, 3)
MU = np.linalg.solve(np.eye(2) + X.T @ X, X.T @ y)


@every_case
def test_every_pair_takes_arrays(case):
    lazy = {name: da.from_array(np.asarray(x), chunks=2) for name, x in case.data.items()}
    actual = case.pair.update(**lazy, **case.shared, progressbar=False)
    assert_same_pair(actual, case.pair.update(**case.get_rows()))


def test_mixed_chunks_and_containers(capsys):
    lazy = dd.from_pandas(frame, npartitions=3)
    labelled = xr.DataArray(X, dims=["row", "column"], coords={"column": ["a", "b"]})
    for outcome, design in [
        (da.from_array(y, chunks=300), da.from_array(X, chunks=(110, 1))),
        (y, da.from_array(X, chunks=500)),
        (lazy["y"], lazy[["a", "b"]].values),
        (xr.DataArray(y, dims="row").chunk(900), labelled.chunk(row=700)),
    ]:
        assert_close(line.update(outcome, design).mu, MU)
        assert "100%" in capsys.readouterr().err
    with pytest.raises(ValueError, match="same partitions"):
        line.update(lazy["y"], dd.from_pandas(frame[["a", "b"]], npartitions=2))
    with pytest.raises(ValueError, match="partitioned like"):
        line.update(y, lazy[["a", "b"]])


def test_a_frame_is_read_once_with_groups_and_empty_partitions():
    reads = []

    def read(start):
        reads.append(start)
        return frame[start : start + 100]

    lazy = dd.from_map(read, range(0, 2200, 100), meta=frame[:0])
    actual = line.update(lazy["y"], lazy[["a", "b"]], groups=lazy["site"], progressbar=False)
    assert sorted(reads) == list(range(0, 2200, 100))
    expected = line.update(y, frame[["a", "b"]], groups=frame["site"])
    pd.testing.assert_frame_equal(actual.summary(), expected.summary(), rtol=1e-9)


def test_missing_values_are_counted_over_partitions():
    holes = frame.copy()
    holes.loc[[1234, 1900], "b"] = np.nan
    lazy = dd.from_pandas(holes, npartitions=20)
    with pytest.raises(ValueError, match=r"X\[1234, 1\], in column 'b', is nan \(the first of 2"):
        line.update(lazy["y"], lazy[["a", "b"]], progressbar=False)
    actual = line.update(lazy["y"], lazy[["a", "b"]], nan_policy="omit", progressbar=False)
    assert_same_pair(actual, line.update(holes.dropna()["y"], holes.dropna()[["a", "b"]]))


def test_a_cluster_survives_a_killed_worker(tmp_path, capsys):
    dd.from_pandas(frame, npartitions=20).to_parquet(tmp_path / "data")
    marker = tmp_path / "killed"

    def die_once(partition):
        if 1000 in partition.index and not marker.exists():
            marker.touch()
            os._exit(1)
        return partition

    with (
        dask.config.set({"temporary-directory": str(tmp_path)}),
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster),
    ):
        lazy = dd.read_parquet(tmp_path / "data").map_partitions(die_once, meta=frame[:0])
        actual = line.update(lazy["y"], lazy[["a", "b"]])
    assert marker.exists()
    assert "100%" in capsys.readouterr().out
    assert_close(actual.mu, MU)
