"""A read-only view of a PyMC model that can be evaluated without compiling."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import constant_fold
from pytensor import scalar
from pytensor.compile import SharedVariable, ViewOp
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.type import TensorType

from pymc_conjugate.bambi_adapter import get_pymc_model
from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph import nodes
from pymc_conjugate.graph.guards import convert_graph_errors, guard_graph_construction
from pymc_conjugate.graph.interpreter import Instruction, Interpreter
from pymc_conjugate.graph.kernels import get_working_dtype, make_kernel
from pymc_conjugate.graph.lowering import has_dims, lower_model
from pymc_conjugate.graph.stabilize import Stabilizer
from pymc_conjugate.internals import CheckParameterValue, SpecifyAssumptions

NO_PARENTS: frozenset[Variable] = frozenset()


class ModelGraph:
    """A model's variables, and the dependencies and shape of each expression.

    A *term* is a free variable, an observed variable or a Potential: one summand of the log
    density. ``original`` is the user's model, and ``model`` is the same after `lower_model`.
    """

    def __init__(self, model: Any) -> None:
        self.original = get_pymc_model(model).root
        self.model = model = lower_model(self.original)
        self.free = tuple(model.free_RVs)
        self.observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        # pm.Potential does not copy its argument, so it may be the same object as another term.
        use_counts = Counter([*self.free, *self.observed, *model.potentials])
        self.potentials = tuple(
            x if use_counts[x] == 1 else x.copy(x.name) for x in model.potentials
        )
        self.terms = (*self.free, *self.observed, *self.potentials)
        self.densities: dict[Variable, Variable] = {}
        self.preserved_supports: dict[Variable, bool] = {}
        self.random_variables = frozenset([*self.free, *self.observed])
        self._free = frozenset(self.free)
        self._parents: dict[Variable, frozenset[Variable]] = {}
        self._shapes: dict[Variable, tuple[int, ...]] = {}
        self._ragged: dict[Variable, bool] = {}
        self._resolved: dict[Variable, Variable] = {}
        self._inlined: dict[Any, Sequence[Variable]] = {}
        self.interpreter = Interpreter(self.resolve, self.get_parents, self._make_instruction)
        self._stabilizer = Stabilizer(self.resolve, self._get_scalar)
        # Evaluation is lazy, so take a snapshot that a later pm.set_data does not change.
        self._shared = {
            x: x.get_value(borrow=True) for x in model.data_vars if isinstance(x, SharedVariable)
        }
        self.empty_variables: set[Variable] = set()
        """The free variables of size zero, which other expressions treat as constants."""
        for rv in filter(nodes.is_array, self.free):
            # If the shape cannot be evaluated, the error is raised again where it is needed.
            with suppress(UnsupportedGraphError), convert_graph_errors():
                if 0 in self.get_shape(rv):
                    self.empty_variables.add(rv)

    def is_free(self, variable: Variable) -> bool:
        return variable in self._free

    def is_leaf(self, variable: Variable) -> bool:
        return variable in self._free or variable.owner is None or nodes.is_random(variable)

    def resolve(self, variable: Variable) -> Variable:
        """Skip views and true assertions, inline `OpFromGraph`, and substitute observed data."""
        if variable not in self._resolved:
            self._resolved[variable] = self._skip_views(variable)
        return self._resolved[variable]

    def _skip_views(self, variable: Variable) -> Variable:
        while variable not in self._free:
            node = variable.owner
            if variable in self.observed:
                variable = self.observed[variable]
            elif self.is_leaf(variable):
                break
            elif nodes.inherits_from(node.op, OpFromGraph):
                if node not in self._inlined:
                    self._inlined[node] = node.op.fgraph.bind(node.inputs)
                outer, variable = variable, self._inlined[node][variable.index]
                self._stabilizer.register_inlined(outer, variable)
            elif self._is_view(node):
                variable = node.inputs[0]
            else:
                break
        return variable

    def _is_view(self, node: Any) -> bool:
        op = nodes.get_core_op(node)
        if nodes.inherits_from(op, CheckAndRaise):
            conditions = node.inputs[1:]
            if nodes.inherits_from(op, CheckParameterValue) or self.get_parents(*conditions):
                return False
            try:
                return all(np.all(self.evaluate_constant(x)) for x in conditions)
            except UnsupportedGraphError:
                return False
        return nodes.inherits_from(op, ViewOp, SpecifyShape, SpecifyAssumptions, scalar.Identity)

    def get_inputs(self, variable: Variable) -> list[Variable]:
        """The resolved inputs of a resolved variable, in its node's order."""
        return [self.resolve(x) for x in variable.owner.inputs]

    def get_value_inputs(self, variable: Variable) -> list[Variable]:
        """The resolved inputs whose values, and not only whose shapes, ``variable`` depends on."""
        if variable in self._free or variable.owner is None:
            return []
        node = variable.owner
        inputs = node.inputs if self._is_ragged_shape(node) else nodes.get_value_inputs(node)
        return [self.resolve(x) for x in inputs]

    def _is_ragged_shape(self, node: Any) -> bool:
        """Whether a node takes a shape that depends on unknowns, as in ``x[x > 0].mean()``."""
        if not nodes.inherits_from(nodes.get_core_op(node), Shape, Shape_i, scalar.Second):
            return False

        def get_dynamic_inputs(x: Variable) -> list[Variable]:
            is_static = self.is_leaf(x) or None not in getattr(x.type, "shape", ())
            return [] if is_static else self.get_inputs(x)

        root, ragged = self.resolve(node.inputs[0]), self._ragged
        for x in nodes.iterate_post_order(root, ragged.__contains__, get_dynamic_inputs):
            inputs = get_dynamic_inputs(x)
            ragged[x] = bool(inputs) and (
                any(ragged[i] for i in inputs)
                or bool(self.get_parents(*nodes.get_shape_determining_inputs(x.owner)))
            )
        return ragged[root]

    def get_parents(self, *variables: Variable) -> frozenset[Variable]:
        """The free variables, and any other unknowns, whose values these expressions use."""
        results, cache = [], self._parents
        for root in map(self.resolve, variables):
            for variable in nodes.iterate_post_order(
                root, cache.__contains__, self.get_value_inputs
            ):
                parent_sets = {cache[x] for x in self.get_value_inputs(variable)} - {NO_PARENTS}
                is_constant = isinstance(variable, Constant | SharedVariable) and not isinstance(
                    variable.type, RandomType
                )
                if (
                    self.is_leaf(variable)
                    and not is_constant
                    and variable not in self.empty_variables
                ):
                    parent_sets.add(frozenset([variable]))
                cache[variable] = (
                    parent_sets.pop() if len(parent_sets) == 1 else NO_PARENTS.union(*parent_sets)
                )
            results.append(cache[root])
        return results[0] if len(results) == 1 else NO_PARENTS.union(*results)

    def get_siblings(self, rv: Variable) -> list[Variable]:
        """The model's variables that are drawn by the same node, with the observed ones last."""
        outputs = rv.owner.outputs
        return [*filter(self.is_free, outputs), *(x for x in outputs if x in self.observed)]

    @cached_property
    def term_parents(self) -> dict[Variable, frozenset[Variable]]:
        """For each term, the other free variables that its density depends on."""
        inputs = {rv: nodes.get_value_inputs(rv.owner) for rv in (*self.free, *self.observed)}
        for rv in inputs:
            # The joint density of siblings is attributed to the last of them.
            if len(siblings := self.get_siblings(rv)) > 1 and rv is siblings[-1]:
                inputs[rv] = [*inputs[rv], *siblings[:-1]]
        inputs |= {potential: [potential] for potential in self.potentials}
        return {term: self.get_parents(*used) & self._free for term, used in inputs.items()}

    @cached_property
    def children(self) -> dict[Variable, list[Variable]]:
        """For each free variable, the other terms that depend on it."""
        children: dict[Variable, list[Variable]] = {rv: [] for rv in self.free}
        for term, parents in self.term_parents.items():
            for parent in parents:
                children[parent].append(term)
        return children

    @cached_property
    def _rank(self) -> dict[Variable, int]:
        indices = {term: index for index, term in enumerate(self.terms)}
        rank: dict[Variable, int] = {}
        for root in self.terms:
            for term in nodes.iterate_post_order(
                root,
                rank.__contains__,
                lambda x: sorted(self.term_parents[x], key=indices.__getitem__),
            ):
                rank[term] = len(rank)
        return rank

    def sort_topologically(self, terms: Iterable[Variable]) -> tuple[Variable, ...]:
        """Distinct terms with parents first, in an order that is the same in every run."""
        return tuple(sorted(set(terms), key=self._rank.__getitem__))

    def get_shape(self, variable: Variable) -> tuple[int, ...]:
        """The concrete shape of ``variable``, without the batch axis."""
        static = getattr(variable.type, "shape", ())
        if None not in static:
            return static
        root = self.resolve(variable)
        for x in nodes.iterate_post_order(root, self._shapes.__contains__, self._get_shape_inputs):
            self._shapes[x] = self._find_shape(x)
        return self._shapes[root]

    def get_size(self, *variables: Variable) -> int:
        """The total number of elements of ``variables``."""
        return sum(math.prod(self.get_shape(variable)) for variable in variables)

    def _get_shape_inputs(self, variable: Variable) -> list[Variable]:
        is_inferable = not self.is_leaf(variable) and nodes.inherits_from(
            variable.owner.op, Elemwise, DimShuffle
        )
        return self.get_inputs(variable) if is_inferable and None in variable.type.shape else []

    def _find_shape(self, variable: Variable) -> tuple[int, ...]:
        if None not in variable.type.shape:
            return variable.type.shape
        if shapes := [self._shapes[x] for x in self._get_shape_inputs(variable)]:
            op = variable.owner.op
            if nodes.inherits_from(op, Elemwise):
                return np.broadcast_shapes(*shapes)
            return tuple(1 if axis == "x" else shapes[0][axis] for axis in op.new_order)
        if (variable.owner is not None and self.is_leaf(variable)) or has_dims(variable):
            return self.get_declared_shape(variable)
        if variable.owner is None and self.get_parents(variable):
            raise UnsupportedGraphError(f"the shape of `{variable}` is not known")
        placeholders = self.make_placeholders(self.get_parents(variable))
        return np.shape(self.interpreter.evaluate_uncached(variable, placeholders)[0])

    def get_declared_shape(self, rv: Variable) -> tuple[int, ...]:
        """The shape of a random variable's draws, which observed data need not have."""
        if None not in rv.type.shape:
            return rv.type.shape
        op = rv.owner.op
        if nodes.inherits_from(op, RandomVariable):
            lengths: dict[str, int] = {}
            batch_shapes = []
            for parameter, core_dims in zip(op.dist_params(rv.owner), op.inputs_sig, strict=True):
                shape = self.get_shape(parameter)
                batch_shapes.append(shape[: len(shape) - len(core_dims)])
                lengths.update(zip(core_dims, shape[len(shape) - len(core_dims) :], strict=True))
            if set(op.output_sig) <= set(lengths):
                size = self.evaluate_constant(op.size_param(rv.owner))
                batch = np.broadcast_shapes(*batch_shapes) if size is None else map(int, size)
                return (*batch, *(lengths[axis] for axis in op.output_sig))
        with guard_graph_construction():
            (shape,) = constant_fold([pt.as_tensor(rv.shape)], raise_not_constant=False)
            if isinstance(shape, Variable):
                shape = shape.eval(mode="FAST_COMPILE")
        return tuple(map(int, shape))

    def make_placeholders(self, variables: Iterable[Variable]) -> dict[Variable, np.ndarray]:
        """Dummy values with the shape and dtype of ``variables``: 1 for floats, otherwise 0."""
        return {
            x: np.broadcast_to(np.array(x.dtype.startswith("f"), x.dtype), (1, *self.get_shape(x)))
            for x in variables
            if isinstance(x.type, TensorType)
        }

    def evaluate_constant(self, variable: Variable) -> Any:
        """The value of an expression without unknowns. It has no batch axis."""
        return self.interpreter.evaluate(variable, {})[0]

    def _get_scalar(self, variable: Variable) -> np.ndarray | None:
        """The value of an expression of data whose static shape has one element, or None."""
        is_single = nodes.is_array(variable) and set(getattr(variable.type, "shape", ())) <= {1}
        return (
            self.evaluate_constant(variable)
            if is_single and not self.get_parents(variable)
            else None
        )

    def _make_instruction(self, variable: Variable) -> Instruction:
        if self.is_leaf(variable):
            if self.get_parents(variable):
                return partial(_raise_missing_value, variable), ()
            if variable in self.empty_variables:
                value = np.zeros(self.get_shape(variable))
            elif isinstance(variable, Constant):
                value = variable.data
            else:
                value = self._shared.get(variable, variable.get_value(borrow=True))
            if not nodes.is_array(variable):
                return lambda: [value], ()
            return lambda: np.asarray(value, get_working_dtype(variable))[None], ()
        node = variable.owner
        if self._is_ragged_shape(node):
            return make_kernel(variable, self.get_inputs(variable)), self.get_inputs(variable)
        if nodes.inherits_from(node.op, Shape, Shape_i):
            lengths = np.array([self.get_shape(node.inputs[0])], dtype="int64")
            return (
                lambda: lengths if nodes.inherits_from(node.op, Shape) else lengths[:, node.op.i],
                (),
            )
        if nodes.inherits_from(nodes.get_core_op(node), scalar.Second):
            shape = self.get_shape(variable)
            return lambda x: np.broadcast_to(x, (len(x), *shape)), self.get_value_inputs(variable)
        if (stable := self._stabilizer.rewrite(variable)) is not None:
            return lambda x: x, [self.resolve(stable)]
        inputs = self.get_inputs(variable)
        kernel = make_kernel(variable, inputs)
        is_low_precision = nodes.is_array(variable) and variable.dtype in ("float16", "float32")
        if is_low_precision and not self.get_parents(variable):
            # Data are rounded as PyTensor rounds them, since a threshold may be applied next.
            return lambda *x: kernel(*x).astype(variable.dtype).astype(float), inputs
        return kernel, inputs


def _raise_missing_value(variable: Variable) -> None:
    raise UnsupportedGraphError(f"it uses `{variable}`, which is random but not a model variable")
