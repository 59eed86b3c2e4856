"""The map between continuous variables and one unconstrained vector, through their transforms."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.transforms import CholeskyCovPacked
from pytensor.graph.basic import Variable

from pymc_conjugate.errors import UnsupportedModelError
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import sum_per_point
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.symbolic import replace_in_model
from pymc_conjugate.internals import CircularTransform, LogTransform

# Beyond these absolute unconstrained values, the constrained value loses precision or overflows.
_MAX_ACCURATE_LOG, _MAX_ACCURATE_LOGIT = 300.0, 15.0


class _PartialCorrelationTransform:
    """A packed Cholesky factor as log standard deviations and atanh partial correlations.

    In PyMC's coordinates each off-diagonal entry forms a funnel with its row's diagonal.
    """

    def __init__(self, length: int) -> None:
        row, column = np.tril_indices(math.isqrt(2 * length))
        self._is_diagonal, self._powers = row == column, row - column
        self._same_row = (row[:, None] == row) * 1.0
        self._preceding, self._diagonal_index = np.tril(self._same_row, -1), row * (row + 3) // 2

    def forward(self, packed: Variable, *_: Any) -> Variable:
        angles = pt.arcsinh(packed / pt.sqrt(packed**2 @ self._preceding))
        return pt.where(self._is_diagonal, pt.log(packed**2 @ self._same_row) / 2, angles)

    def backward(self, unconstrained: Variable, *_: Any) -> Variable:
        length = pt.exp(
            unconstrained[self._diagonal_index] - self._preceding @ _log_cosh(unconstrained)
        )
        return length * pt.where(self._is_diagonal, 1.0, pt.tanh(unconstrained))

    def log_jac_det(self, unconstrained: Variable, *_: Any) -> Variable:
        return (unconstrained[self._diagonal_index] - self._powers * _log_cosh(unconstrained)).sum()


def _log_cosh(x: Variable) -> Variable:
    return pt.abs(x) + pt.log1p(pt.exp(-2 * pt.abs(x))) - np.log(2)


def is_angle(graph: ModelGraph, rv: Variable) -> bool:
    transform = graph.model.rvs_to_transforms.get(rv)
    steps = getattr(transform, "transform_list", [transform])
    return any(isinstance(x, CircularTransform) for x in steps)


class _TransformGraph(NamedTuple):
    """The expressions of one transform. ``backward`` and ``log_jacobian`` use ``unconstrained``."""

    forward: Variable
    unconstrained: Variable
    backward: Variable
    log_jacobian: Variable


class _NearBoundContext(EvaluationContext):
    """A point at which a value such as ``sigmoid(u)`` may have rounded to its bound.

    It evaluates expressions in terms of ``u``, so that ``log(1 - sigmoid(u))`` is stabilised.
    """

    def __init__(
        self,
        values: Mapping[Variable, Any],
        inner: EvaluationContext,
        copies: dict[Variable, Variable],
    ) -> None:
        super().__init__(inner.graph, values)
        self._inner, self._copies = inner, copies

    def with_values(self, values: Mapping[Variable, Any]) -> EvaluationContext:
        return EvaluationContext(self.graph, self.values | dict(values))

    def add(self, variable: Variable, value: np.ndarray) -> None:
        super().add(variable, value)
        self._inner.add(variable, value)

    def __getitem__(self, variable: Variable) -> Any:
        if variable in self.values:
            return self.values[variable]
        with guard_graph_construction():
            expression = replace_in_model(self.graph, variable, self._copies)
        return self._inner[expression]

    @property
    def elements_per_point(self) -> int:
        return self._inner.elements_per_point


class UnconstrainedSpace:
    """The unconstrained space of ``variables``. Vectors have shape (batch, dimension).

    ``start`` must have a value for every variable. The coordinates are PyMC's value variables. With
    ``for_proposals``, a transform that is not injective raises `UnsupportedModelError`, and an
    ``LKJCholeskyCov`` has coordinates in which its posterior is closer to normal.
    """

    @guard_graph_construction()
    def __init__(
        self,
        graph: ModelGraph,
        variables: Iterable[Variable],
        start: EvaluationContext,
        for_proposals: bool = False,
    ) -> None:
        self.graph, self.variables = graph, graph.sort_topologically(variables)
        self._transforms: dict[Variable, _TransformGraph] = {}
        self._shapes = {rv: graph.get_shape(rv) for rv in self.variables}
        for rv in self.variables:
            if transform := graph.model.rvs_to_transforms.get(rv):
                if for_proposals and is_angle(graph, rv):
                    raise UnsupportedModelError(
                        f"`{rv.name}` is an angle, whose unconstrained density is periodic"
                    )
                if for_proposals and type(transform) is CholeskyCovPacked and rv.ndim == 1:
                    transform = _PartialCorrelationTransform(graph.get_size(rv))
                forward = transform.forward(rv, *rv.owner.inputs)
                self._shapes[rv] = start[forward].shape[1:]
                unconstrained = forward.type.clone(shape=self._shapes[rv])()
                backward = transform.backward(unconstrained, *rv.owner.inputs)
                self._transforms[rv] = _TransformGraph(
                    forward,
                    unconstrained,
                    backward,
                    transform.log_jac_det(unconstrained, *rv.owner.inputs),
                )
        self.inverses = {rv: x.backward for rv, x in self._transforms.items()}
        """Each transformed variable as an expression of its unconstrained value."""
        self._copies = dict(self.inverses)
        self._offsets = np.cumsum([0, *(np.prod(x, dtype=int) for x in self._shapes.values())])
        self.dimension = int(self._offsets[-1])
        self.safe_limits = np.full(self.dimension, np.inf)
        for rv in self._transforms:
            is_log = isinstance(graph.model.rvs_to_transforms[rv], LogTransform)
            self.safe_limits[self.get_slice(rv)] = (
                _MAX_ACCURATE_LOG if is_log else _MAX_ACCURATE_LOGIT
            )
        self.start = np.nan_to_num(self.unconstrain(start)[0], posinf=0.0, neginf=0.0)

    def get_slice(self, rv: Variable) -> slice:
        """The coordinates of ``rv`` in a vector."""
        index = self.variables.index(rv)
        return slice(*self._offsets[index : index + 2])

    def unconstrain(self, point: EvaluationContext) -> np.ndarray:
        """The unconstrained vector of each point of the batch."""
        values = (
            point[self._transforms[rv].forward if rv in self._transforms else rv]
            for rv in self.variables
        )
        flat = [
            np.broadcast_to(x, (len(point), *x.shape[1:])).reshape(len(point), -1) for x in values
        ]
        return np.concatenate([np.zeros((len(point), 0)), *flat], axis=1)

    def constrain(
        self, vectors: np.ndarray, others: EvaluationContext | None = None
    ) -> tuple[EvaluationContext, np.ndarray]:
        """The constrained values, merged with those of ``others``, and the log Jacobian."""
        point, log_jacobian = self.expand_vectors(vectors, others)
        other_values = () if others is None else others.values
        values = {rv: point.values[rv] for rv in (*other_values, *self.variables)}
        if np.any(np.abs(vectors) > self.safe_limits):
            return _NearBoundContext(values, point, self._copies), log_jacobian
        return EvaluationContext(self.graph, values), log_jacobian

    def expand_vectors(
        self, vectors: np.ndarray, others: EvaluationContext | None
    ) -> tuple[EvaluationContext, np.ndarray]:
        """As `constrain`, but with values for the inputs of ``inverses`` too."""
        other_values = {} if others is None else others.values
        point = EvaluationContext(
            self.graph, {rv: x for rv, x in other_values.items() if rv not in self._shapes}
        )
        log_jacobian = np.zeros(len(vectors))
        for (rv, shape), start, end in zip(
            self._shapes.items(), self._offsets, self._offsets[1:], strict=False
        ):
            value = vectors[:, start:end].reshape(len(vectors), *shape)
            if rv in self._transforms:
                _, unconstrained, backward, jacobian = self._transforms[rv]
                point.add(unconstrained, value)
                value, log_jacobian = point[backward], log_jacobian + sum_per_point(point[jacobian])
            point.add(rv, value)
        return point, log_jacobian
