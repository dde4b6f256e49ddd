"""Finds iterations of a parallel loop that conflict on an element, under `debug=True`."""

from collections import defaultdict
from typing import Any, NamedTuple

from undertow.backends.interpreter.evaluate import Memory
from undertow.errors import Location, RaceError
from undertow.ir.nodes import Op, Value

Index = tuple[Any, ...]

_VERBS = {
    "load": "reads it",
    "store": "writes it",
    "add": "adds to it",
    "mul": "multiplies it",
    "min": "takes its minimum",
    "max": "takes its maximum",
    "exchange": "exchanges it",
    "cas": "compares and swaps it",
}


class _Access(NamedTuple):
    iteration: Index
    loc: Location | None


def describe_element(array: Value, index: Index) -> str:
    name = array.name or "an unnamed array"
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def _describe_iteration(index: Index) -> str:
    return f"iteration {index[0] if len(index) == 1 else tuple(map(int, index))}"


class RaceDetector:
    """Records the first access of each kind to each element in the outermost parallel loop."""

    def __init__(self) -> None:
        self.iteration: Index | None = None  # It is None outside parallel loops.
        self._accesses: dict[Memory, dict[Index, dict[str, _Access]]] = defaultdict(dict)

    def end_loop(self) -> None:
        self.iteration = None
        self._accesses.clear()

    def record(self, op: Op, array: Memory, index: Index) -> None:
        """Raises `RaceError` if the access `op` conflicts with one by another iteration."""
        if self.iteration is None:
            return
        kind = op.attr if op.code == "accumulate" else op.code
        accesses = self._accesses[array].setdefault(index, {})
        for other, earlier in accesses.items():
            if earlier.iteration is not self.iteration and (other != kind or kind == "store"):
                raise RaceError(
                    f"race on {describe_element(op.args[0], index)}: "
                    f"{_describe_iteration(earlier.iteration)} {_VERBS[other]}\n{earlier.loc}\n"
                    f"and {_describe_iteration(self.iteration)} {_VERBS[kind]}",
                    op.loc,
                    "an element that several iterations touch must be only read, or only updated "
                    "by one kind of update (+=, *=, atomic_min or atomic_max)",
                )
        accesses.setdefault(kind, _Access(self.iteration, op.loc))
