"""Finds the values that differ between the SIMD lanes of a vector loop."""

from collections import Counter
from collections.abc import Iterable

from undertow.ir.nodes import Block, Op, Value, carried
from undertow.ir.operations import ALLOCATIONS, WRITES


def varying_values(body: Block, sources: Iterable[Value]) -> set[Value]:
    """Returns the values that may differ between lanes if `sources` do.

    An array in the result needs a copy for each lane. A value that is the same in all lanes that
    compute it is uniform, even under a varying branch. So is a tape of such values, because no row
    is written twice and a lane reads only the rows that it wrote. That needs it to have one store:
    with two, lanes that take different branches could write the same row.
    """
    varying = set(sources)
    ops = list(body.walk())
    stores = Counter(op.args[0] for op in ops if op.code in WRITES)
    tapes = {op.result for op in ops if op.code == "tape" and stores[op.result] < 2}
    varying.update(op.result for op in ops if op.code in ALLOCATIONS and op.result not in tapes)
    while True:
        before = len(varying)
        for op in ops:
            if op.code == "if":
                for result, *arms in zip(op.results, *(b.yields for b in op.blocks), strict=True):
                    if not varying.isdisjoint((op.args[0], *arms)):
                        varying.add(result)
            elif op.blocks:
                _propagate_through_loop(op, varying)
            elif op.code == "accumulate" and op.results:
                varying.add(op.result)
            elif op.code not in ("dim", "length", "count_lanes") and not varying.isdisjoint(
                op.args
            ):
                varying.update(op.results)
                if op.code in WRITES and op.args[0] in tapes:
                    varying.add(op.args[0])
        if len(varying) == before:
            return varying


def diverges(loop: Op, varying: set[Value]) -> bool:
    """Returns whether lanes may leave an inner loop at different times."""
    return loop.args[0] in varying or (loop.code == "while" and loop.body.yields[0] in varying)


def _propagate_through_loop(op: Op, varying: set[Value]) -> None:
    is_divergent = diverges(op, varying)
    if is_divergent:
        varying.update(op.results)
    for initial, param, following, result in carried(op):
        if is_divergent or initial in varying or following in varying:
            varying.update((param, result))
