"""Validate a call's arguments against their declared domains and axes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import xarray as xr

from pymc_conjugate.arrays import (
    Array,
    Shape,
    broadcast_shapes,
    get_shape,
    is_symbolic,
    specify_core_shape,
)
from pymc_conjugate.data.coerce import as_float
from pymc_conjugate.data.domains import NON_NEGATIVE, POSITIVE, POSITIVE_SEMIDEFINITE, Domain
from pymc_conjugate.data.invalid_values import InvalidValueError, find_missing

REQUIRED = object()


@dataclass(frozen=True)
class Argument:
    """One array argument.

    Attributes
    ----------
    domain : Domain
    core : str
        One letter per trailing axis of a single value. Axes of one letter must agree in length.
    default : object
        ``None`` for an argument that is optional.
    allows_shorthand : bool
        Whether a scalar may stand for a vector, and a scalar or diagonal for a matrix.
    category_axis : str
        The letter of the axis that the values index, if they may be category labels.
    sparse : bool
        Whether the pair reduces a sparse matrix as it is. Otherwise it gets dense blocks.
    propagates_non_finite : bool
        Whether any NaN or infinity always propagates to the statistics. Checking those instead
        of the data saves a pass.
    """

    domain: Domain
    core: str = ""
    default: Any = REQUIRED
    allows_shorthand: bool = False
    category_axis: str = ""
    sparse: bool = False
    propagates_non_finite: bool = False

    def get_core_axes(self, value: Array | xr.DataArray) -> str:
        return self.core[: value.ndim] if self.allows_shorthand else self.core

    def get_domain(self, value: Array) -> Domain:
        if self.domain.core <= len(self.get_core_axes(value)):
            return self.domain
        return NON_NEGATIVE if self.domain is POSITIVE_SEMIDEFINITE else POSITIVE

    def get_leading_shape(self, value: Array) -> Shape:
        """The axes of a value that count observations or batch members."""
        return get_shape(value)[: value.ndim - len(self.get_core_axes(value))]


class Checked(NamedTuple):
    """Validated arguments. Pickles of pairs refer to this class and its fields by name.

    Attributes
    ----------
    values : dict
        Each argument as a float64 array or tensor.
    shape : tuple
        The broadcast shape of the arguments' leading axes.
    sizes : dict
        The length of each core axis, by its letter.
    """

    values: dict[str, Array]
    shape: Shape
    sizes: dict[str, Any]


def bind_arguments(
    declared: Mapping[str, Argument], positional: tuple[Any, ...], named: Mapping[str, Any]
) -> dict[str, Any]:
    """Match a call to declared arguments as Python would, leaving out the absent ones."""
    supplied = dict(zip(declared, positional, strict=False))
    expected = f"the arguments are {', '.join(declared) or 'none'}"
    if len(positional) > len(declared):
        raise TypeError(f"got {len(positional)} positional arguments, but {expected}")
    for name in named:
        if name in supplied or name not in declared:
            raise TypeError(f"got an unexpected or repeated argument {name!r}; {expected}")
    supplied.update(named)
    bound = {}
    for name, argument in declared.items():
        value = argument.default if supplied.get(name) is None else supplied[name]
        if value is REQUIRED:
            raise TypeError(f"missing argument {name!r}; {expected}")
        if value is not None:
            bound[name] = value
    return bound


def require_exactly_one(**alternatives: Any) -> dict[str, Any]:
    """The one alternative that is not None."""
    supplied = {name: value for name, value in alternatives.items() if value is not None}
    if len(supplied) != 1:
        raise TypeError(f"give exactly one of {' and '.join(alternatives)}")
    return supplied


def validate_arguments(
    declared: Mapping[str, Argument],
    supplied: Mapping[str, Any],
    sizes: Mapping[str, Any] | None = None,
) -> Checked:
    """Convert and validate arguments. ``sizes`` holds the core lengths that are already known."""
    validated = validate_shapes(
        declared, {name: as_float(name, x) for name, x in supplied.items()}, sizes
    )
    return validated._replace(values=validate_domains(declared, validated.values))


def validate_shapes(
    declared: Mapping[str, Argument], supplied: Mapping[str, Array], sizes: Mapping[str, Any] | None
) -> Checked:
    """Check the shapes alone, without reading any value."""
    values, leading, sizes = dict(supplied), {}, dict(sizes or {})
    # An empty list has no core lengths, so take them from the other arguments first.
    for name in sorted(values, key=lambda name: _is_empty_list(values[name])):
        value = values[name]
        core = declared[name].get_core_axes(value)
        if _is_empty_list(value) and core and set(core) <= set(sizes):
            # An empty list is no observations, whatever the shape of one would be.
            core_shape = tuple(sizes[axis] for axis in core)
            if not is_symbolic(core_shape):
                value = value.reshape(core_shape if 0 in core_shape else (0, *core_shape))
        leading[name] = _match_core_shape(name, get_shape(value), core, sizes)
        values[name] = specify_core_shape(value, tuple(sizes[axis] for axis in core))
    return Checked(values, broadcast_named_shapes(leading), sizes)


def validate_domains(
    declared: Mapping[str, Argument], values: Mapping[str, Array]
) -> dict[str, Array]:
    """Check float64 values against their domains. Missing ones are reported first, and counted."""
    try:
        return {name: declared[name].get_domain(x).validate(name, x) for name, x in values.items()}
    except InvalidValueError as error:
        requirements = {
            name: declared[name].get_domain(x).requirement for name, x in values.items()
        }
        raise InvalidValueError(find_missing(values, requirements) or error.invalid_value) from None


def _is_empty_list(value: Array) -> bool:
    return not is_symbolic(value) and value.shape == (0,)


def _match_core_shape(name: str, shape: Shape, core: str, sizes: dict[str, Any]) -> Shape:
    split = len(shape) - len(core)
    if split < 0:
        kind = "a vector" if len(core) == 1 else "a matrix"
        raise ValueError(f"{name} must be {kind} or a stack of them, but has shape {shape}")
    for axis, length in zip(core, shape[split:], strict=True):
        if axis not in sizes or is_symbolic(sizes[axis]):
            sizes[axis] = length
        elif not is_symbolic(length) and length != sizes[axis]:
            expected_shape = ", ".join(str(sizes.get(letter, "any")) for letter in core)
            raise ValueError(
                f"{name} must have shape (..., {expected_shape}), but has shape {shape}"
            )
    return shape[:split]


def broadcast_named_shapes(shapes: Mapping[str, Shape]) -> Shape:
    """Broadcast leading shapes, naming the arguments in the error if they are incompatible."""
    try:
        return broadcast_shapes((), *shapes.values())
    except ValueError:
        description = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(f"the leading axes do not broadcast together: {description}") from None
