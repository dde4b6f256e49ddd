"""Runs IR as it stands. Each operation becomes a closure over the positions of its registers."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from undertow.backends.external import call_from_python
from undertow.ir.nodes import Block, Const, Function, Op, Value
from undertow.ir.operations import SWAPS
from undertow.ir.scalar import SCALAR
from undertow.ir.types import DType

Registers = list[Any]
Step = Callable[[Registers], None]
Read = Callable[[Registers], tuple[Any, ...]]

# On NumPy scalars these equal the reference ufuncs, and take a tenth of the time.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": operator.abs,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}


class Memory:
    """An array value. A tape replaces its `data` as it grows."""

    __slots__ = ("data",)

    def __init__(self, data: NDArray[Any]) -> None:
        self.data = data


def evaluator(code: str, attr: Any = None) -> Callable[..., Any]:
    """Returns an elementwise operation as a function of its operands alone."""
    if code in SWAPS:
        return lambda old, new, expected=None: new if expected in (None, old) else old
    reference = SCALAR[code].reference
    if isinstance(attr, DType):
        return lambda x: reference(x, attr)
    return _OPERATORS.get(code, reference)


def _undefined(shape: Sequence[int], dtype: DType) -> NDArray[Any]:
    """Returns memory that nothing should read, filled with values that make a read noticeable."""
    return np.full(shape, np.nan if dtype.is_float else 113, dtype.numpy)


def _grid(extents: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Yields every index in row-major order. Unlike `itertools.product`, it stores no axis."""
    if not extents:
        yield ()
    elif extents[-1] > 0:
        for outer in _grid(extents[:-1]):
            for last in range(extents[-1]):
                yield (*outer, np.int64(last))


class Interpreter:
    """A function, translated once and run any number of times, from any thread.

    Every value has a register of its own. That includes the values of callees, since nothing
    recurses. An operation that is not elementwise is translated by the method `visit_<code>`.
    """

    def __init__(self, function: Function) -> None:
        self._initial: Registers = []
        self._positions: dict[object, int] = {}
        self._callees: dict[Function, Callable[[Registers, Sequence[Any]], tuple[Any, ...]]] = {}
        self._body = self.block(function.body)

    def run(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the results, given a NumPy scalar or a `Memory` for each parameter."""
        return self._body(self._initial.copy(), args)

    def position(self, key: object) -> int:
        if key not in self._positions:
            self._positions[key] = len(self._initial)
            self._initial.append(
                key.dtype.numpy.type(key.value) if isinstance(key, Const) else None
            )
        return self._positions[key]

    def reader(self, values: Sequence[Value]) -> Read:
        positions = [self.position(value) for value in values]
        if len(positions) > 1:
            return operator.itemgetter(*positions)
        if not positions:
            return lambda registers: ()
        (only,) = positions
        return lambda registers: (registers[only],)

    def block(self, block: Block) -> Callable[[Registers, Sequence[Any]], tuple[Any, ...]]:
        params = [self.position(param) for param in block.params]
        steps = [self.translate(op) for op in block.ops]
        yields = self.reader(block.yields)

        def run(registers: Registers, args: Sequence[Any]) -> tuple[Any, ...]:
            for position, arg in zip(params, args, strict=True):
                registers[position] = arg
            for step in steps:
                step(registers)
            return yields(registers)

        return run

    def translate(self, op: Op) -> Step:
        if op.code in SCALAR:
            return self.elementwise(op)
        step: Step = getattr(self, f"visit_{op.code}")(op)
        return step

    def pure(self, op: Op, function: Callable[..., Any]) -> Step:
        """Returns a step that sets the one result of `op` to `function` of its arguments."""
        result, read = self.position(op.result), self.reader(op.args)

        def step(registers: Registers) -> None:
            registers[result] = function(*read(registers))

        return step

    def effect(self, op: Op, function: Callable[..., Sequence[Any] | None]) -> Step:
        """Returns a step that sets the results of `op` to `function(registers, *arguments)`."""
        results, read = [self.position(result) for result in op.results], self.reader(op.args)

        def step(registers: Registers) -> None:
            values = function(registers, *read(registers))
            for position, value in zip(results, values or (), strict=False):
                registers[position] = value

        return step

    def elementwise(self, op: Op) -> Step:
        return self.pure(op, evaluator(op.code, op.attr))

    def visit_dim(self, op: Op) -> Step:
        return self.pure(op, lambda array: np.int64(array.data.shape[op.attr]))

    def visit_index(self, op: Op) -> Step:
        failure = op.attr.failure

        def wrap(index: Any, extent: Any, *shape: Any) -> Any:
            if 0 <= index < extent:
                return index
            if failure and not -extent <= index < 0:
                raise failure.at(op.loc, [int(n) for n in (index, extent, *shape)])
            return index + extent if index < 0 else index

        return self.pure(op, wrap)

    def visit_alloc(self, op: Op) -> Step:
        dtype = op.result.dtype
        if op.attr:
            return self.pure(op, lambda *shape: Memory(np.zeros(shape, dtype.numpy)))
        return self.pure(op, lambda *shape: Memory(_undefined(shape, dtype)))

    def visit_clone(self, op: Op) -> Step:
        return self.pure(op, lambda array: Memory(array.data.copy()))

    def visit_load(self, op: Op) -> Step:
        return self.pure(op, lambda array, *index: array.data[index])

    def visit_store(self, op: Op) -> Step:
        def store(registers: Registers, array: Memory, value: Any, *index: Any) -> None:
            array.data[index] = value

        return self.effect(op, store)

    def visit_accumulate(self, op: Op) -> Step:
        combine, count = evaluator(op.attr), len(op.operands)

        def accumulate(registers: Registers, array: Memory, *args: Any) -> list[Any]:
            old = array.data[index := args[count:]]
            array.data[index] = combine(old, *args[:count])
            return [old]

        return self.effect(op, accumulate)

    def visit_tape(self, op: Op) -> Step:
        return self.pure(op, lambda: Memory(_undefined((0,), op.result.dtype)))

    def visit_reserve(self, op: Op) -> Step:
        def reserve(registers: Registers, tape: Memory, length: Any) -> None:
            """Doubles the buffer as needed. The length, which numbers rows, grows only as asked."""
            buffer: Any = tape.data if tape.data.base is None else tape.data.base
            if length > len(buffer):
                buffer = np.concatenate([buffer, _undefined((length,), op.args[0].dtype)])
            tape.data = buffer[: max(length, len(tape.data))]

        return self.effect(op, reserve)

    def visit_length(self, op: Op) -> Step:
        return self.pure(op, lambda tape: np.int64(len(tape.data)))

    def visit_if(self, op: Op) -> Step:
        then, otherwise = (self.block(block) for block in op.blocks)
        return self.effect(
            op, lambda registers, taken: (then if taken else otherwise)(registers, ())
        )

    def visit_for(self, op: Op) -> Step:
        body = self.block(op.body)

        def loop(registers: Registers, count: Any, *carried: Any) -> Sequence[Any]:
            for k in reversed(range(count)) if op.attr.reverse else range(count):
                carried = body(registers, (np.int64(k), *carried))
            return carried

        return self.effect(op, loop)

    def visit_while(self, op: Op) -> Step:
        body = self.block(op.body)

        def loop(registers: Registers, *state: Any) -> Sequence[Any]:
            count = np.int64(0)
            while state[0]:
                state = body(registers, (count, *state[1:]))
                count += 1
            return (count, *state[1:])

        return self.effect(op, loop)

    def visit_parallel(self, op: Op) -> Step:
        body = self.block(op.body)

        def loop(registers: Registers, *extents: Any) -> None:
            for index in self.iterations(registers, extents):
                body(registers, index)

        return self.effect(op, loop)

    def iterations(self, registers: Registers, extents: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        return _grid(extents)

    def visit_check(self, op: Op) -> Step:
        def check(registers: Registers, ok: Any, *values: Any) -> None:
            if not ok:
                raise op.attr.at(op.loc, [value.item() for value in values])

        return self.effect(op, check)

    def visit_print(self, op: Op) -> Step:
        return self.effect(op, lambda registers, *values: print(op.attr.format(*values)))

    def visit_external(self, op: Op) -> Step:
        def call(registers: Registers, *args: Any) -> list[Any]:
            return call_from_python(op, [x.data if isinstance(x, Memory) else x for x in args])

        return self.effect(op, call)

    def visit_call(self, op: Op) -> Step:
        return self.call(op, op.attr.function)

    def call(self, op: Op, function: Function) -> Step:
        if function not in self._callees:
            self._callees[function] = self.block(function.body)
        body = self._callees[function]
        return self.effect(op, lambda registers, *args: body(registers, args))
