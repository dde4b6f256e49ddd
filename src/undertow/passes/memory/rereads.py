"""Copies the elements that inner loops read many times and that are overwritten later.

    for t in range(steps):                  for t in range(steps):
        for j in range(n):                      for k in range(n): old[k] = h[k]
            for k in range(n):      ->          for j in range(n):
                new[j] += u[j, k] * h[k]            for k in range(n):
        h[:] = new                                      new[j] += u[j, k] * old[k]
                                                h[:] = new

Reverse mode then saves each element once for each time that it changes, and not at every load.

A single element is loaded ahead of a loop if arithmetic can then follow it out. The derivative of
that arithmetic leaves the loop too, just as if the user had written it there.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from undertow.analysis.dependence import Dependence
from undertow.analysis.nest import Nest, counters, extents
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges
from undertow.ir.attributes import Bounds
from undertow.ir.builder import Values
from undertow.ir.nodes import TRUE, Function, Op, Value, const
from undertow.ir.operations import LOOPS
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR
from undertow.ir.verify import compiler_pass

_MOST_LOADS = 16


class _Side(NamedTuple):
    """The indices of a box along one axis."""

    start: Polynomial
    period: Value | None  # A negative index has this added, as it had in the load.
    length: Value | None = None  # With None, there is one index.


class _Box(NamedTuple):
    """The elements of an array that are copied ahead of a loop."""

    array: Value
    sides: tuple[_Side, ...]


_Copy = tuple[Op, _Box, list[Value]]  # It has the loop, the box, and a load's counters in that.


@compiler_pass
def copy_reread_elements(function: Function, active: set[Value]) -> Function:
    dependence, copies = Dependence(function.body), dict[Op, _Copy]()
    nest = dependence.nest
    for array, uses in nest.uses.items():
        if array.dtype.is_float and array.shape and any(array in op.writes for op in uses):
            for load in [op for op in uses if op.code == "load"]:
                if (found := _find_box(dependence, load)) and dependence.is_overwritten(
                    load, array
                ):
                    copies[load] = found
    for loop in [op for op in nest.order if op.code in LOOPS]:
        for load in _invariant_loads(nest, loop, active):
            sides = tuple(_side(dependence.ranges, i, loop) for i in load.indices)
            if _is_fixed(nest, sides, loop):
                copies.setdefault(load, (loop, _Box(load.args[0], sides), []))
    copies = {load: copy for load, copy in copies.items() if not _may_race(nest, load, copy[0])}
    return _Copier(copies).function(function) if copies else function


def _side(ranges: Ranges, index: Value, loop: Op) -> _Side:
    op = index.op
    if op and op.code == "index" and not ranges.nest.is_defined_in(op.args[1], loop):
        return _Side(ranges[op.args[0]], op.args[1])
    return _Side(ranges[index], None)


def _is_fixed(nest: Nest, sides: Sequence[_Side], loop: Op) -> bool:
    return not any(nest.is_defined_in(v, loop) for side in sides for v in side.start.atoms())


def _may_race(nest: Nest, load: Op, loop: Op) -> bool:
    """Whether a branch may keep the load away from elements that other threads write."""
    array = load.args[0]
    shared = [op for op in nest.loops(loop, array) if op.code == "parallel"]
    is_written = any(array in op.writes for each in shared for op in nest.uses_in(array, each))
    return is_written and not nest.is_unconditional(load, loop)


def _invariant_loads(nest: Nest, loop: Op, active: set[Value]) -> Iterator[Op]:
    """Yields the loads of an inner loop that feed active arithmetic which is invariant too."""
    sources: dict[Value, list[Op]] = {}
    for op in loop.body.ops if nest.loops(loop) else ():
        if not all(v in sources or not nest.is_defined_in(v, loop) for v in op.args):
            continue
        if op.code in SCALAR or op.code == "index":
            loads = [load for v in op.args for load in sources.get(v, ())]
            sources[op.result] = loads[:_MOST_LOADS]
            if op.result in active and op.code not in ("cast", "neg"):
                yield from sources[op.result]
        elif op.code == "load" and not any(use.writes for use in nest.uses_in(op.args[0], loop)):
            if op.indices and not (op.args[0].op and op.args[0].op.code == "tape"):
                sources[op.result] = [op]


def _find_box(dependence: Dependence, load: Op) -> _Copy | None:
    """Returns the outermost loop that reads a box many times over, and the counters in that box."""
    nest, array = dependence.nest, load.args[0]
    loops = nest.loops(load, array)
    for n, loop in enumerate(loops[:-1]):
        if any(array in op.writes for op in nest.uses_in(array, loop)):
            continue
        counts = {
            counter: count
            for inner in loops[n:]
            if inner.code != "while"
            for counter, count in zip(counters(inner), extents(inner), strict=True)
            if not nest.is_defined_in(count, loop)
        }
        sides, used = [], list[Value]()
        for i in load.indices:
            side = _side(dependence.ranges, i, loop)
            if k := next((k for k in side.start.atoms() if k in counts and k not in used), None):
                side = side._replace(start=side.start - Polynomial.of(k), length=counts[k])
                used.append(k)
            sides.append(side)
        is_reread = 0 < len(used) < sum(len(counters(inner)) for inner in loops[n:])
        if is_reread and _is_fixed(nest, sides, loop):
            return loop, _Box(array, tuple(sides)), used
    return None


class _Copier(Rewriter):
    def __init__(self, loads: dict[Op, _Copy]) -> None:
        super().__init__()
        self.loads = loads
        self.boxes: dict[Op, dict[_Box, None]] = defaultdict(dict)
        for loop, box, _ in loads.values():
            self.boxes[loop][box] = None
        self.copies: dict[tuple[Op, _Box], Value] = {}

    def visit(self, op: Op) -> Values:
        for box in self.boxes.get(op, ()):
            self.copies[op, box] = self.copy_box(box)
        if op not in self.loads:
            return self.copy(op)
        loop, box, index = self.loads[op]
        copy = self.copies[loop, box]
        return (self.b.load(copy, self.all(index)) if index else copy,)

    def copy_box(self, box: _Box) -> Value:
        """Returns an array with an axis for each length of the box, or else a number."""
        b, lengths = self.b, [self[side.length] for side in box.sides if side.length]
        if not lengths:
            return self.element(box, [])
        copy = b.alloc(box.array.dtype, [b("max", n, 0) for n in lengths], zeroed=False)

        def copy_from(position: list[Value]) -> None:
            if len(position) < len(lengths):
                b.loop(lengths[len(position)], (), lambda k: copy_from([*position, k]))
            else:
                b.store(copy, self.element(box, position), position)

        copy_from([])
        return copy

    def element(self, box: _Box, position: Values) -> Value:
        """The loads may never run, or follow a check, so this gives 0 for what is out of bounds."""
        b, array, steps = self.b, self[box.array], iter(position)
        index, inside = [], TRUE
        for (start, period, length), extent in zip(box.sides, b.dims(array), strict=True):
            raw = b("add", start.build(self), next(steps) if length else 0)
            period = self[period] if period else extent
            index.append(i := b.index(raw, period, (), Bounds(None, required=False)))
            fits = b("and", b("lt", i, extent), b("le", 0, b("add", raw, period)))
            inside = b("and", inside, fits)
        zero = const(0, array.dtype)
        return b.branch(inside, lambda: [b.load(array, index)], lambda: [zero])[0]
