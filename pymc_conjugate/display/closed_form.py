"""The methods that exact posteriors share, whether they come from a pair or from a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_conjugate.display.contrast import Contrast, compute_contrast
from pymc_conjugate.display.decisions import ArmDims, compare_arms, describe_estimate
from pymc_conjugate.display.plots import plot_variables
from pymc_conjugate.display.variables import VariableView, format_element_labels
from pymc_conjugate.formulas.dependence_structure import DependenceStructure
from pymc_conjugate.formulas.intervals import compute_credible_interval, validate_interval_options
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.quasi_monte_carlo import draw_for_quantiles

# Quantiles without a closed form use this many draws, fewer for very large variables.
_FALLBACK_DRAWS, _FALLBACK_ELEMENTS = 40_000, 20_000_000


class ClosedForm(ABC):
    """Moments, intervals, decisions, draws, a table and a plot."""

    @property
    @abstractmethod
    def marginals(self) -> Mapping[str, Marginal]:
        """The exact marginal distribution of each variable, by name."""

    @abstractmethod
    def _draw_arrays(self, rng: np.random.Generator, size: int) -> dict[str, np.ndarray]:
        """Joint draws by name, along a new first axis."""

    @abstractmethod
    def _to_dataset(
        self, arrays: Mapping[str, np.ndarray], sample_dims: Sequence[str]
    ) -> xr.Dataset:
        """Attach dims and coordinates."""

    @abstractmethod
    def _get_dependence(self, name: str) -> DependenceStructure:
        """How a variable's elements depend on each other."""

    @abstractmethod
    def _view_prior(self, name: str) -> VariableView:
        """A variable under the prior."""

    def _view_variable(self, name: str) -> VariableView:
        """A variable under this distribution. An unknown name raises `KeyError`."""
        marginal = self.marginals[self._select_names(name)[0]]
        return VariableView(
            self._to_dataset({name: np.zeros(marginal.shape)}, ())[name],
            marginal,
            lambda rng, size: self._draw_arrays(rng, size)[name],
            sum(math.prod(x.shape) for x in self.marginals.values()),
            partial(self._get_dependence, name),
        )

    def _view_variables(self, var_names: str | Sequence[str] | None) -> list[VariableView]:
        names = [var_names] if isinstance(var_names, str) else var_names or self.marginals
        return list(map(self._view_variable, names))

    def _map_marginals(self, get_value: Callable[[Marginal], np.ndarray]) -> xr.Dataset:
        return self._to_dataset({name: get_value(m) for name, m in self.marginals.items()}, ())

    @property
    def mean(self) -> xr.Dataset:
        """The exact mean of each variable, as a dataset with the variables' dims."""
        return self._map_marginals(lambda marginal: marginal.mean)

    @property
    def sd(self) -> xr.Dataset:
        """The exact standard deviation of each variable, as a dataset with the variables' dims."""
        return self._map_marginals(lambda marginal: marginal.sd)

    def draw(self, draws: int = 1000, *, chains: int = 1, random_seed: Any = None) -> xr.Dataset:
        """Draw independent samples from the joint distribution.

        Parameters
        ----------
        draws : int, default 1000
            The number of draws per chain.
        chains : int, default 1
            The number of chains.
        random_seed : int or numpy.random.Generator, optional
            The seed, or the generator to use.

        Returns
        -------
        xarray.Dataset
            Each variable with dims ``(chain, draw, ...)``, as ArviZ expects.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.BetaBinomial([1, 2, 3], 1).draw(100, chains=2, random_seed=0)["p"].shape
        (2, 100, 3)
        """
        arrays = self._draw_arrays(np.random.default_rng(random_seed), chains * draws)
        reshaped = {name: x.reshape(chains, draws, *x.shape[1:]) for name, x in arrays.items()}
        return self._to_dataset(reshaped, ("chain", "draw"))

    def draw_arrays(
        self, draws: int | None = None, *, random_seed: Any = None
    ) -> dict[str, np.ndarray]:
        """Draw from the joint distribution as NumPy arrays, without the overhead of labels.

        Parameters
        ----------
        draws : int, optional
            The length of a new first axis. The default is one draw, without that axis.
        random_seed : int or numpy.random.Generator, optional
            The seed, or the generator to use. In a loop, pass a generator.

        Returns
        -------
        dict of str to ndarray
            The draws of each variable.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.BetaBinomial([1, 2, 3], 1).draw_arrays(random_seed=0)["p"].shape
        (3,)
        """
        rng = np.random.default_rng(random_seed)
        if draws is None:
            return {name: x[0] for name, x in self._draw_arrays(rng, 1).items()}
        return self._draw_arrays(rng, draws)

    def _select_names(self, var_names: str | Sequence[str] | None) -> list[str]:
        names = [var_names] if isinstance(var_names, str) else list(var_names or self.marginals)
        for name in names:
            if name not in self.marginals:
                raise KeyError(f"no exact marginal for {name!r}; there are {list(self.marginals)}")
        return names

    def _draw_fallback_sample(self) -> dict[str, np.ndarray]:
        elements = sum(int(np.prod(m.shape)) for m in self.marginals.values())
        size = int(np.clip(_FALLBACK_ELEMENTS // max(elements, 1), 1000, _FALLBACK_DRAWS))
        return self._draw_arrays(np.random.default_rng(0), size)

    def _compute_table_bounds(
        self, names: Sequence[str], prob: float, kind: str
    ) -> dict[str, np.ndarray]:
        draws, bounds_by_name = cache(self._draw_fallback_sample), {}
        for name in names:
            bounds = compute_credible_interval(self.marginals[name], prob, kind)
            if (is_missing := np.isnan(bounds).any(axis=0)).any():
                bounds = np.where(is_missing, _estimate_interval(draws()[name], prob, kind), bounds)
            bounds_by_name[name] = bounds
        return bounds_by_name

    def interval(
        self,
        var_names: str | Sequence[str] | None = None,
        *,
        ci_prob: float = 0.89,
        ci_kind: str = "eti",
    ) -> xr.Dataset:
        """Compute each element's credible interval.

        Bounds that have no closed form, such as those of a nonlinear Deterministic, are estimated
        by quasi-Monte Carlo. The variable's ``attrs`` then give the ``method``, the number of
        ``draws`` and the ``error`` of its distribution function, which is at most 0.001.

        Parameters
        ----------
        var_names : str or list of str, optional
            The variables to include. The default is those in ``marginals``.
        ci_prob : float, default 0.89
            The probability inside the interval. It is a minimum for a discrete variable.
        ci_kind : {"eti", "hdi", "hdr"}, default "eti"
            The equal-tailed interval, the shortest interval, or the highest-density region. The
            region of a U-shaped density consists of two intervals.

        Returns
        -------
        xarray.Dataset
            Each variable with its dims and a last dim ``ci_bound``: ``"lower"`` and ``"upper"``.
            For ``"hdr"``, a dim ``mode`` before it indexes the intervals, padded with NaN.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.BetaBinomial(1, 2).interval(ci_prob=0.75, ci_kind="hdi")["p"].values
        array([0. , 0.5])
        """
        arrays = [_compute_interval(x, ci_prob, ci_kind) for x in self._view_variables(var_names)]
        return xr.merge([x.to_dataset() for x in arrays], join="outer")

    def _view_arms(self, var_name: str | None) -> VariableView:
        if not isinstance(var_name, str | None):
            raise TypeError(f"name one variable, whose elements are the arms; got {var_name!r}")
        if var_name is None and len(self.marginals) != 1:
            raise ValueError(
                f"name the variable to compare with var_name, such as one of {list(self.marginals)}"
            )
        return self._view_variables(var_name)[0]

    def compute_contrast(
        self, arm: Any, reference: Any, *, kind: str = "difference", var_name: str | None = None
    ) -> Contrast:
        """Compute the distribution of the difference, ratio or lift between two arms.

        It uses quadrature where that applies, and otherwise quasi-Monte Carlo on exact draws.

        Parameters
        ----------
        arm, reference : label
            Two elements of the variable: positions if it has no labels, and tuples with one label
            for each dim if it has several.
        kind : {"difference", "ratio", "lift"}, default "difference"
            ``arm - reference``, ``arm / reference`` or ``arm / reference - 1``.
        var_name : str, optional
            The variable whose elements are the arms. It is required if there are several variables.

        Returns
        -------
        Contrast
            With ``mean``, ``sd``, ``sf``, ``cdf``, ``quantile``, ``interval`` and ``plot``.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> post = pmc.BetaBinomial(1, 1).update([120, 141], n=1000, groups=["A", "B"])
        >>> print(f"{post.compute_contrast('B', 'A', kind='lift').sf(0):.2f}")
        0.92
        """
        return compute_contrast(self._view_arms(var_name), arm, reference, kind)

    def prob_best(
        self, var_name: str | None = None, *, higher_is_better: bool, dim: ArmDims = None
    ) -> xr.DataArray:
        """Compute the probability that each element of a variable is the best.

        Independent arms, the components of one Dirichlet vector and two components of a normal or
        Student-t vector use quadrature. Any others use quasi-Monte Carlo on exact draws, to an
        error of at most 0.001. Tied arms share the probability equally.

        Parameters
        ----------
        var_name : str, optional
            The variable whose elements are the arms. It is required if there are several variables.
        higher_is_better : bool
            Whether the best arm is the largest or the smallest.
        dim : str or list of str, optional
            The dims that index the arms, required if the variable has several. Each index of the
            other dims is a separate comparison.

        Returns
        -------
        xarray.DataArray
            Probabilities with the variable's dims and coordinates. They sum to 1 over ``dim``.
            The ``attrs`` give the ``method`` and a bound on the Monte Carlo ``error``.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.BetaBinomial([1, 2], 1).prob_best(higher_is_better=True).values.round(4)
        array([0.3333, 0.6667])
        """
        return compare_arms(self._view_arms(var_name), higher_is_better, dim, is_loss=False)

    def expected_loss(
        self, var_name: str | None = None, *, higher_is_better: bool, dim: ArmDims = None
    ) -> xr.DataArray:
        """Compute the expected absolute difference between each element and the best one.

        It uses the same methods as `prob_best`. By quadrature, the loss is infinite if a tail that
        it depends on has no mean. By quasi-Monte Carlo, it is NaN unless every arm is known to have
        a mean, and its error is at most 0.001 times the largest sd of the arms.

        Parameters
        ----------
        var_name : str, optional
            The variable whose elements are the arms. It is required if there are several variables.
        higher_is_better : bool
            Whether the best arm is the largest or the smallest.
        dim : str or list of str, optional
            The dims that index the arms, required if the variable has several. Each index of the
            other dims is a separate comparison.

        Returns
        -------
        xarray.DataArray
            Losses in the variable's units, with its dims and coordinates.
            The ``attrs`` give the ``method`` and a bound on the Monte Carlo ``error``.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.BetaBinomial([1, 2], 1).expected_loss(higher_is_better=True).values.round(4)
        array([0.25  , 0.0833])
        """
        return compare_arms(self._view_arms(var_name), higher_is_better, dim, is_loss=True)

    def summary(
        self,
        var_names: str | Sequence[str] | None = None,
        *,
        ci_prob: float = 0.89,
        ci_kind: str = "eti",
    ) -> pd.DataFrame:
        """Tabulate each element's mean, standard deviation and credible interval.

        Every value is exact, except bounds that have no closed form, such as those off the diagonal
        of a Wishart matrix. Those are estimated from draws with a fixed seed.

        Parameters
        ----------
        var_names : str or list of str, optional
            The variables to include. The default is all of them.
        ci_prob : float, default 0.89
            The probability inside the interval. It is a minimum for a discrete variable.
        ci_kind : {"eti", "hdi"}, default "eti"
            The equal-tailed interval, or the shortest interval.

        Returns
        -------
        pandas.DataFrame
            One row per element, named as in ArviZ. The columns are ``mean``, ``sd`` and the two
            bounds, such as ``eti89_lb`` and ``eti89_ub``.

        Examples
        --------
        >>> import pymc_conjugate as pmc
        >>> pmc.BetaBinomial(1, 1).summary(ci_prob=0.5).round(2)
           mean    sd  eti50_lb  eti50_ub
        p   0.5  0.29      0.25      0.75
        """
        if ci_kind not in ("eti", "hdi"):
            raise ValueError(f'ci_kind must be "eti" or "hdi" in a table, but is {ci_kind!r}')
        means, tables = self.mean, []
        for name, bounds in self._compute_table_bounds(
            self._select_names(var_names), ci_prob, ci_kind
        ).items():
            marginal, interval = self.marginals[name], f"{ci_kind}{ci_prob * 100:g}"
            columns = {
                "mean": marginal.mean,
                "sd": marginal.sd,
                f"{interval}_lb": bounds[0],
                f"{interval}_ub": bounds[1],
            }
            flat = {column: np.ravel(values) for column, values in columns.items()}
            tables.append(pd.DataFrame(flat, index=format_element_labels(means[name])))
        return pd.concat(tables)

    def plot(
        self,
        var_names: str | Sequence[str] | None = None,
        *,
        ax: Any = None,
        prior: bool = False,
        kind: str = "auto",
    ) -> Any:
        """Plot the marginal distribution of each element. It requires matplotlib.

        Elements that have no closed form are shown from exact draws.

        Parameters
        ----------
        var_names : str or list of str, optional
            The variables to include. The default is those in ``marginals``.
        ax : matplotlib.axes.Axes or array of them, optional
            One axes for each variable. The default is a new figure.
        prior : bool, default False
            Whether to show the initial prior too, which must be proper.
        kind : {"auto", "density", "forest"}, default "auto"
            A density curve for each element, or a row with its median and its 50% and 89%
            intervals. ``"auto"`` selects a forest plot for more than 10 elements.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that holds the panels.
        """
        variables = self._view_variables(var_names)
        priors = [self._view_prior(str(x.template.name)) if prior else None for x in variables]
        return plot_variables(variables, priors, ax, kind)


def view_variables(
    distribution: ClosedForm, var_names: str | Sequence[str] | None
) -> list[VariableView]:
    """Return the named variables of ``distribution``, for plots in other modules."""
    return distribution._view_variables(var_names)


def _compute_interval(variable: VariableView, prob: float, kind: str) -> xr.DataArray:
    template, attrs = variable.template, {}
    if variable.marginal is not None:
        bounds = compute_credible_interval(variable.marginal, prob, kind)
    else:
        validate_interval_options(prob, kind)
        if kind == "hdr":
            raise ValueError(f'{template.name!r} has no density in closed form; use ci_kind="hdi"')
        bounds = np.full((2, *template.shape), np.nan)
    first_interval = bounds[:, 0] if kind == "hdr" else bounds
    if (is_missing := np.isnan(first_interval).any(axis=0)).any():
        # A shortest interval may have both tails on one side.
        tail = (1.0 - prob) / 2.0 if kind == "eti" else min(1.0 - prob, 0.5)
        estimate = draw_for_quantiles(variable.draw, [tail, 1.0 - tail], variable.elements_per_draw)
        estimated = _estimate_interval(estimate.draws, prob, kind).reshape(first_interval.shape)
        first_interval[:] = np.where(is_missing, estimated, first_interval)
        attrs = describe_estimate(estimate)
    extra: dict[str, Any] = {"ci_bound": ["lower", "upper"]}
    if kind == "hdr":
        extra["mode"] = np.arange(bounds.shape[1])
    array = template.expand_dims(extra).copy(data=bounds)
    return array.transpose(..., *reversed(extra)).assign_attrs(attrs)


def _estimate_interval(draws: np.ndarray, prob: float, kind: str) -> np.ndarray:
    if kind == "eti":
        return np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
    from arviz_stats.base import array_stats

    return np.moveaxis(array_stats.hdi(draws, prob, axis=0), -1, 0)
