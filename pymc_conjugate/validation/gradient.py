"""PyMC's own log density and gradient at a batch of draws, executed by PyTensor.

Nothing here uses the package's evaluator, so the Stein identities can check its samplers too.
"""

from collections.abc import Mapping

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.errors import UnsupportedModelError
from pymc_conjugate.graph.guards import guard_graph_construction
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.nodes import get_core_op, inherits_from

_CHUNK_ELEMENTS = 200_000
# Above this product of draws and model size, compiling takes less time than it saves.
_MAX_INTERPRETED_ELEMENTS = 2e7
_PYTHON_MODE = pytensor.compile.mode.Mode(linker="py", optimizer="merge")


@node_rewriter([pt.softplus])
def _expand_softplus(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    """PyTensor's Python implementation of softplus is a loop over elements, 100 times slower."""
    x = node.inputs[0].astype(node.outputs[0].dtype)
    return [pt.maximum(x, 0) + pt.log1p(pt.exp(-pt.abs(x)))]


class ModelGradient:
    """The log density of the observations, the potentials and the variables in ``shapes``.

    ``shapes`` gives the shape of each variable's value, which is unconstrained if it is continuous.
    A vector holds these values in order. The gradient is zero for the discrete ones.
    """

    @guard_graph_construction()
    def __init__(
        self, graph: ModelGraph, shapes: Mapping[Variable, tuple[int, ...]], draw_count: int
    ) -> None:
        model = graph.model
        logp = model.logp([*shapes, *model.observed_RVs, *model.potentials])
        upstream = list(ancestors([logp]))
        if any(isinstance(x.type, RandomType) for x in upstream):
            raise UnsupportedModelError("the log density is random")
        offsets = np.cumsum([0, *(np.prod(x, dtype=int) for x in shapes.values())]).tolist()
        vector, values = pt.tensor(shape=(offsets[-1],), dtype="float64"), {}
        for (rv, shape), start, end in zip(shapes.items(), offsets, offsets[1:], strict=False):
            value = model.rvs_to_values[rv]
            values[value] = vector[start:end].reshape(shape).astype(value.dtype)
        logp = rewrite_graph(
            graph_replace(logp, values, strict=False), include=("canonicalize", "stabilize")
        )
        gradient = pt.grad(logp, vector, disconnected_inputs="ignore")

        size = graph.get_size(*shapes, *graph.observed)
        self._chunk_size = _CHUNK_ELEMENTS / size
        has_loop = any(
            x.owner and inherits_from(get_core_op(x.owner), HasInnerGraph)
            for x in ancestors([gradient])
        )
        self._is_compiled = has_loop or size * draw_count > _MAX_INTERPRETED_ELEMENTS
        if self._is_compiled:
            self._functions = [pytensor.function([vector], [logp, gradient])]
            return
        vectors = pt.tensor(shape=(None, offsets[-1]), dtype="float64")
        outputs = rewrite_graph([logp, gradient], include=("canonicalize", "stabilize"))
        outputs = rewrite_graph(outputs, include=(), custom_rewrite=in2out(_expand_softplus))
        self._functions = [
            pytensor.function([vectors], x, mode=_PYTHON_MODE, on_unused_input="ignore")
            for x in vectorize_graph(outputs, {vector: vectors})
        ]

    def compute_logp(self, vectors: np.ndarray) -> np.ndarray:
        return self._evaluate(0, vectors, np.empty(len(vectors)))

    def compute_gradient(self, vectors: np.ndarray) -> np.ndarray:
        return self._evaluate(1, vectors, np.empty(vectors.shape))

    @guard_graph_construction()
    def _evaluate(self, output_index: int, vectors: np.ndarray, out: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            if self._is_compiled:
                for index, vector in enumerate(vectors):
                    out[index] = self._functions[0](vector)[output_index]
            else:
                for rows in iterate_chunks(len(vectors), self._chunk_size):
                    out[rows] = self._functions[output_index](vectors[rows])
        return out
