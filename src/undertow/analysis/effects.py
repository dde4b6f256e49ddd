"""Which of its array parameters a kernel reads and writes."""

from collections.abc import Iterable

from undertow.ir.nodes import ALLOCATIONS, WRITES, Block, Effects, Function, Op, const


def effects(function: Function) -> Effects:
    return function.effects()


def is_observable(op: Op) -> bool:
    if op.code in WRITES:
        source = op.args[0].op
        return source is None or source.code not in ALLOCATIONS
    if op.code == "index":
        return bool(op.attr.required and op.attr.failure)
    if op.code == "while":
        return not (op.attr and op.attr.terminates)
    if op.code == "call":
        return any(map(is_observable, _tests(op.attr.function.body)))
    return op.code in ("check", "print")


def _tests(block: Block) -> Iterable[Op]:
    return (op for op in block.walk() if op.code != "while")


def is_idle(function: Function) -> bool:
    """Whether all that it does is add -0.0, with a derivative grafted on, so it need not run."""
    return all(map(_adds_nothing, filter(is_observable, function.body.walk())))


def _adds_nothing(op: Op) -> bool:
    source = op.args[1].op if (op.code, op.attr) == ("accumulate", "add") else None
    if source is None or source.code != "graft":
        return False
    return source.args[0] is const(-0.0, source.result.dtype)
