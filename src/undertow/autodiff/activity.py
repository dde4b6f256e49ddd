"""Which values carry a derivative. An array counts as one value, for its whole life."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from undertow.autodiff.partials import PARTIALS, PRODUCTS
from undertow.ir.nodes import WRITES, Block, Const, Op, Value, carried

Flow = tuple[Value, Value]


def _flows(op: Op) -> Iterator[Flow]:
    """Pairs (source, target) where data passes from one to the other."""
    if op.code in WRITES:
        yield op.args[1], op.args[0]
    elif op.code == "if":
        for block in op.blocks:
            yield from zip(block.yields, op.results, strict=True)
    elif op.blocks:
        for initial, param, following, result in carried(op):
            yield from ((initial, param), (following, param), (param, result))
    elif op.code != "dim":
        yield from ((arg, result) for arg in op.args for result in op.results)


def _reach(starts: Iterable[Value], flows: Iterable[Flow]) -> set[Value]:
    targets = defaultdict(list)
    for source, target in flows:
        targets[source].append(target)
    found, work = set(), list(starts)
    while work:
        value = work.pop()
        if value not in found and not isinstance(value, Const):
            found.add(value)
            work += targets[value]
    return found


def dependents(block: Block, inputs: Iterable[Value]) -> set[Value]:
    """`inputs`, and every float whose data comes from them."""
    flows = (flow for op in block.walk() for flow in _flows(op))
    return _reach(inputs, (flow for flow in flows if flow[1].dtype.is_float))


def active_values(block: Block, inputs: Iterable[Value]) -> set[Value]:
    """`inputs`, and what varies smoothly with them and affects a result or a parameter."""
    flows = [
        (source, target)
        for op in block.walk()
        if op.blocks or op.code in PARTIALS or op.code in PRODUCTS or op.code in _SMOOTH
        for source, target in _flows(op)
        if source.dtype.is_float and target.dtype.is_float
    ]
    inputs = list(inputs)
    outputs = [*block.yields, *(p for p in block.params if p.is_array)]
    useful = _reach(outputs, ((target, source) for source, target in flows))
    return (_reach(inputs, flows) & useful) | set(inputs)


_SMOOTH = WRITES | {"load", "clone", "select", "cast", "call"}
