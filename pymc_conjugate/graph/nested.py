"""The distributions inside a distribution, such as a mixture's components."""

from collections.abc import Iterator

from pytensor.graph.basic import Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import CustomSymbolicDistRV, TruncatedRV


def get_truncated_base(rv: Variable) -> Variable:
    """The distribution that a ``pm.Truncated`` restricts."""
    return rv.owner.op.base_rv_op.make_node(*rv.owner.inputs[:-2]).default_output()


def iterate_distributions(graph: ModelGraph, rv: Variable) -> Iterator[Variable]:
    """``rv``, then each distribution that its density is built from, at any depth."""
    yield rv
    op = rv.owner.op
    if isinstance(op, RandomVariable) or not nodes.is_random(rv):
        return
    if isinstance(op, TruncatedRV):
        children = [get_truncated_base(rv)]
    else:
        parents = graph.get_parents(*nodes.get_value_inputs(rv.owner))
        children = [x for x in parents if nodes.is_random(x) and not graph.is_free(x)]
    if isinstance(op, CustomSymbolicDistRV):
        children += filter(nodes.is_random, iterate_inner_variables(rv))
    for child in children:
        yield from iterate_distributions(graph, child)


def iterate_inner_variables(variable: Variable) -> Iterator[Variable]:
    """The computed variables in the inner graph of an op, and in the loops inside that."""
    for x in ancestors(variable.owner.op.inner_outputs):
        if x.owner:
            yield x
            if isinstance(x.owner.op, HasInnerGraph) and not nodes.is_random(x):
                yield from iterate_inner_variables(x)
