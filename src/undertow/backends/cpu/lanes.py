"""How values differ between the SIMD lanes of a vector loop."""

from collections.abc import Iterable

from undertow.ir.nodes import ALLOCATIONS, WRITES, Block, Op, Value, carried

_REDUCERS = {"add": "add", "sub": "add", "fma": "add", "mul": "mul", "min": "min", "max": "max"}


def varying_values(body: Block, sources: Iterable[Value]) -> set[Value]:
    """All that may differ between lanes if `sources` do. An array here has a copy for each lane.

    A value that is the same in all lanes that compute it is uniform, even under a varying branch.
    So is a tape of such values: no row is written twice, and a lane reads only rows that it wrote.
    """
    varying = set(sources)
    ops = list(body.walk())
    tapes = {op.result for op in ops if op.code == "tape"}
    varying.update(op.result for op in ops if op.code in ALLOCATIONS and op.code != "tape")
    while True:
        before = len(varying)
        for op in ops:
            if op.code == "if":
                for result, *arms in zip(op.results, *(b.yields for b in op.blocks), strict=True):
                    if not varying.isdisjoint((op.args[0], *arms)):
                        varying.add(result)
            elif op.blocks:
                _loop(op, varying)
            elif op.code == "accumulate" and op.results:
                varying.add(op.result)
            elif op.code not in ("dim", "length") and not varying.isdisjoint(op.args):
                varying.update(op.results)
                if op.code in WRITES and op.args[0] in tapes:
                    varying.add(op.args[0])
        if len(varying) == before:
            return varying


def diverges(loop: Op, varying: set[Value]) -> bool:
    """Whether lanes may leave an inner loop at different times."""
    return loop.args[0] in varying or (loop.code == "while" and loop.body.yields[0] in varying)


def _loop(op: Op, varying: set[Value]) -> None:
    uneven = diverges(op, varying)
    if uneven:
        varying.update(op.results)
    for initial, param, following, result in carried(op):
        if uneven or initial in varying or following in varying:
            varying.update((param, result))


def reduction_kind(loop: Op, param: Value) -> str | None:
    """The kind of reduction that a carried variable is, if lanes can each keep a part of it.

    Every path from the variable to its next value must combine it, once, by one operator, and
    nothing else may see it.
    """
    chain, kinds = {param}, set()

    def passes_on(sources: Iterable[Value], target: Value) -> bool:
        inside = {v in chain for v in sources}
        if True in inside:
            chain.add(target)
        return len(inside) == 1

    def visit(block: Block) -> bool:
        for op in block.ops:
            used = [k for k, arg in enumerate(op.args) if arg in chain]
            if op.blocks:
                columns = carried(op)
                chain.update(column[1] for column in columns if column[0] in chain)
                if 0 in used or not all(map(visit, op.blocks)):
                    return False
                joins = [((first, then), result) for first, _, then, result in columns]
                if op.code == "if":
                    arms = zip(*(b.yields for b in op.blocks), strict=True)
                    joins = list(zip(arms, op.results, strict=True))
                if not all(passes_on(*join) for join in joins):
                    return False
            elif op.code == "select" and used == [1, 2]:
                chain.add(op.result)
            elif used:
                allowed = {"sub": [[0]], "fma": [[2]]}.get(op.code, [[0], [1]])
                if op.code not in _REDUCERS or used not in allowed:
                    return False
                kinds.add(_REDUCERS[op.code])
                chain.add(op.result)
        return True

    if param.dtype.is_half or not visit(loop.body) or len(kinds) > 1:
        return None
    if any((following in chain) != (p is param) for _, p, following, _ in carried(loop)):
        return None
    return kinds.pop() if kinds else "max"  # unchanged on every path; any operator will do
