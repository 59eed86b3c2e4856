"""A reference problem, for samplers that take a PyMC model and for those that take a density."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.rewriting.utils import rewrite_graph

from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph.densities import compute_initial_point, compute_total_log_density
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace


@dataclass(frozen=True, eq=False)
class Problem:
    """A model, with the functions that a sampler of unconstrained vectors needs.

    `PROBLEMS` holds the reference problems, and `from_model` makes one from any model.

    Attributes
    ----------
    name : str
        The key of the problem in `PROBLEMS`, or the name given to `from_model`.
    difficulty : {"easy", "medium", "hard"} or None
        How hard the posterior is to sample. It is None for a problem from `from_model`.
    description : str
        A summary of the model.

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> problem = pmc.testing.PROBLEMS["normal_gamma"]
    >>> vectors = np.zeros((4, 1000, problem.dimension))
    >>> problem.logp(vectors).shape, problem.constrain(vectors)["tau"][0, 0].item()
    ((4, 1000), 1.0)
    """

    name: str
    difficulty: Literal["easy", "medium", "hard"] | None
    description: str
    _source: Callable[[], None] | bytes = field(repr=False)
    """A function that declares the model's variables, or the pickled model."""

    @classmethod
    def from_model(cls, model: Any = None, *, name: str = "model") -> Problem:
        """Make a problem from any model whose free variables are continuous.

        The problem holds a copy of the model, so a later ``pm.set_data`` does not change it.

        Parameters
        ----------
        model : pm.Model, optional
            The default is the model in context.
        name : str
            The name of the problem.

        Returns
        -------
        Problem
            A problem whose vectors hold PyMC's unconstrained values of all free variables.

        Raises
        ------
        ValueError
            If the model has a discrete free variable, or no free variable.

        Examples
        --------
        >>> import numpy as np, pymc as pm, pymc_conjugate as pmc
        >>> with pm.Model() as model:
        ...     y = pm.StudentT("y", 4, sigma=pm.HalfNormal("sigma"), observed=[0.3, -1.2])
        >>> problem = pmc.testing.Problem.from_model(model)
        >>> problem.dimension, problem.constrain(np.zeros(1))["sigma"].item()
        (1, 1.0)
        """
        graph = ModelGraph(model)
        if discrete := [rv.name for rv in graph.free if "float" not in rv.dtype]:
            raise ValueError(
                f"a Problem needs continuous free variables, but {discrete} are discrete; "
                "marginalise them, or pass the model itself to validate"
            )
        if not graph.free:
            raise ValueError("the model has no free variables")
        description = f"A model of {', '.join(rv.name for rv in graph.free)}."
        return cls(name, None, description, cloudpickle.dumps(graph.original))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the source only. The model and compiled functions are rebuilt on demand."""
        return type(self), (self.name, self.difficulty, self.description, self._source)

    @cached_property
    def model(self) -> pm.Model:
        """The PyMC model. It is built once, and shared."""
        if isinstance(self._source, bytes):
            return cloudpickle.loads(self._source)
        with pm.Model(model=None) as model:
            self._source()
        return model

    @cached_property
    def _space(self) -> UnconstrainedSpace:
        graph = ModelGraph(self.model)
        return UnconstrainedSpace(graph, graph.free, compute_initial_point(graph, graph.free))

    @property
    def dimension(self) -> int:
        """The length of an unconstrained vector."""
        return self._space.dimension

    def _flatten_vectors(self, vectors: Any) -> np.ndarray:
        if np.shape(vectors)[-1:] != (self.dimension,):
            raise ValueError(
                f"vectors of {self.name!r} need a last axis of length {self.dimension}, "
                f"but have shape {np.shape(vectors)}"
            )
        return np.asarray(vectors, dtype=float).reshape(-1, self.dimension)

    def logp(self, vectors: Any) -> np.ndarray:
        """Evaluate the log density, with the Jacobian of the transforms.

        It needs neither a gradient nor, for most models, any compilation.

        Parameters
        ----------
        vectors : array_like of shape (..., dimension)
            Points in the unconstrained space.

        Returns
        -------
        ndarray of shape (...)
            The unnormalised log posterior density, which is ``-inf`` where it is undefined.
        """
        flat = self._flatten_vectors(vectors)
        try:
            context, log_jacobian = self._space.constrain(flat)
            logp = compute_total_log_density(context, context.graph.terms) + log_jacobian
        except UnsupportedGraphError:
            logp = np.array([self._compiled_logp(vector) for vector in flat])
        return np.where(np.isnan(logp), -np.inf, logp).reshape(np.shape(vectors)[:-1])[()]

    @cached_property
    def _symbolic_logp(self) -> tuple[Any, Any]:
        model = self._space.graph.model
        values = [model.rvs_to_values[rv] for rv in self._space.variables]
        start = model.initial_point()
        (logp,), vector = pm.pytensorf.join_nonshared_inputs(start, [model.logp()], values)
        return vector, rewrite_graph(logp, include=("canonicalize", "stabilize"))

    @cached_property
    def _compiled_logp(self) -> Any:
        vector, logp = self._symbolic_logp
        return pm.compile([vector], logp, allow_input_downcast=True)

    @cached_property
    def _compiled_logp_and_grad(self) -> Any:
        vector, logp = self._symbolic_logp
        return pm.compile([vector], [logp, pt.grad(logp, vector)], allow_input_downcast=True)

    def logp_and_grad(self, vector: Any) -> tuple[float, np.ndarray]:
        """Evaluate the log density and its gradient. The first call compiles them.

        Parameters
        ----------
        vector : array_like of shape (dimension,)
            One point in the unconstrained space.

        Returns
        -------
        logp : float
            The same value as `logp`.
        gradient : ndarray of shape (dimension,)
            The gradient with respect to ``vector``.
        """
        logp, gradient = self._compiled_logp_and_grad(
            self._flatten_vectors(vector).reshape(self.dimension)
        )
        return -np.inf if np.isnan(logp) else float(logp), gradient

    def constrain(self, vectors: Any) -> dict[str, np.ndarray]:
        """Transform unconstrained vectors to values of the model's variables.

        Parameters
        ----------
        vectors : array_like of shape (..., dimension)
            Points in the unconstrained space. With shape (chain, draw, dimension), the result can
            be passed to `validate`.

        Returns
        -------
        dict of str to ndarray
            The values of each free variable, with the leading axes of ``vectors``.
        """
        context, _ = self._space.constrain(self._flatten_vectors(vectors))
        batch_shape = np.shape(vectors)[:-1]
        return {rv.name: x.reshape(batch_shape + x.shape[1:]) for rv, x in context.values.items()}
