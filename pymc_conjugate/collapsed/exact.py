"""The posterior of a fully conjugate model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_conjugate.bambi_adapter import build_uncentred_model
from pymc_conjugate.blocks.base import UNKNOWN_DEPENDENCE, Block
from pymc_conjugate.collapsed.conditional_draws import (
    draw_conditionals,
    require_drawable,
    select_output_variables,
)
from pymc_conjugate.collapsed.evidence import Evidence, compute_exact_evidence
from pymc_conjugate.collapsed.partition import ModelPartition, partition_model, require_exact
from pymc_conjugate.collapsed.results import build_dataset
from pymc_conjugate.dependence.tails import TailAnalysis
from pymc_conjugate.display.closed_form import ClosedForm
from pymc_conjugate.display.variables import VariableView
from pymc_conjugate.errors import ImproperError, UnsupportedGraphError
from pymc_conjugate.formulas.dependence_structure import DependenceStructure
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.forward import draw_forward
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.nodes import iterate_post_order
from pymc_conjugate.internals import coords_and_dims_for_inferencedata
from pymc_conjugate.pickling import CloudpickleState
from pymc_conjugate.threads import limit_blas_threads

_MAX_SEPARATE_SEARCHES = 20


class _BlockMarginal(NamedTuple):
    """A marginal, and the block that gave it. A predictive marginal has none."""

    marginal: Marginal
    block: Block | None = None


class ExactPosterior(ClosedForm, CloudpickleState):
    """The posterior of a fully conjugate model, as returned by `exact_posterior`.

    ``mean``, ``sd`` and ``marginals`` hold only exact values. They cover every free variable,
    except one with no observed descendants whose marginal has no closed form, and each
    Deterministic that is affine in Gaussian variables or a power of a Gamma one. ``draw`` and
    ``summary`` cover all variables, and intervals, decisions and plots accept any by name.
    """

    def __init__(self, partition: ModelPartition) -> None:
        require_exact(partition)
        self.partition, self._graph = partition, partition.graph
        self._coords, _ = coords_and_dims_for_inferencedata(self._graph.model)
        require_drawable(partition)

    @property
    def log_evidence(self) -> Evidence:
        """The log marginal likelihood. An improper prior raises `ImproperError`."""
        return compute_exact_evidence(self.partition)

    @cached_property
    def marginals(self) -> dict[str, Marginal]:
        """The exact marginal distribution of each variable, by name."""
        return {x.name: solution.marginal for x, solution in self._solutions.items()}

    def _get_dependence(self, name: str) -> DependenceStructure:
        x = next(x for x in self._solutions if x.name == name)
        marginal, block = self._solutions[x]
        return UNKNOWN_DEPENDENCE if block is None else block.compute_dependence(x, marginal)

    @cached_property
    def _solutions(self) -> dict[Variable, _BlockMarginal]:
        partition, graph = self.partition, self._graph
        solutions = _compute_block_marginals(partition.blocks)
        if partition.barren_variables:
            solutions = (
                _compute_block_marginals(self._find_blocks_including(partition.barren_variables))
                | solutions
            )
        unsolved = [rv for rv in partition.barren_variables if rv not in solutions]
        for rv in unsolved[:_MAX_SEPARATE_SEARCHES]:
            if marginal := self._build_predictive(rv):
                solutions[rv] = _BlockMarginal(marginal)
            elif solution := _compute_block_marginals(self._find_blocks_including([rv])).get(rv):
                solutions[rv] = solution
        return {rv: solutions[rv] for rv in select_output_variables(graph) if rv in solutions}

    def _find_blocks_including(self, variables: Iterable[Variable]) -> Sequence[Block]:
        """The blocks when barren ``variables`` may join them, which gives those exact marginals."""
        keep: set[Variable] = set()
        for rv in variables:
            for ancestor in iterate_post_order(
                rv, keep.__contains__, self._graph.term_parents.__getitem__
            ):
                keep.add(ancestor)
        try:
            return partition_model(self._graph, keep=keep).blocks
        except ImproperError:
            return ()

    def _build_predictive(self, rv: Variable) -> Marginal | None:
        parents = self._graph.term_parents[rv]
        has_no_barren_parent = parents.isdisjoint(self.partition.barren_variables)
        for block in (
            self.partition.blocks if has_no_barren_parent else self._find_blocks_including(parents)
        ):
            if not block.parents and frozenset() < parents <= set(block.variables):
                return block.build_predictive(rv)
        return None

    def _draw_arrays(self, rng: np.random.Generator, size: int) -> dict[str, np.ndarray]:
        return draw_conditionals(
            self.partition,
            EvaluationContext(self._graph, {}),
            size,
            rng,
            select_output_variables(self._graph),
        )

    def _view_variable(self, name: str) -> VariableView:
        graph = self._graph
        outputs = {x.name: x for x in select_output_variables(graph)}
        if name not in outputs:
            raise KeyError(f"there is no unobserved variable {name!r}; there are {list(outputs)}")
        x = outputs[name]
        return VariableView(
            self._to_dataset({name: np.zeros(graph.get_shape(x))}, ())[name],
            self.marginals.get(name),
            partial(self._draw_variable, x),
            self._count_elements(x),
            partial(self._get_dependence, name),
            partial(self._compute_tail_index, x),
        )

    def _view_prior(self, name: str) -> VariableView:
        graph, posterior = self._graph, self._view_variable(name)
        if graph.model.potentials:
            raise ValueError("prior=True cannot draw the prior of a model with a Potential")
        x = graph.model[name]

        def draw_prior(rng: np.random.Generator, size: int) -> np.ndarray:
            point = EvaluationContext(graph, {})
            for rv in self._list_ancestors(x):
                try:
                    point.add(rv, draw_forward(point, rv, rng, size))
                except UnsupportedGraphError as error:
                    raise ValueError(f"prior=True needs draws, but {error.reason}") from None
            return np.broadcast_to(point[x], (size, *graph.get_shape(x)))

        return VariableView(posterior.template, None, draw_prior, posterior.elements_per_draw)

    def _list_ancestors(self, x: Variable) -> list[Variable]:
        """The free variables that determine ``x`` and their ancestors, in topological order."""
        graph, found = self._graph, dict[Variable, None]()
        for parent in graph.sort_topologically({x} if x in graph.free else graph.get_parents(x)):
            for rv in iterate_post_order(
                parent,
                found.__contains__,
                lambda rv: graph.sort_topologically(graph.term_parents[rv]),
            ):
                found[rv] = None
        return list(found)

    def _select_blocks(self, x: Variable) -> list[Block]:
        """The blocks whose draws ``x`` needs. Blocks without parents are independent."""
        blocks, required = self.partition.blocks, set(self._list_ancestors(x))
        is_coupled = any(block.parents and block.variables for block in blocks)
        return [b for b in blocks if b.variables and (is_coupled or required & set(b.variables))]

    def _count_elements(self, x: Variable) -> int:
        """The floats per draw of ``x``, with its blocks and any large intermediate array."""
        graph = self._graph
        variables = [rv for block in self._select_blocks(x) for rv in block.variables]
        count = graph.get_size(x, *variables)
        if x in self._solutions:
            return count
        point = self._draw_point(x, np.random.default_rng(0), 2)
        _ = point[x]
        return max(count, int(point.elements_per_point))

    def _draw_point(self, x: Variable, rng: np.random.Generator, size: int) -> EvaluationContext:
        point = EvaluationContext(self._graph, {})
        for block in self._select_blocks(x):
            parents = point if block.parents else EvaluationContext(self._graph, {})
            for rv, value in block.condition_on(parents).draw(Random(rng), size).items():
                point.add(rv, value)
        for rv in self._list_ancestors(x):
            if rv in self.partition.barren_variables:
                point.add(rv, draw_forward(point, rv, rng, size))
        return point

    def _draw_variable(self, x: Variable, rng: np.random.Generator, size: int) -> np.ndarray:
        """Draw one variable in a single chunk, as a `SobolGenerator` needs."""
        with limit_blas_threads():
            values = self._draw_point(x, rng, size)[x]
        return np.broadcast_to(values, (size, *self._graph.get_shape(x)))

    def _compute_tail_index(
        self, x: Variable, transform: Callable[[Any], Variable], draws: np.ndarray
    ) -> np.ndarray:
        tails = TailAnalysis(self._graph, {rv: y.marginal for rv, y in self._solutions.items()})
        return tails.compute_index(transform(x.reshape((-1,))), draws)

    def _to_dataset(
        self, arrays: Mapping[str, np.ndarray], sample_dims: Sequence[str]
    ) -> xr.Dataset:
        return build_dataset(self._graph.model, arrays, sample_dims, self._coords).drop_attrs()

    def summary(
        self,
        var_names: str | Sequence[str] | None = None,
        *,
        ci_prob: float = 0.89,
        ci_kind: str = "eti",
    ) -> pd.DataFrame:
        """The mean, standard deviation and interval (``"eti"`` or ``"hdi"``), in ArviZ's layout.

        Values are exact wherever a closed form exists. The others, such as the rows of
        nonlinear Deterministics, come from seeded draws. A table with such rows has a column
        ``draws``: their number, or 0 in an exact row. The mean or sd of such a row is NaN unless
        its tails are light enough for that moment to exist.

        Parameters
        ----------
        var_names : str or list of str, optional
            The default is every free variable and Deterministic.
        ci_prob : float
            The probability inside the interval.
        ci_kind : {"eti", "hdi"}
            An equal-tailed or a highest-density interval.

        Returns
        -------
        DataFrame
            One row for each element of each variable.
        """
        outputs = select_output_variables(
            self._graph, [var_names] if isinstance(var_names, str) else var_names
        )
        exact = [x.name for x in outputs if x.name in self.marginals]
        tables = [super().summary(exact, ci_prob=ci_prob, ci_kind=ci_kind)] if exact else []
        if simulated := [x for x in outputs if x.name not in self.marginals]:
            import arviz_stats

            size = int(np.clip(2e7 // max(self._graph.get_size(*simulated), 1), 1000, 40_000))
            draws = draw_conditionals(
                self.partition,
                EvaluationContext(self._graph, {}),
                size,
                np.random.default_rng(0),
                simulated,
            )
            dataset = self._to_dataset(
                {name: x[None] * 1.0 for name, x in draws.items()}, ("chain", "draw")
            )
            table = arviz_stats.summary(
                dataset, kind="stats", ci_prob=ci_prob, ci_kind=ci_kind, round_to="none"
            )
            table = pd.DataFrame(table)
            tails = TailAnalysis(self._graph, {x: y.marginal for x, y in self._solutions.items()})
            tail_index = np.concatenate(
                [tails.compute_index(x, draws[x.name]).ravel() for x in simulated]
            )
            table.loc[tail_index <= 1, "mean"] = table.loc[tail_index <= 2, "sd"] = np.nan
            table = table.set_axis(tables[0].columns if tables else table.columns, axis=1)
            tables = [*(x.assign(draws=0) for x in tables), table.assign(draws=size)]
        return pd.concat(tables) if tables else pd.DataFrame()

    def __repr__(self) -> str:
        return f"ExactPosterior({', '.join(rv.name for rv in self._graph.free)})"


def _compute_block_marginals(blocks: Iterable[Block]) -> dict[Variable, _BlockMarginal]:
    solutions: dict[Variable, _BlockMarginal] = {}
    for block in blocks:
        if not block.parents:
            marginals = block.compute_derived_marginals(block.graph.model.deterministics)
            marginals |= block.condition_on(EvaluationContext(block.graph, {})).marginals()
            solutions |= {x: _BlockMarginal(marginal, block) for x, marginal in marginals.items()}
    return solutions


@limit_blas_threads()
def exact_posterior(model: Any = None) -> ExactPosterior:
    """The posterior of a model that is conjugate throughout.

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
        The default is the model in context.

    Returns
    -------
    ExactPosterior
        With ``mean``, ``sd``, ``marginals``, ``log_evidence``, ``draw``, ``summary``, ``plot``,
        ``interval``, ``compute_contrast``, ``prob_best`` and ``expected_loss``.

    Raises
    ------
    NotConjugateError
        It names each variable that has no closed form, and the reason.
    ImproperError
        If flat priors leave the posterior improper.

    Examples
    --------
    >>> import pymc as pm, pymc_conjugate as pmc
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 1)
    ...     y = pm.Normal("y", 2 * mu, 2, observed=[1.0, 3.0, 8.0])
    ...     exact = pmc.exact_posterior()
    >>> print(f"{exact.mean['mu']:.2f} {exact.sd['mu']:.2f}")
    1.50 0.50
    """
    return ExactPosterior(partition_model(ModelGraph(build_uncentred_model(model))))
