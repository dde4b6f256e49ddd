"""Hoists gathers out of inner loops, even if they run only under a condition there.

                                        w = v[clamp(i, 0, n - 1)]
    for s in range(count):              for s in range(count):
        if near(s):             ->          if near(s):
            f += v[i]                           f += w

The index is clamped, so the load is safe even where the program would not have made it. Its bounds
check stays where it was. Otherwise a load would cost far more inside a loop than before it.
"""

from undertow.analysis.nest import Nest
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass


@compiler_pass
def speculate_loads(function: Function, shape_facts: ShapeFacts) -> Function:
    ranges = Ranges(Nest(function.body), shape_facts)
    loads: dict[Op, list[Op]] = {}
    for op in ranges.nest.order:
        if op.code == "load" and (loop := _outermost_to_leave(ranges, op)):
            loads.setdefault(loop, []).append(op)
    return _Speculator(loads).function(function) if loads else function


def _raw(index: Value) -> Value:
    return index.op.args[0] if index.op and index.op.code == "index" else index


def _is_from_memory(index: Value) -> bool:
    op = _raw(index).op
    return op is not None and (
        op.code == "load" or (op.code == "cast" and _is_from_memory(op.args[0]))
    )


def _outermost_to_leave(ranges: Ranges, load: Op) -> Op | None:
    """Returns a serial loop, inside a parallel one, during which the load's element is fixed."""
    nest, array = ranges.nest, load.args[0]
    loops = nest.loops(load)
    if len(loops) < 2 or loops[0].code != "parallel" or not any(map(_is_from_memory, load.indices)):
        return None
    if array.op and array.op.code == "tape":  # It has no extent to clamp to.
        return None
    for loop in loops[1:]:
        is_fixed = not any(nest.is_defined_in(v, loop) for v in (array, *map(_raw, load.indices)))
        if is_fixed and not any(array in op.writes for op in nest.uses_in(array, loop)):
            extents = (ranges.extent(array, axis) for axis in range(len(array.shape)))
            return loop if all(ranges.nonnegative(n - 1) for n in extents) else None
    return None


class _Speculator(Rewriter):
    def __init__(self, loads: dict[Op, list[Op]]) -> None:
        super().__init__()
        self.loads = loads
        self.hoisted: dict[Op, Value] = {}

    def visit(self, op: Op) -> Values:
        if op in self.hoisted:
            return (self.hoisted[op],)
        for load in self.loads.get(op, ()):
            array = load.args[0]
            index = map(self.clamped, load.indices, self.b.dims(array))
            self.hoisted[load] = self.b.load(array, list(index))
        return self.copy(op)

    def clamped(self, index: Value, extent: Value) -> Value:
        b, raw = self.b, self[_raw(index)]
        if _raw(index) is not index:
            raw = b("select", b("lt", raw, 0), b("add", raw, extent), raw)
        return b("max", b("min", raw, b("sub", extent, 1)), 0)
