"""The distribution of a difference, ratio or lift between two arms."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy
import xarray as xr

from pymc_conjugate.data.coerce import as_float
from pymc_conjugate.data.domains import PROBABILITY
from pymc_conjugate.data.groups import find_positions
from pymc_conjugate.display.plots import plot_contrast
from pymc_conjugate.display.variables import VariableView, format_element_labels
from pymc_conjugate.formulas import quasi_monte_carlo
from pymc_conjugate.formulas.contrast import ContrastSolution, EmpiricalContrast, solve_contrast
from pymc_conjugate.formulas.dependence_structure import NoQuadratureError

_FORMULAS = {"difference": "{} - {}", "ratio": "{} / {}", "lift": "{} / {} - 1"}


@dataclass(frozen=True, eq=False)
class Contrast:
    """The distribution of a difference, ratio or lift, as returned by ``compute_contrast``.

    Attributes
    ----------
    name : str
        The formula, such as ``"p[B] / p[A] - 1"``.
    kind : {"difference", "ratio", "lift"}
        The kind of contrast.
    mean, sd : float
        The moments. They are infinite if they diverge, and NaN if they are undefined or are not
        known to exist, as for a ratio of normal variables.
    method : {"quadrature", "quasi-Monte Carlo"}
        How probabilities are computed. ``"quadrature"`` includes closed forms.
    error : float
        A bound on the quasi-Monte Carlo error of probabilities, and 0 for quadrature.
    """

    name: str
    kind: str
    mean: float
    sd: float
    method: str
    error: float
    _distribution: Any = field(repr=False)

    @property
    def _offset(self) -> float:
        """A lift is stored as a ratio."""
        return float(self.kind == "lift")

    def _convert_value(self, value: Any) -> np.ndarray:
        array = np.asarray(as_float("value", value))
        if np.isnan(array).any():
            raise ValueError("value must not be NaN")
        return array + self._offset

    def cdf(self, value: Any) -> Any:
        """Compute the probability that the contrast is at most ``value``.

        Parameters
        ----------
        value : array_like
            The thresholds.

        Returns
        -------
        float or ndarray
            Of the shape of ``value``.
        """
        return self._distribution.cdf(self._convert_value(value))[()]

    def sf(self, value: Any) -> Any:
        """Compute the probability that the contrast exceeds ``value``.

        Parameters
        ----------
        value : array_like
            The thresholds.

        Returns
        -------
        float or ndarray
            Of the shape of ``value``.
        """
        return self._distribution.sf(self._convert_value(value))[()]

    def quantile(self, q: Any) -> Any:
        """Compute quantiles.

        Parameters
        ----------
        q : array_like
            Probabilities from 0 to 1.

        Returns
        -------
        float or ndarray
            Of the shape of ``q``.
        """
        return self._distribution.ppf(PROBABILITY.validate("q", as_float("q", q))) - self._offset

    def interval(self, *, ci_prob: float = 0.89, ci_kind: str = "eti") -> np.ndarray:
        """Compute a credible interval.

        Parameters
        ----------
        ci_prob : float, default 0.89
            The probability inside the interval.
        ci_kind : {"eti", "hdi"}, default "eti"
            The equal-tailed interval, or the shortest interval.

        Returns
        -------
        ndarray of shape (2,)
            The lower and the upper bound.
        """
        if not 0 < ci_prob < 1:
            raise ValueError(f"ci_prob must be between 0 and 1, but is {ci_prob}")
        if ci_kind not in ("eti", "hdi"):
            raise ValueError(f'ci_kind must be "eti" or "hdi", but is {ci_kind!r}')

        def compute_bounds(lower_fraction: float) -> np.ndarray:
            tails = (1.0 - ci_prob) * np.array([lower_fraction, 1.0 - lower_fraction])
            return self.quantile([tails[0], 1.0 - tails[1]])

        def compute_width(lower_fraction: float) -> float:
            return np.ptp(compute_bounds(lower_fraction))

        if ci_kind == "eti":
            return compute_bounds(0.5)
        # The grid selects among local minima, and includes the ends of the support.
        grid = np.linspace(0.0, 1.0, 9)
        best = int(np.argmin(list(map(compute_width, grid))))
        bracket = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
        refined = scipy.optimize.minimize_scalar(compute_width, bounds=bracket).x
        return compute_bounds(min(grid[best], refined, key=compute_width))

    def plot(self, *, ax: Any = None, ci_prob: float = 0.89) -> Any:
        """Plot the density, with its equal-tailed interval and the point of no difference.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. The default is a new figure.
        ci_prob : float, default 0.89
            The probability of the shaded interval.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that holds the plot.
        """
        bounds = self.interval(ci_prob=ci_prob)
        low, high = self.quantile([0.001, 0.999])
        # Heavy tails would compress the centre of the distribution.
        margin = 1.5 * np.ptp(self.quantile([0.05, 0.95]))
        low, high = max(low, bounds[0] - margin), min(high, bounds[1] + margin)
        if not -np.inf < low < high < np.inf:
            raise ValueError(f"{self.name} has no density to plot between {low:g} and {high:g}")
        edges = np.linspace(low, high, 201 if self.method == "quadrature" else 61)
        null_value = float(self.kind == "ratio")
        return plot_contrast(self.name, edges, self.cdf(edges), bounds, ci_prob, null_value, ax)


def compute_contrast(variable: VariableView, arm: Any, reference: Any, kind: str) -> Contrast:
    """Compare two elements of ``variable`` by quadrature, or else by quasi-Monte Carlo."""
    if kind not in _FORMULAS:
        raise ValueError(f'kind must be "difference", "ratio" or "lift", but is {kind!r}')
    indices = np.array([_find_element(variable.template, x) for x in (arm, reference)])
    if indices[0] == indices[1]:
        raise ValueError(f"arm and reference must differ, but both are {arm!r}")
    is_ratio, method, error = kind != "difference", "quadrature", 0.0
    try:
        if variable.marginal is None or variable.get_dependence is None:
            raise NoQuadratureError
        solution = solve_contrast(variable.marginal, variable.get_dependence(), indices, is_ratio)
    except NoQuadratureError:
        solution, error = _estimate_contrast(variable, indices, is_ratio)
        method = quasi_monte_carlo.METHOD
    labels = format_element_labels(variable.template)
    name = _FORMULAS[kind].format(*(labels[i] for i in indices))
    mean = solution.mean - (kind == "lift")
    return Contrast(name, kind, mean, solution.sd, method, error, solution.distribution)


def _find_element(template: xr.DataArray, label: Any) -> int:
    labels = (label,) if template.ndim == 1 else label
    if isinstance(labels, tuple) and len(labels) == template.ndim:
        positions = [
            find_positions(template.get_index(dim), x)
            for dim, x in zip(template.dims, labels, strict=True)
        ]
        if not any(map(np.ndim, positions)):
            return int(np.ravel_multi_index(positions, template.shape))
    raise ValueError(
        f"an arm of {template.name!r} needs one label for each of the dims {template.dims}, but "
        f"is {label!r}"
    )


def _estimate_contrast(
    variable: VariableView, indices: np.ndarray, is_ratio: bool
) -> tuple[ContrastSolution, float]:
    first, second = indices.tolist()

    def combine(x: Any) -> Any:
        return x[..., first] / x[..., second] if is_ratio else x[..., first] - x[..., second]

    @np.errstate(all="ignore")
    def draw(rng: np.random.Generator, size: int) -> np.ndarray:
        if np.isnan(draws := combine(variable.draw(rng, size))).any():
            raise ValueError(f"the contrast of {variable.template.name!r} is NaN in some draws")
        return draws

    levels = np.linspace(0.1, 0.9, 5)
    estimate = quasi_monte_carlo.draw_for_quantiles(draw, levels, variable.elements_per_draw)
    draws = estimate.draws
    has_moments = [not is_ratio and variable.has_moment(k)[indices].all() for k in (1, 2)]
    if is_ratio and variable.compute_tail_index is not None:
        tail_index = variable.compute_tail_index(combine, draws)
        has_moments = [tail_index > 1, tail_index > 2]
    mean = float(draws.mean()) if has_moments[0] else np.nan
    if has_moments[0] and not is_ratio and variable.marginal is not None:
        mean = float(combine(np.ravel(variable.marginal.mean)))
    sd = float(draws.std()) if has_moments[1] else np.nan
    solution = ContrastSolution(EmpiricalContrast(np.sort(draws)), mean, sd)
    return solution, float(estimate.error.max())
