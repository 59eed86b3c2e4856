"""A straight-line program of scalar instructions, recorded by operator overloading.

Griewank, A. and Walther, A. (2008). Evaluating Derivatives, 2nd edition, chapter 6.
"""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

MAX_INSTRUCTIONS = 50_000
"""Numba does not cache a function that has a constant array of over a million bytes."""


class TracingError(Exception):
    """The graph has no tape: it is too large, or has a dynamic shape or an unsupported op."""


class Opcode(IntEnum):
    """The operations of `run_tape`."""

    MULTIPLY_ADD = auto()
    DIVIDE = auto()
    SELECT = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    ABS = auto()
    FLOOR = auto()
    SQRT = auto()
    POWER = auto()
    EXP = auto()
    LOG = auto()
    LOG1P = auto()
    GAMMALN = auto()
    DIGAMMA = auto()
    SIN = auto()
    COS = auto()
    ARCTAN2 = auto()


class Program(NamedTuple):
    """The arguments of `run_tape`.

    The registers hold the inputs, then ``constants``, then the result of each instruction. An
    instruction is an opcode and three register indices.
    """

    instructions: np.ndarray
    constants: np.ndarray
    output_registers: np.ndarray


class Tape:
    """The distinct instructions so far. A repeated instruction reuses the earlier result."""

    def __init__(self) -> None:
        self.inputs: list[Register] = []
        self._results: dict[tuple[Opcode, Scalar, Scalar, Scalar], Register] = {}

    def add_input(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return an object array of new input registers."""
        registers = np.empty(shape, dtype=object)
        if len(self.inputs) + registers.size > MAX_INSTRUCTIONS:
            raise TracingError(f"an input has shape {shape}")
        for index in np.ndindex(shape):
            registers[index] = register = Register(self, None, ())
            self.inputs.append(register)
        return registers

    def record(self, opcode: Opcode, a: Scalar, b: Scalar = 0.0, c: Scalar = 0.0) -> Register:
        """Return the register that holds the result of an instruction."""
        key = opcode, a, b, c
        if (register := self._results.get(key)) is None:
            if len(self._results) >= MAX_INSTRUCTIONS:
                raise TracingError(f"the tape has over {MAX_INSTRUCTIONS:,} instructions")
            register = self._results[key] = Register(self, opcode, (a, b, c))
        return register

    def build_program(self, outputs: Sequence[Scalar]) -> Program:
        """Allocate registers to the instructions on which ``outputs`` depend."""
        live, results = dict.fromkeys(outputs), []
        for register in reversed(self._results.values()):
            if register in live:
                live.update(dict.fromkeys(register.operands))
                results.append(register)
        results.reverse()
        constants = [x for x in live if not isinstance(x, Register)]
        index = {x: i for i, x in enumerate([*self.inputs, *constants, *results])}
        rows = [(x.opcode, *map(index.__getitem__, x.operands)) for x in results]
        return Program(
            np.array(rows, dtype=np.uint32).reshape(-1, 4),
            np.array(constants, dtype=float),
            np.array([index[x] for x in outputs], dtype=np.uint32),
        )


class Register:
    """A scalar that is known only at run time. NumPy's object arrays apply its operators."""

    __slots__ = ("opcode", "operands", "tape")

    def __init__(self, tape: Tape, opcode: Opcode | None, operands: tuple[Scalar, ...]) -> None:
        self.tape, self.opcode, self.operands = tape, opcode, operands

    def __mul__(self, other: Scalar) -> Scalar:
        if isinstance(other, np.ndarray):
            return NotImplemented
        if not isinstance(other, Register) and other in (0, 1):
            # As in PyTensor's own rewrites, a constant zero absorbs NaN.
            return self if other else 0.0
        return self.tape.record(Opcode.MULTIPLY_ADD, self, other)

    def __add__(self, other: Scalar) -> Scalar:
        if isinstance(other, np.ndarray):
            return NotImplemented
        if other == 0:
            return self
        for term, addend in (other, self), (self, other):
            if isinstance(term, Register) and term._is_product():
                a, b, _ = term.operands
                return self.tape.record(Opcode.MULTIPLY_ADD, a, b, addend)
        return self.tape.record(Opcode.MULTIPLY_ADD, self, 1.0, other)

    __rmul__, __radd__ = __mul__, __add__

    def _is_product(self) -> bool:
        return self.opcode is Opcode.MULTIPLY_ADD and self.operands[2] == 0

    def __neg__(self) -> Scalar:
        return self * -1.0

    def __sub__(self, other: Scalar) -> Scalar:
        return 0.0 if other is self else self + -other

    def __rsub__(self, other: float) -> Scalar:
        return -self + other

    def __truediv__(self, other: Scalar) -> Scalar:
        return self if other == 1 else self.tape.record(Opcode.DIVIDE, self, other)

    def __rtruediv__(self, other: float) -> Scalar:
        return 0.0 if other == 0 else self.tape.record(Opcode.DIVIDE, other, self)


type Scalar = Register | float
