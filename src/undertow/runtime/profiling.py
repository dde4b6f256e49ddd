"""`ut.profile`, which counts the time, launches and saved bytes of each kernel."""

from dataclasses import dataclass
from typing import Self

active: list["profile"] = []


@dataclass
class Row:
    kernel: str
    phase: str  # It is "forward" or "backward".
    launches: int = 0
    seconds: float = 0.0  # Compiling is not counted.
    saved_bytes: int = 0  # These were copied so that the derivative could run later.


class profile:
    """Times each kernel that any thread launches inside the `with`. Print it for a table."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], Row] = {}

    @property
    def rows(self) -> list[Row]:
        """The row of each kernel and phase, slowest first."""
        return sorted(self._rows.values(), key=lambda row: -row.seconds)

    def __enter__(self) -> Self:
        active.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        active.remove(self)

    def __repr__(self) -> str:
        width = max([len("kernel"), *(len(row.kernel) for row in self.rows)])
        lines = [f"{'kernel':{width}}  phase     launches   time (ms)    saved bytes"]
        lines += [
            f"{row.kernel:{width}}  {row.phase:8}  {row.launches:8}  {1e3 * row.seconds:10.3f}"
            f"  {row.saved_bytes:13}"
            for row in self.rows
        ]
        return "\n".join(lines)


def count(kernel: str, phase: str, launches: int = 0, seconds: float = 0, saved: int = 0) -> None:
    """Adds to one row of every running profile."""
    for each in active:
        row = each._rows.setdefault((kernel, phase), Row(kernel, phase))
        row.launches += launches
        row.seconds += seconds
        row.saved_bytes += saved
