"""Align the data of one call with a pair, and reduce them to statistics block by block."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pymc_conjugate.arrays import Array, Shape, is_broadcastable, is_sparse, is_symbolic
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.data.arguments import (
    Argument,
    Checked,
    broadcast_named_shapes,
    validate_domains,
    validate_shapes,
)
from pymc_conjugate.data.chunks import ChunkResult
from pymc_conjugate.data.coerce import to_float
from pymc_conjugate.data.dims import BATCH, match_dims
from pymc_conjugate.data.domains import NON_NEGATIVE, Domain
from pymc_conjugate.data.groups import combine_label_columns, factorize_groups
from pymc_conjugate.data.invalid_values import InvalidValue, InvalidValueError
from pymc_conjugate.data.labels import (
    Labels,
    align_arguments,
    as_labels,
    drop_default_indexes,
    drop_unmatched_batch_labels,
    factorize,
)
from pymc_conjugate.data.missing import omit_missing
from pymc_conjugate.data.statistics import Layout, Statistics, freeze_statistics
from pymc_conjugate.formulas import members
from pymc_conjugate.formulas.reduction import GroupedReduction, Reduction, WeightedReduction
from pymc_conjugate.formulas.statistics import SufficientStatistics
from pymc_conjugate.memory import require_memory
from pymc_conjugate.pairs.batches import has_batched_constants, index_batch
from pymc_conjugate.pairs.core import PairInterface

_ROW_ARGUMENTS = {
    "weights": Argument(NON_NEGATIVE),
    "groups": Argument(Domain("labels", np.isfinite)),
}
# Factorising group labels has a high cost per block, so grouped data use larger blocks.
_GROUPED_BLOCK_SIZE = 2**20


def get_declared_arguments(pair: PairInterface) -> dict[str, Argument]:
    """Return the declarations of all array arguments of ``update``."""
    return pair.spec.data_arguments | _ROW_ARGUMENTS


def match_observed_dims(pair: PairInterface, data: Mapping[str, Any]) -> dict[str, Any]:
    """Transpose the arguments of ``update`` by dimension name, as `Observations.from_data` does."""
    metadata, batch_shape = pair.state.metadata, () if "groups" in data else pair.state.batch_shape
    labels, observed_name = drop_default_indexes(metadata.labels), pair.spec.observed_name
    return match_dims(
        get_declared_arguments(pair), data, metadata.dims, labels, batch_shape, observed_name
    )[0]


def count_floats_per_member(pair: PairInterface, sizes: Mapping[str, int]) -> int:
    """Estimate the number of floats in the posterior of one batch member."""
    cores = (hyperparameter.argument.core for hyperparameter in pair.spec.hyperparameters.values())
    return sum(math.prod(sizes[axis] for axis in core) for core in cores)


@dataclass(frozen=True, eq=False)
class Observations:
    """Data arguments whose shapes are validated, but whose values have not been read.

    ``axis`` is the leading axis along which they may be split, and ``columns`` holds each
    argument's column names for error messages. ``omits_missing`` is ``nan_policy == "omit"``.
    """

    pair: PairInterface
    values: dict[str, Array]
    shape: Shape
    sizes: dict[str, Any]
    labels: Labels
    columns: Mapping[str, Any]
    omits_missing: bool
    axis: int | None = None

    @classmethod
    def from_data(
        cls,
        pair: PairInterface,
        data: Mapping[str, Any],
        omits_missing: bool,
        *,
        by_row: bool = False,
    ) -> Observations:
        """Align and validate ``data``. With ``by_row``, a vector observation becomes rows."""
        declared, sizes = get_declared_arguments(pair), pair.state.sizes
        batch_shape = () if "groups" in data else pair.state.batch_shape
        metadata, observed_name = pair.state.metadata, pair.spec.observed_name
        if "groups" in data:
            data = {**data, "groups": combine_label_columns(data["groups"])}
        values, labels, columns, _ = align_arguments(
            declared,
            data,
            metadata.labels if batch_shape else drop_unmatched_batch_labels(metadata.labels, ()),
            sizes,
            batch_shape,
            {"groups"},
            metadata.dims,
            observed_name,
        )
        if "groups" in data and BATCH in metadata.labels:
            labels[BATCH] = metadata.labels[BATCH]
        if by_row or omits_missing or data.keys() & _ROW_ARGUMENTS:
            pair_values = {name: x for name, x in values.items() if name not in _ROW_ARGUMENTS}
            values |= pair.split_into_rows(validate_shapes(declared, pair_values, sizes).values)
        if "groups" in data:
            if is_symbolic(*values.values()):
                raise TypeError("groups= needs numeric arrays, but the data hold tensors")
            groups = as_labels(values["groups"])
            values["groups"] = groups = groups if groups.shape else groups[None]
            # Only the shape of the labels matters here.
            validated = validate_shapes(
                declared, values | {"groups": np.broadcast_to(0, groups.shape)}, sizes
            )
            validated.values["groups"] = groups
        else:
            validated = validate_shapes(declared, values, sizes)
        values, shape = validated.values, validated.shape
        if not is_symbolic(shape) and shape == (0,) and batch_shape:
            # No observations, for every member of the batch.
            new_axes = (slice(None), *[None] * len(batch_shape))
            values = {
                k: to_float(x)[new_axes] if x.shape[:1] == (0,) else x for k, x in values.items()
            }
            shape = (0, *[1] * len(batch_shape))
        broadcast_named_shapes({"hyperparameters": batch_shape, "data": shape})
        return cls(pair, values, shape, validated.sizes, labels, columns, omits_missing)

    @property
    def _is_grouped(self) -> bool:
        return "groups" in self.values

    def get_reduction(self) -> Reduction:
        """Return the reduction over observations that share their unknowns, ignoring groups."""
        return Reduction.from_broadcast(
            self.shape, () if self._is_grouped else self.pair.state.batch_shape
        )

    def _get_leading_shape(self, name: str) -> Shape:
        x = self.values[name]
        return (
            x.shape
            if name == "groups"
            else get_declared_arguments(self.pair)[name].get_leading_shape(x)
        )

    def check_no_repeats(self) -> None:
        """Raise if broadcasting would count an observation more than once."""
        observed_shape = self._get_leading_shape(next(iter(self.values)))
        padded = (1,) * (len(self.shape) - len(observed_shape)) + observed_shape
        broadcast_lengths = [
            self.shape[axis] for axis in self.get_reduction().axes if is_broadcastable(padded[axis])
        ]
        # A scalar outcome may broadcast against covariates, but not against weights or groups.
        is_scalar_outcome = not observed_shape and not any(
            self._get_leading_shape(k) for k in _ROW_ARGUMENTS if k in self.values
        )
        if not is_scalar_outcome and any(
            not is_symbolic(length) and length > 1 for length in broadcast_lengths
        ):
            shapes = {name: self._get_leading_shape(name) for name in self.values}
            description = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
            raise ValueError(
                f"these leading axes would count each observation repeatedly: {description}"
            )

    def _find_argument_axis(self, name: str, axis: int) -> int | None:
        """Return the argument's axis for the data's leading ``axis``, or None if broadcast."""
        leading = self._get_leading_shape(name)
        argument_axis = axis - (len(self.shape) - len(leading))
        return (
            argument_axis
            if argument_axis >= 0 and leading[argument_axis] == self.shape[axis]
            else None
        )

    def _is_reduced_sparse(self, name: str) -> bool:
        """Return whether an argument stays sparse, which needs one reduction over all its rows."""
        return (
            is_sparse(self.values[name])
            and get_declared_arguments(self.pair)[name].sparse
            and self._get_leading_shape(name)
            == self.shape
            == tuple(self.shape[i] for i in self.get_reduction().dropped_axes)
            and not (self._is_grouped or is_symbolic(*self.values.values()))
        )

    def iterate_blocks(self) -> Iterator[Observations]:
        """Yield blocks along the longest axis of repeated observations."""
        axes = self.get_reduction().axes
        if not axes or is_symbolic(*self.values.values()):
            yield self
            return
        axis = max(axes, key=self.shape.__getitem__)
        length = self.shape[axis]
        split_axes = {
            k: argument_axis
            for k in self.values
            if (argument_axis := self._find_argument_axis(k, axis)) is not None
        }
        # The size of a sparse matrix is its number of stored entries.
        element_count = sum(
            x.size if self._is_reduced_sparse(name) else math.prod(x.shape)
            for name, x in self.values.items()
            if name in split_axes
        )
        block_size = max(self.pair.spec.block_size, _GROUPED_BLOCK_SIZE * self._is_grouped)
        if not is_symbolic(*self.sizes.values()):
            # A block much smaller than its statistics would be dominated by the cost of merging.
            block_size = max(block_size, 8 * count_floats_per_member(self.pair, self.sizes))
        step = max(block_size * length // max(element_count, 1), 1)
        if length <= step:
            yield replace(self, axis=axis)
            return
        for rows in iterate_chunks(length, step):
            values = dict(self.values)
            for name, argument_axis in split_axes.items():
                x = values[name]
                values[name] = (
                    x[(*[slice(None)] * argument_axis, rows)] if len(x.shape) > 1 else x[rows]
                )
            shape = (*self.shape[:axis], rows.stop - rows.start, *self.shape[axis + 1 :])
            yield Observations(
                self.pair,
                values,
                shape,
                self.sizes,
                self.labels,
                self.columns,
                self.omits_missing,
                axis,
            )

    def validate_values(self) -> Checked:
        """Return all values at once, as validated dense arrays."""
        try:
            values = self._enforce_domains({name: to_float(x) for name, x in self.values.items()})
        except InvalidValueError as error:
            raise InvalidValueError(self._locate_invalid_value(error.invalid_value)) from None
        return Checked(values, self.shape, self.sizes)

    def _enforce_domains(
        self, values: dict[str, Array], *, defers_finite_check: bool = False
    ) -> dict[str, Array]:
        declared = get_declared_arguments(self.pair)
        unchecked = {
            k: x
            for k, x in values.items()
            if not (defers_finite_check and declared[k].propagates_non_finite)
        }
        values = values | validate_domains(declared, unchecked)
        pair_values = {name: x for name, x in values.items() if name not in _ROW_ARGUMENTS}
        return self.pair.constrain_data(pair_values) | {
            k: values[k] for k in _ROW_ARGUMENTS if k in values
        }

    def _locate_invalid_value(self, invalid_value: InvalidValue) -> InvalidValue:
        column = self.columns.get(invalid_value.name)
        if isinstance(column, pd.Index):
            column = None if invalid_value.core else column.tolist()[invalid_value.position[-1]]
        axis = None
        if self.axis is not None and invalid_value.name in self.values:
            axis = self._find_argument_axis(invalid_value.name, self.axis)
        return replace(invalid_value, column=column, axis=axis)

    @property
    def _has_prior_per_group(self) -> bool:
        state = self.pair.state
        return self._is_grouped and state.groups is None and bool(state.batch_shape)

    def _encode_groups(self, labels: Any) -> tuple[np.ndarray, pd.Index]:
        """Return each row's batch member, or -1 for a missing label, and the members' labels."""
        if not self._has_prior_per_group:
            return factorize_groups(labels)
        codes, used = factorize(labels)
        state = self.pair.state
        return np.append(state.find_members(used), -1)[codes], state.member_labels

    def reduce_block(self, reduction: Reduction | None = None) -> ChunkResult:
        """Return the statistics or the first invalid value. ``reduction`` makes all data dense."""
        row_count = 0 if self.axis is None else self.shape[self.axis]
        values: dict[str, Any] = {}
        groups, is_incomplete = None, None
        for name, x in self.values.items():
            if name == "groups":
                codes, groups = self._encode_groups(x)
                values[name] = np.where(codes < 0, np.nan, codes)
            else:
                values[name] = to_float(
                    x, keep_sparse=reduction is None and self._is_reduced_sparse(name)
                )
        if is_symbolic(*values.values()):
            # Arrays become constants of the graph, which must not share the caller's memory.
            values = {name: x if is_symbolic(x) else x.copy() for name, x in values.items()}
        if self.omits_missing:
            values, is_incomplete = omit_missing(
                get_declared_arguments(self.pair), values, self.shape
            )
        block = self
        if self._has_prior_per_group and has_batched_constants(self.pair):
            # Each row is reduced with the known constants of its own member.
            row_members = np.nan_to_num(values["groups"]).astype(np.intp)
            block = replace(self, pair=index_batch(self.pair, row_members, keeps_labels=False))
        try:
            statistics, shape = block._reduce_values(
                values, reduction or self.get_reduction(), groups, is_incomplete
            )
        except InvalidValueError as error:
            invalid_value = self._locate_invalid_value(error.invalid_value)
            if (
                is_incomplete is not None
                and invalid_value.name in values
                and self._get_leading_shape(invalid_value.name)
            ):
                rank = len(self.shape)
                if not is_incomplete.all() and is_incomplete[invalid_value.position[:rank]]:
                    # The invalid value was copied from the first complete observation.
                    source_index = np.unravel_index(np.argmin(is_incomplete), self.shape)
                    invalid_value = replace(
                        invalid_value,
                        position=(*map(int, source_index), *invalid_value.position[rank:]),
                    )
            advice = (
                "" if self.omits_missing else '; nan_policy="omit" leaves such observations out'
            )
            return ChunkResult(row_count, replace(invalid_value, advice=advice))
        prior_metadata = self.pair.state.prior_metadata
        metadata = Layout(
            prior_metadata.kind,
            prior_metadata.sizes,
            self.labels,
            shape,
            None if self._has_prior_per_group else groups,
            prior_metadata.dims,
        )
        return ChunkResult(row_count, Statistics(metadata, freeze_statistics(statistics, shape)))

    def _reduce_values(
        self,
        values: dict[str, Array],
        reduction: Reduction,
        groups: pd.Index | None,
        is_incomplete: np.ndarray | None,
    ) -> tuple[SufficientStatistics, Shape]:
        if is_incomplete is not None and is_incomplete.all():
            shape = reduction.output_shape if groups is None else (len(groups),)
            values = {name: x for name, x in values.items() if name not in _ROW_ARGUMENTS}
            empty_reduction = Reduction.from_broadcast((0, *self.shape), ())
            statistics = self.pair.reduce_data(empty_reduction, self._enforce_domains(values))
            return members.broadcast_batch(statistics, (), shape), shape
        defers_finite_check = not is_symbolic(*values.values())
        data = self._enforce_domains(values, defers_finite_check=defers_finite_check)
        weights, codes = data.pop("weights", None), data.pop("groups", None)
        if is_incomplete is not None:
            weights = np.where(is_incomplete, 0.0, 1.0 if weights is None else weights)
        if groups is not None and codes is not None:
            float_count = count_floats_per_member(self.pair, self.sizes)
            require_memory(f"the posteriors of {len(groups):,} groups", len(groups), float_count)
            reduction = GroupedReduction(
                reduction.shape,
                weights=np.float64(1.0) if weights is None else weights,
                codes=codes.astype(np.intp),
                group_count=len(groups),
            )
        elif weights is not None:
            reduction = WeightedReduction(
                reduction.shape, reduction.axes, reduction.dropped_axes, weights=weights
            )
        with np.errstate(invalid="ignore", over="ignore"):
            statistics = self.pair.reduce_data(reduction, data)
        if defers_finite_check and not all(
            is_symbolic(x) or np.isfinite(x).all() for x in statistics
        ):
            self._enforce_domains(values)
            raise ValueError(
                "the data are too large: their sufficient statistics overflow float64; rescale them"
            )
        return statistics, reduction.output_shape
