"""Works out what the threads of a team must do to run an iteration together.

Outside the shared loops, they all compute the same values. Each keeps its own copy of the scratch
that no shared loop writes, and only the first thread writes any other array. Barriers surround the
writes to an array if one thread may use an element that another wrote.
"""

from undertow.analysis.dependence import Dependence
from undertow.backends.cuda.schedule.mapping import Mapping
from undertow.backends.cuda.schedule.sharing import Sharing
from undertow.backends.private_copies import outward_updates
from undertow.ir.nodes import Op, Value
from undertow.ir.operations import WRITES


class Teamwork:
    """`columns` gives the axis along which each thread uses only its own part of an array."""

    def __init__(
        self, dependence: Dependence, loop: Op, mapping: Mapping, sharing: Sharing
    ) -> None:
        self.nest, self.loop = dependence.nest, loop
        self.shared_loop = {op: inner for inner in mapping.shared for op in inner.body.walk()}
        self.atomics = set(sharing.atomics)
        for inner in mapping.shared:
            for ops in outward_updates(self.nest, inner).values():
                self.atomics.update(op for op in ops if not dependence.is_owned(op, inner))
        self.common: set[Value] = set()  # The team writes these arrays, and has one copy of each.
        self.columns: dict[Value, int] = {}
        self.fenced: set[Value] = set()
        writes = (op for op in loop.body.walk() if op.code in WRITES and op not in sharing.privates)
        for array in dict.fromkeys(op.args[0] for op in writes) if mapping.shared else ():
            self._classify(array, self.nest.uses_in(array, loop), sharing)

    def _classify(self, array: Value, uses: list[Op], sharing: Sharing) -> None:
        if self.nest.is_defined_in(array, self.loop):
            written_in_shared = any(op.code in WRITES and op in self.shared_loop for op in uses)
            if array.op in self.shared_loop or not written_in_shared:
                return
        self.common.add(array)
        for axis in range(len(array.shape)):
            if all(self._is_lane(op, axis) for op in uses):
                self.columns[array] = axis
                return
        by_first_thread = all(op.code in WRITES and op not in self.shared_loop for op in uses)
        commute = all(
            (op in self.atomics or op in sharing.privates) and op.attr == uses[0].attr
            for op in uses
        )
        if not (by_first_thread or commute):
            self.fenced.add(array)

    def _is_lane(self, op: Op, axis: int) -> bool:
        return op in self.shared_loop and op.indices[axis] is self.shared_loop[op].body.params[0]

    def is_fenced(self, op: Op) -> bool:
        """Returns whether a write or a shared loop needs a barrier on each side."""
        ops = op.body.walk() if op.blocks else [op]
        return any(inner.code in WRITES and inner.args[0] in self.fenced for inner in ops)
