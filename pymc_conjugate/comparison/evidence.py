"""The marginal likelihood of a model."""

from contextlib import suppress
from typing import Any

import numpy as np
import scipy

from pymc_conjugate.collapsed.conditional_draws import require_drawable
from pymc_conjugate.collapsed.enumeration import enumerate_posterior
from pymc_conjugate.collapsed.evidence import Evidence, compute_exact_evidence
from pymc_conjugate.collapsed.partition import (
    ModelPartition,
    make_not_conjugate_error,
    partition_model,
)
from pymc_conjugate.collapsed.pilot import PilotError, fit_pilot
from pymc_conjugate.comparison.bridge_sampling import estimate_log_normalizer
from pymc_conjugate.errors import InferenceError, PrecisionError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import compute_total_log_density
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.normalization import compute_omitted_log_constant, require_normalized
from pymc_conjugate.internals import get_random_generator
from pymc_conjugate.routes.latent import LatentRoute
from pymc_conjugate.routes.problem import InferenceProblem
from pymc_conjugate.samplers.importance import compute_standard_error, draw_importance_sample
from pymc_conjugate.samplers.pilot import confirm_pilot
from pymc_conjugate.threads import limit_blas_threads

_MIN_DRAWS = 100
# Up to this many sampled scalars, importance sampling is the more accurate estimator.
_MAX_PREFERRED_IMPORTANCE_DIMENSIONS = 10


@limit_blas_threads()
def log_evidence(model: Any = None, *, draws: int = 20_000, random_seed: Any = None) -> Evidence:
    """The log marginal likelihood of a model's data, with every constant.

    It is exact for a fully conjugate model, and for one in which a few discrete values remain. If
    a few continuous hyperparameters remain, it is an importance-sampling estimate over them alone.
    For a latent Gaussian model, it is a bridge-sampling estimate.

    Parameters
    ----------
    model : pm.Model, optional
        The default is the model in context.
    draws : int
        The size of the Monte Carlo sample, if one is needed.
    random_seed : int or Generator, optional

    Returns
    -------
    Evidence
        A float, with its standard error as ``.se``.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_conjugate as pmc
    >>> with pm.Model():
    ...     k = pm.Binomial("k", 10, pm.Uniform("p"), observed=2)
    ...     print(f"1 in {np.exp(-pmc.log_evidence()):.0f}")
    1 in 11
    """
    if draws < _MIN_DRAWS:
        raise ValueError(f"a standard error needs at least {_MIN_DRAWS} draws, not {draws}")
    partition = partition_model(ModelGraph(model))
    require_normalized(partition.graph, set(partition.remaining_terms))
    if not partition.sampled:
        require_drawable(partition)
        return compute_exact_evidence(partition)
    constant = compute_omitted_log_constant(partition.graph)
    with suppress(InferenceError):
        table = enumerate_posterior(partition)
        require_drawable(partition, table.draw)
        return Evidence(scipy.special.logsumexp(table.logp) + constant)
    rng, reasons = get_random_generator(random_seed), []
    estimators = [_estimate_by_importance_sampling, _estimate_by_bridge_sampling]
    if partition.graph.get_size(*partition.sampled) > _MAX_PREFERRED_IMPORTANCE_DIMENSIONS:
        estimators.reverse()
    for estimator in estimators:
        try:
            estimate = estimator(partition, rng, draws)
        except InferenceError as error:
            reasons.append(error.reason)
            if estimator is _estimate_by_importance_sampling and _affects_every_estimator(error):
                break
        else:
            return Evidence(estimate + constant, estimate.se)
    summary = f"the evidence cannot be estimated, because {', and '.join(dict.fromkeys(reasons))}"
    raise make_not_conjugate_error(partition, partition.sampled, summary)


def _affects_every_estimator(error: InferenceError) -> bool:
    """Whether ``error`` reports rounding error in the density, or several posterior modes."""
    return bool(error.initvals) if isinstance(error, PilotError) else type(error) is PrecisionError


def _estimate_by_importance_sampling(
    partition: ModelPartition, rng: np.random.Generator, draws: int
) -> Evidence:
    """Integrate the collapsed density over the few variables that have no closed form."""
    (pilot,) = confirm_pilot(fit_pilot(partition), rng)
    run = draw_importance_sample(pilot, rng, draws)

    def resample(rng: np.random.Generator, size: int) -> EvaluationContext:
        return pilot.density.space.constrain(rng.choice(run.x, size, p=run.compute_weights()))[0]

    _require_resolved_residuals(pilot.density.partition, resample(rng, 8), rng)
    require_drawable(pilot.density.partition, resample)
    return Evidence(run.log_mean_weight, compute_standard_error(run))


@np.errstate(all="ignore")
def _estimate_by_bridge_sampling(
    partition: ModelPartition, rng: np.random.Generator, draws: int
) -> Evidence:
    """Integrate a model that the latent route accepts, with that route's approximation."""
    route, problem = LatentRoute(), InferenceProblem(partition.graph)
    route.check_applicability(problem)
    plan = route.prepare(problem)
    target = plan.state.target
    estimate, state = estimate_log_normalizer(target, plan.state.tuning, rng, draws)
    point = target.model.space.constrain(state.vectors[:, : target.model.space.dimension])[0]
    point = point.with_values(state.conditional.compute_draws(state.scores, state.logp)[0])
    require_drawable(plan.partition, lambda rng, size: point.take(rng.choice(len(point), size)))
    return estimate


def _require_resolved_residuals(
    partition: ModelPartition, point: EvaluationContext, rng: np.random.Generator
) -> None:
    """Raise if rounding error changes the likelihood at every posterior draw in ``point``.

    A model that fits its data exactly has a density that is unbounded as the noise scale goes to
    zero. Rounding error in the residuals turns that into a finite, spurious peak.
    """
    graph, count = partition.graph, len(point)
    with np.errstate(all="ignore"):
        for block in partition.blocks:
            point = point.with_values(block.condition_on(point).draw(Random(rng), count))
        perturbed = {
            rv: x * (1 + 8 * np.finfo(float).eps * rng.normal(size=x.shape))
            for rv, x in point.values.items()
            if rv.dtype == "float64"
        }
        change = compute_total_log_density(point.with_values(perturbed), graph.observed)
        change = change - compute_total_log_density(point, graph.observed)
    if np.isfinite(change).all() and np.quantile(np.abs(change), 0.25) > 0.5:
        raise PrecisionError("the residuals are as small as rounding error, so it may be infinite")
