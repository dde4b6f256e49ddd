"""Decides which loops are parallel, whatever the source called them.

    for i in range(n):                      for i in parallel(n):
        for j in range(m):          ->          for j in range(m):
            total += f(i, j)                        part += f(i, j)
                                                total[()] += part

A serial loop whose iterations are independent gains threads, and its derivative replays each
iteration and keeps no tape. A parallel loop that is too short for threads becomes serial, which
lets a loop around it take the threads or the lanes.
"""

from collections.abc import Callable, Iterator
from math import prod

from undertow.analysis.dependence import Dependence
from undertow.analysis.effects import may_stop_or_print
from undertow.analysis.independence import is_independent
from undertow.analysis.nest import Nest, extents
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.analysis.reductions import reduction_kind
from undertow.ir.attributes import Loop
from undertow.ir.builder import Values
from undertow.ir.nodes import Block, Const, Function, Op, Value, const
from undertow.ir.operations import LOOPS
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR, identity
from undertow.ir.verify import compiler_pass
from undertow.passes.equal_extents import is_equality_check
from undertow.passes.serialise import serialise

_LEAST_TRIPS = 16
_LEAST_WORK, _LITTLE_WORK = 1_000_000, 20_000  # These count additions.


@compiler_pass
def parallelise_nests(function: Function) -> Function:
    """Makes the top-level nests parallel, for reverse mode. It needs no sizes."""

    def is_nest(loop: Op) -> bool:
        count, ops = loop.args[0], list(loop.body.walk())
        is_short = isinstance(count, Const) and count.value < _LEAST_TRIPS
        kinds = {reduction_kind(loop, param) for param in loop.body.params[1:]}
        kinds.update(op.attr for op in ops if op.code == "accumulate" and not is_own(op, loop))
        stops = (op for op in ops if may_stop_or_print(op) and not is_equality_check(op))
        has_inner = any(op.code in LOOPS for op in ops)
        # Ties in a serial minimum share their derivative in another way.
        is_plain = kinds <= {"add"} and all(op.code == "index" for op in stops)
        return has_inner and not is_short and is_plain

    def is_own(op: Op, loop: Op) -> bool:
        return dependence.nest.is_defined_in(op.args[0], loop)

    if not (loops := [op for op in function.body.ops if op.code == "for"]):
        return function
    dependence = Dependence(function.body)
    chosen = {op for op in loops if is_nest(op) and is_independent(dependence, op, nested=True)}
    return _Paralleliser(chosen).function(function) if chosen else function


@compiler_pass
def parallelise_long_loops(function: Function, shape_facts: ShapeFacts) -> Function:
    """Makes parallel the outermost independent loops that have enough work and cannot fail."""
    dependence = Dependence(function.body, shape_facts)
    ranges = dependence.ranges

    def pays(loop: Op) -> bool:
        if any(map(may_stop_or_print, loop.walk())) or not is_independent(dependence, loop):
            return False
        is_heavy = ranges.nonnegative(_work(loop, _estimator(ranges)) - _LEAST_WORK)
        return is_heavy and ranges.nonnegative(_estimator(ranges)(loop.args[0]) - _LEAST_TRIPS)

    chosen = set(_outermost(function.body, pays))
    return _Paralleliser(chosen).function(function) if chosen else function


@compiler_pass
def serialise_short_loops(function: Function, shape_facts: ShapeFacts, workers: Value) -> Function:
    """Makes serial the light parallel loops inside others, and outer ones of few iterations."""
    nest = Nest(function.body)
    ranges = Ranges(nest, shape_facts)

    def is_short(loop: Op) -> bool:
        inner = [op for op in loop.body.walk() if op.code in LOOPS]
        if any(op.code == "parallel" for op in nest.loops(loop)):
            return False
        if any(op.code == "parallel" for op in inner):
            trips = prod(map(ranges.__getitem__, loop.args), start=Polynomial.of(1))
            if ranges.nonnegative(ranges[workers] - trips - 1):
                return True
        is_repeated = bool(nest.loops(loop)) and all(op.code != "while" for op in inner)
        return is_repeated and ranges.nonnegative(-_work(loop, ranges.__getitem__) + _LITTLE_WORK)

    return serialise(function, is_short, Loop())


def _outermost(block: Block, chosen: Callable[[Op], bool]) -> Iterator[Op]:
    for op in block.ops:
        if op.code == "for" and chosen(op):
            yield op
        elif op.code != "parallel":
            yield from (loop for inner in op.blocks for loop in _outermost(inner, chosen))


def _estimator(ranges: Ranges) -> Callable[[Value], Polynomial]:
    def estimate(count: Value) -> Polynomial:
        return ranges.estimate(count) or Polynomial.of(_LEAST_TRIPS)

    return estimate


def _work(op: Op, trips: Callable[[Value], Polynomial]) -> Polynomial:
    if not op.blocks:
        return Polynomial.of(SCALAR[op.code].cost if op.code in SCALAR else 4)
    inside = sum((_work(x, trips) for block in op.blocks for x in block.ops), Polynomial.of(0))
    return prod(map(trips, extents(op) if op.code in ("for", "parallel") else ()), start=inside)


class _Paralleliser(Rewriter):
    def __init__(self, loops: set[Op]) -> None:
        super().__init__()
        self.loops = loops

    def visit(self, op: Op) -> Values:
        if op not in self.loops:
            return self.copy(op)
        b, (count, *inits) = self.b, self.all(op.args)
        kinds = [str(reduction_kind(op, param)) for param in op.body.params[1:]]
        neutral = [const(identity(k, v.dtype), v.dtype) for k, v in zip(kinds, inits, strict=True)]
        cells = [b.alloc(init.dtype, zeroed=False) for init in inits]
        for cell, init in zip(cells, inits, strict=True):
            b.store(cell, init)

        def iteration(index: Values) -> None:
            parts = self.inline(op.body, [*index, *neutral])
            for cell, part, kind in zip(cells, parts, kinds, strict=True):
                b.accumulate(cell, part, (), kind)

        b.parallel([count], iteration)
        return [b.load(cell) for cell in cells]
