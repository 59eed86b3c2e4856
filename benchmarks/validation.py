"""The error rates and the speed of `validate`.

    python -m benchmarks.validation false-alarms power nuts
    python -m benchmarks.validation nonconjugate
    python -m benchmarks.validation timing

The error rates are seeded counts. Run `timing` on a quiet machine.
"""

import argparse
import os
import time
from collections import Counter
from functools import cache

import numpy as np
import pymc as pm
from scipy import signal, special, stats

import pymc_conjugate as pmc
from benchmarks.workloads import WORKLOADS
from pymc_conjugate.collapsed.partition import partition_model
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.testing import PROBLEMS
from pymc_conjugate.validation.reference import ModelReference

SIZE = (4, 1000)
TIMED_WORKLOADS = "radon", "wells", "doctor_visits", "seizures_by_patient", "contraception"
CHAINS = {"independent": 0.0, "autocorrelated": 0.8, "antithetic": -0.6}
EFFECTS = np.array([28, 8, -3, 7, -1, 1, 18, 12.0])
STANDARD_ERRORS = np.array([15, 10, 16, 11, 9, 11, 10, 18.0])


def draw_ar1_chains(rng, rho, shape):
    """Stationary standard normal chains, of shape (chain, draw, ...)."""
    noise = rng.standard_normal(shape)
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise, axis=1) if rho else noise


# Each case is a reference, the shape of its standard normal input, and a map to exact draws.


def make_normal_case(count, size=SIZE):
    reference = pmc.NormalNormal(np.zeros(count), 1, noise_sigma=1)
    return reference, (*size, count), lambda z: {"mu": z}


def make_skewed_case():
    def transform_to_exact(z):
        return {"rate": special.gammaincinv(0.2, special.ndtr(z)) / 5}

    return pmc.GammaPoisson(0.2, 5), SIZE, transform_to_exact


def make_heavy_tailed_case():
    """The mean is Cauchy, and the variance has no mean."""

    def transform_to_exact(z):
        variance = special.ndtri(special.ndtr(-z[..., 0]) / 2 + 0.5) ** -2.0
        return {"mu": 2 + np.sqrt(variance) * z[..., 1], "variance": variance}

    return pmc.NormalInverseGamma(2, 1, 0.5, 0.5), (*SIZE, 2), transform_to_exact


def make_quadrature_case():
    """Three dimensions with no closed form, which are skewed or have no variance."""
    with pm.Model() as model:
        x, t = pm.TruncatedNormal("x", 0, 1, lower=1, shape=2), pm.StudentT("t", 2)
        pm.Potential("flat", 0 * (x.sum() + t))

    def transform_to_exact(z):
        levels = special.ndtr(z)
        x = -special.ndtri(levels[..., :2] * special.ndtr(-1))
        return {"x": x, "t": special.stdtrit(2, levels[..., 2])}

    return model, (*SIZE, 3), transform_to_exact


def make_eight_schools_case():
    """The marginal of tau comes from a fine grid, and the rest from normal updates."""

    def compute_mu_conditional(tau):
        weights = 1 / (tau[..., None] ** 2 + STANDARD_ERRORS**2)
        precision = 1 / 25 + weights.sum(axis=-1)
        return weights, precision, weights @ EFFECTS / precision

    edges = np.geomspace(1e-9, 1e4, 30_001)
    grid = np.sqrt(edges[1:] * edges[:-1])
    weights, precision, mean = compute_mu_conditional(grid)
    fit = np.log(weights).sum(axis=-1) - weights @ EFFECTS**2 + precision * mean**2
    logp = (fit - np.log(precision)) / 2 + stats.halfcauchy(0, 5).logpdf(grid) + np.log(grid)
    cdf = np.append(0, special.softmax(logp).cumsum())

    def transform_to_exact(z):
        tau = np.interp(special.ndtr(z[..., 0]), cdf, edges)
        _, precision, mean = compute_mu_conditional(tau)
        mu, prior = mean + z[..., 1] / np.sqrt(precision), tau[..., None] ** -2
        variance = 1 / (prior + STANDARD_ERRORS**-2)
        centre = variance * (prior * mu[..., None] + EFFECTS / STANDARD_ERRORS**2)
        return {"mu": mu, "tau": tau, "theta": centre + np.sqrt(variance) * z[..., 2:]}

    return PROBLEMS["eight_schools_centred"].model, (*SIZE, 10), transform_to_exact


def measure_false_alarms(runs):
    cases = {
        "1 normal": make_normal_case(1),
        "10 normals": make_normal_case(10),
        "Gamma of shape 0.2": make_skewed_case(),
        "Cauchy mean, variance with no mean": make_heavy_tailed_case(),
        "eight schools": make_eight_schools_case(),
        "3 dimensions by quadrature, one with no variance": make_quadrature_case(),
        "5,000 normals, 4 x 100 draws": make_normal_case(5000, (4, 100)),
    }
    print("| Posterior |", " | ".join(CHAINS), "|")
    for case, (name, (reference, shape, transform_to_exact)) in enumerate(cases.items()):
        cells = []
        for kind, rho in enumerate(CHAINS.values()):
            rng = np.random.default_rng([case, kind])
            verdicts = Counter(
                pmc.validate(
                    transform_to_exact(draw_ar1_chains(rng, rho, shape)), reference, random_seed=run
                ).verdict
                for run in range(runs)
            )
            cells.append(f"{verdicts['fail'] / runs:.1%} ({verdicts['inconclusive']} inconclusive)")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


@cache
def build_faults():
    """Each fault's exact reference, and its faulty sampler."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 3)) + 0.7 * rng.normal(size=(40, 1))
    y = X @ [1, -1, 0.5] + rng.normal(size=40)
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal("b", 0, 2, shape=3), 1, observed=y)
    regression = pmc.exact_posterior(model)

    def compute_posterior(rows):
        cov = np.linalg.inv(X[rows].T @ X[rows] + np.eye(3) / 4)
        return cov @ X[rows].T @ y[rows], cov

    def make_sampler(mean, cov):
        return regression, lambda rng: {"b": rng.multivariate_normal(mean, cov, SIZE)}

    mean, cov = compute_posterior(np.s_[:])
    sd, first = np.sqrt(np.diag(cov)), np.eye(3)[0]

    def make_scaled_sampler(factor):
        scale = 1 + (factor - 1) * first
        return make_sampler(mean, cov * np.outer(scale, scale))

    def draw_with_frozen_chain(rng):
        draws = rng.multivariate_normal(mean, cov, SIZE)
        draws[2] = mean
        return {"b": draws}

    def draw_correlated(rng):
        cov = np.eye(3) + 0.12 * (np.eye(3, k=2) + np.eye(3, k=-2))
        return {"mu": rng.multivariate_normal(np.zeros(3), cov, SIZE)}

    def make_independent_sampler(shift, scale):
        return make_normal_case(3)[0], lambda rng: {
            "mu": rng.normal([shift, 0, 0], [scale, 1, 1], (*SIZE, 3))
        }

    counts = np.array([4, 9, 25])
    rates = pmc.GammaPoisson(np.full(3, 2), 1).update(counts)
    return {
        "none": make_sampler(mean, cov),
        "one mean off by 0.1 sd": make_sampler(mean + 0.1 * sd * first, cov),
        "one sd 7% too large": make_scaled_sampler(1.07),
        "one sd 7% too small": make_scaled_sampler(0.93),
        "correct marginals, correlations dropped": make_sampler(mean, np.diag(sd**2)),
        "correct marginals, a false correlation of 0.12": (make_normal_case(3)[0], draw_correlated),
        "half the data dropped": make_sampler(*compute_posterior(np.s_[:20])),
        "the likelihood ignored": make_sampler(*compute_posterior(np.s_[:0])),
        # Sampling log(rate) without its Jacobian lowers each Gamma shape by one.
        "a missing Jacobian": (rates, lambda rng: {"rate": rng.gamma(counts + 1, 0.5, (*SIZE, 3))}),
        "one chain frozen at the exact mean": (regression, draw_with_frozen_chain),
        # With no correlations to disturb, the joint checks add no power.
        "independent components, one mean off by 0.1 sd": make_independent_sampler(0.1, 1),
        "independent components, one sd 7% too large": make_independent_sampler(0, 1.07),
        "independent components, one sd 7% too small": make_independent_sampler(0, 0.93),
    }


def measure_power(runs):
    print("| Fault | Runs that fail |")
    for case, (name, (reference, sampler)) in enumerate(build_faults().items()):
        rng = np.random.default_rng(case)
        fails = sum(pmc.validate(sampler(rng), reference).verdict == "fail" for _ in range(runs))
        print(f"| {name} | {fails / runs:.1%} |", flush=True)


# Each non-conjugate case is a model, its dimension, a NumPy log density of unconstrained vectors,
# and a map from vectors to draws. The last coordinate is the log of a positive variable.


def make_logistic_case():
    rng = np.random.default_rng(1)
    X = np.column_stack([np.ones(40), rng.normal(size=(40, 3))])
    y = rng.random(40) < special.expit(X @ [0.3, 1, -0.5, 0.8])
    with pm.Model() as model:
        eta = X[:, :3] @ pm.Normal("b", 0, 2, shape=3) + X[:, 3] * pm.HalfNormal("dose", 2)
        pm.Bernoulli("y", logit_p=eta, observed=y)

    def compute_logp(v, rows):
        b = np.column_stack([v[:, :3], np.exp(v[:, 3])])
        eta = b @ X[rows].T
        return eta @ y[rows] - np.log1p(np.exp(eta)).sum(axis=1) - (b**2).sum(axis=1) / 8

    return model, 4, compute_logp, lambda v: {"b": v[..., :3], "dose": np.exp(v[..., 3])}


def make_negative_binomial_case():
    rng = np.random.default_rng(2)
    X = np.column_stack([np.ones(40), rng.normal(size=(40, 2))])
    y = rng.negative_binomial(2, 2 / (2 + np.exp(X @ [1, 0.5, -0.3])))
    with pm.Model() as model:
        mean = pm.math.exp(X @ pm.Normal("b", 0, 2, shape=3))
        pm.NegativeBinomial("y", mu=mean, alpha=pm.Exponential("alpha", 0.5), observed=y)

    def compute_logp(v, rows):
        eta, alpha = v[:, :3] @ X[rows].T, np.exp(v[:, 3:])
        # The ratio of gamma functions is a product of (alpha + k) over k < y.
        k = np.arange(y.max())
        fit = np.log(alpha + k) @ (y[rows, None] > k).sum(axis=0) + eta @ y[rows]
        fit += (alpha * v[:, 3:] - (alpha + y[rows]) * np.log(alpha + np.exp(eta))).sum(axis=1)
        return fit - (v[:, :3] ** 2).sum(axis=1) / 8 - alpha[:, 0] / 2

    return model, 4, compute_logp, lambda v: {"b": v[..., :3], "alpha": np.exp(v[..., 3])}


def make_poisson_mixed_case():
    """With 33 dimensions, it is judged by the Stein identities."""
    rng, group = np.random.default_rng(3), np.arange(60) // 2
    X = np.column_stack([np.ones(60), rng.normal(size=60)])
    y = rng.poisson(np.exp(X @ [0.5, 0.3] + 0.5 * rng.normal(size=30)[group]))
    with pm.Model() as model:
        effects = pm.HalfNormal("sigma", 1) * pm.Normal("z", shape=30)
        eta = X @ pm.Normal("b", 0, 1, shape=2) + effects[group]
        pm.Poisson("y", pm.math.exp(eta), observed=y)

    def compute_logp(v, rows):
        sigma = np.exp(v[:, 32:])
        eta = v[:, :2] @ X[rows].T + sigma * v[:, 2 + group[rows]]
        prior = (v[:, :32] ** 2).sum(axis=1) + sigma[:, 0] ** 2
        return eta @ y[rows] - np.exp(eta).sum(axis=1) - prior / 2

    def constrain(v):
        return {"b": v[..., :2], "z": v[..., 2:32], "sigma": np.exp(v[..., 32])}

    return model, 33, compute_logp, constrain


def generate_runs(compute_logp, dimension, rng):
    """Yield runs of independent draws. Each is the state of its own chain, a few steps later.

    The chains use elliptical slice sampling (Murray, Adams and MacKay 2010) about a Student-t that
    is fitted during warm-up (Nishihara, Murray and Adams 2014).
    """
    size, df = np.prod(SIZE), 10.0
    x = rng.normal(0, 0.3, (size, dimension))

    def compute_residual(z):
        with np.errstate(all="ignore"):
            logp = compute_logp(mean + z @ factor.T)
        return logp + (df + dimension) / 2 * np.log1p((z**2).sum(axis=1) / df)

    def update(z, residual):
        scale = (df + (z**2).sum(axis=1)) / rng.chisquare(df + dimension, size)
        direction = np.sqrt(scale)[:, None] * rng.standard_normal(z.shape)
        threshold, angle = residual - rng.exponential(size=size), rng.uniform(0, 2 * np.pi, size)
        low, high, pending = angle - 2 * np.pi, angle.copy(), np.arange(size)
        while len(pending):
            a = angle[pending]
            proposed = z[pending] * np.cos(a)[:, None] + direction[pending] * np.sin(a)[:, None]
            value = compute_residual(proposed)
            is_accepted = value > threshold[pending]
            z[pending[is_accepted]] = proposed[is_accepted]
            residual[pending[is_accepted]] = value[is_accepted]
            pending, a = pending[~is_accepted], a[~is_accepted]
            low[pending[a < 0]], high[pending[a >= 0]] = a[a < 0], a[a >= 0]
            angle[pending] = rng.uniform(low[pending], high[pending])

    for _ in range(8):
        mean, factor = x.mean(axis=0), np.linalg.cholesky(np.cov(x.T))
        z = np.linalg.solve(factor, (x - mean).T).T.copy()
        residual = compute_residual(z)
        for _ in range(5 + dimension // 2):
            update(z, residual)
        x = mean + z @ factor.T
    while True:
        for _ in range(3 + dimension // 16):
            update(z, residual)
        yield (mean + z @ factor.T).reshape(*SIZE, dimension)


def measure_nonconjugate(runs, fault_runs, runs_per_reference=50):
    cases = {
        "logistic regression": make_logistic_case(),
        "negative binomial regression": make_negative_binomial_case(),
        "Poisson mixed model": make_poisson_mixed_case(),
    }
    for case, (name, (model, dimension, compute_logp, constrain)) in enumerate(cases.items()):
        rng, partition = np.random.default_rng(case), partition_model(ModelGraph(model))

        def make_sampler(rows=np.s_[:], jacobian=1, logp=compute_logp, size=dimension, rng=rng):
            return generate_runs(lambda v: logp(v, rows) + jacobian * v[:, -1], size, rng)

        def distort(runs, shift=0.0, scale=1.0):
            """Change the second coefficient only."""
            for v in runs:
                x = v[..., 1]
                v[..., 1] = x.mean() + scale * (x - x.mean()) + shift * x.std()
                yield v

        correct = make_sampler()
        samplers = {
            "none": correct,
            "one mean off by 0.1 sd": distort(correct, shift=0.1),
            "one sd 7% too large": distort(correct, scale=1.07),
            "one sd 7% too small": distort(correct, scale=0.93),
            "a missing Jacobian": make_sampler(jacobian=0),
            "half the data dropped": make_sampler(rows=np.s_[::2]),
        }
        # Several references are used in turn, because each has its own Monte Carlo error.
        references = [ModelReference(partition) for _ in range(-(-runs // runs_per_reference))]
        for fault, sampler in samplers.items():
            verdicts, start = Counter(), time.process_time()
            for run in range(runs if fault == "none" else fault_runs):
                reference = references[run % len(references)]
                report = pmc.validate(constrain(next(sampler)), reference, random_seed=run)
                verdicts[report.verdict] += 1
            methods = ", ".join(sorted(set(report.references.values())))
            seconds = time.process_time() - start
            print(
                f"| {name} | {methods} | {fault} | {dict(verdicts)} | {seconds:.0f} s |", flush=True
            )


def validate_nuts(runs):
    import nutpie

    for name, target_accept in [("eight_schools_centred", 0.8), ("eight_schools_noncentred", 0.95)]:
        model = PROBLEMS[name].model
        compiled = nutpie.compile_pymc_model(model)
        options = {"chains": 4, "cores": 1, "target_accept": target_accept, "progress_bar": False}
        verdicts = Counter(
            pmc.validate(nutpie.sample(compiled, seed=seed, **options), model).verdict
            for seed in range(1, runs + 1)
        )
        print(f"{name}, target_accept {target_accept}: {dict(verdicts)}", flush=True)


def measure_timing(component_count):
    """Print the seconds of `validate` beside those of the run of `pm.sample` that it checks."""
    counts = np.random.default_rng(0).poisson(5, component_count)
    with pm.Model() as rates:
        pm.Poisson("y", pm.Gamma("rate", 2, 1, shape=component_count), observed=counts)
    models = {name: PROBLEMS[name].model for name in ("normal_gamma", "eight_schools_noncentred")}
    models[f"{component_count:,} rates"] = rates
    models["negative binomial regression"] = make_negative_binomial_case()[0]
    models |= {name: WORKLOADS[name][1]() for name in TIMED_WORKLOADS}
    print("| Model | References | validate (s) | pm.sample (s) | Verdict |")
    for name, model in models.items():
        options = {"model": model, "chains": 4, "random_seed": 0, "quiet": True}
        options |= {"compute_convergence_checks": False, "cores": os.cpu_count()}
        pm.sample(2, tune=5, **options)  # Fills the compilation cache.
        start = time.perf_counter()
        idata = pm.sample(**options)
        sampled = time.perf_counter()
        report = pmc.validate(idata, model)
        seconds = f"{time.perf_counter() - sampled:.2f} | {sampled - start:.2f}"
        methods = ", ".join(sorted(set(report.references.values())))
        print(f"| {name} | {methods} | {seconds} | {report.verdict} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choices = ["false-alarms", "power", "nonconjugate", "nuts", "timing"]
    parser.add_argument("parts", nargs="+", choices=choices)
    parser.add_argument("--fault-runs", type=int, default=100, help="for nonconjugate")
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--nuts-runs", type=int, default=40)
    parser.add_argument("--components", type=int, default=5000, help="for timing")
    options = parser.parse_args()
    parts = {
        "false-alarms": lambda: measure_false_alarms(options.runs),
        "power": lambda: measure_power(options.runs),
        "nonconjugate": lambda: measure_nonconjugate(options.runs, options.fault_runs),
        "nuts": lambda: validate_nuts(options.nuts_runs),
        "timing": lambda: measure_timing(options.components),
    }
    for part in options.parts:
        parts[part]()


if __name__ == "__main__":
    main()
