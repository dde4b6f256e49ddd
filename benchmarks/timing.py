"""What the benchmarks share: a way to time rivals, and Markdown tables."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any


def least(*calls: Callable[[], Any], rounds: int = 5, seconds: float = 0.08) -> list[float]:
    """The least milliseconds of each call. They take turns, so that all meet the same noise."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for k, call in enumerate(calls):
            call()
            end, now = time.perf_counter() + seconds, 0.0
            while now < end:
                start = time.perf_counter()
                call()
                now = time.perf_counter()
                best[k] = min(best[k], 1e3 * (now - start))
    return best


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints each row as it comes, with three figures of each float."""

    def show(cell: Any) -> str:
        return (
            format(cell, ".3g" if cell < 999 else ",.0f") if isinstance(cell, float) else str(cell)
        )

    print(f"| {' | '.join(headings)} |\n|---{'|--:' * (len(headings) - 1)}|")
    for row in rows:
        print(f"| {' | '.join(map(show, row))} |", flush=True)


def peak_mib() -> float:
    """The most memory that this process has had resident, on Linux."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
