"""The initial state of each Gibbs chain."""

from collections.abc import Collection, Mapping, Set
from itertools import cycle, islice
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions import transforms
from pytensor.graph.basic import Variable

from pymc_conjugate.collapsed.partition import draw_jittered_points
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.families import get_parameters
from pymc_conjugate.graph.forward import draw_forward
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace
from pymc_conjugate.routes.gibbs.elementwise import ElementwiseUpdate
from pymc_conjugate.routes.gibbs.metropolis import MetropolisUpdate
from pymc_conjugate.routes.gibbs.schedule import Schedule
from pymc_conjugate.routes.gibbs.updates import BlockUpdate

_POOLED_UPDATE_COUNT, _BACKFITTING_SWEEP_COUNT = 20, 5
# The chains cycle through these shifts of the unconstrained prior scales of coefficients.
_SCALE_SHIFTS = 0.0, 8.0, 0.0, -8.0


def initialize_chains(
    schedule: Schedule, random: Random, chains: int, initvals: Any
) -> EvaluationContext:
    """Jittered initial points, overridden by ``initvals``: a dict, or a list to cycle through."""
    graph = schedule.graph
    point = draw_jittered_points(graph, schedule.variables, random.rng, chains)
    values = {
        rv: np.array(np.broadcast_to(point[rv], (chains, *graph.get_shape(rv))))
        for rv in schedule.variables
    }
    initvals = initvals or schedule.initvals or {}
    per_chain = islice(cycle([initvals] if isinstance(initvals, Mapping) else initvals), chains)
    specified: set[Variable] = set()
    for chain, overrides in enumerate(per_chain):
        for rv in schedule.variables:
            chain_point = EvaluationContext(
                graph, {key: x[chain : chain + 1] for key, x in values.items()}
            )
            value = _evaluate_initval(chain_point, rv, overrides or {}, random.rng)
            if value is not None:
                values[rv][chain] = value[0]
                specified.add(rv)
    state = EvaluationContext(graph, values)
    # An exact update ignores its variables' current values, so the others condition on them first.
    for update in schedule.blocks if specified else ():
        if specified.isdisjoint(update.variables):
            state = update(state, random)
    return state


def disperse_prior_scales(
    schedule: Schedule, state: EvaluationContext, random: Random, noise_variables: Set[Variable]
) -> EvaluationContext | None:
    """Give some chains almost no shrinkage and some almost total, or None if there is none."""
    graph = schedule.graph
    scales = [
        update.variables[0]
        for update in schedule.updates
        if isinstance(update, ElementwiseUpdate)
        and graph.get_size(*update.variables) > 1
        and graph.observed.keys().isdisjoint(update.terms)
    ]
    if not scales:
        return _disperse_scalar_scales(schedule, state, random, noise_variables)
    state = _shift_scales(state, scales, 1.0)
    # The noise scale adapts first, or an update of the local scales would undo the shift.
    for update in schedule.updates:
        if isinstance(update, MetropolisUpdate):
            state = update(update.move_to_conditional_mode(state), random)
        elif isinstance(update, BlockUpdate):
            state = update(state, random)
    return state


def _disperse_scalar_scales(
    schedule: Schedule, state: EvaluationContext, random: Random, noise_variables: Set[Variable]
) -> EvaluationContext | None:
    """Fit the effects and then the noise, with the scales of their priors at shifted values."""
    graph = schedule.graph
    scales = {
        rv
        for rv in schedule.variables
        if graph.get_size(rv) == 1 and graph.model.rvs_to_transforms.get(rv) is transforms.log
    }
    noise_scales, prior_scales = scales & noise_variables, scales - noise_variables
    has_labels = any("float" not in rv.dtype for rv in schedule.variables)
    # The hyperparameters of local noise scales would overflow them if they were shifted.
    if has_labels or schedule.has_local_scales or not (noise_scales and prior_scales):
        return None
    state = _shift_scales(_shift_scales(state, prior_scales, 1.0), noise_scales, -1.0)
    for _ in range(_BACKFITTING_SWEEP_COUNT):
        for update in schedule.blocks:
            if scales.isdisjoint(update.variables):
                state = update(state, random)
    absent_variables = set(graph.free) - set(schedule.variables)
    return MetropolisUpdate(graph, noise_scales, absent_variables).move_to_conditional_mode(state)


def _shift_scales(
    state: EvaluationContext, scales: Collection[Variable], sign: float
) -> EvaluationContext:
    graph = state.graph
    space = UnconstrainedSpace(graph, graph.sort_topologically(scales), state.take([0]))
    shifts = sign * np.resize(_SCALE_SHIFTS, len(state))[:, None]
    shifted, _ = space.constrain(space.unconstrain(state) + shifts, state)
    return state.with_values({rv: shifted[rv] for rv in scales})


def disperse_noise_scales(
    schedule: Schedule, state: EvaluationContext, random: Random
) -> EvaluationContext:
    """In every second chain, refit the local noise scales as if all effects were equal.

    Either its effect or its noise scale can explain an outlying group. Gibbs updates rarely move
    between these modes, so R-hat detects them only if some chains start in each.
    """
    graph, is_dispersed = schedule.graph, np.arange(len(state)) % 2 == 1
    block_variables = {rv for update in schedule.blocks for rv in update.variables}
    for update in schedule.updates:
        if not isinstance(update, ElementwiseUpdate) or graph.get_size(*update.variables) == 1:
            continue
        means = [get_parameters(term)[0] for term in update.terms if term in graph.observed]
        if not (effects := graph.get_parents(*means) & block_variables):
            continue
        pooled = state.with_values({rv: _pool_elements(state[rv]) for rv in effects})
        for _ in range(_POOLED_UPDATE_COUNT):
            pooled = update(pooled, random)
        (rv,) = update.variables
        scales = state[rv].copy()
        scales[is_dispersed] = pooled[rv][is_dispersed]
        state = state.with_values({rv: scales})
    return state


def _pool_elements(values: np.ndarray) -> np.ndarray:
    """Replace each chain's elements by their median."""
    median = np.median(values, axis=tuple(range(1, values.ndim)), keepdims=True)
    return np.broadcast_to(median, values.shape)


def _evaluate_initval(
    point: EvaluationContext, rv: Variable, overrides: Mapping[Any, Any], rng: np.random.Generator
) -> np.ndarray | None:
    """The initial value of ``rv`` for one chain, or None if it keeps the default."""
    model = point.graph.model
    by_name = {getattr(key, "name", key): value for key, value in overrides.items()}
    transform = model.rvs_to_transforms.get(rv)
    if transform and (name := f"{rv.name}_{transform.name}__") in by_name:
        return point[transform.backward(pt.as_tensor(by_name[name]), *rv.owner.inputs)]
    # The default point is already jittered around the model's continuous initial values.
    default = None if "float" in rv.dtype else model.rvs_to_initial_values.get(rv)
    value = by_name.get(rv.name, default)
    if isinstance(value, str):
        return draw_forward(point, rv, rng, 1) if value == "prior" else None
    return None if value is None else point[pt.as_tensor(value)]
