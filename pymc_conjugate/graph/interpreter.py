"""An interpreter that runs batched kernels in topological order, with constant folding."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.errors import UnsupportedGraphError
from pymc_conjugate.graph.guards import describe_error
from pymc_conjugate.graph.kernels import Kernel
from pymc_conjugate.graph.nodes import iterate_post_order
from pymc_conjugate.threads import run_serially

type Instruction = tuple[Kernel, Sequence[Variable]]
"""A kernel, and the variables whose values are its arguments."""
type Program = list[tuple[Variable, Kernel, Sequence[Variable]]]
"""Each variable to compute with its instruction, in topological order."""


class Interpreter:
    """Evaluates the expressions of one model. Every value has a leading batch axis.

    Parameters
    ----------
    resolve : callable
        Maps a variable to the equivalent one that is evaluated.
    get_parents : callable
        Maps a variable to the unknowns that it depends on. Without any, it is a constant.
    make_instruction : callable
        Maps a resolved variable to its `Instruction`. It is called once per variable.
    """

    def __init__(
        self,
        resolve: Callable[[Variable], Variable],
        get_parents: Callable[[Variable], Collection[Variable]],
        make_instruction: Callable[[Variable], Instruction],
    ) -> None:
        self._resolve, self._get_parents = resolve, get_parents
        self._make_instruction = make_instruction
        self._instructions: dict[Variable, Instruction] = {}
        self._programs: dict[Variable, Program] = {}
        self._constants: dict[Variable, Any] = {}

    def evaluate(self, variable: Variable, cache: dict[Variable, Any]) -> Any:
        """The value of ``variable``. ``cache`` holds known values, and receives computed ones."""
        constants = self._constants
        try:
            root = self._resolve(variable)
            if root not in cache and root not in constants:
                with np.errstate(all="ignore"):
                    for x, kernel, inputs in self._get_program(root):
                        if x not in cache:
                            cache[x] = kernel(
                                *[cache[i] if i in cache else constants[i] for i in inputs]
                            )
        except (ValueError, IndexError) as error:  # The model has incompatible shapes.
            raise UnsupportedGraphError(describe_error(error)) from error
        return cache[root] if root in cache else constants[root]

    def evaluate_uncached(self, variable: Variable, cache: Mapping[Variable, Any]) -> Any:
        """As `evaluate`, but each intermediate value is released after its last use."""
        root = self._resolve(variable)
        values: dict[Variable, Any] = {}
        program: dict[Variable, Instruction] = {}

        def is_done(x: Variable) -> bool:
            for store in cache, self._constants:
                if x in store:
                    values[x] = store[x]
                    return True
            return x in program

        for x in iterate_post_order(root, is_done, self.get_arguments):
            program[x] = self.get_instruction(x)
        use_counts = Counter(i for _, inputs in program.values() for i in inputs)
        with np.errstate(all="ignore"):
            for x, (kernel, inputs) in program.items():
                values[x] = kernel(*[values[i] for i in inputs])
                use_counts.subtract(inputs)
                for i in inputs:
                    if not use_counts[i]:
                        values.pop(i, None)
        return values[root]

    def get_instruction(self, variable: Variable) -> Instruction:
        """The instruction of a resolved ``variable``, after any stabilising rewrite."""
        if variable not in self._instructions:
            with run_serially():
                if variable not in self._instructions:
                    self._instructions[variable] = self._make_instruction(variable)
        return self._instructions[variable]

    def get_arguments(self, variable: Variable) -> Sequence[Variable]:
        """The variables from whose values a resolved ``variable`` is computed."""
        return self.get_instruction(variable)[1]

    def list_variables(self, variable: Variable) -> list[Variable]:
        """The variables that are computed for ``variable`` at every point, with the unknowns."""
        with np.errstate(all="ignore"):
            return [x for x, _, _ in self._get_program(self._resolve(variable))]

    def _get_program(self, root: Variable) -> Program:
        """The instructions from the unknowns to ``root``. The first call folds constants."""
        if root not in self._programs:
            constants = self._constants
            program: dict[Variable, Instruction] = {}
            for x in iterate_post_order(
                root, lambda x: x in constants or x in program, self.get_arguments
            ):
                kernel, inputs = instruction = self.get_instruction(x)
                if self._get_parents(x):
                    program[x] = instruction
                else:
                    constants[x] = kernel(*[constants[i] for i in inputs])
            self._programs[root] = [(x, *instruction) for x, instruction in program.items()]
        return self._programs[root]
