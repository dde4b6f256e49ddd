"""Which operations can be noticed from outside a function, and so must run."""

from undertow.ir.nodes import Function, Op, const, per_function
from undertow.ir.operations import ALLOCATIONS


def is_observable(op: Op) -> bool:
    """Whether `op` may stop or print, or writes an array that outlives the function."""
    for array in op.writes:
        if array.op is None or array.op.code not in ALLOCATIONS:
            return True
    return may_stop_or_print(op)


def may_stop_or_print(op: Op) -> bool:
    """Whether `op` itself, apart from its blocks, may raise, print or never end."""
    match op.code:
        case "index":
            return bool(op.attr.required and op.attr.failure)
        case "while":
            return not (op.attr and op.attr.terminates)
        case "call":
            return not op.attr.is_replay and _may_fail_or_print(op.attr.function)
    return op.code in ("check", "print")


@per_function
def _may_fail_or_print(function: Function) -> bool:
    """A callee is taken to end, so a call is dropped if nothing needs it."""
    return any(op.code != "while" and may_stop_or_print(op) for op in function.body.walk())


@per_function
def codes_run(function: Function) -> frozenset[str]:
    """The codes of all operations in a finished function, and in whatever it calls."""
    return frozenset().union(*map(codes_in, function.body.ops))


def codes_in(op: Op) -> set[str]:
    """The codes of `op`, of all operations inside it, and of those in whatever it calls."""
    codes = set()
    for inner in op.walk():
        codes.add(inner.code)
        if inner.code == "call":
            codes |= codes_run(inner.attr.function)
    return codes


def is_idle(function: Function) -> bool:
    """Whether the function only adds -0.0 with a derivative grafted on, so it need not run."""
    return all(map(_adds_nothing, filter(is_observable, function.body.walk())))


def _adds_nothing(op: Op) -> bool:
    source = op.args[1].op if (op.code, op.attr) == ("accumulate", "add") else None
    if source is None or source.code != "graft":
        return False
    return source.args[0] is const(-0.0, source.result.dtype)
