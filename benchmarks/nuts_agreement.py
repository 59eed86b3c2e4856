"""Compare the latent route with long NUTS runs, for each structured prior of the effects.

It prints the largest z-scores of the differences in posterior means and standard deviations, over
the hyperparameters and the linear predictor. NUTS samples the same model in non-centred form.

    python -m benchmarks.nuts_agreement
    python -m benchmarks.nuts_agreement --models icar --draws 10000
"""

import argparse
import sys

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import pymc_conjugate as pmc

SIZE = 24
TIME = np.arange(SIZE)
FALSE_ALARM_RATE = 0.01


def declare_correlated_slopes(is_centred):
    group, x = TIME % 6, np.cos(TIME)
    chol, corr, sd = pm.LKJCholeskyCov("cov", n=2, eta=2, sd_dist=pm.HalfNormal.dist())
    if is_centred:
        effect = pm.MvNormal("effect", np.zeros(2), chol=chol, shape=(6, 2))
    else:
        effect = pm.Normal("z", shape=(6, 2)) @ chol.T
    return effect[group, 0] + effect[group, 1] * x, [corr[0, 1], sd[0], sd[1]]


def declare_gaussian_process(is_centred):
    sd, length = pm.HalfNormal("sd"), pm.LogNormal("length", 1, 0.4)
    knots = TIME[::2, None]
    correlation = pm.gp.cov.Matern32(1, length)(knots) + 1e-4 * np.eye(len(knots))
    if is_centred:
        effect = pm.MvNormal("effect", np.zeros(len(knots)), sd**2 * correlation)
    else:
        effect = sd * pt.linalg.cholesky(correlation) @ pm.Normal("z", shape=len(knots))
    return effect[TIME // 2], [sd, length]


def declare_autoregression(is_centred):
    rho, sd = pm.Beta("rho", 3, 2), pm.HalfNormal("sd")
    if is_centred:
        effect = pm.AR("effect", rho[None], sd, init_dist=pm.Normal.dist(0, sd), shape=SIZE)
    else:
        response = np.tri(SIZE) * rho ** np.abs(TIME[:, None] - TIME)
        effect = sd * response @ pm.Normal("z", shape=SIZE)
    return effect, [rho, sd]


def declare_icar(is_centred):
    rows, columns = (np.eye(n, k=1) + np.eye(n, k=-1) for n in (4, 6))
    weights = np.kron(rows, np.eye(6)) + np.kron(np.eye(4), columns)
    if is_centred:
        field = pm.ICAR("field", weights)
    else:
        precision = np.diag(weights.sum(axis=0)) - weights + (0.001 * SIZE) ** -2
        field = np.linalg.cholesky(np.linalg.inv(precision)) @ pm.Normal("z", shape=SIZE)
    sd = pm.HalfNormal("sd")
    return sd * field, [sd]


def declare_random_walk(is_centred):
    sd = pm.HalfNormal("sd", 0.5)
    if is_centred:
        return pm.GaussianRandomWalk(
            "effect", 0, sd, init_dist=pm.Normal.dist(0, sd), shape=SIZE
        ), [sd]
    return sd * pm.Normal("z", shape=SIZE).cumsum(), [sd]


PRIORS = {
    x.__name__.removeprefix("declare_"): x
    for x in (
        declare_correlated_slopes,
        declare_gaussian_process,
        declare_autoregression,
        declare_icar,
        declare_random_walk,
    )
}


def declare_model(name, is_centred):
    """Declare the prior ``name`` under small Poisson counts."""
    counts = np.random.default_rng(0).poisson(np.exp(0.3 + 1.3 * np.sin(TIME / 2)))
    effect, hyperparameters = PRIORS[name](is_centred)
    predictor = pm.Normal("intercept") + effect
    pm.Poisson("y", pt.exp(predictor), observed=counts)
    pm.Deterministic("compared", pt.concatenate([pt.stack(hyperparameters), predictor]))


def sample_nuts(names, draws, seed):
    """Sample all ``names`` as independent parts of one model, which is compiled once."""
    with pm.Model():
        for name in names:
            with pm.Model(name):
                declare_model(name, is_centred=False)
        idata = pm.sample(
            draws,
            chains=2,
            cores=1,
            nuts_sampler="nutpie",
            target_accept=0.95,
            random_seed=seed,
            progressbar=False,
            compute_convergence_checks=False,
        )
    reference = {name: idata.posterior[f"{name}::compared"] for name in names}
    return reference, int(idata.sample_stats["diverging"].sum())


def sample_latent(name, draws, seed):
    with pm.Model():
        declare_model(name, is_centred=True)
        idata = pmc.sample(draws, route="latent", random_seed=seed, quiet=True)
    return idata.posterior["compared"]


def compute_z_scores(actual, expected):
    """Return the differences in means and in standard deviations, over their standard errors."""
    scores = {}
    for statistic, function in ("mean", np.mean), ("sd", np.std):
        first, second = (function(x.values, axis=(0, 1)) for x in (actual, expected))
        errors = (az.mcse(x, method=statistic).values for x in (actual, expected))
        scores[statistic] = (first - second) / np.hypot(*errors)
    return scores


def compute_z_limit(score_count):
    return stats.norm.isf(FALSE_ALARM_RATE / 2 / score_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=PRIORS, default=list(PRIORS))
    parser.add_argument("--draws", type=int, default=10_000, help="per chain")
    parser.add_argument("--seed", type=int, default=0)
    options, scores = parser.parse_args(), []
    reference, divergence_count = sample_nuts(options.models, options.draws, options.seed)
    print("| prior | quantities | largest z of a mean | largest z of an sd |\n|---|---|---|---|")
    for name, expected in reference.items():
        actual = sample_latent(name, options.draws, options.seed)
        mean, sd = map(np.abs, compute_z_scores(actual, expected).values())
        print(f"| {name} | {len(mean)} | {mean.max():.1f} | {sd.max():.1f} |", flush=True)
        scores += [*mean, *sd]
    limit = compute_z_limit(len(scores))
    print(f"\nThe limit is {limit:.1f}. NUTS had {divergence_count} divergences.")
    return not np.max(scores) < limit


if __name__ == "__main__":
    sys.exit(main())
