"""The exact marginal distribution of each element of an array."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from pymc_conjugate.arrays import Array, ArrayOrFloat, append_axes
from pymc_conjugate.formulas.special import wrap_angle

_CIRCULAR_FAMILIES = ("vonmises", "vonmises_sum")


@dataclass(frozen=True, eq=False)
class Marginal:
    """The distribution of each element of an array, as a SciPy family.

    An angle has its circular mean and standard deviation, and its quantiles and distribution
    function start at the mean minus pi.

    Attributes
    ----------
    family : str
        A name in ``scipy.stats``, or in `formulas.families`.
    parameters : dict
        Its arguments. They are NaN for an element whose quantiles have no closed form.
    moments : tuple of arrays, optional
        The mean and standard deviation, if they are not computed by SciPy.
    scale_matrix : callable, optional
        Builds the matrix that makes the last axis jointly normal or Student-t.
    """

    family: str
    parameters: dict[str, Any]
    moments: tuple[ArrayLike, ArrayLike] | None = None
    scale_matrix: Callable[[], Array] | None = field(default=None, repr=False)

    @cached_property
    def _moments(self) -> tuple[ArrayLike, ArrayLike]:
        if self.moments is not None:
            return self.moments
        with np.errstate(all="ignore"):
            mean, variance = self._family.stats(**self.parameters, moments="mv")
        return mean, np.sqrt(variance)

    @property
    def _family(self) -> Any:
        from pymc_conjugate.formulas.families import FAMILIES

        return FAMILIES.get(self.family) or getattr(scipy.stats, self.family)

    @property
    def support(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bound of each element's support."""
        return self._family.support(**self.parameters)

    @property
    def is_circular(self) -> bool:
        """Whether the values are angles."""
        return self.family in _CIRCULAR_FAMILIES

    def unwrap_angles(self, x: Any) -> np.ndarray:
        """Shift angles by multiples of 2 pi to within pi of the mean. Return others unchanged."""
        if not self.is_circular:
            return x
        return self.parameters["loc"] + wrap_angle(x - self.parameters["loc"])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array of elements."""
        arrays = [*self.parameters.values(), *(self.moments or ())]
        return np.broadcast_shapes(*map(np.shape, arrays))

    @property
    def mean(self) -> np.ndarray:
        """The mean, of shape `shape`. It is infinite or NaN where it does not exist."""
        return np.broadcast_to(self._moments[0], self.shape)[()]

    @property
    def sd(self) -> np.ndarray:
        """The standard deviation, of shape `shape`: infinite or NaN where it does not exist."""
        return np.broadcast_to(self._moments[1], self.shape)[()]

    @property
    def cov(self) -> np.ndarray:
        """The covariance along the last axis of a normal or Student-t vector."""
        if self.scale_matrix is None:
            raise ValueError("cov is given for normal and Student-t vectors only; see sd")
        inflation = self.sd / self.parameters["scale"]
        return np.asarray(self.scale_matrix()) * append_axes(inflation, 1) ** 2

    def broadcast(self, shape: tuple[int, ...]) -> Marginal:
        """The same marginals, for an array of a larger shape."""
        parameters = {name: np.broadcast_to(x, shape) for name, x in self.parameters.items()}
        return replace(self, parameters=parameters)

    def quantile(self, q: ArrayLike) -> np.ndarray:
        """Compute the quantiles of each element.

        Parameters
        ----------
        q : array_like
            Probabilities from 0 to 1.

        Returns
        -------
        ndarray of shape (*q.shape, *shape)
            NaN for an element whose quantiles have no closed form.
        """
        q = append_axes(np.asarray(q, dtype=float), len(self.shape))
        quantiles = self._family.ppf(q, **self.parameters)
        return np.where(self.sd == 0, self.mean, quantiles)[()]

    def cdf(self, x: ArrayLike) -> np.ndarray:
        """Compute the cumulative distribution function of each element.

        Parameters
        ----------
        x : array_like
            Values that broadcast against `shape`.

        Returns
        -------
        ndarray
            The probability of a value at most ``x``, with the broadcast shape.
        """
        return self._family.cdf(self.unwrap_angles(x), **self.parameters)

    def to_elementwise_scipy(self) -> Any:
        """A frozen SciPy distribution that treats each element alone."""
        return self._family(**self.parameters)

    def to_scipy(self) -> Any:
        """Convert to a frozen SciPy distribution.

        Returns
        -------
        frozen distribution
            Joint for a normal or Student-t vector, and otherwise elementwise.

        Raises
        ------
        ValueError
            For a batch of vectors or of categorical variables, which SciPy does not support.
        """
        if self.scale_matrix is None:
            return self.to_elementwise_scipy()
        if len(self.shape) > 1:
            raise ValueError("SciPy's multivariate distributions take no batch; use mean and cov")
        centre = np.broadcast_to(self.parameters["loc"], self.shape)
        if self.family == "norm":
            return scipy.stats.multivariate_normal(centre, self.scale_matrix())
        df = np.ravel(self.parameters["df"])[0]
        return scipy.stats.multivariate_t(centre, self.scale_matrix(), df=df)


def build_normal(
    loc: ArrayOrFloat, scale: ArrayOrFloat, matrix: Callable[[], Array] | None = None
) -> Marginal:
    return Marginal("norm", {"loc": loc, "scale": scale}, (loc, scale), matrix)


def build_student_t(
    df: ArrayOrFloat,
    loc: ArrayOrFloat,
    scale: ArrayOrFloat,
    matrix: Callable[[], Array] | None = None,
) -> Marginal:
    # SciPy calls the mean infinite below one degree of freedom, where it has none.
    with np.errstate(all="ignore"):
        sd = np.where(df > 2, scale * np.sqrt(df / (df - 2.0)), np.where(df > 1, np.inf, np.nan))
    moments = np.where(df > 1, loc, np.nan), sd
    return Marginal("t", {"df": df, "loc": loc, "scale": scale}, moments, matrix)


@dataclass(frozen=True, eq=False)
class _CategoricalMarginal(Marginal):
    """Labels ``0 .. k - 1``. SciPy's finite distribution takes no batch of probabilities."""

    p: np.ndarray = field(kw_only=True)

    def quantile(self, q: ArrayLike) -> np.ndarray:
        q = append_axes(np.asarray(q, dtype=float), len(self.shape) + 1)
        return (self.p.cumsum(axis=-1)[..., :-1] < q).sum(axis=-1).astype(float)

    def cdf(self, x: ArrayLike) -> np.ndarray:
        return (self.p * (np.arange(self.p.shape[-1]) <= append_axes(np.asarray(x), 1))).sum(
            axis=-1
        )

    def to_elementwise_scipy(self) -> Any:
        if self.p.ndim > 1:
            raise ValueError("SciPy's finite distribution takes no batch; use logp and cdf")
        return scipy.stats.rv_discrete(values=(np.arange(len(self.p)), self.p))()


def build_categorical(p: ArrayLike) -> Marginal:
    p = np.asarray(p)
    labels = np.arange(p.shape[-1])
    mean = p @ labels
    sd = np.sqrt((p * (labels - append_axes(mean, 1)) ** 2).sum(axis=-1))
    return _CategoricalMarginal("rv_discrete", {}, (mean, sd), p=p)
