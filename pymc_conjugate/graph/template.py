"""A scalar distribution that a user's function builds, evaluated on arrays."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.densities import get_log_density
from pymc_conjugate.graph.families import get_family
from pymc_conjugate.graph.forward import draw_forward, has_tested_generator
from pymc_conjugate.graph.model_graph import ModelGraph


class DistributionTemplate:
    """A scalar distribution of named scalar arguments, evaluated on arrays without compiling."""

    def __init__(
        self,
        build: Callable[..., Variable],
        names: Sequence[str],
        integer_names: Collection[str] = (),
    ) -> None:
        self.build = build
        with pm.Model(model=None) as model:
            # Only the dtypes of these placeholders matter.
            self.inputs = {x: pm.Poisson(x, 1) if x in integer_names else pm.Flat(x) for x in names}
            rv = build(**self.inputs)
            if not (isinstance(rv, Variable) and nodes.is_random(rv) and not (rv.name or rv.ndim)):
                raise TypeError(
                    f"{build.__qualname__} must return an unnamed scalar distribution, as "
                    "pm.Gamma.dist does"
                )
            self.rv = model.register_rv(rv, "the value")
        self.graph = ModelGraph(model)
        self.family = get_family(self.graph, self.rv).name

    def make_context(
        self, values: Mapping[str, ArrayLike], shape: tuple[int, ...]
    ) -> EvaluationContext:
        """``values`` broadcast to ``shape``, with one point for each element."""
        flat = {self.inputs[name]: np.broadcast_to(x, shape).ravel() for name, x in values.items()}
        return EvaluationContext(self.graph, {rv: x.astype(rv.dtype) for rv, x in flat.items()})

    def logp(self, value: np.ndarray, values: Mapping[str, ArrayLike]) -> np.ndarray:
        shape = np.broadcast(value, *values.values()).shape
        point = self.make_context(values, shape)
        point.add(self.rv, np.broadcast_to(value, shape).ravel())
        return point[get_log_density(self.graph, self.rv)].reshape(shape)

    def draw(
        self, rng: np.random.Generator, values: Mapping[str, ArrayLike], shape: tuple[int, ...]
    ) -> np.ndarray:
        if not has_tested_generator(self.graph, self.rv):
            raise UnsupportedGraphError(
                f"the generator of {self.family} is not known to match its density"
            )
        point = self.make_context(values, shape)
        return draw_forward(point, self.rv, rng, len(point)).reshape(shape)
