"""Density, forest and band plots. matplotlib is an extra, and is imported only here."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pymc_conjugate.display.variables import VariableView, format_element_labels
from pymc_conjugate.formulas.marginal import Marginal

_MAX_CURVES, _MAX_TICK_LABELS = 10, 100
_PANEL_WIDTH, _FOREST_WIDTH, _PANEL_HEIGHT, _ROW_HEIGHT = 4.2, 6.0, 3.0, 0.17
_RANGE_LEVELS = [0.001, 0.999]
_INTERVAL_LEVELS = [0.055, 0.25, 0.5, 0.75, 0.945]
_PRIOR_COLOUR = "0.6"


def import_pyplot() -> Any:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("plots need matplotlib: install pymc_conjugate's `plot` extra") from error
    return plt


def escape_label(text: str) -> str:
    """Escape a label so that matplotlib neither parses it as mathtext nor hides it for a ``_``."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def prepare_panels(
    ax: Any,
    count: int,
    columns: int = 3,
    width: float = _PANEL_WIDTH,
    height: float = _PANEL_HEIGHT,
) -> tuple[Any, list[Any]]:
    """Return the figure and the ``count`` axes in ``ax``, or new ones if it is None."""
    pyplot = import_pyplot()
    if ax is not None:
        axes = list(np.ravel(ax))
        if not all(isinstance(x, pyplot.Axes) for x in axes):
            raise TypeError(f"ax must be matplotlib axes or an array of them, but is {ax!r:.60}")
        if len(axes) != count:
            raise ValueError(
                f"ax must hold {count} axes, one for each panel, but holds {len(axes)}"
            )
        return axes[0].get_figure(root=True), axes
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = pyplot.figure(figsize=(max(width * columns, 5.5), height * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        # Labels such as 0.00015 would overlap.
        panel.ticklabel_format(axis="x", scilimits=(-3, 5))
    return figure, axes


def hide_y_axis(panel: Any) -> None:
    panel.spines["left"].set_visible(False)
    panel.set_yticks([])


def compute_density_curve(
    marginal: Marginal, element: int, limits: tuple[float, float] = (-np.inf, np.inf)
) -> tuple[np.ndarray, np.ndarray] | None:
    """Points on one element's exact density within ``limits``, or None without a closed form.

    The points of a discrete distribution are integers.
    """
    if marginal.family == "rv_discrete":
        x = np.arange(marginal.quantile(1.0).flat[element] + 1, dtype=int)
        return x, np.diff([marginal.cdf(k).flat[element] for k in x], prepend=0.0)
    parameters = {
        name: np.broadcast_to(value, marginal.shape).flat[element]
        for name, value in marginal.parameters.items()
    }
    distribution = Marginal(marginal.family, parameters).to_elementwise_scipy()
    low, high = np.clip(distribution.ppf(_RANGE_LEVELS), *limits)
    if not np.isfinite([low, high]).all():
        return None
    x = np.linspace(low, high, 300)
    if hasattr(distribution.dist, "pmf"):
        x = np.unique(x.round())
        return x.astype(int) if high < 2**62 else x, distribution.pmf(x)
    return x, distribution.pdf(x)


def _compute_quantiles(variable: VariableView, levels: Sequence[float]) -> np.ndarray:
    """Return an array of shape (levels, elements), from draws where there is no closed form."""
    quantiles = np.full((len(levels), variable.template.size), np.nan)
    if variable.marginal is not None:
        quantiles = variable.marginal.quantile(levels).reshape(quantiles.shape)
    if (is_missing := np.isnan(quantiles)).any():
        estimates = np.quantile(variable.pilot_sample, levels, axis=0, method="inverted_cdf")
        quantiles = np.where(is_missing, estimates, quantiles)
    return quantiles


def plot_variables(
    variables: Sequence[VariableView], priors: Sequence[VariableView | None], ax: Any, kind: str
) -> Any:
    """Plot one panel per variable, with its prior unless that is None."""
    if kind not in ("auto", "density", "forest"):
        raise ValueError(f'kind must be "auto", "density" or "forest", but is {kind!r}')
    sizes = [x.template.size for x in variables]
    is_forest = [kind == "forest" or (kind == "auto" and size > _MAX_CURVES) for size in sizes]
    row_count = min(max(np.multiply(sizes, is_forest)), _MAX_TICK_LABELS)
    height = max(_PANEL_HEIGHT, 1.0 + _ROW_HEIGHT * row_count)
    width = _FOREST_WIDTH if any(is_forest) else _PANEL_WIDTH
    figure, axes = prepare_panels(ax, len(variables), width=width, height=height)
    for panel, variable, prior, has_rows in zip(axes, variables, priors, is_forest, strict=True):
        panel.set_title(escape_label(str(variable.template.name)))
        if not variable.template.size:
            continue
        if ax is None and not has_rows:
            hide_y_axis(panel)
        (_plot_forest if has_rows else _plot_densities)(panel, variable, prior)
    return figure


def _plot_density(
    panel: Any,
    variable: VariableView,
    element: int,
    limits: tuple[float, float] = (-np.inf, np.inf),
    **style: Any,
) -> None:
    marginal = variable.marginal
    if marginal and (curve := compute_density_curve(marginal, element, limits)) is not None:
        is_discrete = curve[0].dtype.kind == "i"
        panel.plot(*curve, marker="o" * (is_discrete and len(curve[0]) < 60), markersize=4, **style)
        if is_discrete:
            panel.locator_params(axis="x", integer=True)
        return
    sample = variable.pilot_sample[:, element]
    low, high = np.clip(np.quantile(sample, _RANGE_LEVELS, method="inverted_cdf"), *limits)
    edges = np.histogram_bin_edges([low, high], 40)
    if (sample == sample.round()).all():
        edges = np.unique(np.append(np.floor(edges), np.ceil(high) + 1)) - 0.5
    density = np.histogram(sample, edges)[0] / len(sample) / np.diff(edges)
    panel.stairs(density, edges, baseline=None, linewidth=1.5, **style)


def _plot_densities(panel: Any, variable: VariableView, prior: VariableView | None) -> None:
    labels = format_element_labels(variable.template)
    colour_count = len(import_pyplot().rcParams["axes.prop_cycle"])
    # Curves that are added to the same axes continue the colour cycle.
    offset = sum(x.get_gid() == "density" for x in [*panel.lines, *panel.patches])
    for element, label in enumerate(labels):
        index = offset + element
        # A style may have fewer colours than there are curves.
        linestyle = ("-", "--", ":", "-.")[index // colour_count % 4]
        style = {"label": escape_label(label), "color": f"C{index}", "linestyle": linestyle}
        _plot_density(panel, variable, element, (-np.inf, np.inf), gid="density", **style)
    if prior is not None:
        # A vague prior is cut off, so that the posterior stays visible.
        low, high = panel.dataLim.intervalx
        limits = 2 * low - high, 2 * high - low
        quantiles = _compute_quantiles(prior, _INTERVAL_LEVELS)
        is_shared = np.ptp(quantiles, axis=1).max() <= 0.01 * np.ptp(quantiles, axis=0).min()
        for element in range(1 if is_shared else prior.template.size):
            colour = _PRIOR_COLOUR if is_shared else f"C{offset + element}"
            label = "" if element else "prior"
            _plot_density(
                panel, prior, element, limits, color=colour, linestyle="--", label=label, alpha=0.7
            )
    # Unlike fixed limits, a sticky edge at zero lets later artists rescale the axis.
    panel.update_datalim([(panel.dataLim.x0, 0.0)])
    [*panel.lines, *panel.patches][0].sticky_edges.y.append(0.0)
    panel.autoscale_view()
    if len(labels) > 1 or prior is not None:
        panel.legend(fontsize="small", frameon=False)


def _plot_forest(panel: Any, variable: VariableView, prior: VariableView | None) -> None:
    labels = format_element_labels(variable.template)
    rows, quantiles = np.arange(len(labels)), _compute_quantiles(variable, _INTERVAL_LEVELS)
    width = np.clip(_MAX_TICK_LABELS / len(rows), 0.3, 1.0)
    panel.hlines(rows, *quantiles[[0, 4]], color="C0", linewidth=width, label="89% interval")
    panel.hlines(rows, *quantiles[[1, 3]], color="C0", linewidth=3 * width, label="50%")
    panel.plot(quantiles[2], rows, "o", color="black", markersize=3 * width, label="median")
    if prior is not None:
        low, high = quantiles.min(), quantiles.max()
        bounds = _compute_quantiles(prior, _INTERVAL_LEVELS)[[0, 4]]
        bounds = np.clip(np.broadcast_to(bounds, (2, len(rows))), 2 * low - high, 2 * high - low)
        panel.barh(
            rows, bounds[1] - bounds[0], 1.0, bounds[0], color="0.9", zorder=0, label="prior 89%"
        )
    step = math.ceil(len(rows) / _MAX_TICK_LABELS)
    panel.set_yticks(rows[::step], map(escape_label, labels[::step]), fontsize="small")
    # The rows above the first leave room for the legend.
    panel.set_ylim(len(rows) - 0.4, -0.8 - 0.6 * step - 0.02 * len(rows))
    panel.legend(
        loc="upper center", ncols=4, fontsize="x-small", frameon=False, columnspacing=0.8,
        handlelength=1.0, borderaxespad=0.0,
    )  # fmt: skip


def plot_bands(variables: Sequence[VariableView], x: Any, ax: Any) -> Any:
    """Plot each variable's median and 89% interval against ``x``, which labels its first axis."""
    figure, axes = prepare_panels(ax, len(variables), columns=1)
    index = pd.Index(np.asarray(x)) if np.ndim(x) == 1 else None
    if isinstance(x, pd.PeriodIndex):
        index = x.to_timestamp()
    for panel, variable in zip(axes, variables, strict=True):
        template = variable.template
        if index is None or index.shape != template.shape[:1]:
            raise ValueError(
                f"x must have one value for each row of {template.name!r}, whose shape is "
                f"{template.shape}, but has shape {np.shape(x)}"
            )
        is_text = index.dtype.kind not in "biufM"
        order = np.arange(len(index)) if is_text else index.argsort()
        positions = order if is_text else index[order]
        labels = format_element_labels(template[0])
        quantiles = _compute_quantiles(variable, _INTERVAL_LEVELS[::2])
        bands = quantiles.reshape(3, len(index), len(labels))[:, order]
        for element, label in enumerate(labels):
            low, median, high = bands[..., element]
            (line,) = panel.plot(positions, median, label=escape_label(label))
            panel.fill_between(positions, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        if is_text:
            ticks = order[:: math.ceil(len(order) / 6)]
            panel.set_xticks(ticks, [escape_label(str(label)) for label in index[ticks]])
        panel.set_title(f"{escape_label(str(template.name))}: median and 89% interval")
        if 1 < len(labels) <= _MAX_CURVES:
            panel.legend(fontsize="small", frameon=False)
    return figure


def plot_contrast(
    name: str,
    edges: np.ndarray,
    cdf: np.ndarray,
    bounds: np.ndarray,
    prob: float,
    null_value: float,
    ax: Any,
) -> Any:
    """Plot the mean density between ``edges``, and shade the interval between ``bounds``."""
    figure, (panel,) = prepare_panels(ax, 1)
    if ax is None:
        hide_y_axis(panel)
    x, density = (edges[:-1] + edges[1:]) / 2, np.diff(cdf) / np.diff(edges)
    (line,) = panel.plot(x, density)
    inner = np.linspace(bounds[0], bounds[1], 200)
    label = f"{prob * 100:g}%: {bounds[0]:.3g} to {bounds[1]:.3g}"
    panel.fill_between(
        inner, np.interp(inner, x, density), color=line.get_color(), alpha=0.25, label=label
    )
    if abs(null_value - x.mean()) < 1.5 * np.ptp(x):
        panel.axvline(null_value, color=_PRIOR_COLOUR, linewidth=1, linestyle="--")
    panel.set_title(escape_label(name))
    panel.set_ylim(0, 1.2 * panel.dataLim.ymax)
    panel.legend(loc="upper right", fontsize="small", frameon=False)
    return figure
