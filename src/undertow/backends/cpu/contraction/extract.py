"""The pass that replaces sums of products, where that pays."""

from math import prod

from undertow.analysis.dependence import Dependence
from undertow.analysis.nest import extents
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.backends.cpu.contraction.blocking import Blocker, plan_blocking
from undertow.backends.cpu.contraction.costs import Planner
from undertow.backends.cpu.contraction.lowering import lower_contractions
from undertow.backends.cpu.contraction.terms import Term, find_terms
from undertow.backends.cpu.schedule.axes import Width
from undertow.backends.interface import Contiguity
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.verify import compiler_pass
from undertow.passes.loops.hoist import hoist
from undertow.passes.serialise import serialise_nested

_LEAST_PRODUCTS = 1 << 15  # A sum of fewer is not worth the time that it takes to compile.


@compiler_pass
def extract_contractions(
    function: Function,
    shape_facts: ShapeFacts,
    contiguities: dict[Value, Contiguity],
    width: Width,
    workers: Value,
) -> Function:
    def analyse(function: Function) -> tuple[Planner, list[Term]]:
        dependence = Dependence(function.body, shape_facts)
        terms = [t for t in find_terms(dependence.nest) if _is_large(dependence.ranges, t)]
        return Planner(dependence, contiguities, width), terms

    planner, terms = analyse(function)
    by_loop: dict[Op, list[Term]] = {}
    for term in terms:
        for loop in planner.nest.loops(term.place):
            if loop.code == "parallel":
                by_loop.setdefault(loop, []).append(term)
    blockings = {
        loop: blocking
        for loop, inside in by_loop.items()
        if (blocking := plan_blocking(planner, loop, inside))
    }
    # A loop is left as it was unless cutting it up pays.
    while terms:
        blocker = Blocker(blockings, workers)
        blocked = blocker.function(function) if blockings else function
        after, found = analyse(blocked) if blockings else (planner, terms)
        plans = after.choose(found, set(blocker.blocked.values()))
        useful = {loop for loop in blocker.blocked.values() if after.pays(loop, found, plans)}
        if useful.issuperset(blocker.blocked.values()):
            if not plans:
                break
            return hoist(
                serialise_nested(lower_contractions(blocked, after.nest, plans)), shape_facts
            )
        blockings = {old: blockings[old] for old, new in blocker.blocked.items() if new in useful}
    return function


def _is_large(ranges: Ranges, term: Term) -> bool:
    loops = [op for op in ranges.nest.loops(term.place) if op.code != "while"]
    counts = [ranges[n] for loop in loops for n in extents(loop)]
    if len(counts) < 3:
        return False
    return not ranges.nonnegative(-prod(counts, start=Polynomial.of(1)) + _LEAST_PRODUCTS)
