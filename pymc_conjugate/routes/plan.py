"""The selected route for a model, with the reasons for it."""

import html
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

from pymc_conjugate.blocks.base import format_names
from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.errors import InferenceError
from pymc_conjugate.pickling import CloudpickleState

_LINE_WIDTH = 100
_COLUMNS = "variable", "size", "how", "reason"


class Rejection(NamedTuple):
    """Why a route was not taken: the type of the `InferenceError` that it raised, and its text."""

    route: str
    error_type: type[InferenceError]
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class Plan[State](CloudpickleState):
    """How `sample` solves a model. It prints as a table with a reason for each variable.

    Attributes
    ----------
    route : {"exact", "enumeration", "independence", "gibbs", "latent", "nuts", "pymc"}
        The inference method.
    why : str
        The reason for that route.
    rejections : tuple of (route, error_type, reason)
        Named tuples for the routes that were tried first, in order, with why each was rejected.
    """

    partition: ModelPartition
    route: str
    description: str
    why: str
    state: State
    rejections: tuple[Rejection, ...] = ()

    @property
    def collapsed(self) -> set[str]:
        """The names of the free variables that are drawn from closed forms."""
        return {rv.name for rv in self.partition.collapsed}

    @property
    def sampled(self) -> set[str]:
        """The names of the other free variables."""
        return {rv.name for rv in self.partition.sampled}

    @property
    def reasons(self) -> dict[str, str]:
        """For each free variable, its closed form or the reason why it has none."""
        partition, graph = self.partition, self.partition.graph
        reasons = partition.reasons | dict.fromkeys(
            partition.barren_variables, "it has no observed descendants: drawn from its prior"
        )
        for block in partition.blocks:
            parents = graph.sort_topologically(block.parents)
            condition = f", given {format_names(parents)}" if parents else ""
            reasons |= dict.fromkeys(block.variables, block.method + condition)
        return {rv.name: reasons[rv] for rv in graph.free}

    def _build_rows(self) -> list[tuple[str, str, str, str]]:
        graph, reasons, collapsed = self.partition.graph, self.reasons, self.collapsed
        rows = [
            (
                rv.name,
                f"{graph.get_size(rv):,}",
                "exact" if rv.name in collapsed else "sampled",
                reasons[rv.name],
            )
            for rv in graph.free
        ]
        reductions = [block for block in self.partition.blocks if not block.variables]
        return rows + [
            (x.name, f"{graph.get_size(x):,}", "data", b.method)
            for b in reductions
            for x in b.terms
        ]

    def _format_heading(self) -> str:
        return f"Route: {self.route} ({self.description}), because {self.why}."

    def _format_rejections(self) -> list[str]:
        """Return one sentence for each distinct reason, naming the routes that it excluded."""
        routes: dict[str, list[str]] = {}
        for rejection in self.rejections:
            routes.setdefault(rejection.reason, []).append(rejection.route)
        return [f"Rejected {', '.join(names)}: {reason}." for reason, names in routes.items()]

    def __repr__(self) -> str:
        rows = [_COLUMNS, *self._build_rows()]
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        lines = textwrap.wrap(self._format_heading(), _LINE_WIDTH)
        for sentence in self._format_rejections():
            lines += textwrap.wrap(
                sentence, _LINE_WIDTH, initial_indent="  ", subsequent_indent="    "
            )
        lines.append("")
        for name, size, method, reason in rows:
            prefix = f"{name:<{widths[0]}}  {size:>{widths[1]}}  {method:<{widths[2]}}  "
            first, *rest = textwrap.wrap(reason, max(_LINE_WIDTH - len(prefix), 40))
            lines += [prefix + first, *(" " * len(prefix) + line for line in rest)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def format_row(tag: str, row: tuple[str, ...]) -> str:
            cells = (f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in row)
            return f"<tr>{''.join(cells)}</tr>"

        sentences = self._format_heading(), *self._format_rejections()
        summary = "<br>".join(map(html.escape, sentences))
        head = format_row("th", _COLUMNS)
        body = "".join(format_row("td", row) for row in self._build_rows())
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{summary}</p>'
            f"<table><thead>{head}</thead><tbody>{body}</tbody></table></div>"
        )

    def format_log_line(self) -> str:
        """Summarise the plan in the one sentence that `sample` logs."""
        collapsed, sampled = self.partition.collapsed, self.partition.sampled
        clauses = [f"solved {format_names(collapsed)} in closed form"] if collapsed else []
        clauses += [f"sampling {format_names(sampled)}"] if sampled else []
        line = f"{'; '.join(clauses)} ({self.description})."
        return line[0].upper() + line[1:]
