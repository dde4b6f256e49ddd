"""A determinant by expansion by minors.

Kernels do not recurse, so Python does: it makes a func for each size, which calls that of the size
below. A minor is the last rows of the matrix and a list of columns, kept as the hexadecimal digits
of an integer, the first column lowest.
"""

from functools import cache
from typing import Any

import undertow as ut
from benchmarks.gradbench.common import reals

_LARGEST = 15
_ALL_COLUMNS = 0xEDCBA9876543210


@cache
def _term(size: int) -> Any:
    """The func for term `k` in the expansion of a minor of this size along its first row."""

    @ut.func
    def entry(a: Any, columns: int, k: int) -> Any:
        return a[-size, (columns >> 4 * k) & 15]

    if size == 1:
        return entry
    smaller = _term(size - 1)

    @ut.func
    def term(a: Any, columns: int, k: int) -> Any:
        before = (1 << 4 * k) - 1
        others = (columns & before) | ((columns >> 4) & ~before)
        minor = 0.0
        for j in range(size - 1):
            minor += smaller(a, others, j)
        return (1 - 2 * (k % 2)) * entry(a, columns, k) * minor

    return term


@ut.kernel
def _expand(a: Any, term: Any) -> Any:
    total = 0.0
    for k in ut.parallel(len(a)):
        total += term(a, _ALL_COLUMNS, k)
    return total


def primal(flat: Any, size: int) -> Any:
    return _expand(flat.reshape(size, size), _term(size))


def arguments(given: Any) -> tuple[Any, ...]:
    if not 1 <= given["ell"] <= _LARGEST:
        raise ValueError(f"ell must be from 1 to {_LARGEST}, not {given['ell']}")
    return reals(given["A"]), given["ell"]


FUNCTIONS = {"primal": primal, "gradient": ut.jit(ut.grad(primal))}
