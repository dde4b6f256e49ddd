"""Recognises the pairs of indices `k // m, k % m` by which a reshaped view finds its element."""

from typing import NamedTuple

from undertow.ir.nodes import Const, Value, const


class Division(NamedTuple):
    dividend: Value
    divisor: Value


def division_of(quotient: Value, remainder: Value) -> Division | None:
    """Returns the division that gives both values, if there is one."""
    first, second = quotient.op, remainder.op
    if not (first and second) or first.args[:1] != second.args[:1]:
        return None
    match (first.code, second.code), first.args[1:] + second.args[1:]:
        case ("floordiv", "mod"), (divisor, same) if divisor is same:
            return Division(first.args[0], divisor)
        case ("shr", "and"), (Const() as bits, Const() as mask) if 0 <= bits.value < 63:
            if mask.value + 1 == 1 << bits.value:
                return Division(first.args[0], const(mask.value + 1))
    return None
