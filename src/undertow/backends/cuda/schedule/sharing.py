"""Decides how the threads of a launch accumulate into shared arrays.

In order of preference, an accumulate
1. is a plain update, if no other thread's can reach its element;
2. goes to a copy private to the thread, if the part of the array that it moves over is small. A
   reduction's copy is one register. Each block then combines its threads' copies by shuffles;
3. is atomic.

`gathers` has already turned into gathers those that are worth it.
"""

from dataclasses import dataclass, field

from undertow.analysis.dependence import Dependence
from undertow.analysis.polynomial import Polynomial
from undertow.ir.nodes import ONE, Op, Value
from undertow.ir.types import F32, F64, DType

_PRIVATE_SIZES = (1, 4, 16, 32, 64)  # elements


@dataclass(eq=False)
class Private:
    """A thread's own copy of part of `array`. `fixed` has None for the axes that the copy keeps."""

    array: Value
    kind: str
    fixed: tuple[Value | None, ...]
    capacity: int

    @property
    def dtype(self) -> DType:
        """Long sums into one number are kept in f64, and nothing is accumulated in 16 bits."""
        dtype = self.array.dtype
        if dtype.is_float and self.kind == "add" and None not in self.fixed:
            return F64
        return F32 if dtype.is_half else dtype


@dataclass
class Sharing:
    privates: dict[Op, Private] = field(default_factory=dict)
    atomics: set[Op] = field(default_factory=set)


def is_section(loop: Op) -> bool:
    return loop.args == (ONE,)


def depends_on_order(update: Op) -> bool:
    """Whether the order in which threads reach an element can show in a result."""
    return bool(update.results) or (update.args[0].dtype.is_float and update.attr in ("add", "mul"))


def outward_updates(dependence: Dependence, loop: Op) -> dict[Value, list[Op]]:
    """The accumulates in `loop` into each array that is older than the loop."""
    updates: dict[Value, list[Op]] = {}
    for op in loop.body.walk():
        if op.code == "accumulate" and not dependence.nest.is_defined_in(op.args[0], loop):
            updates.setdefault(op.args[0], []).append(op)
    return updates


def sharing(dependence: Dependence, loop: Op) -> Sharing:
    """Among the iterations of a parallel loop."""
    found = Sharing()
    for array, ops in {} if is_section(loop) else outward_updates(dependence, loop).items():
        contended = [op for op in ops if not dependence.is_owned(op, loop)]
        uses = dependence.nest.uses_in(array, loop)
        if all(use.attr == ops[0].attr and not use.results for use in uses):
            found.privates |= _privates(dependence, loop, contended)
        rest = [op for op in ops if op not in found.privates]
        # Blocks merge their copies while other blocks are still updating the array itself.
        beside_copies = len(rest) < len(ops)
        found.atomics.update(op for op in rest if beside_copies or op in contended)
    return found


def _privates(dependence: Dependence, loop: Op, ops: list[Op]) -> dict[Op, Private]:
    groups: dict[tuple[Value | None, ...], list[Op]] = {}
    for op in ops:
        fixed = tuple(None if dependence.nest.is_defined_in(i, loop) else i for i in op.indices)
        groups.setdefault(fixed, []).append(op)
    privates: dict[Op, Private] = {}
    for fixed, group in groups.items():
        array, size = group[0].args[0], Polynomial.of(1)
        for axis in (axis for axis, index in enumerate(fixed) if index is None):
            size *= dependence.ranges.extent(array, axis)
        if capacity := next(
            (n for n in _PRIVATE_SIZES if dependence.ranges.nonnegative(-size + n)), 0
        ):
            privates |= dict.fromkeys(group, Private(array, group[0].attr, fixed, capacity))
    return privates
