"""`ut.profile`, which counts the time, launches and saved bytes of each kernel."""

import time
from dataclasses import dataclass
from typing import Any, Self

from undertow.backends.locks import compiler_lock
from undertow.errors import Location, is_library_file

Sample = tuple[Any, list[Any], int]  # These are an executable, its arguments and its threads.
active: list["profile"] = []


@dataclass
class Row:
    kernel: str
    phase: str  # It is "forward" or "backward".
    launches: int = 0
    seconds: float = 0.0  # Compiling is not counted.
    saved_bytes: int = 0  # These were copied so that the derivative could run later.


class profile:
    """Times each kernel that any thread launches inside the `with`. Print it for a table.

    The last line of the table is the time that went to anything but kernels: Python between the
    launches, and compiling. If that is most of a warm call, use `ut.jit`.
    """

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], Row] = {}
        self._launches: dict[tuple[str, str], dict[Any, Sample]] = {}
        self._seconds = self._start = 0.0

    @property
    def rows(self) -> list[Row]:
        """The row of each kernel and phase, slowest first."""
        return sorted(self._rows.values(), key=lambda row: -row.seconds)

    @property
    def python_seconds(self) -> float:
        """The time of the `with` block that was not spent in kernels."""
        seconds = self._seconds + (time.perf_counter() - self._start if self in active else 0)
        return max(0.0, seconds - sum(row.seconds for row in self.rows))

    def explain(self) -> str:
        """Says which lines kept a loop scalar, or cost a gather, an atomic or a tape.

        It compiles each kernel again to find out, slowest first, and covers only the CPU backend.
        """
        lines = []
        for row in self.rows:
            with compiler_lock:
                launches = self._launches.get((row.kernel, row.phase), {}).values()
                remarks = [each for code, *sizes in launches for each in code.remarks(*sizes)]
            found = sorted({(*at, text) for loc, text in remarks if (at := _users_place(loc))})
            lines += [f"{row.kernel}, {row.phase}:"] * bool(found)
            lines += [f"  {file}:{line}: {text}" for file, line, text in found]
        return "\n".join(lines)

    def __enter__(self) -> Self:
        self._start = time.perf_counter()
        active.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        active.remove(self)
        self._seconds += time.perf_counter() - self._start

    def __repr__(self) -> str:
        width = max([len("kernel"), *(len(row.kernel) for row in self.rows)])
        lines = [f"{'kernel':{width}}  phase     launches   time (ms)    saved bytes"]
        lines += [
            f"{row.kernel:{width}}  {row.phase:8}  {row.launches:8}  {1e3 * row.seconds:10.3f}"
            f"  {row.saved_bytes:13}"
            for row in self.rows
        ]
        lines.append(f"{'Python':{width}}  {'':8}  {'':8}  {1e3 * self.python_seconds:10.3f}")
        return "\n".join(lines)


def _users_place(loc: Location | None) -> tuple[str, int] | None:
    while loc and is_library_file(loc.file):
        loc = loc.caller
    return loc and (loc.file, loc.line)


def remember(kernel: str, phase: str, sample: Sample) -> None:
    """Keeps one launch of each piece of CPU code, for `profile.explain`."""
    for each in active:
        each._launches.setdefault((kernel, phase), {}).setdefault(sample[0], sample)


def count(kernel: str, phase: str, launches: int = 0, seconds: float = 0, saved: int = 0) -> None:
    """Adds to one row of every running profile."""
    for each in active:
        row = each._rows.setdefault((kernel, phase), Row(kernel, phase))
        row.launches += launches
        row.seconds += seconds
        row.saved_bytes += saved
