"""Time conjugate updates beside BayesML and conjugate-models, and print a Markdown table.

    python -m benchmarks.updates [--scale 0.01]

The time covers the input checks, the update and reading every hyperparameter of the posterior,
because pymc_conjugate computes those only when they are read. conjugate-models takes sums for a
normal-gamma, so its time includes computing them. Runs are interleaved, each figure is the best of
its repeats, and the posterior means must agree. The data are not centred on zero.
"""

import argparse
import importlib.util
import time
import tracemalloc

import numpy as np

import pymc_conjugate as pmc

OURS, BAYESML, CONJUGATE = "pymc_conjugate", "BayesML", "conjugate-models"
MODULES = {BAYESML: "bayesml", CONJUGATE: "conjugate"}
REPEATS = 7

# Each function below takes batches, and returns one job per library. A job starts from the
# prior, updates by each batch in turn, and returns the last hyperparameters, the mean first.


def make_normal_gamma_jobs(batches):
    def run_pmc():
        pair = pmc.NormalGamma(0, 1, 1, 1)
        for y in batches:
            pair = pair.update(y)
            hyperparameters = pair.mu, pair.kappa, pair.alpha, pair.beta
        return hyperparameters

    def run_bayesml():
        from bayesml.normal import LearnModel

        model = LearnModel(0.0, 1.0, 1.0, 1.0)
        for y in batches:
            model.update_posterior(y)
            hyperparameters = model.hn_m, model.hn_kappa, model.hn_alpha, model.hn_beta
        return hyperparameters

    def run_conjugate_models():
        from conjugate.distributions import NormalGamma
        from conjugate.models import normal

        distribution = NormalGamma(mu=0.0, lam=1.0, alpha=1.0, beta=1.0)
        for y in batches:
            distribution = normal(
                x_total=y.sum(), x2_total=np.dot(y, y), n=y.size, prior=distribution
            )
            hyperparameters = (
                distribution.mu,
                distribution.lam,
                distribution.alpha,
                distribution.beta,
            )
        return hyperparameters

    return {OURS: run_pmc, BAYESML: run_bayesml, CONJUGATE: run_conjugate_models}


def make_normal_wishart_jobs(Y):
    d = Y.shape[1]

    def run_pmc():
        pair = pmc.NormalWishart(np.zeros(d), 1, d, np.eye(d)).update(Y)
        return pair.mu, pair.kappa, pair.nu, pair.V

    def run_bayesml():
        from bayesml.multivariate_normal import LearnModel

        model = LearnModel(d).update_posterior(Y)
        return model.hn_m_vec, model.hn_kappa, model.hn_nu, model.hn_w_mat

    def run_conjugate_models():
        from conjugate.distributions import NormalInverseWishart
        from conjugate.models import multivariate_normal

        distribution = multivariate_normal(
            X=Y, prior=NormalInverseWishart(np.zeros(d), 1, d, np.eye(d))
        )
        return distribution.mu, distribution.kappa, distribution.nu, distribution.psi

    return {OURS: run_pmc, BAYESML: run_bayesml, CONJUGATE: run_conjugate_models}


def make_regression_jobs(batches, p):
    def run_pmc():
        pair = pmc.LinearRegression(np.zeros(p), 1, 1, 1)
        for y, X in batches:
            pair = pair.update(y, X)
            hyperparameters = pair.mu, pair.precision, pair.alpha, pair.beta
        return hyperparameters

    def run_bayesml():
        from bayesml.linearregression import LearnModel

        model = LearnModel(p)
        for y, X in batches:
            model.update_posterior(X, y)
            hyperparameters = model.hn_mu_vec, model.hn_lambda_mat, model.hn_alpha, model.hn_beta
        return hyperparameters

    def run_conjugate_models():
        from conjugate.distributions import NormalInverseGamma
        from conjugate.models import linear_regression

        distribution = NormalInverseGamma(mu=np.zeros(p), alpha=1, beta=1, delta_inverse=np.eye(p))
        for y, X in batches:
            distribution = linear_regression(
                X=X.reshape(-1, p), y=y.reshape(-1), prior=distribution
            )
            hyperparameters = (
                distribution.mu,
                distribution.delta_inverse,
                distribution.alpha,
                distribution.beta,
            )
        return hyperparameters

    return {OURS: run_pmc, BAYESML: run_bayesml, CONJUGATE: run_conjugate_models}


def make_thompson_jobs(rates, step_count):
    """Return jobs that draw from every arm, play the best and update it, from the same seed."""

    def run_pmc():
        rng, arms = np.random.default_rng(0), pmc.BetaBernoulli(np.ones(len(rates)), 1)
        for _ in range(step_count):
            arm = arms.draw_arrays(random_seed=rng)["p"].argmax()
            arms = arms.update(rng.random() < rates[arm], groups=arm)
        return arms.alpha, arms.beta

    def run_numpy():
        rng, counts = np.random.default_rng(0), np.ones((2, len(rates)))
        for _ in range(step_count):
            arm = rng.beta(*counts).argmax()
            counts[int(rng.random() >= rates[arm]), arm] += 1
        return counts

    return {OURS: run_pmc, "NumPy": run_numpy}


def generate_workloads(scale):
    """Yield a title, the jobs, and the number of updates in one job."""
    rng = np.random.default_rng(0)
    n, rows = int(1_000_000 * scale), max(int(5000 * scale), 50)
    y = rng.normal(10.0, 2.0, size=10 * n)
    yield f"normal-gamma, {10 * n:,} values", make_normal_gamma_jobs([y]), 1
    yield "normal-gamma, one value", make_normal_gamma_jobs(list(y[:rows])), rows
    yield "normal-gamma, an array of one", make_normal_gamma_jobs(list(y[:rows, None])), rows
    yield (
        f"normal-Wishart, {n:,} x 20",
        make_normal_wishart_jobs(rng.normal(10.0, 2.0, size=(n, 20))),
        1,
    )
    X = rng.normal(1.0, 1.0, size=(n, 50))
    y = X @ rng.normal(size=50) + rng.normal(size=n)
    yield f"regression, {n:,} x 50", make_regression_jobs([(y, X)], 50), 1
    single = list(zip(y[:rows], X[:rows, :20].copy(), strict=True))
    yield "regression, one row of 20", make_regression_jobs(single, 20), rows
    arrays = [(value[None], row[None]) for value, row in single]
    yield "regression, an array of one row of 20", make_regression_jobs(arrays, 20), rows


def measure_best_times(jobs, clock=time.perf_counter):
    best = dict.fromkeys(jobs, np.inf)
    for _ in range(REPEATS):
        means = {}
        for name, job in jobs.items():
            start = clock()
            means[name] = job()[0]
            best[name] = min(best[name], clock() - start)
        for mean in means.values():
            np.testing.assert_allclose(mean, means[OURS], rtol=1e-6, atol=1e-8)
    return best


def measure_peak_megabytes(job):
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def format_duration(seconds):
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1.0, help="fraction of the full data sizes")
    scale = parser.parse_args().scale
    peers = [name for name, module in MODULES.items() if importlib.util.find_spec(module)]
    for name in MODULES.keys() - set(peers):
        print(f"{name} is not installed, so it is skipped; the `bench` extra has it.\n")
    header = ["update", OURS, *peers, *(f"{name} / ours" for name in peers), "our extra memory"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for title, jobs, updates in generate_workloads(scale):
        best = measure_best_times({name: jobs[name] for name in [OURS, *peers]})
        times = [format_duration(seconds / updates) for seconds in best.values()]
        ratios = [f"{best[name] / best[OURS]:.2f}" for name in peers]
        memory = f"{measure_peak_megabytes(jobs[OURS]):.1f} MB"
        print(f"| {' | '.join([title, *times, *ratios, memory])} |", flush=True)
    step_count = max(int(5000 * scale), 50)
    best = measure_best_times(make_thompson_jobs(np.linspace(0.1, 0.5, 10), step_count))
    times = [f"{name} {format_duration(seconds / step_count)}" for name, seconds in best.items()]
    print(f"\nOne step of Thompson sampling with ten arms: {', '.join(times)}")


if __name__ == "__main__":
    main()
