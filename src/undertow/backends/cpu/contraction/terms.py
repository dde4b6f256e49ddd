"""Finds the products that a function adds up, in a carried variable or by an accumulate."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from undertow.analysis.nest import Nest
from undertow.analysis.reductions import reduction_chain
from undertow.ir.nodes import Block, Op, Value, carried
from undertow.ir.types import F32, F64, DType


@dataclass(eq=False)
class Term:
    """A product that goes into one sum, and nowhere else."""

    op: Op  # This is a `mul`, `mul0` or `fma`.
    place: Op  # This operation adds it to the sum.
    total: Value | None  # This is the result of the loop that carries the sum, if one does.
    factors: list[Value]
    is_negated: bool

    @property
    def dtype(self) -> DType:
        is_wide = F64 in (self.op.result.dtype, (self.total or self.place.args[0]).dtype)
        return F64 if is_wide else F32


def find_terms(nest: Nest) -> list[Term]:
    finder, terms = _Finder(nest), list[Term]()
    carried_on: set[Value] = set()
    for op in nest.order:
        if _adds_floats(op):
            terms += finder.terms(op.args[1], op, None, False)
        for _, param, following, total in carried(op) if op.code == "for" else ():
            if param.dtype in (F32, F64) and param not in carried_on:
                kind, chain = reduction_chain(op, param)
                if kind == "add":
                    carried_on |= chain
                    places: list[Op] = []
                    if _follow_back(op.body, following, chain, places) is param:
                        terms += finder.chain_terms(places[::-1], chain, total)
    return terms


def _follow_back(block: Block, value: Value, chain: set[Value], places: list[Op]) -> Value | None:
    """Returns the value that a sum had on entering `block`, and lists the additions since then.

    It returns None if a choice may drop an addition that has been made.
    """
    for op in reversed(block.ops):
        if value not in op.results:
            continue
        if op.code == "if":
            k = op.results.index(value)
            first, other = (_follow_back(arm, arm.yields[k], chain, places) for arm in op.blocks)
            if first is None or first is not other:
                return None
            value = first
        elif op.blocks:
            value, param, following = next(c[:3] for c in carried(op) if c[3] is value)
            if _follow_back(op.body, following, chain, places) is not param:
                return None
        elif op.code == "select":
            return None
        else:
            places.append(op)
            value = next(arg for arg in op.args if arg in chain)
    return value


def _adds_floats(op: Op) -> bool:
    is_sum = (op.code, op.attr) == ("accumulate", "add") and not op.results
    return is_sum and op.args[0].dtype in (F32, F64)


def _widened(value: Value) -> Value | None:
    """Returns the narrower float of which `value` is a cast."""
    op = value.op
    source = op.args[0] if op and op.code == "cast" else value
    return source if source.dtype.is_float and source.dtype.size < value.dtype.size else None


class _Finder:
    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.uses = Counter(v for op in nest.order for v in op.args)
        self.uses.update(v for op in nest.order for block in op.blocks for v in block.yields)

    def chain_terms(self, places: list[Op], chain: set[Value], total: Value) -> Iterator[Term]:
        for op in places:
            if op.code == "fma":
                yield self.term(op, op, total, False)
            else:
                addend = op.args[op.args[0] in chain]
                yield from self.terms(addend, op, total, op.code == "sub")

    def terms(self, value: Value, place: Op, total: Value | None, negated: bool) -> Iterator[Term]:
        """Yields the products of which `value` is a sum."""
        op = value.op
        if op is None or self.uses[value] > 1 or value.dtype not in (F32, F64):
            return
        if op.code in ("mul", "mul0", "fma"):
            yield self.term(op, place, total, negated)
        if op.code in ("add", "sub", "neg", "fma") or _widened(value):
            for k, addend in enumerate(op.args[2:] if op.code == "fma" else op.args):
                flips = (op.code, k) in (("neg", 0), ("sub", 1))
                yield from self.terms(addend, place, total, negated != flips)

    def term(self, op: Op, place: Op, total: Value | None, negated: bool) -> Term:
        factors, pending = [], list(op.args[:2])
        code, path = "mul0" if op.code == "mul0" else "mul", self.nest.path[op]
        while pending:
            value = pending.pop()
            source = value.op
            if source and (source.code == "neg" or _widened(value)):
                negated ^= source.code == "neg"
                pending.append(source.args[0])
            elif source and source.code == code and self.nest.path[source] == path:
                pending += source.args
            else:
                factors.append(value)
        return Term(op, place, total, factors, negated)
