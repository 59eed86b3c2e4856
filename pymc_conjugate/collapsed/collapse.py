"""The model without its conjugate variables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable, view_op
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_conjugate.arrays import is_symbolic
from pymc_conjugate.blocks.base import format_names
from pymc_conjugate.collapsed.density import CollapsedDensity
from pymc_conjugate.collapsed.domains import (
    find_constraining_variables,
    find_parameter_conditions,
)
from pymc_conjugate.collapsed.factors import CollapsedFactors
from pymc_conjugate.collapsed.partition import (
    ModelPartition,
    make_not_conjugate_error,
    partition_model,
)
from pymc_conjugate.errors import InferenceError, NotConjugateError
from pymc_conjugate.fusion.formula import FormulaOp
from pymc_conjugate.graph.densities import compute_initial_point, get_log_density
from pymc_conjugate.graph.families import get_family
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.nodes import is_array
from pymc_conjugate.graph.symbolic import SymbolicContext, make_typed_constant, replace_in_model
from pymc_conjugate.samplers.modes import find_preconditioned_modes
from pymc_conjugate.threads import limit_blas_threads

POTENTIAL_NAME = "collapsed_likelihood"
_MAX_NEWTON_STEP_NANOSECONDS = 5e8


def partition_by_names(graph: ModelGraph, names: Iterable[str]) -> ModelPartition:
    """The partition in which exactly the free variables in ``names`` are marginalised."""
    free = {rv.name: rv for rv in graph.free}
    if unknown := [name for name in names if name not in free]:
        raise ValueError(f"{unknown} are not free variables of the model; those are {list(free)}")
    requested = {free[name] for name in names}
    partition = partition_model(graph, requested)
    if not_collapsed := requested - set(partition.collapsed):
        raise make_not_conjugate_error(
            partition, not_collapsed, "these variables cannot be integrated out"
        )
    return partition


@limit_blas_threads()
def collapse(model: Any = None, var_names: str | Sequence[str] | None = None) -> pm.Model:
    """A model of the variables that remain once the conjugate ones are integrated out.

    Its log density is the original's marginal, with gradients, so any sampler or ``pm.find_MAP``
    can take it. It is a snapshot: data containers become constants, and the integrated part is a
    Potential. Use the original model for predictions, after `recover`.

    Parameters
    ----------
    model : pm.Model, optional
        The default is the model in context. It is left unchanged.
    var_names : str or list of str, optional
        The variables to integrate out. The default is all that can be.

    Returns
    -------
    pm.Model
        A new model with the remaining free variables, the observed variables and Deterministics
        that do not involve integrated ones, and the Potential ``collapsed_likelihood``.

    Raises
    ------
    NotConjugateError
        If a variable in ``var_names`` cannot be integrated out.

    Examples
    --------
    >>> import pymc as pm, pymc_conjugate as pmc
    >>> with pm.Model() as model:
    ...     scale = pm.HalfNormal("scale")
    ...     effect = pm.Normal("effect", 0, scale, shape=3)
    ...     y = pm.Normal("y", effect, 1, observed=[0.5, -1.0, 2.0])
    >>> pmc.collapse(model).free_RVs
    [scale]
    """
    graph = ModelGraph(model)
    if var_names is None:
        partition, candidates = partition_model(graph), set(graph.free)
        while constraining := find_constraining_variables(partition):
            candidates -= set(constraining)
            partition = partition_model(graph, candidates)
        return build_collapsed_model(partition)
    partition = partition_by_names(graph, [var_names] if isinstance(var_names, str) else var_names)
    if constraining := find_constraining_variables(partition):
        raise NotConjugateError(
            f"{format_names(constraining)} cannot be integrated out together with its parents, "
            "because its parameters are outside their domain for some of their values"
        )
    return build_collapsed_model(partition)


class _PlaceholderContext(SymbolicContext):
    """Evaluates each expression of the sampled variables to a placeholder.

    The model's own expressions then stay outside the formula, where PyTensor stabilises them.
    """

    def __init__(self, graph: ModelGraph, values: Mapping[Variable, Any]) -> None:
        super().__init__(graph, values)
        self.expressions: dict[Variable, Variable] = {}
        self._placeholders: dict[Variable, Variable] = {}

    def with_values(self, values: Mapping[Variable, Any]) -> _PlaceholderContext:
        context = _PlaceholderContext(self.graph, self.values | dict(values))
        context.expressions = self.expressions
        return context

    def __getitem__(self, variable: Variable) -> Any:
        if variable not in self._placeholders:
            if not is_symbolic(value := super().__getitem__(variable)):
                return value
            expression = value.squeeze(0)
            self._placeholders[variable] = placeholder = expression.type()
            self.expressions[placeholder] = expression
        return self._placeholders[variable][None]


def _build_block_marginals(partition: ModelPartition) -> Variable:
    """Return the sum of the blocks' log marginals, as one node."""
    point = _PlaceholderContext(partition.graph, {})
    total = pt.as_tensor(CollapsedFactors(partition.blocks).evaluate(point).logp).sum()
    if not point.expressions:
        return total
    op = FormulaOp(
        list(point.expressions), [total], inline=True, name=POTENTIAL_NAME, on_unused_input="ignore"
    )
    return op(*point.expressions.values())


def _build_log_marginal(partition: ModelPartition) -> Variable:
    graph, total = partition.graph, _build_block_marginals(partition)
    for block in partition.blocks:
        # A sampled child of a block keeps its distribution, for its support and initial value,
        # with placeholders as parents. The block includes its true density, so subtract this one.
        for rv in set(block.terms) & set(partition.sampled):
            logp = get_log_density(graph, rv).sum()
            total -= pt.where(pt.isinf(logp), 0.0, logp)
    # A barren variable's density integrates to 1 only where its parameters are valid.
    for rv in partition.barren_variables:
        for condition in find_parameter_conditions(graph, rv):
            if graph.get_parents(condition) <= set(partition.sampled):
                total = pt.where(condition, total, -np.inf)
    return pt.where(pt.isnan(total), -np.inf, total)


def _precondition_at_mode(partition: ModelPartition) -> ModelPartition:
    """An equivalent partition that is well conditioned at the posterior mode.

    Cross-products are centred on the starting point, which may be 1e6 noise scales from it.
    """
    if not any(x.parents and x.needs_preconditioning for x in partition.blocks):
        return partition
    try:
        density = CollapsedDensity(partition)
        dimension = density.space.dimension
        if (
            dimension
            and (density.cost + 10 * dimension) * dimension**2 < _MAX_NEWTON_STEP_NANOSECONDS
        ):
            find_preconditioned_modes(density, density.space.start[None])
    except InferenceError:  # Preconditioning is optional: the marginal is the same without it.
        return partition
    return density.partition


def build_collapsed_model(partition: ModelPartition) -> pm.Model:
    """Copy the sampled variables and remaining terms, and add the marginal as a Potential."""
    partition = _precondition_at_mode(partition)
    graph, original = partition.graph, partition.graph.model
    marginal, collapsed = _build_log_marginal(partition), set(partition.collapsed)
    deterministics = [
        x for x in original.deterministics if graph.get_parents(x).isdisjoint(collapsed)
    ]
    retained_terms = graph.sort_topologically([*partition.sampled, *partition.remaining_terms])
    dependencies = set(
        ancestors(
            [
                *retained_terms,
                *deterministics,
                marginal,
                *graph.observed.values(),
                *original.dim_lengths.values(),
            ]
        )
    )
    start = compute_initial_point(graph, graph.sort_topologically(collapsed & dependencies))
    copies = {rv: make_typed_constant(rv, start[rv][0]) for rv in collapsed & dependencies}
    for x in dependencies:
        if isinstance(x, SharedVariable):
            is_rng = isinstance(x.type, RandomType)
            copies[x] = (
                pt.random.shared_rng(seed=None) if is_rng else make_typed_constant(x, x.get_value())
            )
    observations = {
        rv: make_typed_constant(x, graph.evaluate_constant(x)) for rv, x in graph.observed.items()
    }
    for rv in graph.observed:
        copies[rv] = rv.type.filter_variable(observations[rv])

    def copy_expression(x: Variable) -> Variable:
        copy = view_op(replace_in_model(graph, x, copies))
        copy.name = x.name
        return copy

    model = pm.Model(model=None, check_bounds=original.check_bounds)
    for dim, length in original.dim_lengths.items():
        if not graph.get_parents(length):
            model.add_coord(dim, original.coords[dim], length=int(graph.evaluate_constant(length)))
    dims = original.named_vars_to_dims
    # Samplers record these in `constant_data`, where `recover` compares them with the model's.
    for x in original.data_vars:
        if is_array(x):
            constant = make_typed_constant(x, graph.evaluate_constant(x))
            constant.name = x.name
            model.register_data_var(constant, dims.get(x.name))
    clones: dict[Apply, Apply] = {}
    for term in retained_terms:
        if term in graph.potentials:
            model.potentials.append(copy_expression(term))
            model.add_named_variable(model.potentials[-1])
            continue
        initval = original.rvs_to_initial_values.get(term)
        if isinstance(initval, Variable):
            initval = graph.evaluate_constant(initval)
        if (
            get_family(graph, term).name == "Imputed"
            and graph.get_siblings(term)[-1] not in retained_terms
        ):
            # The Potential includes the density of both the missing and the observed entries.
            rv = pm.Flat.dist(shape=graph.get_shape(term))
            rv.name, initval = term.name, compute_initial_point(graph, [term])[term][0]
        else:
            if term.owner not in clones:
                inputs = [replace_in_model(graph, x, copies) for x in term.owner.inputs]
                clones[term.owner] = term.owner.clone_with_new_inputs(inputs)
            rv = clones[term.owner].outputs[term.index]
            # A constant has a narrower static shape than the container that it replaces, so
            # PyTensor may have built a new node, whose outputs have no names.
            rv.name = term.name
        if term in graph.observed:
            model.observed_RVs.append(rv)
            model.create_value_var(
                rv,
                transform=None,
                default_transform=None,
                value_var=observations[term],
            )
        else:
            model.free_RVs.append(rv)
            model.create_value_var(
                rv,
                transform=original.rvs_to_transforms[term],
                default_transform=None,
                value_var=original.rvs_to_values[term].clone(),
            )
            model.set_initval(rv, initval)
            copies[term] = rv
        model.add_named_variable(rv, dims.get(term.name))
    for x in deterministics:
        pm.Deterministic(
            x.name, replace_in_model(graph, x, copies), model=model, dims=dims.get(x.name)
        )
    name = POTENTIAL_NAME
    while name in model.named_vars:
        name += "_"
    pm.Potential(name, replace_in_model(graph, marginal, copies), model=model)
    return model
