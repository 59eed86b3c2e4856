"""The state of a conjugate pair: its initial prior and the statistics of the data since."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_conjugate.arrays import Shape, is_symbolic
from pymc_conjugate.data.arguments import Checked
from pymc_conjugate.data.dims import BATCH
from pymc_conjugate.data.groups import find_positions
from pymc_conjugate.data.labels import drop_default_indexes
from pymc_conjugate.data.statistics import Layout, Statistics
from pymc_conjugate.formulas import members
from pymc_conjugate.formulas.statistics import SufficientStatistics

GROUP_DIM = "group"
"""The dimension of the groups in labelled results."""

_get_range_index = lru_cache(maxsize=8)(pd.RangeIndex)


class PairState(NamedTuple):
    """Everything that distinguishes two pairs of one class.

    Attributes
    ----------
    prior_arguments : Checked
        The validated constructor arguments of the initial prior.
    prior_metadata : Layout
        The likelihood name, axis sizes and labels of the initial prior.
    batch_shape : tuple of int
        The broadcast of the batch shapes of the prior and of ``statistics``.
    statistics : Statistics, optional
        The accumulated statistics, or None before the first update.
    ungrouped_statistics : Statistics, optional
        The statistics from before the first grouped update, which all groups share.
    improper_name : {"flat", "jeffreys"}, optional
        The constructor of the initial prior, if that prior is improper.
    """

    prior_arguments: Checked
    prior_metadata: Layout
    batch_shape: Shape
    statistics: Statistics | None = None
    ungrouped_statistics: Statistics | None = None
    improper_name: str | None = None

    @property
    def metadata(self) -> Layout:
        """The metadata, including the labels that data have added."""
        return self.prior_metadata if self.statistics is None else self.statistics.layout

    @property
    def groups(self) -> pd.Index | None:
        """The label of each batch member, if the statistics are grouped."""
        return self.metadata.groups

    @property
    def member_labels(self) -> pd.Index:
        """The labels of the last batch axis, which are its positions if it has no others."""
        metadata = self.metadata
        labels = metadata.labels.get(BATCH) if metadata.groups is None else metadata.groups
        return _get_range_index(self.batch_shape[-1]) if labels is None else labels

    def find_members(self, groups: pd.Index) -> np.ndarray:
        """Return the position of each group in an ungrouped batch of priors."""
        try:
            return find_positions(self.member_labels, groups)
        except KeyError as error:
            raise ValueError(
                f"{error.args[0]} in this batch of priors, whose labels are "
                f"{self.member_labels.tolist()!s:.200}; add a prior for it with concat_pairs"
            ) from None

    @property
    def sizes(self) -> dict[str, Any]:
        """The length of each core axis, by its letter."""
        return self.prior_arguments.sizes

    @property
    def is_proper_prior(self) -> bool:
        """Whether this is a proper initial prior, with no data."""
        return self.statistics is None and self.improper_name is None

    def get_shape(self, core_axes: str) -> Shape:
        """Return the shape of a value with the batch axes followed by ``core_axes``."""
        return (*self.batch_shape, *[self.prior_arguments.sizes[axis] for axis in core_axes])

    def sum_statistics(self) -> SufficientStatistics | None:
        """Return the statistics of all data of each batch member, or None without data."""
        if self.statistics is None:
            return None
        if self.ungrouped_statistics is None:
            return self.statistics.sums
        return self.ungrouped_statistics.sums + self.statistics.sums

    def with_statistics(
        self, statistics: Statistics, ungrouped_statistics: Statistics | None = None
    ) -> PairState:
        """Return the state of the initial prior given these statistics and no others."""
        arguments, metadata, _, _, _, improper_name = self
        shape = arguments.shape
        if (other := statistics.layout.shape) and not is_symbolic(shape, other) and other != shape:
            shape = np.broadcast_shapes(shape, other) if shape else other
        fields = arguments, metadata, shape, statistics, ungrouped_statistics, improper_name
        # Every update runs this, and `tuple.__new__` takes half the time of the constructor.
        return tuple.__new__(PairState, fields)

    def with_prior_metadata(self, **changes: Any) -> PairState:
        """Return the state with fields of ``prior_metadata`` replaced."""
        return self._replace(prior_metadata=replace(self.prior_metadata, **changes))

    def reindex_groups(self, groups: pd.Index) -> PairState:
        """Return the state over ``groups``, a superset of its labels. New groups have no data."""
        statistics = self._get_grouped_statistics().reindex_groups(groups)
        return self.with_statistics(statistics, self.ungrouped_statistics)

    def select_groups(self, groups: Any) -> PairState:
        """Return an ungrouped state with one batch member for each label in ``groups``."""
        statistics, available = self._get_grouped_statistics(), self.groups
        assert available is not None
        indices = find_positions(available, groups)
        metadata = replace(statistics.layout, shape=indices.shape, groups=None)
        selected = Statistics(metadata, members.select_members(statistics.sums, indices))
        if self.ungrouped_statistics is not None:
            selected = self.ungrouped_statistics + selected
        return self.with_statistics(selected)

    def _get_grouped_statistics(self) -> Statistics:
        if self.statistics is None or self.groups is None:
            raise ValueError("this pair has no groups; update it with groups=")
        return self.statistics

    def describe_member(self, index: tuple[Any, ...]) -> str:
        """Name the batch member at ``index`` for an error message, by its label if it has one."""
        if self.groups is not None:
            return f"group {self.groups.tolist()[index[0]]!r}"
        labels = drop_default_indexes(self.metadata.labels)
        names = labels.get(BATCH, pd.RangeIndex(self.batch_shape[-1]))
        return f"batch member {[*map(int, index[:-1]), names.tolist()[index[-1]]]}"
