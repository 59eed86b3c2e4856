"""Inspection of PyTensor graphs."""

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.traversal import ancestors


def iterate_variables(outputs):
    """Yield the variables of a graph, including those inside each `OpFromGraph`."""
    for x in ancestors(outputs):
        yield x
        if x.owner and isinstance(x.owner.op, OpFromGraph):
            yield from iterate_variables(x.owner.op.inner_outputs)
