"""Places the arrays that the iterations of a launch allocate.

A small array of fixed size stays with its thread, in registers if its indices are constants. Any
other array lies in an arena that the host allocates. In an arena, the arrays of neighbouring
threads interleave, so that threads at the same row of their tapes make one memory transaction. An
array that a team has in common is contiguous instead. If each thread of a team uses only its own
columns of such an array, it gets just those columns as an array of its own.
"""

from functools import partial, reduce
from math import prod

from undertow.backends.cuda.schedule.capacity import element_count, flatten
from undertow.backends.cuda.schedule.mapping import Mapping
from undertow.backends.cuda.schedule.teams import Teamwork
from undertow.ir.nodes import ZERO, Const, Op, Value, const
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import I64

_MOST_LOCAL = 64  # An array of more elements goes to an arena.
_TOO_MANY_BYTES = 1 << 50


class Scratch:
    """The scratch arrays of one launch, keyed by their values in the old function."""

    def __init__(self, rewriter: Rewriter, loop: Op, mapping: Mapping, teamwork: Teamwork) -> None:
        self.rewriter, self.b = rewriter, rewriter.b
        self.mapping, self.teamwork = mapping, teamwork
        self.shapes = {op.result: self._shape(op) for op in loop.body.walk() if op.code == "alloc"}
        self.sizes = {
            array: element_count(self.b, shape)
            for array, shape in self.shapes.items()
            if not (self.is_own(array) and _is_small(shape))
        }
        self.arenas = dict.fromkeys(self.sizes, ZERO)
        # Each shared loop has a placeholder for the number of the round that a thread is in.
        self.rounds = {shared: Value(I64) for shared in mapping.shared}

    def is_own(self, array: Value) -> bool:
        """Returns whether each thread has its own copy of an array."""
        is_scratch = self.teamwork.nest.is_defined_in(array, self.teamwork.loop)
        return is_scratch and (array not in self.teamwork.common or array in self.teamwork.columns)

    def _shape(self, alloc: Op) -> list[Value]:
        b, teamwork, team = self.b, self.teamwork, self.mapping.team
        shape = self.rewriter.all(alloc.args)
        if (axis := teamwork.columns.get(alloc.result)) is not None:
            loops = {teamwork.shared_loop[op] for op in teamwork.nest.uses[alloc.result]}
            rounds = [self.mapping.shared[loop] for loop in loops]
            enough = b("add", b("floordiv", shape[axis], team), 1)
            shape[axis] = const(max(rounds)) if all(rounds) else enough
        return shape

    def _copies(self, array: Value) -> int:
        return self.mapping.team if self.is_own(array) else 1

    def bytes_per_worker(self) -> Value:
        b = self.b
        each = [
            b("mul", b("min", size, _TOO_MANY_BYTES >> 12), array.dtype.size * self._copies(array))
            for array, size in self.sizes.items()
        ]
        return reduce(partial(b, "add"), each)

    def allocate(self, workers: Value) -> None:
        b = self.b
        for array, size in self.sizes.items():
            threads = b("mul", workers, self.mapping.team)
            shape = [size, threads] if self.is_own(array) else [workers, size]
            self.arenas[array] = b.alloc(array.dtype, shape, zeroed=False)
            self.arenas[array].name = array.name

    def enter(self, thread: Value, worker: Value) -> None:
        self.thread, self.worker = thread, worker

    def round(self, loop: Op, index: Value, place: int) -> dict[Value, Value]:
        """Returns the bindings for iteration `index` of a shared loop, at `place` in its batch."""
        counted = self.b("shr", index, self.mapping.team.bit_length() - 1)
        return {self.rounds[loop]: const(place) if self.mapping.shared[loop] else counted}

    def declare(self, alloc: Op) -> Value:
        array = alloc.result
        return self.arenas.get(array) or self.b.alloc(array.dtype, self.shapes[array], False)

    def locate(self, access: Op) -> tuple[Value, list[Value]]:
        """Returns the new array and index of a load, store or accumulate."""
        array, index = access.args[0], self.rewriter.all(access.indices)
        if array in self.shapes and (axis := self.teamwork.columns.get(array)) is not None:
            index[axis] = self.rewriter[self.rounds[self.teamwork.shared_loop[access]]]
        if array in self.arenas:
            flat = flatten(self.b, index, self.shapes[array])
            index = [flat, self.thread] if self.is_own(array) else [self.worker, flat]
        return self.rewriter[array], index


def _is_small(shape: list[Value]) -> bool:
    static = [max(0, n.value) for n in shape if isinstance(n, Const)]
    return len(static) == len(shape) and prod(static) <= _MOST_LOCAL
