"""Sequential posteriors, from a discounted prefix sum of sufficient statistics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from pymc_conjugate.arrays import Shape, is_symbolic
from pymc_conjugate.data.dims import list_batch_axes
from pymc_conjugate.data.labels import drop_default_indexes, get_row_labels
from pymc_conjugate.data.statistics import Statistics
from pymc_conjugate.display.closed_form import ClosedForm, view_variables
from pymc_conjugate.display.plots import plot_bands
from pymc_conjugate.errors import ImproperError
from pymc_conjugate.formulas import members
from pymc_conjugate.formulas.reduction import Reduction
from pymc_conjugate.formulas.statistics import SufficientStatistics
from pymc_conjugate.memory import require_memory
from pymc_conjugate.pairs.batches import index_batch, locate_labels
from pymc_conjugate.pairs.core import PairCore, PairInterface
from pymc_conjugate.pairs.observations import Observations, count_floats_per_member
from pymc_conjugate.pairs.reading import bind_options

# The peak number of arrays of the size of the posteriors.
_WORKING_COPIES = 10


@dataclass(frozen=True, eq=False)
class Path[P: PairCore]:
    """The sequential posteriors of a pair along the first axis of its data, from `Pair.path`.

    Attributes
    ----------
    posteriors : Pair
        A batch of shape ``(T, *batch_shape)`` for ``T`` rows. Member ``t`` is the posterior after
        rows ``0 .. t``, and has the row's label if the data have distinct ones.
    logp : ndarray of shape (T, ...)
        The log density of each row given the earlier rows, or zero for an omitted row. Without a
        discount, the sum over the first axis is the log marginal likelihood.
    last : Pair
        The posterior after all rows, which accepts further updates.

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> path = pmc.GammaPoisson(2, 1).path([3, 0, 4])
    >>> path.posteriors.alpha, path.last
    (array([5., 5., 9.]), GammaPoisson(alpha=9, beta=4))
    """

    posteriors: P
    logp: np.ndarray
    last: P

    def __getitem__(self, index: Any) -> Any:
        """Select rows by position.

        Parameters
        ----------
        index : int, slice, or array of int or bool
            The rows.

        Returns
        -------
        Pair or Path
            For an integer, the posterior after that row. Otherwise a path of those rows, whose
            ``last`` is the posterior after the last of them.
        """
        if isinstance(index, tuple):
            raise TypeError("a path takes one index, of its rows; index its posteriors by member")
        posteriors = index_batch(PairInterface(self.posteriors), index)
        if len(posteriors.state.batch_shape) < self.logp.ndim:
            return posteriors.instance
        if not posteriors.state.batch_shape[0]:
            raise IndexError(f"the index {index!r:.60} selects no row of the path")
        return Path(posteriors.instance, self.logp[index], index_batch(posteriors, -1).instance)

    def sel(self, rows: Any) -> Any:
        """Select rows by the labels of the data's index.

        Parameters
        ----------
        rows : label, array_like of labels, or slice of labels
            A slice includes both ends. Without distinct labels, rows have their positions.

        Returns
        -------
        Pair or Path
            As for indexing: the posterior after one row, or a path of several.
        """
        return self[locate_labels(PairInterface(self.posteriors).state, rows, 0)[0]]

    def plot(self, var_names: str | Sequence[str] | None = None, *, ax: Any = None) -> Any:
        """Plot the posterior median and 89% interval of each element against the rows.

        Parameters
        ----------
        var_names : str or list of str, optional
            The unknowns to include. The default is all of them.
        ax : matplotlib.axes.Axes or array of them, optional
            One axes for each unknown. The default is a new figure.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that holds the panels. Their x axis has the labels of the rows.
        """
        variables = view_variables(cast(ClosedForm, self.posteriors), var_names)
        labels = PairInterface(self.posteriors).state.metadata.labels
        rows = labels.get(list_batch_axes(self.logp.ndim)[0], np.arange(len(self.logp)))
        return plot_bands(variables, rows, ax)


def require_discount(discount: float) -> float:
    """Return ``discount`` as a float, or raise if it is not a scalar in [0, 1]."""
    if not isinstance(discount, int | float | np.number) or not 0 <= discount <= 1:
        raise ValueError(f"discount must be one number from 0 to 1, but is {discount!r}")
    return float(discount)


def compute_posterior_path[P: PairCore](
    pair: PairInterface[P], args: tuple[Any, ...], kwargs: Mapping[str, Any], discount: float
) -> Path[P]:
    """Compute the posterior after each row of a call's data. See `Pair.path`."""
    data, omits_missing = bind_options(pair, args, kwargs)
    if "groups" in data or pair.state.groups is not None:
        raise ValueError("path takes one sequence and no groups; select one group with sel")
    if not np.all(pair.instance.is_proper):
        raise ImproperError(
            "a path gives each row's predictive density, which an improper prior lacks; update "
            "with the first rows and call path on the rest. "
            f"It needs {pair.spec.properness_requirement}"
        )
    observations = Observations.from_data(pair, data, omits_missing, by_row=True)
    if is_symbolic(*observations.values.values(), *pair.state.prior_arguments.values.values()):
        raise TypeError("path needs numeric arrays, but the pair or the data hold tensors")
    observations.check_no_repeats()
    reduction, batch_shape = observations.get_reduction(), pair.state.batch_shape
    if not reduction.dropped_axes:
        raise ValueError(
            f"a path needs a first axis of steps, but the observations have shape "
            f"{observations.shape} and the pair has batch shape {batch_shape}"
        )
    length, float_count = (
        observations.shape[0],
        math.prod(batch_shape) * count_floats_per_member(pair, observations.sizes),
    )
    require_memory(f"a path of {length:,} posteriors", _WORKING_COPIES, length, float_count)
    steps = observations.reduce_block(
        Reduction(reduction.shape, reduction.axes[1:], reduction.dropped_axes[1:])
    ).get_statistics()
    metadata = replace(steps.layout, shape=(length, *batch_shape))
    row_statistics = members.broadcast_batch(steps.sums, steps.layout.shape, metadata.shape)
    segments = [(slice(1, None), row_statistics)]
    if (previous := pair.state.statistics) is not None:
        initial = members.broadcast_batch(previous.sums, previous.layout.shape, (1, *batch_shape))
        segments.append((slice(1), initial))
    cumulative = members.accumulate_members(
        members.scatter_members(length + 1, *segments), discount
    )
    preceding = members.select_members(cumulative, slice(-1)).scale_weights(discount)
    last = members.map_fields(cumulative, lambda x: x[-1].copy())

    def build_posterior(statistics: SufficientStatistics, shape: Shape) -> PairInterface[P]:
        labelled = Statistics(replace(metadata, shape=shape), statistics)
        return pair.with_state(pair.state.with_statistics(labelled))

    labels = dict(metadata.labels)
    rows = get_row_labels(data[pair.spec.observed_name])
    if (
        rows is not None
        and len(rows) == length
        and rows.is_unique
        and not rows.to_flat_index().hasnans
    ):
        labels |= drop_default_indexes({list_batch_axes(len(metadata.shape))[0]: rows})
    posteriors = Statistics(
        replace(metadata, labels=labels), members.select_members(cumulative, slice(1, None))
    )
    return Path(
        pair.with_state(pair.state.with_statistics(posteriors)).instance,
        cast(
            np.ndarray,
            build_posterior(preceding, metadata.shape).compute_log_marginal(row_statistics),
        ),
        build_posterior(last, batch_shape).instance,
    )
