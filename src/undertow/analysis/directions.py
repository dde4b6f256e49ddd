"""Which values of a derivative kernel differ from one direction to the next."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from undertow.analysis.nest import region_flows
from undertow.ir.nodes import Block, Const, Op, Value
from undertow.ir.operations import ACCESSES


class Wide(NamedTuple):
    """`values` differ between directions. An array counts as one value, for its whole life.

    The `opaque` operations are the calls that take such a value, and the branches, loops and
    accesses that one steers, which only a custom rule can give.
    """

    values: set[Value]
    opaque: set[Op]


def wide_values(block: Block, inputs: Iterable[Value]) -> Wide:
    """Follows `inputs` through data and control."""
    targets, steered = defaultdict[Value, list[Value]](list), defaultdict[Value, list[Op]](list)
    for op in block.walk():
        for source, target in _flows(op):
            targets[source].append(target)
        for value in _controls(op):
            steered[value].append(op)
    found, work = Wide(set(), set()), list(inputs)
    while work:
        value = work.pop()
        if value in found.values or isinstance(value, Const):
            continue
        found.values.add(value)
        found.opaque.update(steered[value])
        work += targets[value]
        for inner in (inner for op in steered[value] for inner in op.walk()):
            work += [*inner.results, *inner.writes, *(p for b in inner.blocks for p in b.params)]
    return found


def _flows(op: Op) -> Iterator[tuple[Value, Value]]:
    if op.blocks:
        yield from region_flows(op)
    elif op.code not in ("dim", "length"):
        yield from ((arg, target) for arg in op.args for target in (*op.results, *op.writes))


def _controls(op: Op) -> tuple[Value, ...]:
    if op.code in ACCESSES:
        return op.indices
    if op.code in ("call", "external", "parallel"):
        return op.args
    if op.code == "while":
        return op.args[0], op.body.yields[0]
    return op.args[:1] if op.blocks else ()
