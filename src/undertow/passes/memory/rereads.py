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
from collections.abc import Iterator
from typing import NamedTuple

from undertow.analysis.dependence import Dependence
from undertow.analysis.nest import Nest, counters, extents
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.touches import unwrapped
from undertow.ir.attributes import Bounds
from undertow.ir.builder import Values
from undertow.ir.nodes import TRUE, Function, Op, Value, const
from undertow.ir.operations import LOOPS
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR
from undertow.ir.verify import compiler_pass

_MOST_LOADS = 16


class _Box(NamedTuple):
    """The elements of an array that are copied ahead of a loop."""

    array: Value
    starts: tuple[Polynomial, ...]  # A negative index is wrapped, as it was in the load.
    lengths: tuple[Value | None, ...]  # An axis along which it has one element has None.


@compiler_pass
def copy_reread_elements(function: Function, active: set[Value]) -> Function:
    written = {array for op in function.body.walk() for array in op.writes}
    dependence, copier = Dependence(function.body), _Copier()
    for array in [array for array in dependence.nest.uses if array in written]:
        for load in dependence.nest.uses[array] if array.dtype.is_float and array.shape else ():
            found = _find_box(dependence, load) if load.code == "load" else None
            if found and dependence.is_overwritten(load, array):
                loop, box, index = found
                copier.boxes[loop][box] = None
                copier.loads[load] = loop, box, index
    for loop in dependence.nest.order:
        for load in _invariant_loads(dependence.nest, loop, active) if loop.code in LOOPS else ():
            starts = tuple(unwrapped(dependence.ranges, i) for i in load.indices)
            if not any(dependence.nest.is_defined_in(v, loop) for p in starts for v in p.atoms()):
                copier.boxes[loop][box := _Box(load.args[0], starts, (None,) * len(starts))] = None
                copier.loads.setdefault(load, (loop, box, []))
    return copier.function(function) if copier.loads else function


def _invariant_loads(nest: Nest, loop: Op, active: set[Value]) -> Iterator[Op]:
    """Yields the loads of an inner loop that feed active arithmetic which is invariant too."""
    sources: dict[Value, list[Op]] = {}
    for op in loop.body.ops if nest.loops(loop) else ():
        if not all(v in sources or not nest.is_defined_in(v, loop) for v in op.args):
            continue
        if op.code in SCALAR or op.code == "index":
            sources[op.result] = [load for v in op.args for load in sources.get(v, ())][
                :_MOST_LOADS
            ]
            if op.result in active and op.code not in ("cast", "neg"):
                yield from sources[op.result]
        elif op.code == "load" and not any(use.writes for use in nest.uses_in(op.args[0], loop)):
            if op.indices and not (op.args[0].op and op.args[0].op.code == "tape"):
                sources[op.result] = [op]


def _find_box(dependence: Dependence, load: Op) -> tuple[Op, _Box, list[Value]] | None:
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
        starts, index = [], list[Value | None]()
        for i in load.indices:
            p = unwrapped(dependence.ranges, i)
            counter = next((k for k in p.atoms() if k in counts and k not in index), None)
            starts.append(p - Polynomial.of(counter or 0))
            index.append(counter)
        used = [k for k in index if k]
        is_fixed = not any(nest.is_defined_in(v, loop) for p in starts for v in p.atoms())
        if is_fixed and used and len(used) < sum(len(counters(inner)) for inner in loops[n:]):
            return loop, _Box(array, tuple(starts), tuple(k and counts[k] for k in index)), used
    return None


class _Copier(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.boxes: dict[Op, dict[_Box, None]] = defaultdict(dict)
        self.loads: dict[Op, tuple[Op, _Box, list[Value]]] = {}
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
        b, lengths = self.b, [self[n] for n in box.lengths if n]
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
        for start, length, extent in zip(box.starts, box.lengths, b.dims(array), strict=True):
            raw = b("add", start.build(self), next(steps) if length else 0)
            index.append(i := b.index(raw, extent, (), Bounds(None, required=False)))
            inside = b(
                "and", inside, b("and", b("lt", i, extent), b("le", 0, b("add", raw, extent)))
            )
        zero = const(0, array.dtype)
        return b.branch(inside, lambda: [b.load(array, index)], lambda: [zero])[0]
