"""Bounds on extents that depend on data."""

from collections.abc import Callable

from undertow.ir.builder import Builder
from undertow.ir.nodes import Const, Value


def upper_bound(b: Builder, extent: Value, exact: Callable[[Value], Value | None]) -> Value | None:
    """Returns a bound on `extent`, built from the values for which `exact` has an equal one."""
    if found := exact(extent):
        return found
    op = extent.op
    if op is None or op.code not in ("select", "max", "min", "add", "sub", "shr", "floordiv"):
        return None
    if op.code in ("sub", "shr", "floordiv"):  # These rise with their first operand.
        first, second = upper_bound(b, op.args[0], exact), exact(op.args[1])
        rises = op.code == "sub" or (isinstance(second, Const) and second.value > 0)
        return b(op.code, first, second) if first and second and rises else None
    bounds = [n for n in (upper_bound(b, x, exact) for x in op.args[-2:]) if n is not None]
    if op.code == "min":
        return bounds[0] if bounds else None
    return b("add" if op.code == "add" else "max", *bounds) if len(bounds) == 2 else None
