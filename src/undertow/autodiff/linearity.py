"""Decides whether a function only adds, scales and moves the values of some parameters."""

from collections.abc import Iterable

from undertow.autodiff.activity import dependents
from undertow.ir.nodes import Function, Op, Value

_LINEAR_IN_ALL = frozenset({"add", "sub", "neg", "select", "graft", "load", "store", "clone"})
_COMPUTE_NOTHING = frozenset({"dim", "length", "reserve", "print", "check"})


def is_linear(function: Function, positions: Iterable[int], trusts_blas: bool = False) -> bool:
    """Whether it is linear in these parameters, apart from terms that do not depend on them.

    With `trusts_blas` an external call passes, as suits a derivative, where only built-in rules
    apply one to a shadow.
    """
    varying = dependents(function.body, [function.params[k] for k in positions])
    return all(
        _is_linear(op, varying, trusts_blas)
        for op in function.body.walk()
        if not op.blocks and not varying.isdisjoint(op.args)
    )


def _is_linear(op: Op, varying: set[Value], trusts_blas: bool) -> bool:
    varies = [arg in varying for arg in op.args]
    match op.code:
        case "mul" | "mul0" | "fma":
            return not (varies[0] and varies[1])
        case "div":
            return not varies[1]
        case "cast":
            return op.result.dtype.is_float
        case "accumulate":
            return bool(op.attr == "add" or (op.attr == "mul" and not varies[1]))
        case "call":
            positions = [k for k, each in enumerate(varies) if each]
            return is_linear(op.attr.function, positions, trusts_blas)
        case "external":
            return trusts_blas
    return op.code in _LINEAR_IN_ALL or op.code in _COMPUTE_NOTHING
