"""The verdict of a validation, and its text, HTML and DataFrame representations."""

import html
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy

from pymc_conjugate.pickling import CloudpickleState
from pymc_conjugate.validation.checks import CHECKS, STATISTICS
from pymc_conjugate.validation.plots import Panel, plot_panels
from pymc_conjugate.validation.results import CheckResults

_MAX_DISPLAYED_ROWS = 20
_MCSE = "Monte Carlo standard errors"
_TIERS = {
    **dict.fromkeys(("marginal", "conditional", "stein"), 0),
    "whitened": 1,
    **dict.fromkeys(("joint", "stein joint"), 2),
    "correlation": 3,
}
_MAX_NAMES_SHOWN = 8
_REFERENCE_LIMITS = {
    "exact marginal": "",
    "exact conditional": "",
    "enumeration": "",
    "conditional enumeration": "cannot see the weights of modes that other variables separate",
    "quadrature": "cannot see a mode that both its search and the draws missed",
    "importance sampling": "cannot see a mode that both its search and the draws missed",
    "Stein identities": "cannot see a missed mode or the weights of separated modes",
}
_CONDITIONAL_KINDS = ("conditional", "whitened")
_TIER_WEIGHTS = (0.7, 0.1, 0.1, 0.1)
"""The fraction of the false alarm rate that each tier receives."""
_COMPARISON_COLUMNS = [
    f"{kind}_{name}" for name in STATISTICS for kind in ("exact", "sampled", "z")
]
_COLUMNS = [
    *_COMPARISON_COLUMNS,
    *(f"p_{check}" for check in CHECKS),
    "ess",
    "degrees_of_freedom",
    "mcse_mean",
    "is_heavy_tailed",
]
_ERROR_DESCRIPTIONS = {
    "mean": ("its mean is too low", "its mean is too high"),
    "sd": ("its sd is too small", "its sd is too large"),
    "q5": ("its 5% quantile is too low", "its 5% quantile is too high"),
    "q95": ("its 95% quantile is too low", "its 95% quantile is too high"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Report(CloudpickleState):
    """The result of `validate`. It is truthy only for a pass, so ``assert report`` works.

    Attributes
    ----------
    unchecked : tuple of str
        Descriptions of the variables and dependencies that the verdict does not cover.
    references : dict of str to str
        The reference that judged each variable: ``"exact marginal"``, ``"exact conditional"``,
        ``"enumeration"``, ``"conditional enumeration"``, ``"quadrature"``,
        ``"importance sampling"`` or ``"Stein identities"``.
    false_alarm_rate : float
        The nominal probability that a correct sampler fails.
    min_ess : float
        The effective sample size that each component needs for a pass.

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> draws = {"p": np.random.default_rng(1).beta(2, 8, (4, 1000))}
    >>> report = pmc.validate(draws, pmc.BetaBinomial(3, 9))
    >>> report.verdict, report.worst
    ('fail', 'p')
    """

    _rows: pd.DataFrame
    _panels: tuple[Panel | None, ...]
    unchecked: tuple[str, ...]
    _unchecked_marginals: tuple[str, ...]
    false_alarm_rate: float
    min_ess: float
    references: dict[str, str]

    @classmethod
    def _from_results(
        cls, results: CheckResults, names: Sequence[str], false_alarm_rate: float, min_ess: float
    ) -> Report:
        """Build a report, with ``false_alarm_rate`` divided among tiers and evenly within each.

        ``names`` are the variables whose marginals must have been checked for a pass.
        """
        sections, test_counts = results.sections, Counter[int]()
        for section in sections:
            test_counts[_TIERS[section.kind]] += section.test_count
        total_weight = sum(_TIER_WEIGHTS[tier] for tier, count in test_counts.items() if count)
        rows = pd.concat(
            section.rows.assign(
                check=section.kind,
                tier=tier,
                multiplier=test_counts[tier] * total_weight / _TIER_WEIGHTS[tier],
            )
            for section in sections
            for tier in [_TIERS[section.kind]]
        )
        rows = rows.reindex(columns=rows.columns.union(_COLUMNS, sort=False))
        panels = [panel for section in sections for panel in section.panels]
        # Keep one row for a variable with a defect, even if several checks reported it.
        has_defect = rows["defect"].to_numpy() != ""
        kept = np.flatnonzero(has_defect)[~rows.index[has_defect].duplicated()]
        kept = np.union1d(kept, np.flatnonzero(~rows.index.isin(rows.index[has_defect])))
        kept = kept[np.argsort(rows["tier"].to_numpy()[kept], kind="stable")]
        unchecked = tuple(results.unchecked)
        panels = [panels[i] for i in kept]
        references = {x: results.references[x] for x in names if x in results.references}
        uncovered = tuple(name for name in names if name not in references)
        return cls(
            rows.iloc[kept],
            tuple(panels),
            unchecked,
            uncovered,
            false_alarm_rate,
            min_ess,
            references,
        )

    @cached_property
    def _p_values(self) -> np.ndarray:
        """The smallest p-value of each row, with a Bonferroni correction."""
        rows = self._rows
        p_values = rows[[f"p_{check}" for check in CHECKS]].to_numpy()
        has_some_checks = rows["check"].isin(["correlation", "stein", "stein joint"])
        smallest = np.where(has_some_checks, np.fmin.reduce(p_values, axis=1), p_values.min(axis=1))
        return np.where(rows["defect"] != "", 0.0, smallest * rows["multiplier"])

    @cached_property
    def _verdicts(self) -> np.ndarray:
        is_rejected = self._p_values < self.false_alarm_rate
        is_conclusive = (self._rows["ess"].to_numpy() >= self.min_ess) & ~np.isnan(self._p_values)
        return np.select([is_rejected, is_conclusive], ["fail", "pass"], "inconclusive")

    @cached_property
    def _severity_order(self) -> np.ndarray:
        max_error = self._rows[[f"z_{name}" for name in STATISTICS]].abs().max(axis=1).to_numpy()
        inconclusive_ess = np.where(self._verdicts == "inconclusive", self._rows["ess"], np.inf)
        has_no_defect = (self._rows["defect"] == "").to_numpy()
        # An error in a marginal also fails the joint checks, and is easier to diagnose.
        tier = np.where(self._verdicts == "fail", self._rows["tier"], len(_TIER_WEIGHTS))
        return np.lexsort((-max_error, self._rows["tier"], inconclusive_ess, tier, has_no_defect))

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        """The verdict: ``"pass"``, ``"fail"`` or ``"inconclusive"``.

        It is inconclusive if no test fails, but a marginal could not be checked, a component has
        an effective sample size below ``min_ess``, or heavy tails make a Stein test unreliable.
        """
        if "fail" in self._verdicts:
            return "fail"
        if self._unchecked_marginals or "inconclusive" in self._verdicts:
            return "inconclusive"
        return "pass"

    @property
    def passed(self) -> bool:
        """Whether the verdict is a pass."""
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        return self.passed

    @property
    def worst(self) -> str:
        """The label of the row of `table` with the worst result."""
        return self._rows.index[self._severity_order[0]]

    @property
    def detectable_shift(self) -> float:
        """The shift in any component, in posterior sds, that is detected with probability 95%."""
        rows = self._rows[self._rows["tier"] == 0]
        level = self.false_alarm_rate / rows["multiplier"]
        threshold = -scipy.special.stdtrit(rows["degrees_of_freedom"], level / 2)
        return float(((threshold + scipy.special.ndtri(0.95)) * rows["mcse_mean"]).max())

    @property
    def table(self) -> pd.DataFrame:
        """A DataFrame with one row per component, then one per check of the joint distribution.

        ``exact_*`` and ``sampled_*`` are in the variable's units where ``check`` is "marginal",
        empty for the Stein identities,
        and in normal scores elsewhere. ``z_*`` is the error of the scores in Monte Carlo standard
        errors, positive where the draws are too high or too wide. ``p_value`` is corrected for
        the number of checks in the report.
        """
        return self._rows[["check", *_COMPARISON_COLUMNS, "ess"]].assign(
            p_value=np.minimum(self._p_values, 1), verdict=self._verdicts
        )

    def to_dataframe(self) -> pd.DataFrame:
        """Return the results as a DataFrame.

        Returns
        -------
        pandas.DataFrame
            The same as `table`.
        """
        return self.table

    def plot(self, max_panels: int = 6, *, ax: Any = None) -> Any:
        """Plot the exact density and the ECDF difference of the worst components.

        The first plot of each component shows the exact density over a histogram of the draws. The
        second shows their ECDF minus the exact cdf. Its band contains the whole curve of a correct
        sampler with probability ``1 - false_alarm_rate``, at the component's effective sample size.

        Parameters
        ----------
        max_panels : int
            The maximum number of components to plot.
        ax : array of matplotlib.axes.Axes, optional
            Two axes for each component to plot, which also limits their number. The default is a
            new figure.

        Returns
        -------
        matplotlib.figure.Figure
            A figure with two axes per component.
        """
        if max_panels < 1:
            raise ValueError(f"max_panels must be at least 1, but is {max_panels}")
        if ax is not None:
            max_panels = min(max_panels, max(np.size(ax) // 2, 1))
        rows, drawable = (
            self._rows,
            [i for i in self._displayed_rows if self._panels[i] is not None],
        )
        if not drawable:
            raise ValueError(f"there is nothing to plot: {self._describe_worst_result()}")
        panels = [
            (rows.index[i], self._verdicts[i], rows["ess"].iloc[i], self._panels[i])
            for i in sorted(drawable[:max_panels])
        ]
        title = (
            f"Verdict: {self.verdict} {_format_truncation_note(max_panels, len(drawable))}".strip()
        )
        is_visible = (
            self._panels[self._severity_order[0]] is not None and not self._unchecked_marginals
        )
        if not (is_visible or self.passed):
            title += f"\n{self._describe_worst_result()}"
        return plot_panels(panels, title, 1 - self.false_alarm_rate, ax)

    @cached_property
    def _displayed_rows(self) -> np.ndarray:
        """The indices of the components and of the joint checks that did not pass, worst first."""
        is_notable = (self._rows["tier"].to_numpy() == 0) | (self._verdicts != "pass")
        return self._severity_order[is_notable[self._severity_order]]

    def _describe_worst_result(self) -> str:
        row = self._rows.iloc[self._severity_order[0]]
        if row["defect"]:
            return f"{self.worst} {row['defect']}."
        if self.verdict == "inconclusive" and self._unchecked_marginals:
            return (
                f"The marginal of {', '.join(self._unchecked_marginals)} could not be checked. "
                "Use var_names to select variables that do not depend on it."
            )
        if self.verdict == "inconclusive" and row["is_heavy_tailed"] == 1:
            return (
                f"The gradient for {self.worst} has heavy tails, so the Stein identities are "
                "unreliable. A non-centred parameterisation may help."
            )
        if self.verdict == "inconclusive":
            return (
                f"{self.worst} has {row['ess']:.0f} effective draws, and a pass needs "
                f"{self.min_ess:g}. Sample for longer."
            )
        if row["check"] == "correlation":
            return (
                f"The dependence is wrong: {self.worst} is {row['sampled_mean']:+.2f} in scores "
                f"that should be independent ({abs(row['z_mean']):.1f} {_MCSE})."
            )
        name = max(STATISTICS, key=lambda name: np.nan_to_num(abs(row[f"z_{name}"])))
        z = row[f"z_{name}"]
        if self.passed:
            return f"The largest error is {abs(z):.1f} {_MCSE} ({name} of {self.worst})."
        level = self.false_alarm_rate / row["multiplier"]
        has_wrong_statistic = any(row[f"p_{x}"] < level for x in STATISTICS)
        if row["check"] in ("stein", "stein joint"):
            description = "its shape is wrong"
            if has_wrong_statistic:
                description = f"{_ERROR_DESCRIPTIONS[name][int(z > 0)]} ({abs(z):.1f} {_MCSE})"
            return f"{self.worst} violates the Stein identities: given the rest, {description}."
        if not has_wrong_statistic and row["p_shape"] < level:
            return (
                f"{self.worst} has the wrong shape: its ECDF differs from the exact cdf by "
                f"{row['ecdf_distance']:.2g}."
            )
        if not has_wrong_statistic:
            return f"{self.worst} has draws too far out in a tail to come from the exact posterior."
        # A large shift also inflates the mean square and a tail fraction, so report the shift.
        if abs(row["score_mean"]) > max(2 * abs(row["score_sd"] - 1), 4 * row["mcse_mean"]):
            name, z = "mean", row["z_mean"]
        sampled, exact = row[f"sampled_{name}"], row[f"exact_{name}"]
        if row["check"] == "marginal":
            comparison = f"{sampled:.5g} against {exact:.5g}"
        else:
            comparison = (
                f"by {abs(sampled - exact):.0%}"
                if name == "sd"
                else f"by {abs(sampled - exact):.2g} sd"
            )
        description = _ERROR_DESCRIPTIONS[name][int(z > 0)]
        return f"{self.worst} is wrong: {description}, {comparison} ({abs(z):.1f} {_MCSE})."

    def _format_summary_lines(self) -> list[str]:
        scope = ", as far as it was checked" if self.passed and self.unchecked else ""
        lines = [f"{self.verdict.upper()}{scope}. {self._describe_worst_result()}"]
        if (joint := self._verdicts[self._rows["tier"] > 0]).size:
            lines.append(f"Joint checks: {(joint == 'pass').sum()} of {joint.size} pass.")
        if not self._unchecked_marginals and np.isfinite(shift := self.detectable_shift):
            lines.append(f"This run can detect a shift of {shift:.2g} sd in any component.")
        for reference, limit in _REFERENCE_LIMITS.items():
            if names := [name for name, kind in self.references.items() if kind == reference]:
                if len(names) > _MAX_NAMES_SHOWN:
                    names[_MAX_NAMES_SHOWN:] = [f"and {len(names) - _MAX_NAMES_SHOWN} more"]
                suffix = f", which {limit}" if limit else ""
                lines.append(f"Reference for {', '.join(names)}: {reference}{suffix}.")
        return lines + [f"Not checked: {description}." for description in self.unchecked]

    def _format_table(self) -> pd.DataFrame:
        """Format the rows and columns of `table` that fit in a terminal."""
        table = self.table.iloc[np.sort(self._displayed_rows[:_MAX_DISPLAYED_ROWS])]
        formats = {(kind, name): ".5g" for name in ("mean", "sd") for kind in ("exact", "sampled")}
        formats |= {("z", name): "+.1f" for name in STATISTICS}
        columns = {
            ("error in MCSE", name) if kind == "z" else (name, kind): [
                _format_number(x, spec) for x in table[f"{kind}_{name}"]
            ]
            for (kind, name), spec in formats.items()
        }
        columns["", "ess"] = [_format_number(x, ".0f") for x in table["ess"]]
        columns["", "verdict"] = list(table["verdict"])
        return pd.DataFrame(columns, index=table.index)

    def _format_table_notes(self) -> list[str]:
        """Return the notes that are printed below the table."""
        notes = [_format_truncation_note(_MAX_DISPLAYED_ROWS, len(self._displayed_rows))]
        if (
            self._rows["check"]
            .iloc[self._displayed_rows[:_MAX_DISPLAYED_ROWS]]
            .isin(_CONDITIONAL_KINDS)
            .any()
        ):
            notes.append('("| rest" rows are normal scores, given other parts of the same draw)')
        return list(filter(None, notes))

    def __repr__(self) -> str:
        return "\n".join(
            [
                self._format_table().to_string(),
                *self._format_table_notes(),
                *self._format_summary_lines(),
            ]
        )

    def _repr_html_(self) -> str:
        text = "<br>".join(map(html.escape, self._format_summary_lines()))
        table, notes = self._format_table().to_html(), "<br>".join(self._format_table_notes())
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{text}</p>{table}{notes}</div>'


def _format_truncation_note(shown: int, total: int) -> str:
    return f"(the worst {shown} of {total})" if total > shown else ""


def _format_number(number: float, spec: str) -> str:
    return "" if np.isnan(number) else format(number, spec)
