"""Bounds on extents that depend on data."""

from collections.abc import Callable

from undertow.ir.builder import Builder
from undertow.ir.nodes import ZERO, Const, Value


def upper_bound(b: Builder, extent: Value, exact: Callable[[Value], Value | None]) -> Value | None:
    """Returns a bound on `extent`, built from the values for which `exact` has an equal one."""
    if found := exact(extent):
        return found
    op = extent.op
    if op is None or op.code not in ("select", "max", "min", "add", "sub", "shr", "floordiv"):
        return None
    if op.code in ("sub", "shr", "floordiv"):  # These rise with their first operand.
        first, second = upper_bound(b, op.args[0], exact), exact(op.args[1])
        if op.code == "sub" and not second and _is_start(op.args[1]):
            return first
        rises = op.code == "sub" or (isinstance(second, Const) and second.value > 0)
        return b(op.code, first, second) if first and second and rises else None
    bounds = [n for n in (upper_bound(b, x, exact) for x in op.args[-2:]) if n is not None]
    if op.code == "min":
        return bounds[0] if bounds else None
    return b("add" if op.code == "add" else "max", *bounds) if len(bounds) == 2 else None


def _is_start(value: Value) -> bool:
    """Whether `value` is `max(..., 0) if k < 0 else k`, as the start of a slice is."""
    if not (value.op and value.op.code == "select"):
        return False
    test, wrapped, plain = value.op.args
    is_sign = test.op is not None and (test.op.code, test.op.args) == ("lt", (plain, ZERO))
    return (
        is_sign
        and wrapped.op is not None
        and (wrapped.op.code, wrapped.op.args[-1]) == ("max", ZERO)
    )
