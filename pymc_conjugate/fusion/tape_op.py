"""The op that runs a `Program`. This module imports numba, which is slow, so import it lazily."""

import math
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from numba import float64, int64, typeof, types, void
from numba.extending import intrinsic
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pymc_conjugate.fusion import tape
from pymc_conjugate.fusion.tape import Opcode, Program

MAX_UNROLLED_SIZE = 2000
"""A program with more inputs, instructions and outputs is interpreted, which compiles faster."""

_SOURCE_HASH = sha256(Path(__file__).read_bytes() + Path(tape.__file__).read_bytes()).hexdigest()


@numba_njit(fastmath=False, error_model="numpy")
def _compute_digamma(x: float) -> float:
    """Apply the recurrence and the series of Abramowitz and Stegun (1964), 6.3.5 and 6.3.18."""
    if not x > 0.0:
        return math.nan
    numerator, denominator = 0.0, 1.0
    while x < 12.0:
        numerator, denominator = numerator * x + denominator, denominator * x
        x += 1.0
    total = -numerator / denominator
    s = 1.0 / (x * x)
    tail = 1 / 240 - s * (1 / 132 - s * 691 / 32760)
    return total + math.log(x) - 0.5 / x - s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s * tail)))


@numba_njit(fastmath={"nsz"}, error_model="numpy", forceinline=True)
def _evaluate_instruction(opcode: int, a: float, b: float, c: float) -> float:
    if opcode == Opcode.MULTIPLY_ADD.value:
        return a * b + c
    if opcode == Opcode.DIVIDE.value:
        return a / b
    if opcode == Opcode.SELECT.value:
        return b if a != 0.0 else c
    if opcode == Opcode.LESS.value:
        return 1.0 if a < b else 0.0
    if opcode == Opcode.LESS_EQUAL.value:
        return 1.0 if a <= b else 0.0
    if opcode == Opcode.EQUAL.value:
        return 1.0 if a == b else 0.0
    if opcode == Opcode.ABS.value:
        return math.fabs(a)
    if opcode == Opcode.FLOOR.value:
        return np.floor(a)
    if opcode == Opcode.SQRT.value:
        return math.sqrt(a)
    if opcode == Opcode.POWER.value:
        return math.pow(a, b)
    if opcode == Opcode.EXP.value:
        return math.exp(a)
    if opcode == Opcode.LOG.value:
        return math.log(a)
    if opcode == Opcode.LOG1P.value:
        return math.log1p(a)
    if opcode == Opcode.GAMMALN.value:
        return math.lgamma(a)
    if opcode == Opcode.DIGAMMA.value:
        return _compute_digamma(a)
    if opcode == Opcode.SIN.value:
        return math.sin(a)
    if opcode == Opcode.COS.value:
        return math.cos(a)
    return math.atan2(a, b)


@numba_njit(fastmath=False, error_model="numpy", final_function=True)
def run_tape(
    instructions: np.ndarray, constants: np.ndarray, registers: np.ndarray, input_count: int
) -> None:
    """Fill the ``registers`` after the first ``input_count``, as `Program` describes."""
    for i in range(len(constants)):
        registers[input_count + i] = constants[i]
    start = input_count + len(constants)
    for i in range(len(instructions)):
        a, b = registers[instructions[i, 1]], registers[instructions[i, 2]]
        c = registers[instructions[i, 3]]
        registers[start + i] = _evaluate_instruction(np.int64(instructions[i, 0]), a, b, c)


@intrinsic(prefer_literal=True)
def _allocate_on_stack(typing_context: Any, size: Any) -> Any:
    """Return a pointer to ``size`` floats, where ``size`` is a literal."""

    def emit_allocation(context: Any, builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            return builder.alloca(context.get_data_type(float64), size.literal_value)

    return types.CPointer(float64)(size), emit_allocation


def _unroll_program(program: Program, input_count: int) -> Any:
    """Return a numba function that overwrites the inputs at a pointer with the outputs.

    It emits one call for each instruction, which LLVM inlines and reduces to that opcode's branch.
    Numba would take seconds to compile the same calls from Python source.
    """
    step_signature = float64(int64, float64, float64, float64)

    def emit_calls(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def get_pointer(index: int) -> Any:
            return builder.gep(arguments[0], [context.get_constant(int64, index)])

        _evaluate_instruction.compile(step_signature)
        evaluate = context.get_function(typeof(_evaluate_instruction), step_signature)
        values = [builder.load(get_pointer(i)) for i in range(input_count)]
        values += [context.get_constant(float64, x) for x in program.constants.tolist()]
        for opcode, *indices in program.instructions.tolist():
            operands = [context.get_constant(int64, opcode), *(values[i] for i in indices)]
            values.append(evaluate(builder, operands))
        for i, register in enumerate(program.output_registers):
            builder.store(values[register], get_pointer(i))

    return intrinsic(lambda typing_context, registers: (void(registers), emit_calls))


class TapeOp(Op):
    """Runs a program on float64 values. Its inputs are the `Program` fields, then the values.

    A value of shape ``()`` has a scalar type, for which numba allocates no array.
    """

    __props__ = ("input_shapes", "output_shapes")

    def __init__(
        self, input_shapes: Sequence[tuple[int, ...]], output_shapes: Sequence[tuple[int, ...]]
    ) -> None:
        self.input_shapes, self.output_shapes = tuple(input_shapes), tuple(output_shapes)

    def __str__(self) -> str:
        return "Tape"

    def make_node(self, *inputs: Any) -> Apply:
        outputs = [
            pt.tensor(dtype="float64", shape=shape) if shape else ps.float64()
            for shape in self.output_shapes
        ]
        return Apply(self, list(inputs), outputs)

    def perform(self, node: Apply, inputs: Any, output_storage: Any) -> None:
        instructions, constants, output_registers, *arrays = inputs
        registers = np.concatenate([*map(np.ravel, arrays), constants, instructions[:, 0]])
        run_tape(instructions, constants, registers, sum(map(np.size, arrays)))
        stops = np.cumsum([math.prod(shape) for shape in self.output_shapes])
        results = np.split(registers[output_registers], stops[:-1])
        for storage, x, shape in zip(output_storage, results, self.output_shapes, strict=True):
            storage[0] = x.reshape(shape)[()]


def _format_loop(name: str, shape: tuple[int, ...], statement: str) -> list[str]:
    """Return source lines that run ``statement`` for each ``{element}`` of the value ``name``."""
    lines = [f"{'    ' * axis}for i{axis} in range({n}):" for axis, n in enumerate(shape)]
    element = f"{name}[{', '.join(f'i{axis}' for axis in range(len(shape)))}]" if shape else name
    return [*lines, f"{'    ' * len(shape)}{statement.format(element=element)}; position += 1"]


@register_funcify_and_cache_key(TapeOp)
def _funcify_tape(op: TapeOp, node: Apply, **_: Any) -> tuple[Any, str]:
    program = Program(*(x.data for x in node.inputs[:3]))
    inputs = [f"x{i}" for i in range(len(op.input_shapes))]
    outputs = [f"y{i}" for i in range(len(op.output_shapes))]
    input_count, key = sum(map(math.prod, op.input_shapes)), sha256(_SOURCE_HASH.encode())
    if input_count + len(program.instructions) + len(program.output_registers) <= MAX_UNROLLED_SIZE:
        run, call, index = _unroll_program(program, input_count), "run(registers)", "position"
        allocation = f"allocate_on_stack({max(input_count, len(program.output_registers))})"
        key.update(repr([x.tolist() for x in program]).encode())
    else:
        run, call = run_tape, "run(instructions, constants, registers, position)"
        index = "output_registers[position]"
        allocation = f"np.empty({input_count} + len(constants) + len(instructions))"
    lines = [f"registers = {allocation}", "position = 0"]
    for name, shape in zip(inputs, op.input_shapes, strict=True):
        lines += _format_loop(name, shape, "registers[position] = {element}")
    lines += [call, "position = 0"]
    for name, shape in zip(outputs, op.output_shapes, strict=True):
        lines += [f"{name} = np.empty({shape})"] if shape else []
        lines += _format_loop(name, shape, f"{{element}} = registers[{index}]")
    header = f"def run_program(instructions, constants, output_registers, {', '.join(inputs)}):"
    source = "\n    ".join([header, *lines, f"return {', '.join(outputs)}"])
    key.update(source.encode())
    namespace = {"np": np, "run": run, "allocate_on_stack": _allocate_on_stack}
    function = compile_numba_function_src(source, "run_program", namespace)
    return numba_njit(function), key.hexdigest()
