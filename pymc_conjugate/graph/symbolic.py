"""Evaluation with symbolic values, so that the same code computes arrays and builds graphs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.nodes import replace_variables


def substitute_values(
    graph: ModelGraph, expressions: Iterable[Variable], values: Mapping[Variable, np.ndarray]
) -> list[Variable]:
    """Replace the free variables in ``values`` by constants, and keep all other variables."""
    copies = {rv: make_typed_constant(rv, x) for rv, x in values.items()}
    return [replace_in_model(graph, x, copies) for x in expressions]


def make_typed_constant(variable: Variable, value: Any) -> Variable:
    """A constant that can replace a variable in any node, because its type is the same."""
    return variable.type.constant_type(
        variable.type, variable.type.filter(value, allow_downcast=True)
    )


def replace_in_model(
    graph: ModelGraph, root: Variable, copies: dict[Variable, Variable]
) -> Variable:
    """Copy ``root`` up to the model's random variables, using and extending the memo ``copies``."""
    return replace_variables(root, copies, graph.random_variables)


class SymbolicContext(EvaluationContext):
    """An expression evaluates to a tensor if it has a parent without a value, else to an array."""

    def __len__(self) -> int:
        return 1

    def __getitem__(self, variable: Variable) -> Any:
        if self.graph.get_parents(variable) <= self.values.keys():
            return super().__getitem__(variable)
        constants = {rv: x[0] for rv, x in self.values.items()}
        (expression,) = substitute_values(self.graph, [variable], constants)
        expression = pt.specify_shape(expression, self.graph.get_shape(variable))
        return (expression.astype("float64") if expression.dtype == "float32" else expression)[None]
