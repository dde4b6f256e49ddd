"""Copies the elements that inner loops read many times and that are overwritten later.

    for t in range(steps):                  for t in range(steps):
        for j in range(n):                      for k in range(n): old[k] = h[k]
            for k in range(n):      ->          for j in range(n):
                new[j] += u[j, k] * h[k]            for k in range(n):
        h[:] = new                                      new[j] += u[j, k] * old[k]
                                                h[:] = new

Reverse mode then saves each element once for each time that it changes, and not at every load.
"""

from collections import defaultdict
from functools import partial, reduce
from typing import NamedTuple

from undertow.analysis.dependence import Dependence
from undertow.analysis.nest import counters, extents
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.touches import unwrapped
from undertow.ir.attributes import Bounds
from undertow.ir.builder import Values
from undertow.ir.nodes import TRUE, Function, Op, Value, const
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass


class _Box(NamedTuple):
    """The elements of an array that are copied ahead of a loop."""

    array: Value
    starts: tuple[Polynomial, ...]  # A negative index is wrapped, as it was in the load.
    lengths: tuple[Value | None, ...]  # An axis along which it has one element has None.


@compiler_pass
def copy_reread_elements(function: Function) -> Function:
    written = {array for op in function.body.walk() for array in op.writes}
    dependence, copier = Dependence(function.body), _Copier()
    for array in [array for array in dependence.nest.uses if array in written]:
        for load in dependence.nest.uses[array] if array.dtype.is_float and array.shape else ():
            found = _find_box(dependence, load) if load.code == "load" else None
            if found and dependence.is_overwritten(load, array):
                loop, box, index = found
                copier.boxes[loop][box] = None
                copier.loads[load] = loop, box, index
    return copier.function(function) if copier.loads else function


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
        return (self.b.load(self.copies[loop, box], self.all(index)),)

    def copy_box(self, box: _Box) -> Value:
        """The loads may never run, or follow a check, so this skips what is out of bounds."""
        b, array = self.b, self[box.array]
        starts = [p.build(self) for p in box.starts]
        lengths = [self[n] for n in box.lengths if n]
        copy = b.alloc(array.dtype, [b("max", n, 0) for n in lengths], zeroed=False)

        def copy_from(position: list[Value]) -> None:
            if len(position) < len(lengths):
                b.loop(lengths[len(position)], (), lambda k: copy_from([*position, k]))
                return
            steps, index, tests = iter(position), [], []
            for start, length, extent in zip(starts, box.lengths, b.dims(array), strict=True):
                raw = b("add", start, next(steps)) if length else start
                index.append(i := b.index(raw, extent, (), Bounds(None, required=False)))
                tests += [b("lt", i, extent), b("le", b("neg", extent), raw)]
            (value,) = b.branch(
                reduce(partial(b, "and"), tests, TRUE),
                lambda: [b.load(array, index)],
                lambda: [const(0, array.dtype)],
            )
            b.store(copy, value, position)

        copy_from([])
        return copy
