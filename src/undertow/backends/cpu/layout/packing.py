"""Gives each lane a copy of its slice of an array, where inner loops would gather from that.

    for i in range(n):  # 8 lanes           for i in range(n):  # 8 lanes
        for c in range(k):                      row = copy of x[i, :]
            for j in range(d):          ->      for c in range(k):
                use(x[i, j], c)                     for j in range(d):
                                                        use(row[j], c)

A scratch array keeps the lanes side by side, so each later access moves one vector. The copy is a
transposition in registers, which is cheaper than even one gather. A slice that is written is copied
back, and one that is only added to starts as zeros and is added back.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial, reduce
from itertools import takewhile
from math import prod

from undertow.analysis.dependence import Dependence
from undertow.analysis.nest import extents
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import ShapeFacts
from undertow.backends.cpu.lanes import varying_values
from undertow.backends.interface import Contiguity
from undertow.ir.attributes import Atomic, SliceCopy
from undertow.ir.builder import Values
from undertow.ir.nodes import ONE, TRUE, ZERO, Function, Op, Value
from undertow.ir.operations import ACCESSES
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass

_UNKNOWN_TRIPS = 16
_LONG_SLICE = 64  # A slice of this many bytes fills a register, and can be transposed.
_SMALL_SLICE = 64  # A slice of at most this many elements is copied even if it may not be used.
_MOST_BYTES = 256 << 10  # No larger slice is copied.


@dataclass(eq=False)
class Slice:
    """The part of an array at the indices `leading`, which differ between lanes."""

    array: Value
    leading: tuple[Value, ...]
    accesses: list[Op]
    span: list[Op]  # These operations of one block hold the accesses.
    is_transposed: bool
    reuse: int  # Each element is accessed at least this often. With 0, half of them are.

    @property
    def is_sum(self) -> bool:
        return all((op.code, op.attr) == ("accumulate", "add") for op in self.accesses)


def find_slices(
    dependence: Dependence, contiguities: dict[Value, Contiguity], loop: Op, varying: set[Value]
) -> list[Slice]:
    """Returns the slices that are worth copying in a vector loop."""
    nest = dependence.nest
    groups: dict[tuple[Value, tuple[Value, ...]], list[Op]] = defaultdict(list)
    for op in loop.body.walk() if any(op.blocks for op in loop.body.ops) else ():
        if op.code in ACCESSES and not nest.is_defined_in(op.args[0], loop):
            count = max((n for n, i in enumerate(op.indices, 1) if i in varying), default=0)
            if 0 < count < len(op.indices):
                groups[op.args[0], op.indices[:count]].append(op)
    found = (_slice(dependence, contiguities, loop, *key, ops) for key, ops in groups.items())
    return [each for each in found if each]


def _slice(
    dependence: Dependence,
    contiguities: dict[Value, Contiguity],
    loop: Op,
    array: Value,
    leading: tuple[Value, ...],
    accesses: list[Op],
) -> Slice | None:
    nest, ranges = dependence.nest, dependence.ranges
    depth = max(len(nest.home(i)) for i in leading)
    common = zip(*(nest.path[op][depth:] for op in accesses), strict=False)
    depth += len(
        list(takewhile(lambda steps: steps[0][0].code == "if" and len(set(steps)) == 1, common))
    )
    paths = [[region for region, _ in nest.path[op][depth:]] for op in accesses]
    if all(region.code == "if" for path in paths for region in path):
        return None
    block = nest.path[accesses[0]][depth - 1][1]
    first, last = (block.ops.index([*paths[n], accesses[n]][0]) for n in (0, -1))
    span = block.ops[first : last + 1]
    if not _can_copy(dependence, loop, leading, accesses, span):
        return None
    lengths = (ranges.extent(array, axis) for axis in range(len(leading), len(array.shape)))
    size = prod(lengths, start=Polynomial.of(1))
    if not ranges.nonnegative(-size * array.dtype.size + _MOST_BYTES):
        return None
    is_small = ranges.nonnegative(-size + _SMALL_SLICE)
    runs = sum((_runs(dependence, path, is_small) for path in paths), Polynomial.of(0))
    is_dense = contiguities.get(array, "dense") == "dense" and array.dtype.size >= 4
    is_transposed = is_dense and ranges.nonnegative(size * array.dtype.size - _LONG_SLICE)
    reuse = next((n for n in (16, 2) if ranges.nonnegative(runs - size * n)), 0)
    if reuse or (is_transposed and ranges.nonnegative(runs * 2 - size)):
        return Slice(array, leading, accesses, span, is_transposed, reuse)
    return None


def _can_copy(
    dependence: Dependence, loop: Op, leading: Values, accesses: list[Op], span: list[Op]
) -> bool:
    nest, array = dependence.nest, accesses[0].args[0]
    others = [op for top in span for op in top.walk() if op.code != "dim" and array in op.args]
    if all(op.code == "load" for op in accesses):
        return not any(array in op.writes for op in others)
    if len(others) > len(accesses) or array.dtype.size < 4:
        return False
    if any(op.code != "load" and (op.results or isinstance(op.attr, Atomic)) for op in accesses):
        return False
    # Once a loop is scheduled, its axes are independent loops, which the tasks only divide.
    shared = [
        outer
        for outer in nest.loops(loop, array)
        if (outer.code == "for" and outer.attr.independent)
        or (outer.code == "parallel" and not (loop.attr and loop.attr.lanes))
    ]
    # The whole slice is written back, so no other thread may change any part of it.
    return all(
        dependence.owns_slice(leading, op, each)
        for each in (loop, *shared)
        for op in nest.uses_in(array, each)
        if array in op.writes
    )


def _runs(dependence: Dependence, regions: list[Op], is_hopeful: bool) -> Polynomial:
    """Estimates the runs of the innermost region. A branch counts as taken only if `is_hopeful`."""
    ranges, runs = dependence.ranges, Polynomial.of(1)
    for region in regions:
        if region.code == "if":
            runs *= int(is_hopeful)
            continue
        counts = [] if region.code == "while" else [ranges[n] for n in extents(region)]
        is_known = counts and all(ranges.is_launch_constant(v) for n in counts for v in n.atoms())
        runs = prod(counts if is_known else [Polynomial.of(_UNKNOWN_TRIPS)], start=runs)
    return runs


@compiler_pass
def pack_slices(
    function: Function, contiguities: dict[Value, Contiguity], shape_facts: ShapeFacts
) -> Function:
    """Packs the slices in a function that has been scheduled."""
    dependence, slices = Dependence(function.body, shape_facts), []
    for loop in dependence.nest.order:
        if loop.code == "for" and loop.attr.lanes and any(op.blocks for op in loop.body.ops):
            varying = varying_values(loop.body, loop.body.params)
            slices += find_slices(dependence, contiguities, loop, varying)
    return _Packer(slices).function(function) if slices else function


class _Packer(Rewriter):
    def __init__(self, slices: list[Slice]) -> None:
        super().__init__()
        self.slices = slices
        self.owners = {op: each for each in slices for op in each.accesses}
        self.copies: dict[Slice, Value] = {}

    def visit(self, op: Op) -> Values:
        b = self.b
        for each in self.slices:
            if op is each.span[0]:
                size = reduce(partial(b, "mul"), self.shape(each), ONE)
                self.copies[each] = b.alloc(each.array.dtype, [size], zeroed=each.is_sum)
                if not each.is_sum:
                    self.transfer(each, "load")
        if owner := self.owners.get(op):
            position = self.position(owner, self.all(op.indices[len(owner.leading) :]))
            results = self.copy(op, [self.copies[owner], *self.all(op.operands), position])
        else:
            results = self.copy(op)
        for each in self.slices:
            if op is each.span[-1] and any(access.writes for access in each.accesses):
                self.transfer(each, "accumulate" if each.is_sum else "store")
        return results

    def shape(self, each: Slice) -> list[Value]:
        return self.b.dims(self[each.array])[len(each.leading) :]

    def position(self, each: Slice, index: Values) -> Value:
        position = ZERO
        for i, length in zip(index, self.shape(each), strict=True):
            position = self.b("add", self.b("mul", position, length), i)
        return position

    def transfer(self, each: Slice, action: str) -> None:
        """Applies `action` to the slice of the array, if that exists."""
        b, copy, array, leading = (
            self.b,
            self.copies[each],
            self[each.array],
            self.all(each.leading),
        )
        shape, exists = self.shape(each), TRUE
        for i, length in zip(leading, b.dims(array), strict=False):
            exists = b("and", exists, b("and", b("le", 0, i), b("lt", i, length)))

        def elements(index: list[Value]) -> None:
            if len(index) < len(shape):
                b.loop(shape[len(index)], (), lambda k: elements([*index, k]))
            elif action == "load":
                b.store(copy, b.load(array, [*leading, *index]), [self.position(each, index)])
            else:
                value = b.load(copy, [self.position(each, index)])
                (b.store if action == "store" else b.accumulate)(array, value, [*leading, *index])

        def transpose() -> None:
            b.emit("copy_slice", (copy, array, *leading), attr=SliceCopy(action))

        b.branch(exists, transpose if each.is_transposed else lambda: elements([]))
