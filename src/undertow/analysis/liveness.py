"""Which operations and values are needed to compute some others."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile

from undertow.analysis.dependence import Dependence, is_read
from undertow.ir.nodes import Const, Op, Value, carried
from undertow.ir.operations import ACCESSES

Index = tuple[Value, ...] | None


class _Writes:
    """The writes that are not yet known to be live, by array and by constant index."""

    def __init__(self, dependence: Dependence, live: set[Op | Value]) -> None:
        self._dependence = dependence
        self._groups: dict[Value, dict[Index, dict[Op, None]]] = defaultdict(dict)
        for array, uses in dependence.nest.uses.items():
            for op in uses:
                if array in op.writes and op not in live:
                    self._groups[array].setdefault(_constant_index(op), {})[op] = None

    def take_seen_by(self, read: Op, array: Value) -> list[Op]:
        """Removes and returns those whose values `read` may see."""
        dependence, groups = self._dependence, self._groups[array]
        index, seen = _constant_index(read), []
        for key in groups if index is None else (index, None):
            group = groups.get(key, {})
            earlier = takewhile(lambda write: dependence.nest.can_precede(write, read), group)
            for write in [w for w in earlier if dependence.may_precede(w, read, array)]:
                del group[write]
                seen.append(write)
        return seen


def _constant_index(op: Op) -> Index:
    is_constant = op.code in ACCESSES and all(isinstance(i, Const) for i in op.indices)
    return op.indices if is_constant else None


def liveness(dependence: Dependence, roots: Iterable[Op | Value]) -> set[Op | Value]:
    """Returns the operations and values that `roots` depend on, through memory and control too."""
    nest = dependence.nest
    live: set[Op | Value] = set()
    work = list(roots)
    sources: dict[Value, tuple[Value, ...]] = {}
    writes = _Writes(dependence, set(work))

    def enter(op: Op) -> None:
        work.extend(op.args[:1] if op.code in ("for", "while") else op.args)
        if op.code == "while":
            work.append(op.body.yields[0])
        if op.code == "tape":
            work.extend(use for use in nest.uses[op.result] if use.code == "reserve")
        if path := nest.path[op]:
            work.append(path[-1][0])
        for array in op.args:
            if array.is_array and is_read(op, array):
                work.extend(writes.take_seen_by(op, array))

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
