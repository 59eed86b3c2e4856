"""Select the cheapest route that applies to a model, and the next one if it fails."""

from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import xarray as xr

from pymc_conjugate.collapsed.partition import make_unsupported_partition
from pymc_conjugate.collapsed.pilot import PilotError
from pymc_conjugate.errors import InferenceError, UnsupportedGraphError
from pymc_conjugate.graph.guards import convert_graph_errors
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.progress import SILENT, Progress
from pymc_conjugate.routes.arguments import SamplingRequest
from pymc_conjugate.routes.base import Route
from pymc_conjugate.routes.enumeration import EnumerationRoute
from pymc_conjugate.routes.exact import ExactRoute, may_use_blas
from pymc_conjugate.routes.gibbs.route import GibbsRoute
from pymc_conjugate.routes.independence import IndependenceRoute
from pymc_conjugate.routes.latent import LatentRoute
from pymc_conjugate.routes.nuts import NutsRoute
from pymc_conjugate.routes.plan import Plan, Rejection
from pymc_conjugate.routes.problem import InferenceProblem
from pymc_conjugate.routes.pymc import PyMCRoute
from pymc_conjugate.threads import limit_blas_threads

ROUTES: tuple[Route[Any], ...] = (
    ExactRoute(),
    EnumerationRoute(),
    IndependenceRoute(),
    GibbsRoute(),
    LatentRoute(),
    NutsRoute(),
    PyMCRoute(),
)
"""Every route. This order only breaks ties between equal costs."""


def get_route(name: str) -> Route[Any]:
    """Return the route called ``name``, or raise `ValueError`."""
    for route in ROUTES:
        if route.name == name:
            return route
    raise ValueError(f"route must be one of {tuple(x.name for x in ROUTES)}, but is {name!r}")


def rank_routes(problem: InferenceProblem) -> list[Route[Any]]:
    """Sort the routes by estimated cost, those with independent draws first.

    Independent draws cannot fail to converge, and their routes limit their own time.
    """
    return sorted(ROUTES, key=lambda x: (not x.has_independent_draws, x.estimate_cost(problem)))


class RouteSelector:
    """Try each route at most once, cheapest first, and record every rejection.

    If ``route_name`` is given, only that route is tried, and its rejection is a `ValueError`.
    """

    def __init__(self, model: Any, route_name: str | None, progress: Progress = SILENT) -> None:
        self._requested = None if route_name is None else get_route(route_name)
        self._model, self._progress = model, progress
        self._problem: InferenceProblem | None = None
        self._candidates: deque[Route[Any]] = deque()
        self._rejections: list[Rejection] = []

    @cached_property
    def _graph(self) -> ModelGraph:
        return ModelGraph(self._model)

    def is_exact_without_blas(self) -> bool:
        """Whether the next plan is the exact route's, and calls no threaded BLAS routine."""
        with suppress(UnsupportedGraphError), convert_graph_errors():
            if not self._requested and not may_use_blas(self._graph):
                return not self._analyze_model().provisional_partition.sampled
        return False

    def select_plan(self) -> Plan[Any]:
        """Return the plan of the cheapest route that has not been tried and accepts the model."""
        if self._requested:
            return self._prepare_requested(self._requested)
        graph = self._graph
        try:
            with convert_graph_errors():
                plan = self._prepare_cheapest()
        except UnsupportedGraphError as error:
            plan = PyMCRoute().make_plan(make_unsupported_partition(graph, error), error.reason, ())
        return replace(plan, rejections=tuple(self._rejections))

    def run_plan(self, plan: Plan[Any], request: SamplingRequest) -> xr.DataTree | None:
        """Return the result of ``plan``, or None if it fails and another must be selected."""
        route = get_route(plan.route)
        try:
            return route.run(plan, request)
        except InferenceError as error:
            if self._requested:
                raise _make_refusal(self._requested, error) from None
            if self._problem is None or not self._candidates:
                raise
            self._rejections.append(Rejection(route.name, type(error), error.reason))
            self._problem.has_failed_run = True
            self._problem.initvals = (
                error.initvals
                if isinstance(error, PilotError)
                else route.get_fallback_initvals(plan)
            )
            return None

    def _analyze_model(self) -> InferenceProblem:
        if self._problem is None:
            problem = InferenceProblem(self._graph, self._progress)
            self._candidates.extend(rank_routes(problem))
            self._problem = problem
        return self._problem

    def _prepare_cheapest(self) -> Plan[Any]:
        problem = self._analyze_model()
        # The loop ends because PyMCRoute accepts every model.
        while True:
            route = self._candidates.popleft()
            try:
                route.check_applicability(problem)
                return route.prepare(problem)
            except InferenceError as error:
                self._rejections.append(Rejection(route.name, type(error), error.reason))
                if isinstance(error, PilotError):
                    problem.initvals = error.initvals

    def _prepare_requested(self, requested: Route[Any]) -> Plan[Any]:
        try:
            problem = InferenceProblem(self._graph, self._progress, is_route_requested=True)
            # With nothing to sample, every route that uses closed forms reduces to the exact one.
            if requested.uses_closed_forms and not problem.provisional_partition.sampled:
                return ExactRoute().prepare(problem)
            requested.check_applicability(problem)
            plan = requested.prepare(problem)
        except InferenceError as error:
            raise _make_refusal(requested, error) from None
        return replace(plan, why="it was requested") if plan.route == requested.name else plan


def _make_refusal(route: Route[Any], error: InferenceError) -> ValueError:
    return ValueError(f"route {route.name!r} cannot be taken: {error.reason}")


@limit_blas_threads()
def explain(model: Any = None, *, route: str | None = None) -> Plan[Any]:
    """Report which variables `sample` solves in closed form, which it samples, and why.

    Parameters
    ----------
    model : pm.Model, optional
        The default is the model in context.
    route : str, optional
        The route to explain, as in `sample`. The default is the one that `sample` selects.

    Returns
    -------
    Plan
        The route, the reasons why cheaper routes were rejected, and a reason for each variable.

    Raises
    ------
    ValueError
        If ``route`` is unknown, or does not apply to the model.

    Examples
    --------
    >>> import pymc as pm, pymc_conjugate as pmc
    >>> with pm.Model():
    ...     rate = pm.Gamma("rate", 2, 1)
    ...     counts = pm.Poisson("counts", 3 * rate, observed=[4, 7])
    ...     print(pmc.explain())
    Route: exact (independent exact draws), because every variable has a closed form.
    <BLANKLINE>
    variable  size  how    reason
    rate         1  exact  Gamma with Poisson
    """
    return RouteSelector(model, route).select_plan()
