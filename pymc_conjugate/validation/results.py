"""Accumulate the test results from which a report is built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import scipy
import xarray as xr

from pymc_conjugate.blocks.normal_scores import WhitenedScores
from pymc_conjugate.display.closed_form import format_element_labels
from pymc_conjugate.formulas.marginal import Marginal, build_normal
from pymc_conjugate.validation.checks import CHECKS, QUANTILES, run_checks
from pymc_conjugate.validation.plots import DensityCurve, Panel, compute_exact_curve
from pymc_conjugate.validation.scores import (
    OUTSIDE_SUPPORT,
    Scores,
    clip_scores,
    compute_marginal_scores,
    split_components,
    transpose_to_components,
)

type CheckKind = Literal[
    "marginal", "conditional", "stein", "whitened", "joint", "stein joint", "correlation"
]

QUANTILE_LEVELS = list(QUANTILES.values())
# The closed form may lose precision at up to this fraction of the draws. Their scores are replaced
# by standard normal values.
_MAX_IMPRECISE_FRACTION = 0.01


class ResultSection(NamedTuple):
    """Rows of one kind of check. ``test_count`` includes tests that have no row of their own."""

    kind: CheckKind
    rows: pd.DataFrame
    panels: Sequence[Panel | None]
    test_count: int


class LabelledValues(NamedTuple):
    """Draws or scores of shape (component, chain, draw), with a label for each component."""

    labels: list[str]
    values: np.ndarray


@dataclass
class CheckResults:
    """The results of the checks so far, and descriptions of what could not be checked.

    Attributes
    ----------
    marginals : dict
        The marginal scores of each variable that has them, by its name in the draws.
    whitened_scores : list
        Scores that are mutually independent if the sampler is correct.
    conditioning_scores : list
        Scores that may depend on each other, but are independent of ``whitened_scores``.
    references : dict
        The kind of reference that judged each variable, by its name in the draws. A pass needs one
        for every variable.
    """

    rng: np.random.Generator
    sections: list[ResultSection] = field(default_factory=list)
    marginals: dict[str, LabelledValues] = field(default_factory=dict)
    whitened_scores: list[LabelledValues] = field(default_factory=list)
    conditioning_scores: list[LabelledValues] = field(default_factory=list)
    references: dict[str, str] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)

    def add(
        self,
        kind: CheckKind,
        draws: LabelledValues,
        scores: Scores,
        exact: Sequence[np.ndarray],
        compute_curve: Callable[[int], DensityCurve],
        untested_count: int = 0,
    ) -> None:
        """Test ``scores``. ``exact`` has the mean, sd and quantiles, in the units of ``draws``."""
        flat = draws.values.reshape(len(draws.values), -1)
        with np.errstate(all="ignore"):
            sampled = np.concatenate(
                [_summarize_draws(flat[rows]) for rows in split_components(flat)], axis=1
            )
        columns = {
            f"{source}_{statistic}": np.broadcast_to(np.ravel(column), len(flat))
            for source, summary in (("exact", exact), ("sampled", sampled))
            for statistic, column in zip(("mean", "sd", *QUANTILES), summary, strict=True)
        }
        rows = pd.DataFrame(columns).join(run_checks(scores)).set_axis(draws.labels)
        panels = [
            Panel(x, z, partial(compute_curve, element))
            for element, (x, z) in enumerate(zip(draws.values, scores.values, strict=True))
        ]
        test_count = (len(rows) + untested_count) * len(CHECKS)
        self.sections.append(ResultSection(kind, rows, panels, test_count))

    def add_scores(
        self,
        kind: CheckKind,
        scores: LabelledValues,
        reference_size: float | np.ndarray = np.inf,
        untested_count: int = 0,
    ) -> None:
        """Test scores, and report them in their own units instead of those of a variable.

        ``untested_count`` other components were screened, and count towards the correction.
        """
        if scores.labels:
            exact = [np.zeros(1), np.ones(1), *scipy.special.ndtri(QUANTILE_LEVELS)]
            self.add(
                kind,
                scores,
                Scores.from_values(scores.values, reference_size),
                exact,
                _compute_standard_normal_curve,
                untested_count,
            )

    def add_defect(self, label: str, defect: str) -> None:
        rows = pd.DataFrame({"defect": [defect]}, index=[label])
        self.sections.append(ResultSection("marginal", rows, [None], 0))

    def add_marginal(
        self, draws: xr.DataArray, marginal: Marginal, get_exact_draws: Callable[[], np.ndarray]
    ) -> None:
        """Test each element of a variable against its exact marginal."""
        components = label_elements(draws.copy(data=marginal.unwrap_angles(draws.values)))
        scores = compute_marginal_scores(components.values, marginal, get_exact_draws, self.rng)
        quantiles = marginal.quantile(QUANTILE_LEVELS).reshape(len(QUANTILE_LEVELS), -1)
        if np.isnan(quantiles).any():
            quantiles = np.where(
                np.isnan(quantiles),
                np.quantile(get_exact_draws(), QUANTILE_LEVELS, axis=0),
                quantiles,
            )
        compute_curve = partial(compute_exact_curve, marginal, get_exact_draws)
        self.add(
            "marginal", components, scores, [marginal.mean, marginal.sd, *quantiles], compute_curve
        )
        self.marginals[str(draws.name)] = LabelledValues(components.labels, scores.values)
        self.references[str(draws.name)] = "exact marginal"

    def add_whitened(
        self, draws: xr.DataArray, whitened: WhitenedScores, reference: str = "exact conditional"
    ) -> None:
        """Test a variable's Rosenblatt scores, except those that equal its marginal scores."""
        name, chain_count = str(draws.name), draws.sizes["chain"]
        free_indices = np.flatnonzero(np.broadcast_to(whitened.is_free, whitened.scores.shape[1:]))
        if np.any(whitened.outside):
            self.add_defect(name, OUTSIDE_SUPPORT)
            return
        if not len(free_indices):
            self.references.setdefault(name, reference)
            return
        scores = whitened.scores.reshape(len(whitened.scores), -1)
        scores = scores if np.all(whitened.is_free) else scores[:, free_indices]
        values = transpose_to_components(scores.reshape(chain_count, -1, len(free_indices)))
        is_imprecise = np.isnan(values.max(axis=0))
        if is_imprecise.mean() > _MAX_IMPRECISE_FRACTION:
            self.unchecked.append(
                f"{name} given the rest: its closed form cannot be evaluated at these draws"
            )
            return
        self.references.setdefault(name, reference)
        clip_scores(values, out=values)
        values[:, is_imprecise] = self.rng.standard_normal((len(free_indices), is_imprecise.sum()))
        element_labels = format_element_labels(draws.isel(chain=0, draw=0))
        if whitened.scores[0].size == len(element_labels):
            labels = np.array(element_labels, dtype=object)[free_indices]
        else:
            labels = np.array([f"{name}[contrast {i}]" for i in free_indices], dtype=object)

        differs_from_marginal = np.ones(len(values), bool)
        if (marginal := self.marginals.get(name)) and whitened.scores[0].size == len(
            element_labels
        ):
            subsample = np.s_[..., :: max(values.shape[-1] // 4, 1)]
            differences = np.abs(values[subsample] - marginal.values[subsample][free_indices])
            differs_from_marginal = differences.max(axis=(1, 2)) > 1e-3
        labels[differs_from_marginal] += " | rest"
        self.whitened_scores.append(LabelledValues(list(labels), values))
        new_scores = LabelledValues(
            list(labels[differs_from_marginal]),
            values if differs_from_marginal.all() else values[differs_from_marginal],
        )
        self.add_scores("whitened" if marginal else "conditional", new_scores)


def label_elements(draws: xr.DataArray) -> LabelledValues:
    values = transpose_to_components(draws.values)
    # A report stores the values for its plot, so they must not alias the caller's array.
    is_view = np.may_share_memory(values, draws.values)
    return LabelledValues(
        format_element_labels(draws.isel(chain=0, draw=0)), values.copy() if is_view else values
    )


def flatten_chains(draws: xr.DataArray) -> np.ndarray:
    return draws.values.reshape(draws.shape[0] * draws.shape[1], *draws.shape[2:])


def _summarize_draws(values: np.ndarray) -> np.ndarray:
    # Sorting is vectorised in NumPy, and makes the search for quantiles almost free.
    quantiles = np.quantile(np.sort(values), QUANTILE_LEVELS, axis=1, overwrite_input=True)
    return np.stack([values.mean(axis=1), values.std(axis=1, ddof=1), *quantiles])


def _compute_standard_normal_curve(element: int) -> DensityCurve:
    return compute_exact_curve(build_normal(0.0, 1.0), lambda: np.zeros((0, 1)), 0)
