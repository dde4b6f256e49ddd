"""Which numbers of the forward sweep a derivative reads."""

import functools
from collections.abc import Iterator

from undertow.analysis.nest import Nest
from undertow.autodiff.partials import PARTIALS, PRODUCTS
from undertow.ir.builder import Builder
from undertow.ir.nodes import Op, Value
from undertow.ir.operations import ACCESSES
from undertow.ir.scalar import SCALAR
from undertow.ir.types import F64


def differentiated(nest: Nest, active: set[Value]) -> list[Op]:
    """Returns the operations that have a derivative, apart from regions."""
    ops = (op for op in nest.order if not op.blocks)
    return [op for op in ops if not active.isdisjoint((*op.results, *op.writes))]


def numbers_read(op: Op, active: set[Value]) -> Iterator[Value]:
    """Yields the operands and results that the derivative of an operation reads."""
    positions = [k for k, arg in enumerate(op.args) if arg in active]
    if op.code in ACCESSES:
        yield from op.indices if op.attr in (None, "add") else op.args[1:]
    elif op.code in PRODUCTS:
        yield from (op.args[1 - k] for k in positions if k < 2)
    elif op.code in PARTIALS:
        values = *op.args, op.result
        yield from (values[n] for k in positions for n in _partial_reads(op.code, k))
    elif op.code == "select":
        yield op.args[0]
    elif op.code == "call":
        yield from (arg for arg in op.args if not arg.is_array)


def wanted_values(nest: Nest, active: set[Value]) -> set[Value]:
    """Returns what the backward sweep reads, and the values from which it may recompute that."""
    wanted, pending = set[Value](), list[Value]()
    for op in differentiated(nest, active):
        pending += [*numbers_read(op, active), *(region.args[0] for region, _ in nest.path[op])]
    while pending:
        if (value := pending.pop()) not in wanted:
            wanted.add(value)
            if value.op and (value.op.code in SCALAR or value.op.code in ("if", "call")):
                pending += [*value.op.args, *(v for arm in value.op.blocks for v in arm.yields)]
    return wanted


@functools.cache
def _partial_reads(code: str, position: int) -> list[int]:
    """Returns which operands, followed by the result, the partial for one operand reads."""
    *args, result = values = [Value(F64) for _ in range(SCALAR[code].arity + 1)]
    b = Builder()
    build = PARTIALS[code](b, result, *args)[position]
    used = [build(), *(arg for op in b.root.ops for arg in op.args)] if build else []
    return [n for n, value in enumerate(values) if any(value is v for v in used)]
