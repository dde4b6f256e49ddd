"""Recognises the carried variables of a loop that are reductions."""

from collections.abc import Iterable

from undertow.ir.nodes import Block, Op, Value, carried

_REDUCERS = {"add": "add", "sub": "add", "fma": "add", "mul": "mul", "min": "min", "max": "max"}


def reduction_kind(loop: Op, param: Value) -> str | None:
    """Returns the kind of reduction that a carried variable is, or None if it is not one.

    Every path from the variable to its next value must combine it once, by one operator, and
    nothing else may use it. SIMD lanes or threads can then each keep a part of it.
    """
    return reduction_chain(loop, param)[0]


def reduction_chain(loop: Op, param: Value) -> tuple[str | None, set[Value]]:
    """Returns the `reduction_kind`, and the values that hold the reduction on its way."""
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
        return None, chain
    if any((following in chain) != (p is param) for _, p, following, _ in carried(loop)):
        return None, chain
    return kinds.pop() if kinds else "max", chain  # If no path changes it, any kind will do.
