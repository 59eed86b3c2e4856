"""Time and peak memory of ``pmc.sample`` as rows and groups grow.

    python -m benchmarks.scaling

Every run is a new process with 4 chains, of 1,000 draws by default. Memory is the growth of the
process's peak during the call, draws included. ESS is the minimum of the first 100 elements of each
axis.
"""

import argparse
import resource
import sys
import time

import numpy as np
import pymc as pm
import scipy.stats  # noqa: F401  Loaded here so that its import is not timed.
from scipy import signal, sparse, special

import pymc_conjugate as pmc
from benchmarks.field import FIELD, load_table
from benchmarks.run import (
    CHAINS,
    QUIET,
    compute_min_ess,
    print_header,
    print_row,
    run_in_subprocess,
)
from benchmarks.workloads import build_lectures_model


def declare_rates(rng, group, groups):
    counts = rng.poisson(rng.gamma(2.0, size=groups)[group])
    pm.Poisson("counts", pm.Gamma("rate", 2, 1, shape=groups)[group], observed=counts)


def declare_means(rng, group, groups):
    tau = pm.Gamma("tau", 2, 2)
    mu = pm.Normal("mu", 0, tau=tau, shape=groups)
    pm.Normal("y", mu[group], tau=tau, observed=rng.normal(rng.normal(size=groups)[group]))


def declare_hierarchical(rng, group, groups):
    mu = pm.Normal("mu", pm.Normal("centre"), pm.HalfNormal("scale"), shape=groups)
    y = rng.normal(rng.normal(size=groups)[group])
    pm.Normal("y", mu[group], pm.HalfNormal("noise"), observed=y)


def declare_logistic(rng, group, groups):
    X = rng.normal(size=(len(group), 3))
    y = rng.binomial(1, special.expit(X @ [0.5, -0.3, 0.2] + rng.normal(-0.5, 1, groups)[group]))
    effect = pm.Normal("effect", pm.Normal("centre"), pm.HalfNormal("scale"), shape=groups)
    pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", shape=3) + effect[group], observed=y)


SIZES = [(1_000_000, 100), (10_000_000, 100), (1_000_000, 10_000), (1_000_000, 100_000)]
RUNS = [(declare, *size) for declare in (declare_rates, declare_means) for size in SIZES]
RUNS.append((declare_hierarchical, 1_000_000, 20_000))
RUNS += [(declare_logistic, 100_000, 2_000), (declare_logistic, 1_000_000, 20_000)]


def get_peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def build_simulated_model(declare, rows, groups):
    rng = np.random.default_rng(1)
    with pm.Model() as model:
        declare(rng, rng.integers(groups, size=rows), groups)
    return model


def build_lectures(copies):
    """The workload, with more students and lecturers. One rating in ten crosses the copies."""
    ratings, rng = load_table("lme4", "InstEval", copies, "s", "d"), np.random.default_rng(1)
    rows = len(ratings) // copies
    (moved,) = np.nonzero(rng.random(len(ratings)) < 0.1)
    other = moved % rows + rows * rng.integers(copies, size=len(moved))
    ratings.loc[moved, "d"] = ratings["d"].to_numpy()[other]
    return build_lectures_model(ratings)


def build_series(length):
    """An autoregression with a mean, observed with noise."""
    rng = np.random.default_rng(1)
    y = rng.normal(signal.lfilter([1], [1, -0.9], rng.normal(size=length)))
    with pm.Model() as model:
        rho, step = pm.Uniform("rho", -1, 1, shape=1), pm.HalfNormal("step")
        state = pm.AR("state", rho, step, init_dist=pm.Normal.dist(0, 3), shape=length)
        pm.Normal("y", pm.Normal("mean") + state, pm.HalfNormal("noise"), observed=y)
    return model


def build_trend(length, has_season):
    """A smooth trend, which is the cumulative sum of a walk, and an optional monthly season."""
    rng, start = np.random.default_rng(1), pm.Normal.dist()
    y = rng.normal(300 + rng.normal(0, 0.01, length).cumsum().cumsum(), 0.5)
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", 0.1, shape=1 + has_season)
        slope = pm.GaussianRandomWalk("slope", 0, sd[0], init_dist=start, shape=length)
        mean = pm.Normal("first", 300, 50) + slope.cumsum()
        if has_season:
            y += signal.lfilter([1], np.ones(12), rng.normal(0, 0.05, length))
            initial = pm.Normal.dist(shape=11)
            mean += pm.AR("season", -np.ones(11), sd[1], init_dist=initial, shape=length)
        pm.Normal("y", mean, pm.HalfNormal("noise"), observed=y)
    return model


def build_banded_normal(size):
    """An `MvNormal` whose tridiagonal precision is written as a dense matrix, with noise."""
    rng = np.random.default_rng(1)
    precision = 1.81 * np.eye(size) - 0.9 * (np.eye(size, k=1) + np.eye(size, k=-1))
    y = rng.normal(signal.lfilter([1], [1, -0.9], rng.normal(size=size)))
    with pm.Model() as model:
        state = pm.MvNormal("state", np.zeros(size), tau=pm.Gamma("tau", 2, 2) * precision)
        pm.Normal("y", state, pm.HalfNormal("noise"), observed=y)
    return model


def build_lattice_weights(width):
    line = sparse.eye_array(width, k=1, dtype="int8")
    return sparse.csr_matrix(sparse.kronsum(line + line.T, line + line.T))


def build_intrinsic_field(width):
    """An intrinsic autoregression on a square lattice, with a mean and noise."""
    rng, weights = np.random.default_rng(1), build_lattice_weights(width)
    y = rng.normal(weights @ (weights @ rng.normal(size=width**2)) / 4)
    with pm.Model() as model:
        field = pm.HalfNormal("scale") * pm.ICAR("field", weights.toarray())
        pm.Normal("y", pm.Normal("mean") + field, pm.HalfNormal("noise"), observed=y)
    return model


def build_field(width):
    """A conditional autoregression with a known correlation on a square lattice, with noise."""
    rng, weights = np.random.default_rng(1), build_lattice_weights(width).astype(float)
    y = rng.normal(weights @ rng.normal(size=width**2))
    with pm.Model() as model:
        tau = pm.Gamma("tau", 2, 2)
        field = pm.CAR("field", np.zeros(width**2), weights, 0.95, tau)
        pm.Normal("y", field, pm.HalfNormal("noise"), observed=y)
    return model


def measure_sampling(draws, build, *arguments):
    model = build(*arguments)
    before, started = get_peak_megabytes(), time.perf_counter()
    idata = pmc.sample(draws, model=model, chains=CHAINS, random_seed=1, **QUIET)
    seconds, peak = time.perf_counter() - started, get_peak_megabytes()
    posterior = idata.posterior
    subset = idata.isel({dim: slice(100) for dim in posterior.dims if dim != "draw"})
    route = posterior.attrs.get("conjugate_route", "pymc")
    measurements = peak - before, posterior.nbytes / 1e6, compute_min_ess(subset, model)
    return route, f"{seconds:.3g} s", *(f"{x:,.0f}" for x in measurements)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("selected", nargs="*", help="names of models; the default is all")
    parser.add_argument("--draws", type=int, default=1000, help="the number for each chain")
    options = parser.parse_args()
    selected = options.selected
    runs = [
        (x.__name__.removeprefix("declare_"), f"{n:,} in {k:,}", build_simulated_model, x, n, k)
        for x, n, k in RUNS
    ]
    runs += [(name, f"x {n}", build, n) for name, build in FIELD.items() for n in (1, 10)]
    runs += [("lectures", f"x {n}", build_lectures, n) for n in (1, 10)]
    runs += [("series", f"{n:,} steps", build_series, n) for n in (10_000, 100_000)]
    runs += [("lattice", f"{n} x {n}", build_field, n) for n in (30, 100)]
    runs += [("icar", f"{n} x {n}", build_intrinsic_field, n) for n in (40, 100)]
    runs.append(("trend", "468 steps", build_trend, 468, False))
    runs.append(("trend", "5,000 steps, with a season", build_trend, 5000, True))
    runs += [("sparse_tau", f"{n:,} elements", build_banded_normal, n) for n in (1000, 4000)]
    print_header("model", "size", "route", "time", "peak growth, MB", "draws, MB", "minimum ESS")
    for name, size, *call in runs:
        if not selected or name in selected:
            print_row(name, size, *run_in_subprocess(measure_sampling, options.draws, *call))


if __name__ == "__main__":
    main()
