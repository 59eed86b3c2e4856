"""The interface of a route, which is one inference method."""

from abc import ABC, abstractmethod
from typing import ClassVar

import xarray as xr

from pymc_conjugate.collapsed.partition import ModelPartition
from pymc_conjugate.collapsed.pilot import ChainInitvals
from pymc_conjugate.routes.arguments import SamplingRequest
from pymc_conjugate.routes.plan import Plan
from pymc_conjugate.routes.problem import InferenceProblem

REFERENCE_DRAWS = 4000
"""Costs are estimated for this many draws, so that the route does not depend on the arguments."""
COMPILE_SECONDS = 2.0
"""The time that ``pm.sample`` takes to compile a small model."""


class Route[State](ABC):
    """An inference method. It is stateless: `prepare` returns its ``State`` in a `Plan`.

    `check_applicability`, `prepare` and `run` reject a model by raising a subclass of
    `InferenceError`, whose reason `explain` shows to the user.

    Attributes
    ----------
    name : str
        The value of the ``route`` argument.
    description : str
        A phrase for `explain` and the log.
    has_independent_draws : bool
        True if there is no Markov chain, and hence no convergence to diagnose.
    uses_closed_forms : bool
        False if the route samples every variable.
    """

    name: ClassVar[str]
    description: ClassVar[str]
    has_independent_draws: ClassVar[bool] = False
    uses_closed_forms: ClassVar[bool] = True

    @abstractmethod
    def estimate_cost(self, problem: InferenceProblem) -> float:
        """Estimate the seconds for `REFERENCE_DRAWS` draws, without evaluating any density.

        The estimate is finite and positive for every model, even if the route does not apply.
        """

    @abstractmethod
    def check_applicability(self, problem: InferenceProblem) -> None:
        """Raise an `InferenceError` if the model's structure alone excludes this route."""

    @abstractmethod
    def prepare(self, problem: InferenceProblem) -> Plan[State]:
        """Do the work that depends on neither the seed nor the number of draws."""

    @abstractmethod
    def run(self, plan: Plan[State], request: SamplingRequest) -> xr.DataTree:
        """Draw from the posterior, and return the groups that ``pm.sample`` returns."""

    def get_fallback_initvals(self, plan: Plan[State]) -> ChainInitvals:
        """Return the initial values for the next route, after `run` has failed."""
        return ()

    def make_plan(self, partition: ModelPartition, reason: str, state: State) -> Plan[State]:
        """Return a plan for this route. ``reason`` completes the phrase "because ..."."""
        return Plan(partition, self.name, self.description, reason, state)


def compute_total_seconds(nanoseconds_per_draw: float, setup_seconds: float = 0.01) -> float:
    """Return the seconds for the setup and `REFERENCE_DRAWS` draws."""
    return setup_seconds + REFERENCE_DRAWS * float(nanoseconds_per_draw) / 1e9
