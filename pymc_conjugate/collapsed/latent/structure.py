"""Find the Gaussian variables on which each likelihood depends through one affine predictor."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from pytensor.graph.basic import Variable
from pytensor.tensor.math import Sum

from pymc_conjugate.blocks.gaussian.terms import is_gaussian, is_gaussian_prior
from pymc_conjugate.dependence.indexed import ExpressionIndexer
from pymc_conjugate.dependence.linearity import find_non_affine_variables
from pymc_conjugate.dependence.rowwise import RowProgram, RowTracer
from pymc_conjugate.errors import UnsupportedModelError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.densities import get_log_density
from pymc_conjugate.graph.families import get_family, is_support_preserved
from pymc_conjugate.graph.model_graph import ModelGraph


@dataclass(frozen=True, eq=False)
class LatentStructure:
    """The roles of a model's variables and terms. Barren variables have none.

    Attributes
    ----------
    latents, hyperparameters : tuple of Variable
        The jointly Gaussian free variables, and the other free variables.
    gaussian_terms : tuple of Variable
        The priors of ``latents``, and the Gaussian terms whose means are affine in them.
    predictors : dict
        For each other term that depends on ``latents``, the affine expressions through which all
        that dependence passes, the nearest to the density first.
    other_terms : tuple of Variable
        The terms that depend only on ``hyperparameters``.
    """

    graph: ModelGraph
    latents: tuple[Variable, ...]
    hyperparameters: tuple[Variable, ...]
    gaussian_terms: tuple[Variable, ...]
    predictors: dict[Variable, list[Variable]]
    other_terms: tuple[Variable, ...]

    def trace_likelihoods(
        self, indexer: ExpressionIndexer
    ) -> tuple[list[tuple[Variable, RowProgram]], dict[Variable, int]]:
        """Return each row program with its predictor, and the `RowTracer.sources` of all."""
        tracer, programs = RowTracer(indexer, self.latents), []
        for term, predictors in self.predictors.items():
            for predictor in predictors:
                try:
                    traced = tracer.trace_density(_get_row_densities(self.graph, term), predictor)
                except UnsupportedModelError as error:
                    reason = error.reason
                else:
                    programs += [(predictor, program) for program in traced]
                    break
            else:
                raise UnsupportedModelError(f"in the density of `{term.name}`, {reason}")
        return programs, tracer.sources


def find_latent_structure(
    graph: ModelGraph, barren_variables: Collection[Variable], *, traces_gaussian_data: bool = False
) -> LatentStructure:
    """Make as many Gaussian variables latent as possible.

    With ``traces_gaussian_data``, Gaussian observations get predictors like any others.
    """
    terms = graph.sort_topologically(set(graph.terms) - set(barren_variables))
    families = {term: get_family(graph, term) for term in terms}
    latents = {
        rv
        for rv in filter(graph.is_free, terms)
        if is_gaussian_prior(families[rv]) and is_support_preserved(graph, rv)
    }
    while True:
        previous_count, predictors = len(latents), {}
        for term in terms:
            if not (parents := graph.term_parents[term] & latents):
                continue
            parameters = dict(families[term].parameters or {})
            means = {parameters.pop(x): "" for x in list(parameters) if x.endswith("mu")}
            nonlinear = graph.get_parents(*parameters.values()) & latents
            is_linear = is_gaussian(families[term])
            if is_linear:
                nonlinear |= find_non_affine_variables(graph, means, latents).keys()
            if not graph.is_free(term) and (traces_gaussian_data or nonlinear or not is_linear):
                included, predictors[term] = _find_predictors(graph, term, latents)
                latents -= parents - included
            elif is_linear:
                latents -= nonlinear
            else:
                latents -= parents
        if len(latents) == previous_count:
            break
    dependent = [x for x in terms if x in latents or graph.term_parents[x] & latents]
    return LatentStructure(
        graph,
        graph.sort_topologically(latents),
        tuple(x for x in terms if graph.is_free(x) and x not in latents),
        tuple(x for x in dependent if x not in predictors),
        predictors,
        tuple(x for x in terms if x not in set(dependent)),
    )


def _get_row_densities(graph: ModelGraph, term: Variable) -> Variable:
    """Return the log density of ``term``, without the final sum that a Potential may have."""
    density = graph.resolve(get_log_density(graph, term))
    while not graph.is_leaf(density) and isinstance(density.owner.op, Sum):
        density = graph.resolve(density.owner.inputs[0])
    return density


def _find_predictors(
    graph: ModelGraph, term: Variable, latents: set[Variable]
) -> tuple[set[Variable], list[Variable]]:
    """Return the largest set of ``latents`` with common affine dominators, and those dominators."""
    dominators = _find_dominators(graph, _get_row_densities(graph, term), latents)
    reached = graph.sort_topologically(latents & dominators.keys())
    best: set[Variable] = set()
    predictors: list[Variable] = []
    for candidate in dominators[max(reached, key=graph.get_size)] if reached else ():
        dominated = {rv for rv in reached if candidate in dominators[rv]}
        if graph.get_size(*dominated) < graph.get_size(*best):
            break
        included = dominated - find_non_affine_variables(graph, {candidate: ""}, dominated).keys()
        if graph.get_size(*included) > graph.get_size(*best):
            best, predictors = included, []
        if included and included == best:
            predictors.append(candidate)
    return best, predictors


def _find_dominators(
    graph: ModelGraph, root: Variable, latents: set[Variable]
) -> dict[Variable, dict[Variable, None]]:
    """For each node of the stable graph, the nodes on all paths from ``root`` to it, in order."""

    def get_operands(x: Variable) -> Iterable[Variable]:
        arguments = () if graph.is_leaf(x) else graph.interpreter.get_instruction(x)[1]
        return [a for a in arguments if not graph.get_parents(a).isdisjoint(latents)]

    order: dict[Variable, None] = {}
    for x in nodes.iterate_post_order(root, order.__contains__, get_operands):
        order[x] = None
    dominators: dict[Variable, dict[Variable, None]] = {root: {}}
    for x in reversed(order):
        dominators[x] = own = dominators[x] | {x: None}
        for operand in get_operands(x):
            dominators[operand] = {a: None for a in dominators.get(operand, own) if a in own}
    return dominators
