"""The interface of a block of conjugate variables, and of its conditional posterior.

Arrays have the leading batch axis of the `EvaluationContext` that they come from. Operations that
only some blocks support have a default that declines, so callers never test a block's type.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import Array
from pymc_conjugate.blocks.normal_scores import WhitenedScores
from pymc_conjugate.errors import UnsupportedModelError
from pymc_conjugate.formulas.dependence_structure import DependenceStructure
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph

type Values = dict[Variable, np.ndarray]

UNKNOWN_DEPENDENCE = DependenceStructure(np.array(0), "may depend on the same unknowns")


class PointwiseDensities(NamedTuple):
    """Each observation's log predictive density given the other data, and given all data.

    Both arrays have shape (batch, observation).
    """

    left_out: np.ndarray
    fitted: np.ndarray

    def reduce(self, reduction: Callable[[np.ndarray], Array]) -> PointwiseDensities:
        """Apply ``reduction``, such as a sum by group, to both arrays."""
        return PointwiseDensities(*(np.asarray(reduction(x)) for x in self))


type PointwiseFunction = Callable[[EvaluationContext], PointwiseDensities]


class Conditional(ABC):
    """A block's exact posterior, given a batch of values of its parents."""

    @property
    @abstractmethod
    def log_marginal(self) -> Array:
        """The log density of the block's terms with its variables integrated out.

        It is symbolic if the context is.
        """

    @property
    def error_amplification(self) -> np.ndarray:
        """The factor by which cancellation has magnified rounding error."""
        return np.ones(1)

    @property
    def has_independent_elements(self) -> bool:
        """Whether the marginals determine the joint distribution."""
        return False

    @abstractmethod
    def draw(self, random: Random, size: int) -> Values:
        """Return one joint draw per point, or ``size`` draws at a single point."""

    def draw_with_logp(
        self, point: EvaluationContext, random: Random, size: int
    ) -> tuple[Values, np.ndarray]:
        """As `draw`, with the `logp` of each draw. ``point`` holds the parents' values."""
        values = self.draw(random, size)
        return values, self.logp(point.with_values(values))

    def draw_with_joint_logp(self, random: Random, size: int) -> tuple[Values, np.ndarray]:
        """As `draw`, with the log density of all the block's terms, Jacobians included.

        It requires `Block.has_joint_kernel`.
        """
        raise NotImplementedError

    @abstractmethod
    def logp(self, point: EvaluationContext) -> np.ndarray:
        """Return the log density of the values that ``point`` gives to the block's variables."""

    def marginals(self) -> dict[Variable, Marginal]:
        """Return each marginal that has a closed form, at a single point."""
        return {}

    def take(self, indices: np.ndarray) -> Conditional | None:
        """Return a conditional that can `draw` at these batch indices without recomputation.

        The result is None if the block has to be conditioned again.
        """
        return None

    def whiten(
        self, point: EvaluationContext, rng: np.random.Generator
    ) -> dict[Variable, WhitenedScores]:
        """Map the variables' values in ``point`` to scores, by the Rosenblatt transform.

        The scores of exact draws are independent standard normals.
        """
        raise UnsupportedModelError("there is no joint check for its kind of closed form")


class Block(ABC):
    """Variables that are integrated out together, and every term in which they appear.

    Attributes
    ----------
    variables, terms : tuple of Variable
        The terms include the variables' priors.
    parents : frozenset of Variable
        The other free variables that are terms, or on which a term depends.
    method : str
        The description that `explain` prints.
    labels : Variable or None
        The discrete variable that the block sums over, if there is one.
    category_count : int
        The number of values of each element of ``labels``.
    """

    method: str
    labels: Variable | None = None
    category_count: int = 0

    needs_preconditioning: ClassVar[bool] = False
    """Whether accuracy far from the initial point depends on `precondition_at`."""
    has_external_scales: ClassVar[bool] = False
    """Whether the variables are Gaussian effects, with every unknown scale among the parents."""

    def __init__(
        self, graph: ModelGraph, variables: Iterable[Variable], terms: Iterable[Variable]
    ) -> None:
        self.graph = graph
        self.variables = graph.sort_topologically(variables)
        self.terms = graph.sort_topologically(terms)
        free_terms = frozenset(filter(graph.is_free, self.terms))
        scope = free_terms.union(*(graph.term_parents[term] for term in self.terms))
        self.parents = scope - set(self.variables)

    # Marginalisation

    @property
    @abstractmethod
    def cost(self) -> float:
        """The estimated time to evaluate the marginal at one point, in nanoseconds."""

    @abstractmethod
    def condition_on(self, point: EvaluationContext) -> Conditional:
        """Condition on the parents' values in ``point``. Values of ``variables`` are ignored."""

    def precondition_at(self, point: EvaluationContext) -> Self:
        """Return the same block in coordinates that minimise cancellation near one ``point``."""
        return self

    @property
    def unchecked_terms(self) -> tuple[Variable, ...]:
        """The terms whose closed form bypasses PyMC's checks of parameter domains."""
        return self.terms

    @property
    def has_joint_kernel(self) -> bool:
        """Whether the conditional supports `Conditional.draw_with_joint_logp`."""
        return False

    # Gibbs scheduling

    @property
    def scale_parents(self) -> frozenset[Variable]:
        """The parents that affect the conditional's dispersion, and not only its location."""
        return self.parents

    @property
    def dense_size(self) -> int:
        """The order of the dense matrix that conditioning has to factor."""
        return 0

    def find_crossed_factors(self) -> frozenset[Variable]:
        """Return the variables that separate Gibbs updates could draw to reduce `dense_size`."""
        return frozenset()

    @property
    def has_element_densities(self) -> bool:
        """Whether the block supports `evaluate_element_densities`."""
        return False

    def evaluate_element_densities(self, point: EvaluationContext) -> tuple[np.ndarray, np.ndarray]:
        """Return a value inside the support, and each element's conditional log density there.

        The block must have one variable, whose elements are conditionally independent. The
        densities have shape (batch, element).
        """
        raise NotImplementedError

    # Leave-one-out cross-validation

    def build_leave_one_out(self, term: Variable) -> PointwiseFunction:
        """Return a function from the parents' values to the pointwise densities of ``term``."""
        raise UnsupportedModelError("their closed form has no leave-one-out formula")

    def build_leave_group_out(self, term: Variable, groups: np.ndarray) -> PointwiseFunction:
        """As `build_leave_one_out`, for the joint density of each group of observations.

        ``groups`` has each observation's group. It takes every value from 0 to its maximum.
        """
        raise UnsupportedModelError("their closed form has no formula for leaving out a group")

    @property
    def has_fixed_support(self) -> bool:
        """Whether the data's support can depend on the parents, but not on ``variables``.

        An observation can then exclude values of the parents, whatever ``variables`` are.
        """
        return False

    # Exact summaries, for a block without parents

    def compute_derived_marginals(
        self, expressions: Sequence[Variable]
    ) -> dict[Variable, Marginal]:
        """Return the marginals of those ``expressions``, such as Deterministics, that have one."""
        return {}

    def compute_dependence(self, expression: Variable, marginal: Marginal) -> DependenceStructure:
        """Return the dependence among the elements of ``expression``, which has ``marginal``."""
        return UNKNOWN_DEPENDENCE

    def build_predictive(self, rv: Variable) -> Marginal | None:
        """Return the posterior predictive marginal of an unobserved child, if it has one."""
        return None

    def _select_expressions(self, expressions: Iterable[Variable]) -> list[Variable]:
        """Return the real-valued ``expressions`` that depend on ``variables`` and nothing else."""
        variables = set(self.variables)
        return [
            x
            for x in expressions
            if "float" in x.dtype and frozenset() < self.graph.get_parents(x) <= variables
        ]


def format_names(variables: Iterable[Variable], max_count: int = 6) -> str:
    names = [f"`{rv.name}`" for rv in variables]
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
