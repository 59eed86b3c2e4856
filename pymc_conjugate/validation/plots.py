"""Plot the exact density over a histogram of the draws, and the ECDF difference."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import scipy

from pymc_conjugate.display.plots import (
    compute_density_curve,
    escape_label,
    hide_y_axis,
    prepare_panels,
)
from pymc_conjugate.formulas.marginal import Marginal

_TITLE_COLOURS = {"pass": "black", "fail": "firebrick", "inconclusive": "darkorange"}
_PLOT_RANGE_LEVELS = [0.001, 0.999]
_ECDF_LEVELS = np.linspace(0, 1, 101)[1:-1]


class DensityCurve(NamedTuple):
    """Points on a density curve, and the legend label of their source."""

    x: np.ndarray
    density: np.ndarray
    source: str


class Panel(NamedTuple):
    """One component's draws and scores, and a function that computes its exact density."""

    draws: np.ndarray
    scores: np.ndarray
    compute_curve: Callable[[], DensityCurve]


def compute_exact_curve(
    marginal: Marginal, get_exact_draws: Callable[[], np.ndarray], element: int
) -> DensityCurve:
    """Compute an element's exact density, or a histogram of exact draws if it has none."""
    if (curve := compute_density_curve(marginal, element)) is not None:
        return DensityCurve(*curve, "exact")
    exact = get_exact_draws()[:, element]
    counts, edges = np.histogram(exact, 30, tuple(np.quantile(exact, _PLOT_RANGE_LEVELS)))
    return DensityCurve(
        (edges[:-1] + edges[1:]) / 2, counts / len(exact) / np.diff(edges), "exact draws"
    )


def plot_panels(
    panels: Sequence[tuple[str, str, float, Any]], title: str, prob: float, ax: Any = None
) -> Any:
    """Plot a density and an ECDF difference for each tuple of label, verdict, ESS and `Panel`."""
    figure, axes = prepare_panels(ax, 2 * len(panels), columns=2 if len(panels) < 4 else 4)
    for (label, verdict, ess, panel), left, right in zip(
        panels, axes[::2], axes[1::2], strict=True
    ):
        hide_y_axis(left)
        _plot_density(left, panel)
        _plot_ecdf(right, panel.scores, ess, prob)
        suffix = "" if verdict == "pass" else f": {verdict}"
        for axis in (left, right):
            axis.set_title(escape_label(label) + suffix, color=_TITLE_COLOURS[verdict])
    entries = {
        label: artist
        for axis in axes
        for artist, label in zip(*axis.get_legend_handles_labels(), strict=True)
    }
    if ax is not None:
        # The caller owns the figure's title and layout.
        axes[0].legend(entries.values(), entries, title=escape_label(title), fontsize="small")
        return figure
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=4, frameon=False)
    figure.get_layout_engine().set(wspace=0.06, hspace=0.08)
    figure.suptitle(escape_label(title), wrap=True)
    return figure


def _plot_density(axis: Any, panel: Panel) -> None:
    x, density, source = panel.compute_curve()
    draws = panel.draws[np.isfinite(panel.draws)]
    # The bins cover both the density and the draws, so that biased draws are visible.
    span = np.concatenate([x, np.quantile(draws, _PLOT_RANGE_LEVELS) if draws.size else []])
    edges = np.histogram_bin_edges(span, 50)
    if (x == x.round()).all():
        edges = np.unique(np.append(np.floor(edges), np.ceil(edges[-1]) + 1)) - 0.5
    heights = np.histogram(draws, edges)[0] / panel.draws.size / np.diff(edges)
    axis.stairs(heights, edges, fill=True, color="C0", alpha=0.5, label="sampled")
    axis.plot(x, density, "-" if source == "exact" else "--", color="black", label=source)
    # Limit the y axis, because the density may be unbounded.
    axis.set_ylim(0, min(axis.get_ylim()[1], 1.5 * max(heights.max(), np.quantile(density, 0.98))))
    axis.locator_params(axis="x", nbins=6)
    if np.may_share_memory(panel.draws, panel.scores):
        axis.set_xlabel("normal score")


def _plot_ecdf(axis: Any, scores: np.ndarray, ess: float, prob: float) -> None:
    ecdf = (
        np.searchsorted(np.sort(scores, axis=None), scipy.special.ndtri(_ECDF_LEVELS)) / scores.size
    )
    band = compute_simultaneous_band(ess, prob) - _ECDF_LEVELS
    axis.fill_between(_ECDF_LEVELS, *band, color="0.85", label=f"{prob * 100:g}% simultaneous band")
    axis.plot(_ECDF_LEVELS, ecdf - _ECDF_LEVELS, color="C0", drawstyle="steps-mid")
    axis.set(xlabel="exact cdf", ylabel="Δ ECDF", xlim=(0, 1))
    axis.locator_params(axis="y", nbins=5)


def compute_simultaneous_band(ess: float, prob: float) -> np.ndarray:
    """Compute a band that contains the ECDF of ``ess`` exact draws with probability ``prob``."""
    size = max(round(ess), 1)
    pointwise_prob = _simulate_pointwise_prob(prob)
    return np.array(scipy.stats.binom.interval(pointwise_prob, size, _ECDF_LEVELS)) / size


@cache
def _simulate_pointwise_prob(prob: float) -> float:
    """The pointwise coverage that gives a simultaneous coverage of ``prob``.

    This is the simulation method of Säilynoja, Bürkner and Vehtari (2022), "Graphical test for
    discrete uniformity and its applications in goodness-of-fit evaluation and multiple sample
    comparison". The result hardly depends on the number of draws, so every panel shares it.
    """
    draw_count, replication_count = 1000, 3000
    bin_probabilities = np.diff(_ECDF_LEVELS, prepend=0, append=1)
    bin_counts = np.random.default_rng(0).multinomial(
        draw_count, bin_probabilities, replication_count
    )
    counts = bin_counts.cumsum(axis=1)[:, :-1]
    binomial = scipy.stats.binom(draw_count, _ECDF_LEVELS)
    p_values = 2 * np.minimum(binomial.cdf(counts), binomial.sf(counts - 1))
    return 1 - float(np.quantile(p_values.min(axis=1), 1 - prob))
