"""Exact full conditionals as a PyMC step method."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable

from pymc_conjugate.bambi_adapter import get_pymc_model
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import compute_initial_point
from pymc_conjugate.graph.families import get_transform_parents
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace
from pymc_conjugate.internals import BlockedStep, StepMethodState, get_random_generator
from pymc_conjugate.routes.gibbs.schedule import find_conjugate_updates
from pymc_conjugate.routes.gibbs.updates import BlockUpdate

_PRECONDITION_STEP = 20


class ConjugateStep(BlockedStep):
    """A Gibbs step that draws variables from their exact full conditionals.

    Variables that are conjugate together are drawn together. ``pm.sample`` gives the variables
    that this step does not take to its own step methods.

    Parameters
    ----------
    vars : list of variables, optional
        The default is every free variable that has a conjugate full conditional.
    model : pm.Model, optional
        The default is the model in context.
    rng : int or Generator, optional
        ``pm.sample`` replaces it from its own seed.
    blocked : bool
        Accepted for compatibility with PyMC's step methods.

    Raises
    ------
    NotConjugateError
        If a variable has no conjugate full conditional. The message gives the reason.

    Examples
    --------
    >>> import pymc as pm, pymc_conjugate as pmc
    >>> with pm.Model():
    ...     mu = pm.StudentT("mu", nu=4)
    ...     tau = pm.Gamma("tau", 2, 1)
    ...     y = pm.Normal("y", mu, tau=tau, observed=[0.3, 1.2, -0.5])
    ...     step = pmc.ConjugateStep()  # then pm.sample(step=step), where NUTS takes mu
    >>> step.vars
    [tau_log__]
    """

    name = "conjugate"
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {}
    default_tune_steps = None
    _state_class = StepMethodState

    def __new__(cls, vars: Any = None, **kwargs: Any) -> Any:
        kwargs["model"] = get_pymc_model(kwargs.get("model"))
        if vars is None:
            vars = kwargs["model"].value_vars
        return super().__new__(cls, vars, **kwargs)

    def __init__(
        self, vars: Any = None, *, model: Any = None, rng: Any = None, blocked: bool = True
    ) -> None:
        self.model, self.blocked = get_pymc_model(model).root, blocked
        self.rng = get_random_generator(rng)
        self._build_updates(None if vars is None else self._resolve_free_variables(vars))
        self.vars = [self.model.rvs_to_values[rv] for rv in self._variables]
        self.var_names = [value.name for value in self.vars]

    def _resolve_free_variables(self, variables: Any) -> list[Variable]:
        sequence = variables if isinstance(variables, Sequence) else [variables]
        resolved = [self.model.values_to_rvs.get(x, x) for x in sequence]
        if invalid := [x for x in resolved if x not in self.model.free_RVs]:
            raise ValueError(f"{invalid} are not free variables of the model")
        return resolved

    def _build_updates(self, requested: Sequence[Variable] | None) -> None:
        graph = self._graph = ModelGraph(self.model)
        if graph.model is not graph.original:
            raise NotImplementedError(
                "ConjugateStep does not support pymc.dims models; use pmc.sample"
            )
        self._updates, reasons = find_conjugate_updates(
            graph, graph.free if requested is None else requested
        )
        if not self._updates or (reasons and requested is not None):
            lines = "".join(
                f"\n  `{rv.name}`: {reasons[rv]}" for rv in graph.sort_topologically(reasons)
            )
            raise NotConjugateError(f"no conjugate full conditional:{lines}")
        self._variables = graph.sort_topologically(
            rv for update in self._updates for rv in update.variables
        )
        start = compute_initial_point(
            graph,
            graph.sort_topologically(
                set(self._variables).union(*(x.parents for x in self._updates))
            ),
        )
        self._space = UnconstrainedSpace(
            graph, [rv for rv in start.values if "float" in rv.dtype], start
        )
        self._discrete = [rv for rv in start.values if "float" not in rv.dtype]
        # If a variable's bounds change, its transformed value must change to preserve its value.
        self._output_variables = {*self._variables} | {
            rv
            for rv in self._space.variables
            if get_transform_parents(graph, rv) & {*self._variables}
        }
        self._data = [np.array(x.get_value()) for x in self._list_data_containers()]
        self._step_count = 0

    def _list_data_containers(self) -> list[SharedVariable]:
        containers = [*self.model.data_vars, *self.model.dim_lengths.values()]
        return [x for x in containers if isinstance(x, SharedVariable)]

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Start a chain, and read the data again if they have changed.

        Parameters
        ----------
        rng : Generator
            The chain's random number generator.
        tune, draws : int
            The lengths of the chain's warm-up and of its sample.
        """
        super().setup_chain(rng, tune, draws)
        # The sufficient statistics are stale if `pm.set_data` has been called.
        current = (x.get_value(borrow=True) for x in self._list_data_containers())
        if not all(map(np.array_equal, current, self._data, strict=False)):
            self._build_updates(self._variables)
        self._step_count = 0

    def step(self, point: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[Any]]:
        """Draw each of the step's variables from its full conditional.

        Parameters
        ----------
        point : dict of str to ndarray
            The current value of each value variable of the model, in its transformed space.

        Returns
        -------
        point : dict of str to ndarray
            The new point, with the same names and shapes.
        statistics : list of dict
            One empty dict, since the step records no statistics.
        """
        space, random = self._space, Random(self.rng)
        names = {
            rv: self.model.rvs_to_values[rv].name for rv in (*space.variables, *self._discrete)
        }
        vector = np.concatenate(
            [np.zeros(0), *(np.ravel(point[names[rv]]) for rv in space.variables)]
        )
        discrete = EvaluationContext(
            self._graph, {rv: np.asarray(point[names[rv]])[None] for rv in self._discrete}
        )
        state, _ = space.constrain(vector[None], discrete)
        self._step_count += 1
        if self._step_count <= 1:
            self._chain_updates = self._updates
        if self._step_count == _PRECONDITION_STEP:
            # Each chain preconditions separate copies, so the order of chains has no effect.
            self._chain_updates = [
                BlockUpdate(x.block.precondition_at(state)) for x in self._updates
            ]
        for update in self._chain_updates:
            state = update(state, random)
        vector, new_point = space.unconstrain(state)[0], dict(point)
        for rv in self._output_variables:
            value = state[rv][0] if rv in self._discrete else vector[space.get_slice(rv)]
            new_point[names[rv]] = np.reshape(value, np.shape(point[names[rv]])).astype(rv.dtype)
        return new_point, [{}]
