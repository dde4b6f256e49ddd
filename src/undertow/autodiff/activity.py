"""Which values carry a derivative. An array counts as one value, for its whole life."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from undertow.analysis.nest import region_flows
from undertow.autodiff.partials import PARTIALS, PRODUCTS
from undertow.ir.nodes import Block, Const, Function, Op, Value, per_function
from undertow.ir.operations import WRITES

Flow = tuple[Value, Value]  # A flow is a source, and a target that gets data from it.

_SMOOTH = {*PARTIALS, *PRODUCTS, *WRITES, "load", "clone", "select", "cast", "call", "external"}


def dependents(block: Block, inputs: Iterable[Value]) -> set[Value]:
    """Returns `inputs`, and every float whose data comes from them."""
    flows = (flow for op in block.walk() for flow in _flows(op))
    return _reach(inputs, (flow for flow in flows if flow[1].dtype.is_float))


def active_values(block: Block, inputs: Iterable[Value]) -> set[Value]:
    """Returns `inputs`, and what varies smoothly with them and affects a result or a parameter."""
    flows, inputs = _smooth_flows(block), list(inputs)
    outputs = [*block.yields, *(p for p in block.params if p.is_array)]
    useful = _reach(outputs, ((target, source) for source, target in flows))
    return (_reach(inputs, flows) & useful) | set(inputs)


def active_parameters(function: Function, active: Iterable[int]) -> tuple[int, ...]:
    """Returns the positions in `active`, and those of the arrays that get an active value."""
    values = active_values(function.body, [function.params[k] for k in active])
    return tuple(k for k, param in enumerate(function.params) if param in values)


def _flows(op: Op) -> Iterator[Flow]:
    if op.code in WRITES:
        yield op.args[1], op.args[0]
    elif op.blocks:
        yield from region_flows(op)
    elif op.code != "dim":
        yield from ((arg, target) for arg in op.args for target in (*op.results, *op.writes))


def _smooth_flows(block: Block) -> list[Flow]:
    flows: list[Flow] = []
    for op in block.walk():
        if op.code == "call" and op.attr.separate and not op.attr.has_rules:
            ends = (*op.args, *op.results)
            flows += [(ends[source], ends[target]) for source, target in _summary(op.attr.function)]
        elif op.blocks or op.code in _SMOOTH:
            flows += _flows(op)
    return [flow for flow in flows if flow[0].dtype.is_float and flow[1].dtype.is_float]


@per_function
def _summary(function: Function) -> list[tuple[int, int]]:
    """Returns the smooth flows through a function, by position in its parameters and results."""
    flows, ends = _smooth_flows(function.body), (*function.params, *function.body.yields)
    reached = [_reach([param], flows) for param in function.params]
    return [(k, n) for k, found in enumerate(reached) for n, end in enumerate(ends) if end in found]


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
