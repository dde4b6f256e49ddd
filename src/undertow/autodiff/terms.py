"""Builds the terms of a tangent, and gathers their constant factors.

The tangent of `rsqrt(x * x + y * y) ** 3` meets a 2 twice, then -1/2, then 3. Each is kept as the
last factor of its term, where the next one finds it, so that one product is left of the four.
"""

from functools import partial, reduce

from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Const, Value

_LARGEST = 8.0  # Only factors within 8x of 1 are moved, to avoid overflow.


def _split(value: Value) -> tuple[Value, float]:
    """Returns the value without its constant factor, and that factor."""
    op = value.op
    if op and op.code == "neg":
        return op.args[0], -1.0
    if op and op.code == "mul" and isinstance(factor := op.args[1], Const):
        if 1 / _LARGEST <= abs(factor.value) <= _LARGEST and not value.dtype.is_half:
            return op.args[0], factor.value
    return value, 1.0


def times(
    b: Builder,
    code: str,
    tangent: Value,
    factor: Value | float,
    count: int = 1,
    is_new: bool = False,
) -> Value:
    """Builds `tangent * factor * count`. If `factor` is new, its own constant may be moved too."""
    constant = float(count)
    if is_new and isinstance(factor, Value):
        factor, constant = _split(factor)
    if abs(constant) != 1:
        tangent, earlier = _split(tangent)
        constant *= earlier
    return b("mul", b(code, tangent, factor), constant)


def summed(b: Builder, terms: Values) -> Value:
    parts, constants = zip(*map(_split, terms), strict=True)
    if len(terms) > 1 and len(set(constants)) == 1:
        return b("mul", reduce(partial(b, "add"), parts), constants[0])
    return reduce(partial(b, "add"), terms)
