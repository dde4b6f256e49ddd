"""Which operations and values are needed to compute some others."""

from collections.abc import Iterable
from itertools import takewhile

from undertow.analysis.dependence import Dependence, is_read
from undertow.ir.nodes import Op, Value, carried


def liveness(dependence: Dependence, roots: Iterable[Op | Value]) -> set[Op | Value]:
    """Returns the operations and values that `roots` depend on, through memory and control too."""
    nest = dependence.nest
    live: set[Op | Value] = set()
    work = list(roots)
    given = set(work)
    sources: dict[Value, tuple[Value, ...]] = {}
    # These are the writes to each array that are not yet known to be live.
    unseen = {
        a: {op: None for op in uses if a in op.writes and op not in given}
        for a, uses in nest.uses.items()
    }

    def enter(op: Op) -> None:
        work.extend(op.args[:1] if op.code in ("for", "while") else op.args)
        if op.code == "while":
            work.append(op.body.yields[0])
        if op.code == "tape":
            work.extend(use for use in nest.uses[op.result] if use.code == "reserve")
        if path := nest.path[op]:
            work.append(path[-1][0])
        for array in op.args:
            if array in unseen and is_read(op, array):
                earlier = takewhile(lambda write: nest.can_precede(write, op), unseen[array])
                for write in [w for w in earlier if dependence.may_precede(w, op, array)]:
                    del unseen[array][write]
                    work.append(write)

    for op in nest.order:
        if op.code == "if":
            arms = zip(*(block.yields for block in op.blocks), strict=True)
            sources.update(zip(op.results, arms, strict=True))
        elif op.blocks:
            for initial, param, following, result in carried(op):
                sources[result], sources[param] = (param,), (initial, following)
    while work:
        item = work.pop()
        if item in live:
            continue
        live.add(item)
        if isinstance(item, Op):
            enter(item)
            continue
        work.extend(sources.get(item, ()))
        if item.op in nest.order:
            work.append(item.op)
    return live
