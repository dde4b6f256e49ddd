"""What each option costs on the eight workloads: `python -m benchmarks.options [NAME ...]`."""

import sys
from collections.abc import Callable
from typing import Any

import undertow as ut
from benchmarks.subjects import CASES, ours, unchecked_build
from benchmarks.timing import least, table


def under(call: Callable[[], Any], **options: Any) -> Callable[[], Any]:
    def run() -> None:
        with ut.config(**options):
            call()

    return run


def row(name: str) -> list[Any]:
    inputs = CASES[name].inputs("full")
    call = ours.build(name, inputs)[1]
    usual, unchecked, *others = least(
        call,
        unchecked_build()(name, inputs)[1],
        under(call, threads=1),
        under(call, deterministic=True),
        under(call, _lanes=8),
    )
    checks = "-" if name.startswith("scatter") else usual / unchecked  # `ut.ops` always checks
    return [name, checks, *(time / usual for time in others)]


if __name__ == "__main__":
    slowdowns = [f"{x} / default" for x in ("one thread", "deterministic", "8 lanes")]
    headings = ["value and gradient", "default / unchecked", *slowdowns]
    table(headings, map(row, sys.argv[1:] or CASES))
