"""Moves a loop that fills an array with a constant into the loop that next uses the array.

    for i in parallel(n):
        a[i] = 0                ->      for i in parallel(n):
    for i in parallel(n):                   a[i] = 0
        a[i] += f(i)                        a[i] += f(i)

Forwarding then leaves one store, so the array is passed over once and never read.
"""

from itertools import product
from math import prod

from undertow.analysis.nest import Nest, counters, extents
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Block, Const, Function, Op, Value, const
from undertow.ir.operations import ACCESSES
from undertow.ir.verify import compiler_pass

_MOST_UNROLLED = 16

Fixed = dict[int, Value]  # It gives the counter for each axis that an enclosing loop has fixed.


@compiler_pass
def sink_fills(function: Function, shape_facts: ShapeFacts) -> None:
    """Moves the fills of a function in place. Bounds checks must have been removed first."""
    block = function.body
    _sink_zeroing(block, shape_facts)
    for op in reversed([op for op in block.ops if _is_fill(op)]):
        ranges, store = Ranges(Nest(block), shape_facts), op.body.ops[0]
        fill = _Fill(ranges, store, *store.args[:2])
        if all(fill.spans(n, axis) for axis, n in enumerate(op.args)):
            position = block.ops.index(op)
            del block.ops[position]
            fill.sink(block, position, {})


def _sink_zeroing(root: Block, shape_facts: ShapeFacts) -> None:
    """Moves the zeroing of scratch rows likewise, into the loop that first uses each."""
    ranges = None
    for block in [block for op in root.walk() for block in op.blocks]:
        for op in [op for op in block.ops if op.code == "alloc" and op.attr and len(op.args) == 1]:
            ranges = ranges or Ranges(Nest(root), shape_facts)
            fill = _Fill(ranges, op, op.result, const(0, op.result.dtype))
            user = next((o for o in block.ops if o in ranges.nest.order and fill.uses(o)), None)
            if user and (owned := fill.owned(user, {})):
                op.attr = False
                fill.sink(user.body, 0, owned)


def _is_fill(op: Op) -> bool:
    if op.code != "parallel" or len(op.body.ops) != 1:
        return False
    (store,) = op.body.ops
    is_constant = store.code == "store" and isinstance(store.args[1], Const)
    return is_constant and store.indices == op.body.params


class _Fill:
    def __init__(self, ranges: Ranges, source: Op, array: Value, value: Value) -> None:
        self.ranges, self.nest, self.loc = ranges, ranges.nest, source.loc
        self.array, self.value = array, value

    def spans(self, count: Value, axis: int) -> bool:
        return self.ranges.equal(self.ranges[count], self.ranges.extent(self.array, axis))

    def uses(self, op: Op) -> list[Op]:
        return [u for u in self.nest.uses[self.array] if u is op or self.nest.is_inside(u, op)]

    def sink(self, block: Block, start: int, fixed: Fixed) -> None:
        ops = block.ops
        later = (
            k for k in range(start, len(ops)) if ops[k] in self.nest.order and self.uses(ops[k])
        )
        position = next(later, len(ops))
        owned = self.owned(ops[position], fixed) if position < len(ops) else None
        if owned:
            self.sink(ops[position].body, 0, fixed | owned)
        else:
            ops[position:position] = self.build(fixed)

    def owned(self, loop: Op, fixed: Fixed) -> Fixed | None:
        """Returns the axes that the counters of `loop` cover whole.

        It returns None unless each iteration touches only its own part of the array.
        """
        uses = self.uses(loop)
        if loop.code not in ("for", "parallel") or any(u.code not in ACCESSES for u in uses):
            return None
        owned: Fixed = {}
        for counter, count in zip(counters(loop), extents(loop), strict=True):
            axes = (
                axis
                for axis in range(len(self.array.shape))
                if axis not in fixed | owned
                and all(self.ranges[u.indices[axis]] == self.ranges[counter] for u in uses)
                and self.spans(count, axis)
            )
            if (axis := next(axes, None)) is None:
                return None
            owned[axis] = counter
        return owned

    def build(self, fixed: Fixed) -> list[Op]:
        b, shape = Builder(loc=self.loc), self.array.shape
        free = [axis for axis in range(len(shape)) if axis not in fixed]

        def store(index: Values) -> None:
            whole = fixed | dict(zip(free, index, strict=True))
            b.store(self.array, self.value, [whole[axis] for axis in range(len(shape))])

        static = [n for axis in free if (n := shape[axis]) is not None]
        if len(static) == len(free) and prod(static) <= _MOST_UNROLLED:
            for index in product(*map(range, static)):
                store([const(i) for i in index])
        else:
            b.parallel([b.dim(self.array, axis) for axis in free], store)
        return b.root.ops
