"""Fit a regression to more data than the workers may hold, and print a Markdown table.

    python -m benchmarks.out_of_core [--files 120]

The data are stored temporarily as Parquet files of 100,000 rows and as one memory-mapped array.
Both fits must agree with the normal equations, which are accumulated as the files are written.
"""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster

import pymc_conjugate as pmc

ROWS_PER_FILE, WORKER_COUNT, MEMORY_LIMIT = 100_000, 2, 700e6
COLUMNS = [f"x{i}" for i in range(20)]


def write_data(directory, file_count):
    """Write the data, and return the posterior mean under a unit prior."""
    rng, p = np.random.default_rng(0), len(COLUMNS)
    slopes, products = rng.normal(size=p), np.zeros((p + 1, p + 1))
    mapped = np.lib.format.open_memmap(
        directory / "rows.npy", "w+", float, (file_count * ROWS_PER_FILE, p + 1)
    )
    for index in range(file_count):
        X = rng.normal(size=(ROWS_PER_FILE, p))
        rows = np.c_[X, X @ slopes + rng.normal(size=ROWS_PER_FILE)]
        mapped[index * ROWS_PER_FILE : (index + 1) * ROWS_PER_FILE] = rows
        frame = pd.DataFrame(rows, columns=[*COLUMNS, "y"])
        frame.to_parquet(directory / f"{index}.parquet", use_dictionary=False)
        products += rows.T @ rows
    mapped.flush()
    return np.linalg.solve(products[:p, :p] + np.eye(p), products[:p, p])


def get_peak_resident_bytes(dask_worker):
    return max(dask_worker.monitor.quantities["memory"])


def fit_parquet(prior, directory):
    cluster = LocalCluster(
        n_workers=WORKER_COUNT, threads_per_worker=1, memory_limit=MEMORY_LIMIT,
        host="127.0.0.1", dashboard_address=None,
    )  # fmt: skip
    with cluster, Client(cluster) as client:
        start = time.perf_counter()
        frame = dd.read_parquet(directory / "*.parquet")
        mu = prior.update(frame["y"], X=frame[COLUMNS], progressbar=False).mu
        seconds, peak = (
            time.perf_counter() - start,
            max(client.run(get_peak_resident_bytes).values()),
        )
    return mu, seconds, f"{peak / 1e6:.0f} MB resident in a worker (sampled)"


def fit_memory_map(prior, directory):
    rows = np.load(directory / "rows.npy", mmap_mode="r")
    tracemalloc.start()
    start = time.perf_counter()
    mu = prior.update(rows[:, -1], X=rows[:, :-1]).mu
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return mu, seconds, f"{peak / 1e6:.1f} MB allocated"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=120)
    file_count = parser.parse_args().files
    prior = pmc.LinearRegression(np.zeros(len(COLUMNS)), 1, 1, 1)
    sources = {
        f"Parquet, {WORKER_COUNT} workers of {MEMORY_LIMIT / 1e6:.0f} MB": fit_parquet,
        "memory map": fit_memory_map,
    }
    row_count = file_count * ROWS_PER_FILE
    size = f"{row_count:,} x {len(COLUMNS)}, {row_count * (len(COLUMNS) + 1) * 8e-9:.2f} GB"
    with tempfile.TemporaryDirectory() as name:
        expected = write_data(Path(name), file_count)
        print("| source | data | time | peak memory | largest error |\n|---|---|---|---|---|")
        for title, fit in sources.items():
            mu, seconds, memory = fit(prior, Path(name))
            np.testing.assert_allclose(mu, expected, rtol=1e-8)
            error = np.abs(mu - expected).max()
            print(f"| {title} | {size} | {seconds:.1f} s | {memory} | {error:.0e} |")


if __name__ == "__main__":
    main()
