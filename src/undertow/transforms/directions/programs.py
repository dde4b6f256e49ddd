"""The wide forms of programs, and of the views that they take."""

from undertow.backends.locks import compiler_lock
from undertow.ir.nodes import Function, per_function
from undertow.ir.types import DType
from undertow.passes.widen import MOST_UNROLLED, Direction, widen, widened_parameters
from undertow.runtime.launch.program import Program
from undertow.runtime.memory.layout import Layout, strided

Kind = type[Direction]


def wide_layout(layout: Layout, count: int, strides: tuple[int, int], dtype: DType) -> Layout:
    """Adds an axis of directions. `strides` lead to the next element and the next direction."""
    steps = (*(stride * strides[0] for stride in layout.strides), strides[1])
    return strided(dtype, (*layout.shape, count), steps)


def wide_positions(
    program: Program, positions: tuple[int, ...], kind: Kind = Direction
) -> tuple[int, ...]:
    """Returns the arrays that must be wide if those at `positions` are."""
    found: tuple[int, ...] = _wide_positions(program.function, positions, kind)
    return found


@per_function
def _wide_positions(function: Function, positions: tuple[int, ...], kind: Kind) -> tuple[int, ...]:
    with compiler_lock:
        return widened_parameters(function, positions, kind)


def wide_program(
    program: Program, positions: tuple[int, ...], count: int, kind: Kind = Direction
) -> Program:
    """Returns the program that takes `count` directions at its `wide_positions`."""
    exact = count if count <= MOST_UNROLLED else None
    return _wide_program(program.function, program, positions, exact, kind)


@per_function
def _wide_program(
    function: Function, program: Program, positions: tuple[int, ...], count: int | None, kind: Kind
) -> Program:
    with compiler_lock:
        return program.variant(widen(function, positions, count, kind))
