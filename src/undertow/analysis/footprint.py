"""Which rows of its arrays a launch can touch, where the arguments alone decide that.

A kernel that reads `history[t]` and writes `history[t + 1]` overwrites nothing that an earlier
launch read, so the tape need not save `history`.
"""

from collections.abc import Sequence
from typing import Any

from undertow.analysis.nest import Nest
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges
from undertow.ir.nodes import ACCESSES, WRITES, Function, Op, Value

Rows = list[Polynomial] | None  # None: any row


def constant_value(atom: Value, function: Function, args: Sequence[Any]) -> int:
    """The value of a launch constant. An array's argument is anything with a `shape`."""
    source = atom.op.args[0] if atom.op else atom
    arg = args[function.params.index(source)]
    return int(arg.shape[atom.op.attr] if atom.op and source.is_array else arg)


class Footprint:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._ranges = Ranges(Nest(function.body))
        self._rows: dict[int, tuple[Rows, Rows]] = {}
        for position, param in enumerate(function.params):
            uses = self._ranges.nest.uses[param]
            reads = [op for op in uses if op.code != "store"]
            writes = [op for op in uses if op.code in WRITES]
            self._rows[position] = self._leading(reads), self._leading(writes)

    def _leading(self, uses: list[Op]) -> Rows:
        rows = []
        for op in uses:
            if op.code not in ACCESSES or not op.indices:
                return None
            index = op.indices[0]
            raw = index.op.args[0] if index.op and index.op.code == "index" else index
            row = self._ranges.congruent(raw)
            if not all(map(self._ranges.is_launch_constant, row.atoms())):
                return None
            rows.append(row)
        return list(dict.fromkeys(rows))

    def rows(self, position: int, args: Sequence[Any]) -> tuple[range | None, range | None]:
        """Ranges of axis 0 that hold all that is (read, written); None if that may be anything."""

        def hull(rows: Rows) -> range | None:
            if rows is None:
                return None
            extent = max(1, args[position].shape[0]) if rows else 1
            found = [
                row.evaluate(lambda atom: constant_value(atom, self._function, args)) % extent
                for row in rows
            ]
            return range(min(found), max(found) + 1) if found else range(0)

        reads, writes = self._rows[position]
        return hull(reads), hull(writes)


def footprint(function: Function) -> Footprint:
    return Footprint(function)
