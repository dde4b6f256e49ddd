"""Which elements of its arrays a launch can touch, as far as its arguments decide that.

A kernel that reads `history[i, t]` needs only that column saved for its derivative. The index of
every access is evaluated at launch, over arithmetic progressions: a loop counter is 0, 1, 2 and so
on, so `i * m + t` is t, t + m and so on. An index that is loaded, or may wrap, can be anything.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from undertow.analysis.nest import Nest, counters, extents
from undertow.ir.nodes import Const, Function, Op, Value
from undertow.ir.operations import ACCESSES
from undertow.ir.types import BOOL, DType

Box = tuple[range, ...]  # These are the indices along each axis.

# These are the least value, the greatest, and the step between values, which is 0 for one value.
_Progression = tuple[int, int, int]

_USUAL_TRIPS = 8  # This is assumed of a loop whose length the arguments do not give.
_UNKNOWN_TRIPS = 1 << 62


class Footprint:
    """The parts of its array parameters that a function reads, or else those that it writes.

    Among a launch's `args`, an array may be anything that has a `shape`.
    """

    def __init__(self, function: Function, written: bool) -> None:
        self._nest = nest = Nest(function.body)
        self._accesses: dict[int, list[Op]] = {}
        self._indices: dict[int, tuple[dict[int, slice], Evaluator]] = {}
        for position, param in enumerate(function.params):
            uses = [op for op in nest.uses[param] if param in (op.writes if written else op.reads)]
            if param.is_array and all(op.code in ACCESSES for op in uses):
                self._accesses[position] = uses
        moving = self._values_that_move()
        for position, uses in self._accesses.items():
            indices: list[Value] = []
            axes = {}
            for axis in range(len(function.params[position].shape)):
                along = dict.fromkeys(op.indices[axis] for op in uses)
                if not moving.isdisjoint(along):
                    axes[axis] = slice(len(indices), len(indices) + len(along))
                    indices += along
            if axes:
                self._indices[position] = axes, Evaluator(nest, indices)

    def _values_that_move(self) -> set[Value]:
        """Returns the integer parameters and what is computed from them, loop counters aside."""
        moving = {p for p in self._nest.root.params if not (p.is_array or p.dtype.is_float)}
        for op in _inner_first(self._nest.root.ops):
            for result in op.results:
                if not moving.isdisjoint(_operands(result)):
                    moving.add(result)
        return moving

    def is_partial(self, position: int) -> bool:
        """Whether `box` can be less than the whole array."""
        return position in self._indices or self._accesses.get(position) == []

    def box(self, position: int, args: Sequence[Any]) -> Box | None:
        """Returns indices that include all that the launch touches, or None for the whole array."""
        if position not in self._indices:
            is_untouched = self._accesses.get(position) == [] and args[position].shape
            return (range(0),) * len(args[position].shape) if is_untouched else None
        axes, evaluate = self._indices[position]
        found, is_whole = evaluate(args), True
        box = list(map(range, args[position].shape))
        for axis, indices in axes.items():
            touched = _within(functools.reduce(_join, found[indices]), len(box[axis]))
            if len(touched) < len(box[axis]):
                box[axis], is_whole = touched, False
        return None if is_whole else tuple(box)

    def count(self, position: int, args: Sequence[Any]) -> float:
        """Estimates how many times the launch touches the array. Only speed may depend on this."""
        if position not in self._accesses:
            return math.inf
        total = 0
        for op in self._accesses[position]:
            loops = self._nest.loops(op)
            counts = [n for loop in loops if loop.code != "while" for n in extents(loop)]
            trips = [max(0, high) for _, high, _ in Evaluator(self._nest, counts)(args)]
            trips += [_UNKNOWN_TRIPS for loop in loops if loop.code == "while"]
            total += math.prod(n if n < _UNKNOWN_TRIPS else _USUAL_TRIPS for n in trips)
        return total


def _inner_first(ops: Iterable[Op]) -> Iterable[Op]:
    """Yields operations in an order in which each comes after what its results depend on."""
    for op in ops:
        for block in op.blocks:
            yield from _inner_first(block.ops)
        yield op


def _operands(value: Value) -> Sequence[Value]:
    """Returns what `_rule` computes a result from, which is nothing if it cannot."""
    op = value.op
    if op is None or value.is_array or value.dtype.is_float:
        return ()
    if op.code == "if":
        return op.args[0], *(block.yields[op.results.index(value)] for block in op.blocks)
    operands = op.args[:2] if op.code == "index" else op.args
    is_known = op.code in _RULES and not any(arg.dtype.is_float for arg in operands)
    return operands if is_known else ()


class Evaluator:
    """Bounds some integer values, given the arguments of a launch."""

    def __init__(self, nest: Nest, wanted: Sequence[Value]) -> None:
        self._nest = nest
        self._initial: list[_Progression] = []  # There is one for each value, in its register.
        self._inputs: list[tuple[int, int, int | None]] = []  # (register, position, axis)
        self._steps: list[tuple[int, Callable[..., _Progression | None], list[int]]] = []
        registers: dict[Value, int] = {}
        pending = list(wanted)
        while pending:
            value = pending[-1]
            rule, operands = self._rule(value)
            if missing := [operand for operand in operands if operand not in registers]:
                pending += missing
            elif pending.pop() not in registers:
                registers[value] = len(self._initial)
                self._add(value, rule, [registers[operand] for operand in operands])
        self._outputs = [registers[value] for value in wanted]
        self._latest: tuple[list[int] | None, list[_Progression]] = None, []

    def _rule(self, value: Value) -> tuple[Any, Sequence[Value]]:
        loop = self._nest.owner.get(value)
        if loop and loop.code != "while" and value in counters(loop):
            return _counter, [extents(loop)[counters(loop).index(value)]]
        operands = _operands(value)
        return value.op and operands and _RULES[value.op.code], operands

    def _add(self, value: Value, rule: Any, operands: list[int]) -> None:
        register, op, params = len(self._initial), value.op, self._nest.root.params
        is_constant = isinstance(value, Const)
        self._initial.append(_only(int(value.value)) if is_constant else _any(value.dtype))  # type: ignore[attr-defined]
        if value in params:
            self._inputs.append((register, params.index(value), None))
        elif op and op.code == "dim" and op.args[0] in params:
            self._inputs.append((register, params.index(op.args[0]), op.attr))
        elif rule:
            self._steps.append((register, rule, operands))

    def __call__(self, args: Sequence[Any]) -> list[_Progression]:
        inputs = [
            int(args[k] if axis is None else args[k].shape[axis]) for _, k, axis in self._inputs
        ]
        latest_inputs, outputs = self._latest
        if inputs == latest_inputs:
            return outputs
        values = self._initial.copy()
        for (register, _, _), number in zip(self._inputs, inputs, strict=True):
            values[register] = number, number, 0
        for register, rule, operands in self._steps:
            found, (least, greatest, _) = rule(*[values[k] for k in operands]), values[register]
            if found and least <= found[0] and found[1] <= greatest:  # Otherwise it may wrap.
                values[register] = found
        outputs = [values[k] for k in self._outputs]
        self._latest = inputs, outputs
        return outputs


def _only(number: int) -> _Progression:
    return number, number, 0


def _between(low: int, high: int, step: int = 1) -> _Progression:
    return low, high, step if low < high else 0


def _any(dtype: DType) -> _Progression:
    count = 2 if dtype is BOOL else 1 << 8 * dtype.size
    low = -count // 2 if dtype.kind == "i" else 0
    return low, low + count - 1, 1


def _within(a: _Progression, extent: int) -> range:
    """Returns the values of `a` that are valid indices. Any other raises before it is used."""
    if not a[2] and 0 <= a[0] < extent:
        return range(a[0], a[0] + 1)
    low, high, step = a[0], min(a[1], extent - 1), a[2] or 1
    low = low if low >= 0 else low % step
    return range(low, high + 1, step if low + step <= high else 1) if low <= high else range(0)


def _join(a: _Progression, b: _Progression) -> _Progression:
    return min(a[0], b[0]), max(a[1], b[1]), math.gcd(a[2], b[2], a[0] - b[0])


def _counter(count: _Progression) -> _Progression:
    return _between(0, max(count[1] - 1, 0))


def _add(a: _Progression, b: _Progression) -> _Progression:
    return a[0] + b[0], a[1] + b[1], math.gcd(a[2], b[2])


def _negate(a: _Progression) -> _Progression:
    return -a[1], -a[0], a[2]


def _multiply(a: _Progression, b: _Progression) -> _Progression:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(corners), max(corners), math.gcd(a[0] * b[2], a[2] * b[0], a[2] * b[2])


def _floor_divide(a: _Progression, b: _Progression) -> _Progression | None:
    if b[0] <= 0 <= b[1]:
        return None
    corners = a[0] // b[0], a[0] // b[1], a[1] // b[0], a[1] // b[1]
    keeps_step = not (b[2] or a[2] % b[0])
    return _between(min(corners), max(corners), abs(a[2] // b[0]) if keeps_step else 1)


def _modulo(a: _Progression, b: _Progression) -> _Progression | None:
    if b[2] or not b[0]:
        return _between(0, b[1] - 1) if b[0] > 0 else None
    if a[0] // b[0] == a[1] // b[0]:
        return a[0] % b[0], a[1] % b[0], a[2]
    step = math.gcd(a[2], b[0])
    first = a[0] % step
    return _between(first, first + b[0] - step, step) if b[0] > 0 else None


def _wrap_index(a: _Progression, extent: _Progression) -> _Progression:
    if a[0] >= 0:
        return a
    return _add(a, extent) if a[1] < 0 else _join(a, _add(a, extent))


def _select(condition: _Progression, a: _Progression, b: _Progression) -> _Progression:
    return _join(a, b) if condition[2] else a if condition[0] else b


def _extreme(pick: Callable[[int, int], int]) -> Callable[..., _Progression]:
    return lambda a, b: _between(pick(a[0], b[0]), pick(a[1], b[1]), _join(a, b)[2])


def _shift(scale: Callable[..., _Progression | None]) -> Callable[..., _Progression | None]:
    return lambda a, by: scale(a, _only(1 << by[0])) if not by[2] and 0 <= by[0] < 64 else None


def _exact(f: Callable[..., int]) -> Callable[..., _Progression | None]:
    """Returns a rule that knows the result only if every operand has a single value."""
    return lambda *xs: None if any(x[2] for x in xs) else _only(int(f(*(x[0] for x in xs))))


_RULES: dict[str, Callable[..., _Progression | None]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _negate(b)),
    "sub_saturated": lambda a, b: _add(a, _negate(b)),
    "neg": _negate,
    "mul": _multiply,
    "floordiv": _floor_divide,
    "mod": _modulo,
    "shl": _shift(_multiply),
    "shr": _shift(_floor_divide),
    "min": _extreme(min),
    "max": _extreme(max),
    "cast": lambda a: a,
    "index": _wrap_index,
    "select": _select,
    "if": _select,
    "abs": _exact(abs),
    "and": _exact(operator.and_),
    "or": _exact(operator.or_),
    "xor": _exact(operator.xor),
    "lt": _exact(operator.lt),
    "le": _exact(operator.le),
    "eq": _exact(operator.eq),
    "ne": _exact(operator.ne),
}
