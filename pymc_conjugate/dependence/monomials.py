"""Prove that each probability of a vector is a product of Beta or Dirichlet probabilities.

A *choice* is one Dirichlet vector, or one Beta element with the categories ``p`` and ``1 - p``. A
*monomial* is a product of one category from each of some distinct choices. Monomials sum to 1
identically if they are the leaves of a decision tree, as in stick-breaking or an outer product.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import accumulate

import numpy as np
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, Prod, Sum
from scipy.sparse import csr_array

from pymc_conjugate.dependence.linearity import is_first_power
from pymc_conjugate.errors import ConjugacyError, CostLimitError
from pymc_conjugate.gaussian.sparse import factorize_rows
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.model_graph import ModelGraph

type Monomial = frozenset[tuple[int, int]]
"""Pairs of a choice and its category."""
type Polynomial = tuple[Monomial, ...]

_ZERO: Polynomial = ()
_ONE: Polynomial = (frozenset(),)
_MAX_FACTOR_COUNT = 2_000_000


class MonomialTracer:
    """Represents each element of an expression by its index in a table of polynomials.

    ``widths`` is the number of categories in each variable's vectors, or None for a Beta variable.
    """

    def __init__(self, graph: ModelGraph, widths: Mapping[Variable, int | None]) -> None:
        self._graph, self._variables = graph, frozenset(widths)
        self._polynomials, self._codes = [_ZERO, _ONE], {_ZERO: 0, _ONE: 1}
        self._factor_count = 0
        self._results: dict[Variable, np.ndarray] = {}
        self.widths: list[int] = []
        """The number of categories of each choice, in the order of the variables' elements."""
        for rv, width in widths.items():
            size, start = graph.get_size(rv), len(self.widths)
            self.widths += [width or 2] * (size // (width or 1))
            pairs = (divmod(i, width or 1) for i in range(size))
            codes = [self._intern((frozenset([(start + i, k)]),)) for i, k in pairs]
            self._results[rv] = np.reshape(codes, graph.get_shape(rv))

    def trace_probabilities(self, expression: Variable) -> tuple[np.ndarray, csr_array]:
        """Return the monomial of each element, and the exponents as (monomial, category).

        The categories of all choices are concatenated. Raises `ConjugacyError` unless every
        element is a monomial, and the last axis sums to 1 for all values of the variables.
        """
        graph, root = self._graph, self._graph.resolve(expression)

        def get_operands(x: Variable) -> list[Variable]:
            is_traced = not graph.is_leaf(x) and graph.get_parents(x) & self._variables
            return graph.get_value_inputs(x) if is_traced else []

        for x in nodes.iterate_post_order(root, self._results.__contains__, get_operands):
            if graph.get_parents(x) & self._variables:
                self._results[x] = np.broadcast_to(self._apply_rule(x), graph.get_shape(x))
        codes = self._get_nonnegative_codes(root)
        vectors = codes.reshape(-1, codes.shape[-1])
        for vector in vectors[factorize_rows(*vectors.T)[0]]:
            summands = [self._polynomials[code] for code in vector]
            if any(len(x) != 1 for x in summands):
                raise ConjugacyError("with an element that is 0 or a sum")
            if self._complement(self._add(*summands)):
                raise ConjugacyError("with elements whose sum is less than 1")
        used, index = np.unique(codes, return_inverse=True)
        starts = np.cumsum([0, *self.widths])
        entries = [
            (row, starts[choice] + category)
            for row, code in enumerate(used)
            for choice, category in self._polynomials[code][0]
        ]
        coordinates = tuple(np.array(entries, dtype=int).reshape(-1, 2).T)
        return index, csr_array((np.ones(len(entries)), coordinates), (len(used), starts[-1]))

    def _intern(self, polynomial: Polynomial) -> int:
        if polynomial not in self._codes:
            self._factor_count += sum(map(len, polynomial))
            if self._factor_count > _MAX_FACTOR_COUNT:
                raise CostLimitError(f"through more than {_MAX_FACTOR_COUNT:,} factors")
            self._codes[polynomial] = len(self._polynomials)
            self._polynomials.append(polynomial)
        return self._codes[polynomial]

    def _get_codes(self, x: Variable) -> np.ndarray:
        if x in self._results:
            return self._results[x]
        if self._graph.get_parents(x):
            raise ConjugacyError("together with other unknowns")
        value = self._graph.evaluate_constant(x)
        if not (nodes.is_array(x) and np.isin(value, (0, 1)).all()):
            raise ConjugacyError("together with constants other than 0 and 1")
        return np.asarray(value, dtype=int)

    def _apply_rule(self, variable: Variable) -> np.ndarray:
        graph, node = self._graph, variable.owner
        op, inputs = nodes.get_core_op(node), graph.get_inputs(variable)
        if isinstance(op, scalar.Second) or nodes.is_float_cast(variable):
            return self._get_codes(inputs[-1])
        if copied := nodes.get_copied_inputs(node):
            if graph.get_parents(*(x for i, x in enumerate(inputs) if i not in copied)):
                raise ConjugacyError("by an index that is itself unknown")
            values = [
                self._get_codes(x) if i in copied else graph.evaluate_constant(x)
                for i, x in enumerate(inputs)
            ]
            return nodes.apply_copying_op(variable, values)
        if isinstance(op, scalar.Neg):
            # The table has no signs, so `-x` is valid only as an operand of `1 + (-x)`.
            return -1 - self._get_nonnegative_codes(inputs[0])
        if isinstance(op, scalar.Add) and len(inputs) == 2:
            for one, negated in inputs, inputs[::-1]:
                if np.all(self._get_codes(negated) < 0):
                    minuend = self._get_nonnegative_codes(one)
                    return self._map(self._subtract, minuend, -1 - self._get_codes(negated))
        if is_first_power(graph, variable):
            return self._get_codes(inputs[0])
        binary: dict[type, Callable[..., Polynomial]]
        binary = {scalar.Mul: self._multiply, scalar.Add: self._add, scalar.Sub: self._subtract}
        if type(op) not in (*binary, Dot, Sum, Prod, CumOp):
            raise ConjugacyError(f"through {nodes.describe_op(node)}")
        operands = [self._get_nonnegative_codes(x) for x in inputs]
        if type(op) in binary:
            return reduce(lambda a, b: self._map(binary[type(op)], a, b), operands)
        if isinstance(op, Dot):
            if operands[0].shape[-1] != 1:
                raise ConjugacyError("through a matrix product that is not an outer product")
            return self._map(self._multiply, *operands)
        is_product = isinstance(op, Prod) or getattr(op, "mode", None) == "mul"
        function = self._multiply if is_product else self._add
        if isinstance(op, CumOp):
            slices = np.moveaxis(operands[0], op.axis, 0)
            partial = accumulate(slices, lambda a, b: self._map(function, a, b))
            return np.stack(list(partial), op.axis)
        result = operands[0]
        for axis in sorted(nodes.get_reduced_axes(node), reverse=True):
            slices = np.moveaxis(result, axis, 0)
            initial = np.full(slices.shape[1:], int(is_product))
            result = reduce(lambda a, b: self._map(function, a, b), slices, initial)
        return result

    def _get_nonnegative_codes(self, x: Variable) -> np.ndarray:
        if np.any((codes := self._get_codes(x)) < 0):
            raise ConjugacyError("through `neg`")
        return codes

    def _map(self, function: Callable[..., Polynomial], *operands: np.ndarray) -> np.ndarray:
        """Apply ``function`` elementwise, once for each distinct combination of ``operands``."""
        arrays = np.broadcast_arrays(*operands)
        columns = [x.ravel() for x in arrays]
        rows, index = factorize_rows(*columns)
        codes = [self._intern(function(*(self._polynomials[x[i]] for x in columns))) for i in rows]
        return np.array(codes, dtype=int)[index].reshape(arrays[0].shape)

    def _add(self, *summands: Polynomial) -> Polynomial:
        return tuple(monomial for x in summands for monomial in x)

    def _multiply(self, first: Polynomial, second: Polynomial) -> Polynomial:
        if min(len(first), len(second)) > 1:
            raise ConjugacyError("through a product of sums")
        product = tuple(a | b for a in first for b in second)
        lengths = (len(a) + len(b) for a in first for b in second)
        if any(len(dict(x)) != length for x, length in zip(product, lengths, strict=True)):
            raise ConjugacyError("through a product in which it occurs twice")
        return product

    def _subtract(self, minuend: Polynomial, subtrahend: Polynomial) -> Polynomial:
        return self._complement(self._add(self._complement(minuend), subtrahend))

    def _complement(self, polynomial: Polynomial) -> Polynomial:
        """Return 1 minus ``polynomial``: the missing leaves of the tree that its monomials form."""
        missing: list[Monomial] = []
        stack: list[tuple[dict[int, int], Sequence[dict[int, int]]]]
        stack = [({}, [dict(x) for x in polynomial])]
        while stack:
            path, leaves = stack.pop()
            if not leaves:
                missing.append(frozenset(path.items()))
            elif len(leaves) > 1 or len(leaves[0]) > len(path):
                candidates = sorted(min(leaves, key=len).keys() - path.keys())
                choice = next((i for i in candidates if all(i in x for x in leaves)), None)
                if choice is None:
                    raise ConjugacyError("with elements that are not mutually exclusive outcomes")
                branches: list[list[dict[int, int]]] = [[] for _ in range(self.widths[choice])]
                for leaf in leaves:
                    branches[leaf[choice]].append(leaf)
                stack += [(path | {choice: k}, x) for k, x in enumerate(branches)]
        return tuple(missing)
