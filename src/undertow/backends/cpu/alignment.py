"""Where a vector loop should start, so that its vectors do not straddle cache lines.

A loop over `range(1, n)`, or over an array that NumPy allocated, is otherwise split on every
access. It starts a few iterations before 0 instead, with those lanes off. Which iterations share a
vector then depends on an address, so this is not for reductions, nor for `deterministic` runs.
"""

from undertow.backends.launch import Layout
from undertow.ir.builder import Builder
from undertow.ir.nodes import ACCESSES, WRITES, ZERO, Block, Const, Op, Value
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import I64
from undertow.passes.dependence import Dependence

_LINE = 64  # bytes
_LEAST_VECTORS = 4  # in a loop that is worth one more masked vector


def align_loops(block: Block, layouts: dict[Value, Layout]) -> None:
    """Works in place. `skew(n)`, first in a loop's body, says to start `n` iterations before 0.

    `position(array, *index)` is the address of an element, divided by its size.
    """
    facts = Dependence(block)
    for loop, path in facts.nest.path.items():
        if loop.code != "for" or not loop.attr.lanes or not _is_elementwise(facts, loop):
            continue
        anchors = [op for op in loop.body.ops if _is_consecutive(facts, op, loop, layouts)]
        if anchor := next((op for op in anchors if op.code in WRITES), None):
            b = Builder(loc=loop.loc)
            if (skew := _skew(b, loop, anchor)) is not ZERO:
                loop.body.ops.insert(0, Op("skew", (skew,)))
            ops = (path[-1][1] if path else block).ops
            ops[ops.index(loop) : ops.index(loop)] = b.root.ops


def _is_elementwise(facts: Dependence, loop: Op) -> bool:
    sums = [op for op in loop.body.walk() if op.code == "accumulate"]
    return not loop.results and not any(facts.collide(op, op, loop) for op in sums)


def _is_consecutive(facts: Dependence, op: Op, loop: Op, layouts: dict[Value, Layout]) -> bool:
    if op.code not in ACCESSES or not op.indices or layouts.get(op.args[0]) == "strided":
        return False
    nest, counter = facts.nest, loop.body.params[0]
    *leading, last = op.indices
    while last.op and last.op.code == "add" and nest.is_defined_in(last, loop):
        last, other = sorted(last.op.args, key=lambda v: not nest.is_defined_in(v, loop))
        leading.append(other)
    return last is counter and not any(nest.is_defined_in(v, loop) for v in (op.args[0], *leading))


def _skew(b: Builder, loop: Op, anchor: Op) -> Value:
    count, lanes, start = loop.args[0], loop.attr.lanes, Rewriter(b)
    if isinstance(count, Const) and count.value < _LEAST_VECTORS * lanes:
        return ZERO
    start.env[loop.body.params[0]] = ZERO
    start.run([op for op in loop.body.ops if op.code == "add" and _feeds(op, anchor.indices[-1])])
    array = anchor.args[0]
    position = b.emit("position", (array, *start.all(anchor.indices)), (I64,)).result
    skew = b("and", position, min(lanes, _LINE // array.dtype.size) - 1)
    return b("select", b("lt", count, _LEAST_VECTORS * lanes), 0, skew)


def _feeds(op: Op, index: Value) -> bool:
    source = index.op
    if source is None or source.code != "add":
        return False
    return source is op or any(_feeds(op, arg) for arg in source.args)
