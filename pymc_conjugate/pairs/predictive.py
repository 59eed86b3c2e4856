"""The predictive distribution of a conjugate pair."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
import xarray as xr

from pymc_conjugate.arrays import Array, Shape, is_broadcastable, is_symbolic
from pymc_conjugate.data.arguments import Checked, broadcast_named_shapes
from pymc_conjugate.data.coerce import as_float, to_float
from pymc_conjugate.data.dims import BATCH, list_batch_axes
from pymc_conjugate.data.domains import PROBABILITY
from pymc_conjugate.data.labels import align_arguments, is_labelled
from pymc_conjugate.display.plots import plot_bands, plot_variables
from pymc_conjugate.display.variables import VariableView
from pymc_conjugate.formulas.intervals import compute_credible_interval
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.reduction import Reduction
from pymc_conjugate.memory import require_memory
from pymc_conjugate.pairs.core import PairInterface
from pymc_conjugate.pairs.reading import validate_data

DRAW_WORKING_COPIES = 3
"""The peak number of arrays of the result's size while drawing."""


@dataclass(frozen=True, eq=False)
class Predictive:
    """The distribution of new observations, from `Pair.predictive`.

    Its leading shape is the broadcast of the pair's ``batch_shape`` and the leading axes of the
    known arguments. Its full shape adds the core axes of one observation.

    Rows that share a batch member share its unknowns, so they are dependent. `logp` and `draw`
    use the joint distribution. `mean`, `sd`, `quantile` and `cdf` use each value's marginal.

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> new = pmc.BetaBinomial(1, 1).update(3, n=8).predictive(n=10)
    >>> print(new.mean, new.quantile([0.1, 0.9]))
    4.0 [1. 7.]
    """

    _pair: PairInterface
    _known_arguments: Checked
    _labelled_arguments: Mapping[str, Any] = field(default_factory=dict)
    """Copies of the known arguments that have labels, against which new values are aligned."""

    def _align_value(self, value: Any) -> Array:
        pair = self._pair
        metadata, name = pair.state.metadata, pair.spec.observed_name
        arguments = {**self._labelled_arguments, name: value}
        aligned = align_arguments(
            pair.spec.data_arguments,
            arguments,
            metadata.labels,
            metadata.sizes,
            pair.state.batch_shape,
            dims=metadata.dims,
        )
        return to_float(aligned.values[name])

    @cached_property
    def _shape(self) -> Shape:
        shapes = {
            "hyperparameters": self._pair.state.batch_shape,
            "known arguments": self._known_arguments.shape,
        }
        return broadcast_named_shapes(shapes)

    def logp(self, value: Any, *, pointwise: bool = False) -> Array:
        """Compute the log density of new data.

        Parameters
        ----------
        value : array_like or tensor
            New observations, which broadcast against the distribution. Extra leading axes index
            separate candidates.
        pointwise : bool, default False
            Whether to return the marginal density of each row, not the joint density of the rows.

        Returns
        -------
        float, ndarray or tensor
            One value for each candidate and batch member, and with ``pointwise`` for each row.

        Examples
        --------
        >>> import numpy as np, pymc_conjugate as pmc
        >>> new = pmc.BetaBinomial(1, 1).predictive(n=[1, 1])
        >>> print(np.exp(new.logp([1, 1])).round(3), np.exp(new.logp([1, 1], pointwise=True)))
        0.333 [0.5 0.5]
        """
        pair = self._pair
        if is_labelled(value) and (self._labelled_arguments or self._known_arguments.shape):
            value = self._align_value(value)
        validated = validate_data(pair, (value,), self._known_arguments.values)
        candidate_rank = len(validated.shape) - len(self._shape)
        shared_axes = (
            () if pointwise else Reduction.from_broadcast(self._shape, pair.state.batch_shape).axes
        )
        axes = tuple(
            candidate_rank + axis for axis in shared_axes if not is_broadcastable(self._shape[axis])
        )
        non_batch_rank = len(validated.shape) - len(pair.state.batch_shape)
        reduction = Reduction(
            validated.shape, axes, tuple(axis for axis in axes if axis < non_batch_rank)
        )
        return pair.compute_log_marginal(pair.reduce_data(reduction, validated.values))

    def _require_numeric(self) -> None:
        self._pair.require_numeric()
        if is_symbolic(*self._known_arguments.values.values()):
            raise TypeError(
                "a predictive with tensor arguments has logp only; use observe to draw from it"
            )

    def draw(self, draws: int = 1000, *, random_seed: Any = None) -> np.ndarray:
        """Draw from the joint distribution of the new observations.

        Parameters
        ----------
        draws : int, default 1000
            The number of independent draws.
        random_seed : int or numpy.random.Generator, optional
            Passed to ``numpy.random.default_rng``.

        Returns
        -------
        ndarray of shape (draws, ...)
            The draws, along a new first axis.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.BetaBinomial(1, 1).predictive(n=[5, 10]).draw(100, random_seed=0).shape
        (100, 2)
        """
        self._require_numeric()
        observed = self._pair.spec.observed_argument
        element_count = math.prod(
            [*self._shape, *(self._known_arguments.sizes[axis] for axis in observed.core)]
        )
        unknown_count = sum(
            math.prod(self._pair.state.get_shape(core))
            for core in self._pair.spec.variables.values()
        )
        require_memory(
            f"{draws:,} draws of {element_count:,} values",
            DRAW_WORKING_COPIES,
            draws,
            max(element_count, unknown_count),
        )
        batch_shape = self._pair.state.batch_shape
        padded_batch_shape = (draws, *[1] * (len(self._shape) - len(batch_shape)), *batch_shape)
        random = Random(np.random.default_rng(random_seed))
        replicates = self._pair.draw_replicates(
            random, (draws, *self._shape), padded_batch_shape, self._known_arguments.values
        )
        return cast(np.ndarray, replicates)

    @cached_property
    def _marginal(self) -> Marginal:
        self._require_numeric()
        marginal = self._pair.build_predictive(self._known_arguments.values)
        core = len(self._pair.spec.observed_argument.core)
        return marginal.broadcast(self._shape + marginal.shape[len(marginal.shape) - core :])

    @property
    def mean(self) -> Array:
        """The mean of each value.

        Returns
        -------
        float or ndarray
            Of the distribution's full shape. It is not finite where the mean does not exist.
        """
        return self._marginal.mean

    @property
    def sd(self) -> Array:
        """The standard deviation of each value.

        Returns
        -------
        float or ndarray
            Of the distribution's full shape. It is not finite where the variance does not exist.
        """
        return self._marginal.sd

    @property
    def cov(self) -> Array:
        """The covariance of a normal or Student-t vector, such as a regression's predictions.

        Returns
        -------
        ndarray of shape (..., n, n)
            The covariance along the last axis, of length ``n``.
        """
        return self._marginal.cov

    def quantile(self, q: Array) -> Array:
        """Compute quantiles of each value.

        Parameters
        ----------
        q : array_like
            Probabilities from 0 to 1.

        Returns
        -------
        float or ndarray
            The axes of ``q``, followed by the distribution's full shape.
        """
        return self._marginal.quantile(PROBABILITY.validate("q", as_float("q", q)))

    def interval(self, *, ci_prob: float = 0.89, ci_kind: str = "eti") -> Array:
        """Compute a credible interval of each value.

        Parameters
        ----------
        ci_prob : float, default 0.89
            The probability of the interval.
        ci_kind : {"eti", "hdi"}, default "eti"
            An equal-tailed or a highest-density interval, as in `Pair.interval`.

        Returns
        -------
        ndarray of shape (2, ...)
            The lower and the upper bounds, along a new first axis.
        """
        return compute_credible_interval(self._marginal, ci_prob, ci_kind)

    def cdf(self, value: Array) -> Array:
        """Compute the cumulative distribution function of each value.

        Parameters
        ----------
        value : array_like
            Points that broadcast against the distribution's full shape.

        Returns
        -------
        float or ndarray
            The marginal probability of a result of at most ``value``, in the broadcast shape.
        """
        return self._marginal.cdf(self._align_value(value) if is_labelled(value) else value)

    def plot(self, *, x: Any = None, ax: Any = None, kind: str = "auto") -> Any:
        """Plot the marginal distribution of each value. It requires matplotlib.

        Parameters
        ----------
        x : array_like, optional
            A position for each row, such as a regression's predictor. The plot then shows the
            median and the 89% interval against it.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. The default is a new figure.
        kind : {"auto", "density", "forest"}, default "auto"
            Without ``x``, the kind of plot, as in `Pair.plot`.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that holds the plot.
        """
        marginal, state, spec = self._marginal, self._pair.state, self._pair.spec
        template = xr.DataArray(np.zeros(marginal.shape), name=spec.observed_name)
        labels = {
            **state.metadata.labels,
            **({} if state.groups is None else {BATCH: state.groups}),
        }
        axes = [*list_batch_axes(len(self._shape)), *spec.observed_argument.core]
        for dim, axis in zip(template.dims, axes, strict=True):
            if axis in labels and len(labels[axis]) == template.sizes[dim]:
                template[dim] = labels[axis].to_flat_index().to_numpy()
        variable = VariableView(
            template, marginal, lambda rng, size: self.draw(size, random_seed=rng), template.size
        )
        if x is not None:
            return plot_bands([variable], x, ax)
        return plot_variables([variable], [None], ax, kind)

    def to_scipy(self) -> Any:
        """Convert to a frozen SciPy distribution.

        Returns
        -------
        frozen distribution of scipy.stats
            The joint distribution of a normal or Student-t vector, and otherwise the marginal
            distribution of each value.
        """
        return self._marginal.to_scipy()
