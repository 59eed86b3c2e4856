"""Data whose shared parameters are integrated out, as one PyMC random variable."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import pytensor.tensor as pt
from pymc.distributions import SymbolicRandomVariable
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Cast
from pytensor.tensor import TensorVariable
from pytensor.tensor.type import TensorType

from pymc_conjugate.arrays import Array, Shape, get_shape, is_symbolic
from pymc_conjugate.formulas.random import Random, SymbolicRandom
from pymc_conjugate.fusion.formula import FormulaOp, build_formula_op
from pymc_conjugate.internals import dispatch_logprob, dispatch_support_point


class CollapsedLikelihood(Protocol):
    """The density and the generators of a `CollapsedRV`, as functions of its parameters."""

    @property
    def parameter_names(self) -> tuple[str, ...]: ...

    def density(self, value: Array, *parameters: Array) -> Array:
        """The log density of ``value``."""

    def draw(self, random: Random, shape: Shape, *parameters: Array) -> Array:
        """Draw the shared parameters from their prior, then the data."""

    def draw_posterior_predictive(
        self, random: Random, shape: Shape, fitted: Sequence[Array], *parameters: Array
    ) -> Array:
        """Draw them from their posterior instead. ``fitted`` holds the arguments of `density`."""


class CollapsedRV(SymbolicRandomVariable):
    """Observations that are not independent, so that the whole array is one event.

    Its inputs are a generator, the array's shape and the parameters. ``initial_data`` holds the
    value that each shared variable had when the op was created, by name if it has one.
    """

    cached_density: tuple[list[Any], FormulaOp] | None = None
    """The arguments of the last density, with each tensor replaced by its type, and its op."""

    def __init__(
        self,
        *args: Any,
        likelihood: CollapsedLikelihood,
        initial_data: Mapping[Any, Any],
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.likelihood, self.initial_data = likelihood, initial_data
        self._print_name = (self.name, f"\\operatorname{{{self.name}}}")

    def update(self, node: Any) -> dict[Any, Any]:
        return {node.inputs[0]: node.outputs[0]}


def make_collapsed_rv(
    name: str, observed: Array, parameters: Sequence[Array], likelihood: CollapsedLikelihood
) -> Array:
    """A random variable with the shape of ``observed``, which draws from the prior predictive."""
    shape = get_shape(observed)
    rng = pt.random.shared_rng(seed=None)
    outer = [pt.as_tensor(list(shape), dtype="int64", ndim=1), *map(pt.as_tensor, parameters)]
    inner = [x.type() for x in outer]
    random = SymbolicRandom(rng.type())
    inputs = [random.rng, *inner]
    lengths = tuple(n if isinstance(n, int) else inner[0][i] for i, n in enumerate(shape))
    draw = likelihood.draw(random, lengths, *inner[1:])

    def format_core(x: Array, prefix: str) -> str:
        return f"({','.join(f'{prefix}{axis}' for axis in range(x.ndim))})"

    cores = ",".join(format_core(x, f"p{i}_") for i, x in enumerate(inner))
    op = CollapsedRV(
        inputs=inputs,
        outputs=[random.rng, draw],
        extended_signature=f"[rng],{cores}->[rng],{format_core(draw, 'y')}",
        name=name,
        likelihood=likelihood,
        initial_data={
            x.name or x: x.get_value(borrow=True)
            for x in ancestors([*outer, observed] if is_symbolic(observed) else outer)
            if isinstance(x, SharedVariable) and isinstance(x.type, TensorType)
        },
    )
    return op(rng, *outer)


def build_posterior_draw(node: Apply, value: Array, parameters: Sequence[Array]) -> list[Array]:
    """The outputs of ``node``, given that ``value`` was observed under ``parameters``."""
    rng, shape, *current = node.inputs
    random, static_shape = SymbolicRandom(rng), node.outputs[1].type.shape
    lengths = tuple(shape[axis] if n is None else n for axis, n in enumerate(static_shape))
    fitted = [_unwrap_constant(x) for x in (value, *parameters)]
    draw = node.op.likelihood.draw_posterior_predictive(random, lengths, fitted, *current)
    return [random.rng, draw.astype(node.outputs[1].dtype)]


def _unwrap_constant(x: Array) -> Array:
    """Return a constant's array, so that fixed data are reduced once and not at each call."""
    return x.data if isinstance(x, Constant) else x


def _strip_cast(x: TensorVariable) -> TensorVariable:
    """Undo PyMC's cast of observed counts to integers, which would hide a fractional value."""
    is_cast = x.owner and isinstance(getattr(x.owner.op, "scalar_op", None), Cast)
    return x.owner.inputs[0] if is_cast else x


@dispatch_logprob.register(CollapsedRV)
def _collapsed_logp(op: CollapsedRV, values: Sequence[Array], *inputs: Array, **_: Any) -> Array:
    (value,) = values
    parameters = [_strip_cast(x) if x.dtype == "float64" else x for x in inputs[2:]]
    arguments = [_unwrap_constant(x) for x in (_strip_cast(value), *parameters)]

    def build_logp(*tensors: Array) -> list[Array]:
        remaining = iter(tensors)
        values = (next(remaining) if is_symbolic(x) else x for x in arguments)
        return [pt.as_tensor(op.likelihood.density(*values)).sum()]

    tensors = [x for x in arguments if is_symbolic(x)]
    # A `pymc.dims` variable cannot be an input of the node, and its dims are matched by name.
    if not tensors or not all(isinstance(x, TensorVariable) for x in tensors):
        return build_logp(*tensors)[0]
    # `pm.sample` builds the density several times. Reduce the data and differentiate only once.
    key = [x.type if is_symbolic(x) else x for x in arguments]
    cached = op.cached_density
    if cached is None or not all(map(_is_same_argument, key, cached[0], strict=True)):
        formula_op = build_formula_op(f"{op.name}_log_marginal", build_logp, tensors)
        op.cached_density = cached = key, formula_op
    return cached[1](*tensors)


def _is_same_argument(a: Any, b: Any) -> bool:
    """Compare tensor types by equality, and the arrays of constants by identity."""
    return a is b or (isinstance(a, TensorType) and isinstance(b, TensorType) and a == b)


@dispatch_support_point.register(CollapsedRV)
def _collapsed_support_point(op: CollapsedRV, rv: Array, *inputs: Array) -> Array:
    return rv
