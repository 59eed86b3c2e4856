"""Simulation-based calibration of `pmc.sample`.

Draw parameters from the prior, simulate data and fit. If the sampler is correct, the rank of each
true parameter among the posterior draws is uniform (Talts et al. 2018).

    python -m benchmarks.calibration --fits 1000
    python -m benchmarks.calibration --models horseshoe group_noise
"""

import argparse
import sys

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

import pymc_conjugate as pmc

RANKED_DRAWS, THINNING = 40, 5
FALSE_ALARM_RATE, MAX_REFUSED_FRACTION = 0.01, 0.25
PATH = np.eye(3, k=1) + np.eye(3, k=-1)
LATTICE = np.kron(PATH, np.eye(3)) + np.kron(np.eye(3), PATH)


def simulate_three_groups(rng):
    """Few groups, and a heavy-tailed prior on a scale that is often near zero."""
    group = np.arange(12) % 3
    mu, tau, sigma = rng.normal(0, 2), abs(rng.standard_cauchy()), rng.lognormal(0, 0.5)
    a = rng.normal(mu, tau, 3)
    y = rng.normal(a[group], sigma)
    with pm.Model() as model:
        effects = pm.Normal("a", pm.Normal("mu", 0, 2), pm.HalfCauchy("tau", 1), shape=3)
        noise = pm.LogNormal("sigma", 0, 0.5)
        pm.Normal("y", effects[group], noise, observed=y)
        # Ranks of parameters are uniform even for a sampler that ignores the data; this is not.
        pm.Deterministic("misfit", (((y - effects[group]) / noise) ** 2).sum())
    misfit = (((y - a[group]) / sigma) ** 2).sum()
    return model, {"mu": mu, "tau": tau, "sigma": sigma, "a": a[0], "misfit": misfit}


def simulate_correlated_slopes(rng):
    """Correlated intercepts and slopes on a badly scaled predictor."""
    group, x = np.arange(30) % 5, 100 + np.linspace(-10, 10, 30)
    sd, rho, sigma = rng.exponential(size=2), 2 * rng.beta(2, 2) - 1, rng.lognormal(0, 0.5)
    effect = rng.normal(size=(5, 2)) @ np.array([[1, rho], [0, np.sqrt(1 - rho**2)]]) * sd
    y = rng.normal(effect[group, 0] + effect[group, 1] * x, sigma)
    with pm.Model() as model:
        chol, corr, _ = pm.LKJCholeskyCov("cov", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        pm.Deterministic("rho", corr[0, 1])
        effects = pm.MvNormal("effect", np.zeros(2), chol=chol, shape=(5, 2))
        pm.Normal(
            "y",
            effects[group, 0] + effects[group, 1] * x,
            pm.LogNormal("sigma", 0, 0.5),
            observed=y,
        )
    return model, {"cov_stds": sd[0], "rho": rho, "sigma": sigma, "effect": effect[0, 0]}


def simulate_gamma_layer(rng):
    exposure, shape = np.array([1.0, 2, 5, 10, 20]), rng.lognormal(1, 0.5)
    rate = rng.gamma(shape, 0.5, 5)
    y = rng.poisson(rate * exposure)
    with pm.Model() as model:
        effects = pm.Gamma("rate", pm.LogNormal("shape", 1, 0.5), 2, shape=5)
        pm.Poisson("y", effects * exposure, observed=y)
        pm.Deterministic("misfit", ((y - effects * exposure) ** 2).sum())
    return model, {"shape": shape, "rate": rate[0], "misfit": ((y - rate * exposure) ** 2).sum()}


def simulate_beta_layer(rng):
    mean, kappa = rng.beta(2, 2), 1 + rng.pareto(1.5)
    p = rng.beta(1 + mean * kappa, 1 + (1 - mean) * kappa, 6)
    with pm.Model() as model:
        centre, weight = pm.Beta("mean", 2, 2), pm.Pareto("kappa", 1.5, 1)
        effects = pm.Beta("p", 1 + centre * weight, 1 + (1 - centre) * weight, shape=6)
        pm.Binomial("y", 15, effects, observed=rng.binomial(15, p))
    return model, {"mean": mean, "kappa": kappa, "p": p[0]}


def simulate_series(rng):
    """A smooth trend and an autoregression, with a gap and three forecast steps."""
    size, observed = 16, np.delete(np.arange(13), 5)
    rho, sigma = rng.uniform(-1, 1), rng.lognormal(-0.5, 0.5)
    slope, cycle = rng.normal(0, 0.1, size).cumsum(), rng.normal(size=size)
    for t in range(1, size):
        cycle[t] += rho * cycle[t - 1]
    mean = (slope.cumsum() + cycle)[observed]
    y = rng.normal(mean, sigma)
    with pm.Model() as model:
        walk = pm.GaussianRandomWalk("slope", 0, 0.1, init_dist=pm.Normal.dist(0, 0.1), shape=size)
        state = pm.AR("cycle", pm.Uniform("rho", -1, 1), 1, init_dist=pm.Normal.dist(), shape=size)
        path, noise = walk.cumsum() + state, pm.LogNormal("sigma", -0.5, 0.5)
        pm.Normal("y", path[observed], noise, observed=y)
        pm.Deterministic("forecast", path[-1])
        pm.Deterministic("misfit", (((y - path[observed]) / noise) ** 2).sum())
    misfit, forecast = (((y - mean) / sigma) ** 2).sum(), slope.sum() + cycle[-1]
    return model, {"rho": rho, "sigma": sigma, "forecast": forecast, "misfit": misfit}


def simulate_lattice(rng):
    """A conditional autoregression on a 3 by 3 lattice, observed with noise."""
    alpha, tau = rng.beta(3, 2), rng.lognormal(0, 0.5)
    precision = tau * (np.diag(LATTICE.sum(axis=0)) - alpha * LATTICE)
    x = rng.multivariate_normal(np.zeros(9), np.linalg.inv(precision))
    y = rng.normal(x, 0.3)
    with pm.Model() as model:
        correlation, scale = pm.Beta("alpha", 3, 2), pm.LogNormal("tau", 0, 0.5)
        field = pm.CAR("field", np.zeros(9), LATTICE, correlation, scale)
        pm.Normal("y", field, 0.3, observed=y)
        pm.Deterministic("misfit", ((y - field) ** 2).sum())
    return model, {"alpha": alpha, "tau": tau, "field": x[0], "misfit": ((y - x) ** 2).sum()}


def simulate_robust_regression(rng):
    """Nothing is conjugate, and there are enough rows for the likelihood to be reduced."""
    x, slope, sigma = np.linspace(-1, 1, 200), rng.logistic(), rng.lognormal(0, 0.5)
    y = slope * x + sigma * rng.standard_t(3, len(x))
    with pm.Model() as model:
        mean, noise = pm.Logistic("slope") * x, pm.LogNormal("sigma", 0, 0.5)
        pm.StudentT("y", nu=3, mu=mean, sigma=noise, observed=y)
        pm.Deterministic("misfit", abs((y - mean) / noise).sum())
    return model, {"slope": slope, "sigma": sigma, "misfit": np.abs((y - slope * x) / sigma).sum()}


def simulate_horseshoe(rng):
    """More correlated predictors than rows."""
    X = rng.normal(size=(20, 32)) + rng.normal(size=(20, 1))
    overall, local = rng.lognormal(-2, 0.7), np.abs(rng.standard_cauchy(32))
    beta, sigma = rng.normal(0, overall * local), rng.lognormal(0, 0.5)
    y = rng.normal(X @ beta, sigma)
    with pm.Model() as model:
        scale = pm.LogNormal("overall", -2, 0.7) * pm.HalfCauchy("local", 1, shape=32)
        mean = X @ pm.Deterministic("beta", scale * pm.Normal("z", shape=32))
        pm.Normal("y", mean, pm.LogNormal("sigma", 0, 0.5), observed=y)
        pm.Deterministic("misfit", ((y - mean) ** 2).sum())
    true_values = {"overall": overall, "local": local[0], "beta": beta[0], "sigma": sigma}
    return model, true_values | {"misfit": ((y - X @ beta) ** 2).sum()}


def simulate_group_noise(rng):
    """A hierarchical prior on the noise scale of each group."""
    group, centre, spread = np.arange(128) % 32, rng.normal(), abs(rng.normal(0, 0.5))
    sigma, mu = rng.lognormal(centre, spread, 32), rng.normal()
    y = rng.normal(mu, sigma[group])
    with pm.Model() as model:
        log_scales = pm.Normal("centre") + pm.HalfNormal("spread", 0.5) * pm.Normal("u", shape=32)
        noise, mean = pm.Deterministic("sigma", pm.math.exp(log_scales))[group], pm.Normal("mu")
        pm.Normal("y", mean, noise, observed=y)
        pm.Deterministic("misfit", (((y - mean) / noise) ** 2).sum())
    true_values = {"centre": centre, "spread": spread, "sigma": sigma[0], "mu": mu}
    return model, true_values | {"misfit": (((y - mu) / sigma[group]) ** 2).sum()}


def simulate_lasso(rng):
    """Laplace priors, written as a scale mixture of normals."""
    X, scale = rng.normal(size=(20, 32)) + rng.normal(size=(20, 1)), rng.lognormal(-1, 0.5)
    beta, sigma = rng.laplace(0, scale, 32), rng.lognormal(0, 0.5)
    y = rng.normal(X @ beta, sigma)
    with pm.Model() as model:
        sd = pm.LogNormal("scale", -1, 0.5) * pt.sqrt(pm.Exponential("variance", 0.5, shape=32))
        mean = X @ pm.Normal("beta", 0, sd)
        pm.Normal("y", mean, pm.LogNormal("sigma", 0, 0.5), observed=y)
        pm.Deterministic("misfit", ((y - mean) ** 2).sum())
    misfit = ((y - X @ beta) ** 2).sum()
    return model, {"scale": scale, "beta": beta[0], "sigma": sigma, "misfit": misfit}


def simulate_season(rng):
    """A local level and a quarterly season, with four forecast steps."""
    size, sd = 20, rng.lognormal(-1, 0.5, 2)
    level = np.append(rng.normal(), rng.normal(0, sd[0], size - 1)).cumsum()
    season = rng.normal(size=size)
    for t in range(3, size):
        season[t] = sd[1] * season[t] - season[t - 3 : t].sum()
    mean = level + season
    y = rng.normal(mean[:-4], 0.3)
    with pm.Model() as model:
        scale, start = pm.LogNormal("sd", -1, 0.5, shape=2), pm.Normal.dist()
        path = pm.GaussianRandomWalk("level", 0, scale[0], init_dist=start, shape=size)
        path += pm.AR(
            "season", [-1, -1, -1], scale[1], init_dist=pm.Normal.dist(shape=3), shape=size
        )
        pm.Normal("y", path[:-4], 0.3, observed=y)
        pm.Deterministic("forecast", path[-1])
        pm.Deterministic("misfit", ((y - path[:-4]) ** 2).sum())
    return model, {"sd": sd[0], "forecast": mean[-1], "misfit": ((y - mean[:-4]) ** 2).sum()}


def simulate_intrinsic_lattice(rng):
    """An intrinsic autoregression, which PyMC's normal prior on its sum makes proper."""
    precision = np.diag(LATTICE.sum(axis=0)) - LATTICE + (0.001 * 9) ** -2
    sd = rng.lognormal(0, 0.5)
    x = sd * rng.multivariate_normal(np.zeros(9), np.linalg.inv(precision))
    y = rng.normal(x, 0.5)
    with pm.Model() as model:
        field = pm.Deterministic("field", pm.LogNormal("sd", 0, 0.5) * pm.ICAR("z", LATTICE))
        pm.Normal("y", field, 0.5, observed=y)
        pm.Deterministic("misfit", ((y - field) ** 2).sum())
    return model, {"sd": sd, "field": x[0], "misfit": ((y - x) ** 2).sum()}


def simulate_stick_breaking(rng):
    concentration = rng.lognormal(0.5, 0.5)
    v = rng.beta(1, concentration, 4)
    p = np.append(v, 1) * np.append(1, np.cumprod(1 - v))
    y = rng.choice(5, 20, p=p)
    with pm.Model() as model:
        fraction = pm.Beta("v", 1, pm.LogNormal("concentration", 0.5, 0.5), shape=4)
        weights = pt.concatenate([fraction, [1]]) * pt.concatenate([[1], pt.cumprod(1 - fraction)])
        pm.Categorical("y", weights, observed=y)
        pm.Deterministic("misfit", -pt.log(weights[y]).sum())
    return model, {"concentration": concentration, "v": v[0], "misfit": -np.log(p[y]).sum()}


def simulate_dirichlet_product(rng):
    """A table of counts whose rows and columns are independent."""
    row, column = rng.dirichlet([1, 2, 3]), rng.dirichlet([1, 1])
    p = np.outer(row, column).ravel()
    y = rng.multinomial(25, p)
    with pm.Model() as model:
        cells = pt.outer(pm.Dirichlet("row", [1, 2, 3]), pm.Dirichlet("column", [1, 1])).ravel()
        pm.Multinomial("y", 25, cells, observed=y)
        pm.Deterministic("misfit", -(y * pt.log(cells)).sum())
    return model, {"row": row[0], "column": column[0], "misfit": -(y * np.log(p)).sum()}


def simulate_weighted_likelihood(rng):
    """The weights are the frequencies of the distinct values, so the likelihood is generative."""
    mu, sigma = rng.normal(), rng.lognormal(0, 0.5)
    rate = rng.gamma(3, 1)
    counts, frequencies = np.unique(rng.poisson(rate, 30), return_counts=True)
    y = rng.normal(mu, sigma, 6)
    with pm.Model() as model:
        intensity = pm.Gamma("rate", 3, 1)
        pm.Potential("counts", frequencies * pm.logp(pm.Poisson.dist(intensity), counts))
        # Each value is listed twice, with weights that sum to 1.
        weights = np.append(share := rng.random(6), 1 - share)
        distribution = pm.Normal.dist(pm.Normal("mu"), pm.LogNormal("sigma", 0, 0.5))
        pm.Potential("y", weights * pm.logp(distribution, np.tile(y, 2)))
        pm.Deterministic("misfit", (30 * intensity - frequencies @ counts) ** 2)
    misfit = (30 * rate - frequencies @ counts) ** 2
    return model, {"rate": rate, "mu": mu, "sigma": sigma, "misfit": misfit}


def simulate_logistic_regression(rng):
    """Few rows, which are often separated."""
    X, beta = np.column_stack([np.ones(20), rng.normal(size=(20, 2))]), rng.normal(0, 2, 3)
    y = rng.binomial(1, special.expit(X @ beta))
    with pm.Model() as model:
        logit = X @ pm.Normal("beta", 0, 2, shape=3)
        pm.Bernoulli("y", logit_p=logit, observed=y)
        pm.Deterministic("misfit", ((y - pt.sigmoid(logit)) ** 2).sum())
    return model, {"beta": beta[0], "misfit": ((y - special.expit(X @ beta)) ** 2).sum()}


def simulate_mixed_model(rng, prior_scale, simulate_data, declare_likelihood):
    """Centred random intercepts for 20 groups of 1 to 5 rows, and a slope."""
    group = np.repeat(np.arange(20), np.arange(20) % 5 + 1)
    x, (mean, slope) = np.cos(np.arange(len(group))), rng.normal(size=2)
    scale = abs(rng.normal(0, prior_scale))
    effect = rng.normal(mean, scale, 20)
    predictor = effect[group] + slope * x
    y = simulate_data(predictor)
    with pm.Model() as model:
        sd = pm.HalfNormal("scale", prior_scale)
        eta = pm.Normal("effect", pm.Normal("mean"), sd, shape=20)[group] + pm.Normal("slope") * x
        declare_likelihood(eta, y)
        pm.Deterministic("misfit", ((np.log1p(y) - eta) ** 2).sum())
    true_values = {"mean": mean, "slope": slope, "scale": scale, "effect": effect[0]}
    return model, true_values | {"misfit": ((np.log1p(y) - predictor) ** 2).sum()}


def simulate_latent_bernoulli(rng):
    return simulate_mixed_model(
        rng,
        2.0,
        lambda eta: rng.binomial(1, special.expit(eta)),
        lambda eta, y: pm.Bernoulli("y", logit_p=eta, observed=y),
    )


def simulate_latent_poisson(rng):
    return simulate_mixed_model(
        rng,
        1.0,
        lambda eta: rng.poisson(np.exp(eta)),
        lambda eta, y: pm.Poisson("y", pt.exp(eta), observed=y),
    )


def simulate_latent_ordinal(rng):
    """The ordered transform restricts exchangeable cutpoints to their order statistics."""
    cutpoints = np.sort(rng.normal(0, 1.5, 3))

    def declare_likelihood(eta, y):
        ordered = pm.distributions.transforms.ordered
        cuts = pm.Normal("cutpoints", 0, 1.5, shape=3, transform=ordered, initval=[-1, 0, 1])
        pm.OrderedLogistic("y", eta, cuts, observed=y, compute_p=False)

    model, true_values = simulate_mixed_model(
        rng, 1.0, lambda eta: np.searchsorted(cutpoints, rng.logistic(eta)), declare_likelihood
    )
    return model, true_values | {"cutpoints": cutpoints[0]}


def index_by_name(*simulations):
    return {x.__name__.removeprefix("simulate_"): x for x in simulations}


# The simulations that each route is meant for.
SIMULATIONS = {
    "independence": index_by_name(
        simulate_three_groups,
        simulate_correlated_slopes,
        simulate_gamma_layer,
        simulate_beta_layer,
        simulate_robust_regression,
        simulate_logistic_regression,
        simulate_series,
        simulate_season,
        simulate_lattice,
        simulate_intrinsic_lattice,
        simulate_stick_breaking,
        simulate_weighted_likelihood,
    ),
    "exact": index_by_name(simulate_dirichlet_product),
    "gibbs": index_by_name(simulate_horseshoe, simulate_lasso, simulate_group_noise),
    "latent": index_by_name(
        simulate_latent_bernoulli, simulate_latent_poisson, simulate_latent_ordinal
    ),
}


def compute_ranks(simulate, route, fits, seed=0, **arguments):
    """Return the rank of each true quantity in each fit, scaled to the unit interval.

    Data sets that ``route`` refuses are skipped. A refusal depends only on the data and the seed,
    so the other ranks remain uniform.
    """
    rng, ranks, refusal_count = np.random.default_rng(seed), {}, 0
    for _ in range(fits):
        model, true_values = simulate(rng)
        try:
            idata = pmc.sample(
                RANKED_DRAWS * THINNING,
                model=model,
                route=route,
                chains=1,
                random_seed=rng.integers(2**31),
                quiet=True,
                compute_convergence_checks=False,
                **arguments,
            )
        except ValueError as error:
            refusal_count += 1
            if "cannot be taken" not in str(error) or refusal_count > MAX_REFUSED_FRACTION * fits:
                raise
            continue
        for name, value in true_values.items():
            draws = idata.posterior[name].values[0, ::THINNING].reshape(RANKED_DRAWS, -1)[:, 0]
            ranks.setdefault(name, []).append(
                (np.sum(draws < value) + rng.random()) / (RANKED_DRAWS + 1)
            )
    return ranks


def compute_p_values(ranks):
    """Test that the ranks of each quantity are uniform."""
    # Folding the ranks about the middle shows a posterior that is too wide or too narrow.
    folded = {f"{name}, folded": np.abs(2 * np.array(x) - 1) for name, x in ranks.items()}
    return {name: stats.kstest(x, "uniform").pvalue for name, x in (ranks | folded).items()}


def is_calibrated(values):
    return min(values) * len(values) > FALSE_ALARM_RATE


def main():
    routes = {name: route for route, simulations in SIMULATIONS.items() for name in simulations}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--route", help="as in pmc.sample; the default is each model's own")
    parser.add_argument("--fits", type=int, default=1000)
    parser.add_argument("--tune", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", nargs="+", choices=routes, default=list(routes))
    options, values = parser.parse_args(), []
    print("| model | route | fits | tests | least p | quantity |\n|---|---|---|---|---|---|")
    for name in options.models:
        simulate, route = SIMULATIONS[routes[name]][name], options.route or routes[name]
        ranks = compute_ranks(simulate, route, options.fits, options.seed, tune=options.tune)
        p_values, fit_count = compute_p_values(ranks), len(next(iter(ranks.values())))
        worst = min(p_values, key=p_values.get)
        cells = name, route, fit_count, len(p_values), f"{p_values[worst]:.4f}", worst
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        values += p_values.values()
    print("\ncalibrated" if is_calibrated(values) else "\nNOT calibrated")
    return not is_calibrated(values)


if __name__ == "__main__":
    sys.exit(main())
