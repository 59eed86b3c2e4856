"""One observation's log likelihood and score, for any PyMC distribution."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import get_mode
from pytensor.gradient import DisconnectedInputError, NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_conjugate.internals import ParameterValueError

type Arrays = dict[str, np.ndarray]


class Evaluation(NamedTuple):
    """The log likelihood, its gradient with respect to the position, and the parameters."""

    logp: float
    score: np.ndarray
    parameters: Arrays


class Score:
    """A likelihood as a function of one flat *position*, which holds the transformed parameters."""

    def __init__(
        self, likelihood: Callable[..., Any], start: Arrays, transforms: Mapping[str, Any]
    ) -> None:
        self._likelihood, self._transforms, self._start = likelihood, transforms, start
        unconstrained = {name: self._unconstrain(name, x) for name, x in start.items()}
        self.shapes = {name: x.shape for name, x in unconstrained.items()}
        self.start = np.concatenate([x.ravel() for x in unconstrained.values()])
        offsets = np.cumsum([0, *map(math.prod, self.shapes.values())])
        self.slices = dict(
            zip(unconstrained, map(slice, offsets[:-1], offsets[1:], strict=True), strict=True)
        )
        self._compiled: dict[Any, Any] = {}
        self._observation_types: dict[Any, tuple[tuple[int, ...], str]] = {}

    def _unconstrain(self, name: str, value: np.ndarray) -> np.ndarray:
        if (transform := self._transforms.get(name)) is None:
            return value
        unconstrained = transform.forward(pt.as_tensor(value))
        with np.errstate(all="ignore"):
            transformed, restored = (
                x.eval(mode="FAST_COMPILE")
                for x in (unconstrained, transform.backward(unconstrained))
            )
        if not (np.isfinite(transformed).all() and np.allclose(restored, value)):
            raise ValueError(f"start[{name!r}] is {value}, outside the range of its transform")
        return transformed

    def _build_graph(
        self, known: Arrays
    ) -> tuple[Variable, dict[str, Any], dict[str, Any], Variable]:
        position, parameters = pt.tensor(dtype="float64", shape=self.start.shape), {}
        for name, shape in self.shapes.items():
            x = position[self.slices[name]].reshape(shape)
            x = self._transforms[name].backward(x) if name in self._transforms else x
            parameters[name] = pt.specify_shape(x, self._start[name].shape).copy(name)
        inputs = {name: pt.tensor(name, dtype=x.dtype, shape=x.shape) for name, x in known.items()}
        # A separate model keeps a named variable from being registered in the user's.
        with pm.Model(model=None) as scratch_model:
            rv = self._likelihood(**parameters, **inputs)
        if not isinstance(rv, Variable) or scratch_model.named_vars:
            raise TypeError(
                "likelihood must return an unnamed distribution, as pm.Normal.dist does"
            )
        return position, parameters, inputs, rv

    def get_observation_type(self, known: Arrays) -> tuple[tuple[int, ...], str]:
        """The shape and dtype of one observation, given one row of the known arguments."""
        if (key := _get_signature(known)) not in self._observation_types:
            position, _, inputs, rv = self._build_graph(known)
            shape = rv.type.shape
            if None in shape:
                values = {position: self.start} | {inputs[name]: x for name, x in known.items()}
                shape = rv.shape.eval(values, on_unused_input="ignore").tolist()
            self._observation_types[key] = tuple(shape), rv.dtype
        return self._observation_types[key]

    def _compile(self, known: Arrays) -> Any:
        position, parameters, inputs, rv = self._build_graph(known)
        shape, dtype = self.get_observation_type(known)
        value = pt.tensor(dtype=dtype, shape=shape)
        logp = pm.logp(rv, value).sum()
        used = set(ancestors([rv]))
        if unused := [name for name, x in parameters.items() if x not in used]:
            raise ValueError(f"the likelihood has no derivative in {', '.join(unused)}")
        try:
            score = pytensor.grad(logp, position)
        except (DisconnectedInputError, NullTypeGradError, NotImplementedError) as error:
            raise ValueError(f"PyTensor cannot differentiate the likelihood: {error}") from None
        return pytensor.function(
            [position, value, *inputs.values()],
            [logp, score, *parameters.values()],
            mode=get_mode(None).including("local_check_parameter_to_ninf_switch"),
            on_unused_input="ignore",
        )

    def get_evaluator(self, known: Arrays) -> Callable[..., Evaluation]:
        """A function of a position, an observation and arguments with the types of ``known``."""
        if (key := _get_signature(known)) not in self._compiled:
            self._compiled[key] = self._compile(known)
        compiled = self._compiled[key]

        def evaluate(position: np.ndarray, *row: np.ndarray) -> Evaluation:
            try:
                logp, score, *values = compiled(position, *row)
            except ParameterValueError, np.linalg.LinAlgError:
                return Evaluation(-np.inf, position * np.nan, {})
            return Evaluation(float(logp), score, dict(zip(self.shapes, values, strict=True)))

        return evaluate


def _get_signature(known: Arrays) -> tuple[Any, ...]:
    return tuple((name, x.dtype, x.shape) for name, x in known.items())
