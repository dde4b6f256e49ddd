"""Decides how the threads of a launch accumulate into shared arrays.

In order of preference, an accumulate
1. is a plain update, if no other thread can reach its element;
2. goes to a copy private to the thread, if the part of the array that it touches is small. A
   reduction's copy is one register. Each block then combines its threads' copies by shuffles;
3. is atomic.

By this point, `gathers` has replaced the accumulates for which a gather is better.
"""

from dataclasses import dataclass, field

from undertow.analysis.dependence import Dependence
from undertow.backends.private_copies import (
    FixedIndices,
    copy_dtype,
    copy_size,
    group_by_fixed_indices,
    outward_updates,
)
from undertow.ir.nodes import ONE, Op, Value
from undertow.ir.types import DType

_PRIVATE_SIZES = (1, 4, 16, 32, 64)  # A copy has room for one of these numbers of elements.


@dataclass(eq=False)
class ThreadCopy:
    """A thread's own copy of part of `array`. `fixed` has None for the axes that the copy keeps."""

    array: Value
    kind: str
    fixed: FixedIndices
    capacity: int

    @property
    def dtype(self) -> DType:
        return copy_dtype(self.array, self.kind, self.fixed)


@dataclass
class Sharing:
    privates: dict[Op, ThreadCopy] = field(default_factory=dict)
    atomics: set[Op] = field(default_factory=set)


def is_section(loop: Op) -> bool:
    return loop.args == (ONE,)


def depends_on_order(update: Op) -> bool:
    """Returns whether the order in which threads reach an element can affect a result."""
    return bool(update.results) or (update.args[0].dtype.is_float and update.attr in ("add", "mul"))


def sharing(dependence: Dependence, loop: Op) -> Sharing:
    """Returns how the iterations of a parallel loop share the arrays that they accumulate into."""
    found = Sharing()
    if is_section(loop):
        return found
    for array, ops in outward_updates(dependence.nest, loop).items():
        contended = [op for op in ops if not dependence.is_owned(op, loop)]
        uses = dependence.nest.uses_in(array, loop)
        if all(use.attr == ops[0].attr and not use.results for use in uses):
            found.privates |= _privates(dependence, loop, contended)
        rest = [op for op in ops if op not in found.privates]
        # Blocks merge their copies while other blocks are still updating the array itself.
        beside_copies = len(rest) < len(ops)
        found.atomics.update(op for op in rest if beside_copies or op in contended)
    return found


def _privates(dependence: Dependence, loop: Op, ops: list[Op]) -> dict[Op, ThreadCopy]:
    ranges, privates = dependence.ranges, dict[Op, ThreadCopy]()
    for fixed, group in group_by_fixed_indices(dependence.nest, loop, ops).items():
        array = group[0].args[0]
        size = copy_size(ranges, array, fixed)
        if capacity := next((n for n in _PRIVATE_SIZES if ranges.nonnegative(-size + n)), 0):
            privates |= dict.fromkeys(group, ThreadCopy(array, group[0].attr, fixed, capacity))
    return privates
