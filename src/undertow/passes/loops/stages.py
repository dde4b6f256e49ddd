"""Cuts a kernel at its time loops, so that the host can launch it a step at a time.

    def run(u, steps):                      first:  n = steps;  old = scratch
        old = ut.zeros(u.shape)                     for t in range(n):     (on the host)
        for t in range(steps):        ==>   body:       parallel ...
            parallel ...                    last:   parallel ...
        parallel ...

Only the kernel's outermost statements are cut. A stage is a kernel, and may be cut again.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from undertow.analysis.effects import codes_in
from undertow.ir.builder import Builder
from undertow.ir.nodes import (
    Block,
    Const,
    Function,
    Op,
    Value,
    const,
    free_values,
    is_separate_call,
)
from undertow.ir.operations import ALLOCATIONS
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR
from undertow.ir.types import ArrayType
from undertow.passes.dead_code import remove_dead_code
from undertow.passes.inline import inline


class Stage(NamedTuple):
    """A kernel that takes `inputs`, and then an array of rank 0 to fill for each of `outputs`.

    A float that the original kernel computed comes in such an array too, so it has a derivative.
    """

    function: Function
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


class Section(NamedTuple):
    """`before`, then `op` on the host. The outputs of `before` end with the arguments of `op`."""

    before: Stage
    op: Op | None  # an allocation, or a loop or branch with one of `blocks` for each of its own
    blocks: tuple[Stage, ...]


def is_time_loop(op: Op) -> bool:
    """Whether `op` is a serial loop around a parallel one, or a branch or call that has one."""
    if is_separate_call(op):
        return any(map(is_time_loop, op.attr.function.body.ops))
    if op.code == "if":
        return any(is_time_loop(inner) for block in op.blocks for inner in block.ops)
    return op.code in ("for", "while") and "parallel" in codes_in(op)


def count_steps(block: Block, known: Mapping[Value, object], guess: float) -> float:
    """How many parallel loops it runs, given `known` integers and shapes, and else `guess`."""
    total = 0.0
    for op in block.ops:
        if op.code == "parallel":
            total += 1
        elif is_separate_call(op):
            function = op.attr.function
            given = (
                known.get(v) if v.is_array else evaluate(v, known) if v.dtype.is_integer else None
                for v in op.args
            )
            total += count_steps(
                function.body, dict(zip(function.params, given, strict=True)), guess
            )
        elif op.code == "if":
            total += max(count_steps(arm, known, guess) for arm in op.blocks)
        elif op.blocks and "parallel" in codes_in(op):
            trips = evaluate(op.args[0], known) if op.code == "for" else None
            # The middle iteration stands for all, since inner counts may depend on the counter.
            inside = {**known, op.body.params[0]: trips // 2} if trips else known
            each = count_steps(op.body, inside, guess)
            total += each * (guess if trips is None else max(trips, 1))
    return total


def evaluate(value: Value, known: Mapping[Value, object]) -> int | None:
    """An integer that follows from the kernel's arguments alone."""
    if isinstance(value, Const):
        return int(value.value)
    if value.op is None or not _is_cheap(value.op):
        number = known.get(value)
        return int(number) if isinstance(number, int) else None
    if value.op.code == "dim":
        shape = known.get(value.op.args[0])
        return shape[value.op.attr] if isinstance(shape, tuple) else None
    args = [(evaluate(arg, known), arg.dtype) for arg in value.op.args]
    if any(number is None for number, _ in args):
        return None
    result = Builder()(value.op.code, *(const(*arg) for arg in args), attr=value.op.attr)
    return int(result.value) if isinstance(result, Const) else None


def cut(function: Function) -> list[Section] | None:
    """None if a tape, which only a kernel can hold, would be needed on both sides of a cut."""
    ops = inline(function, is_time_loop).body.ops
    on_host = set(filter(is_time_loop, ops))
    while shared := {op for op in _crossing(ops, on_host) if op.code in ALLOCATIONS} - on_host:
        on_host |= shared
    if any(op.code == "tape" for op in on_host):
        return None
    crossing = _crossing(ops, on_host)
    used = {v for op in ops for v in _uses(op)}
    sections = []
    for run, op in _runs(ops, on_host):
        exports = [
            result
            for each in run
            if each in crossing and not _is_cheap(each)
            for result in each.results
            if result in used
        ]
        args = [arg for arg in op.args if not arg.is_array] if op else []
        before = _stage(function, Block((), run, (*exports, *args)))
        blocks = tuple([_stage(function, block) for block in (op.blocks if op else ())])
        sections.append(Section(before, op, blocks))
    return sections


def _is_cheap(op: Op) -> bool:
    """Integer arithmetic is redone in each stage, where bounds analysis can then see it."""
    if op.code not in SCALAR:
        return op.code == "dim"
    return not any(v.dtype.is_float for v in (*op.args, *op.results))


def _runs(ops: Sequence[Op], on_host: set[Op]) -> list[tuple[list[Op], Op | None]]:
    runs: list[tuple[list[Op], Op | None]] = []
    start = 0
    for k, op in enumerate(ops):
        if op in on_host:
            runs.append((list(ops[start:k]), op))
            start = k + 1
    return [*runs, (list(ops[start:]), None)]


def _uses(op: Op) -> list[Value]:
    """What it needs from earlier, looking through cheap operations."""
    found = list(dict.fromkeys((*op.args, *free_values(op))))
    for value in found:
        if value.op and _is_cheap(value.op):
            found += [arg for arg in value.op.args if arg not in found]
    return found


def _crossing(ops: Sequence[Op], on_host: set[Op]) -> set[Op]:
    """The operations whose results are used outside their own run."""
    crossing: set[Op] = set()
    for run, last in _runs(ops, on_host):
        own = set(run)
        crossing.update(v.op for op in run for v in _uses(op) if v.op and v.op not in own)
        crossing.update(v.op for v in (_uses(last) if last else ()) if v.op)
    return crossing


def _stage(kernel: Function, block: Block) -> Stage:
    rewriter, inputs, params = Rewriter(), [], []
    b = rewriter.b

    def bring(value: Value) -> None:
        if value in rewriter.env:
            return
        if value.op and _is_cheap(value.op):
            for arg in value.op.args:
                if not isinstance(arg, Const):
                    bring(arg)
            rewriter.run([value.op])
            return
        is_boxed = value.dtype.is_float and not value.is_array and value not in kernel.params
        param = Value(ArrayType(value.dtype, ()) if is_boxed else value.type, value.name)
        inputs.append(value)
        params.append(param)
        rewriter.env[value] = b.load(param) if is_boxed else param

    body = Block((), block.ops, block.yields)
    for value in free_values(Op("if", (), blocks=[body])):
        bring(value)
    for value in rewriter.inline(body):
        params.append(Value(ArrayType(value.dtype, ()), value.name))
        b.store(params[-1], value)
    b.root.params = tuple(params)
    remove_dead_code(b.root)
    return Stage(Function(kernel.name, b.root), tuple(inputs), block.yields)
