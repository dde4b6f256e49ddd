"""Recognises iterations that each update their own segment of an array, as rows of CSR do.

    for i in parallel(n):
        for k in range(starts[i], starts[i + 1]):
            values[k] += ...

The segments cannot overlap if `starts` never falls, which the launch tests in one quick pass.
"""

from typing import NamedTuple

from undertow.analysis.dependence import Dependence
from undertow.analysis.polynomial import Polynomial
from undertow.ir.attributes import Loop
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import TRUE, Op, Value


class Segments(NamedTuple):
    """Iteration `i` has the segment from `starts[i + shift]` to the next element."""

    starts: Value
    shift: int

    def are_apart(self, b: Builder, starts: Value, count: Value, lanes: int) -> Value:
        """Emits the test, given the new values of the array and of the loop's extent."""

        def step(i: Value, rises: Value) -> Values:
            low, high = (b.load(starts, [b("add", i, self.shift + n)]) for n in (0, 1))
            return [b("min", rises, b("and", b("le", 0, low), b("le", low, high)))]

        return b.loop(count, [TRUE], step, Loop(lanes=lanes if lanes > 1 else 0))[0]


def find_segments(dependence: Dependence, loop: Op, uses: list[Op]) -> Segments | None:
    """Returns the segments to which all uses of an array keep, along its first axis."""
    if len(loop.args) > 1 or not all(op.code == "accumulate" and op.indices for op in uses):
        return None
    found, *others = {_segments(dependence, loop, op.indices[0]) for op in uses}
    return None if others else found


def _segments(dependence: Dependence, loop: Op, index: Value) -> Segments | None:
    nest, ranges = dependence.nest, dependence.ranges
    op = index.op.args[0].op if index.op and index.op.code == "index" else index.op
    if op is None or op.code != "add":
        return None
    for start, counter in (op.args, op.args[::-1]):
        inner = nest.owner.get(counter)
        count = inner.args[0].op if inner and inner.code == "for" else None
        if not (inner and count and counter is inner.body.params[0]):
            continue
        if count.code not in ("sub", "sub_saturated") or count.args[1] is not start:
            continue
        high, low = loads = [_source(v) for v in count.args]
        if not (low and high) or any(each not in loop.body.ops for each in loads):
            continue
        starts, row = low.args[0], ranges[low.indices[0]]
        shift = (row - Polynomial.of(loop.body.params[0])).constant
        is_next = high.args[0] is starts and ranges[high.indices[0]] == row + 1
        # A load that still has a bounds check, or follows one, is not safe to make in advance.
        is_safe = not any(each.code == "check" for each in loop.body.ops) and all(
            not (i.op and i.op.code == "index") for i in (low.indices[0], high.indices[0])
        )
        is_fixed = not nest.is_defined_in(starts, loop)
        if shift is not None and is_next and is_safe and is_fixed:
            if not any(each.writes for each in nest.uses_in(starts, loop)):
                return Segments(starts, shift)
    return None


def _source(value: Value) -> Op | None:
    """Returns the load from an integer array of rank 1 that gives `value`, perhaps widened."""
    op = value.op.args[0].op if value.op and value.op.code == "cast" else value.op
    is_load = op and op.code == "load" and len(op.indices) == 1
    return op if op and is_load and op.result.dtype.kind == "i" else None
