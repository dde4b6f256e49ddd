"""Turns accumulates that collide into gathers, which compute each term where it is to be added.

    for i in parallel(n):                   for p in parallel(n + 1):
        a[i] += f(i)                ->          a[p] += (f(p) if p < n) + (g(p - 1) if p > 0)
        a[i + 1] += g(i)

    for i in parallel(n):                   for j in parallel(m):
        for j in range(m):          ->          for i in range(n):
            a[j] += f(i, j)                         a[j] += f(i, j)

The first example is the adjoint of a stencil. The second is the adjoint of a sum over pairs, or of
a matrix product. The gather runs before the rest of the loop, so it sees the arrays as the loop
would have. That is valid if the terms depend on nothing that the loop writes.
"""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod

from undertow.analysis.dependence import Dependence
from undertow.analysis.liveness import liveness
from undertow.analysis.nest import counters, extents
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import ShapeFacts
from undertow.backends.cuda.schedule.sharing import sharing
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, Value, const
from undertow.ir.operations import LOOPS, WRITES
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR, identity
from undertow.ir.verify import compiler_pass

LEAST_ITERATIONS = 1 << 18  # In a shorter loop, atomics cost less than another launch.
_MOST_OFFSETS = 27
_MOST_RECOMPUTED = 300  # This limits the cost of each element of a gather, in additions.


@compiler_pass
def gather(function: Function, shape_facts: ShapeFacts, always: bool) -> Function:
    """Makes gathers where they pay, or `always`, since a gather adds in a fixed order."""
    dependence = Dependence(function.body, shape_facts)
    return _Gatherer(dependence, always).function(function)


class _Gatherer(Rewriter):
    def __init__(self, dependence: Dependence, always: bool) -> None:
        super().__init__()
        self.dependence, self.nest, self.ranges = dependence, dependence.nest, dependence.ranges
        self.always = always
        self.moved: set[Op] = set()

    def visit(self, op: Op) -> Values:
        if op in self.moved:
            return ()
        if op.code == "parallel":
            self.split(op)
        return self.copy(op)

    def split(self, loop: Op) -> None:
        nest, contended = self.nest, sharing(self.dependence, loop).atomics
        stencils: dict[Value, list[Op]] = {}
        interchanges: dict[tuple[tuple[Op, ...], frozenset[Value]], list[Op]] = {}
        for op in filter(contended.__contains__, loop.body.walk()):
            uses = nest.uses_in(op.args[0], loop)
            if op.args[0].dtype.is_half or any(u.attr != op.attr or u.results for u in uses):
                continue
            loops = tuple(nest.loops(op)[len(nest.loops(loop)) :])
            owners = frozenset(self.owners(op, loops))
            if owners and not owners.issuperset(counters(loop)):
                interchanges.setdefault((loops, owners), []).append(op)
            elif owners and len(loops) == 1:
                stencils.setdefault(op.args[0], []).append(op)
        for (loops, owners), ops in interchanges.items():
            if self.is_long(loops) and self.is_affordable([ops], loops):
                self.interchange(ops, loops, owners)
        for array, ops in stencils.items():
            groups: dict[tuple[int, ...], list[Op]] = {}
            for op in ops:
                groups.setdefault(self.offsets(op, loop), []).append(op)
            is_whole = len(ops) == len(nest.uses_in(array, loop))
            if is_whole and 1 < len(groups) <= _MOST_OFFSETS and self.is_long([loop]):
                if self.is_affordable(list(groups.values()), [loop]):
                    self.stencil(groups, loop)

    def owners(self, op: Op, loops: Sequence[Op]) -> list[Value]:
        """Returns the counters that select the element of `op`, or none if its index is complex."""
        moves = partial(self.nest.is_defined_in, region=loops[0])
        regular = {
            counter
            for loop in loops
            if loop.code != "while" and not any(map(moves, extents(loop)))
            for counter in counters(loop)
        }
        found = [self.counter_in(index) for index in filter(moves, op.indices)]
        return found if regular.issuperset(found) and len(set(found)) == len(found) else []

    def counter_in(self, index: Value) -> Value:
        """Returns the value from which `index` differs by a constant, or else `index` itself."""
        form = self.ranges[index]
        atom = next(form.atoms(), None)
        return atom if atom and form - form.offset == Polynomial.of(atom) else index

    def offsets(self, op: Op, loop: Op) -> tuple[int, ...]:
        moving = [i for i in op.indices if self.nest.is_defined_in(i, loop)]
        found = {self.counter_in(index): self.ranges[index].offset for index in moving}
        return tuple(found[counter] for counter in counters(loop))

    def is_long(self, loops: Sequence[Op]) -> bool:
        counts = (self.ranges[n] for loop in loops if loop.code != "while" for n in extents(loop))
        iterations = prod(counts, start=Polynomial.of(1))
        return self.always or self.ranges.nonnegative(iterations - LEAST_ITERATIONS)

    def is_affordable(self, groups: list[list[Op]], loops: Sequence[Op]) -> bool:
        """Returns whether each group's terms are cheap to compute apart from the loop."""
        cost = 0
        for ops in groups:
            live = liveness(self.dependence, ops)
            needed = [op for op in loops[0].body.walk() if op in live and op not in ops]
            if any(op.code in WRITES or (op.code in LOOPS and op not in loops) for op in needed):
                return False
            if any(loop.code == "while" or live & {*loop.body.params[1:]} for loop in loops[1:]):
                return False
            cost += sum(SCALAR[op.code].cost if op.code in SCALAR else 2 for op in needed)
        return self.always or cost <= _MOST_RECOMPUTED

    def interchange(self, ops: list[Op], loops: Sequence[Op], owners: frozenset[Value]) -> None:
        b, outermost = self.b, loops[0]
        spans = {k: n for loop in loops for k, n in zip(counters(loop), extents(loop), strict=True)}
        parallel = [counter for counter in spans if counter in owners]
        serial = [counter for counter in counters(outermost) if counter not in owners]

        def nest(*index: Value) -> None:
            done = len(index) - len(parallel)
            if done < len(serial):
                b.loop(self[spans[serial[done]]], (), partial(nest, *index))
            else:
                bound = dict(zip([*parallel, *serial], index, strict=True))
                _Slice(self, ops, bound, {}).iteration(outermost)

        b.parallel([self[spans[counter]] for counter in parallel], lambda index: nest(*index))
        self.moved.update(ops)

    def stencil(self, groups: dict[tuple[int, ...], list[Op]], loop: Op) -> None:
        b, sizes = self.b, self.all(loop.args)
        ops = [op for group in groups.values() for op in group]
        lows, highs = ([f(axis) for axis in zip(*groups, strict=True)] for f in (min, max))
        array, kind = self[ops[0].args[0]], ops[0].attr
        neutral = const(identity(kind, array.dtype), array.dtype)

        def element(position: Values) -> None:
            place = {
                k: b("add", p, low)
                for k, p, low in zip(counters(loop), position, lows, strict=True)
            }
            targets = {
                op: tuple(place.get(self.counter_in(i), self[i]) for i in op.indices) for op in ops
            }
            cells = {index: b.alloc(array.dtype, zeroed=False) for index in targets.values()}
            for cell in cells.values():
                b.store(cell, neutral)
            for offsets, group in groups.items():
                source = {k: b("sub", place[k], c) for k, c in zip(place, offsets, strict=True)}
                pairs = zip(source.values(), sizes, strict=True)
                inside = (b("and", b("le", 0, i), b("lt", i, n)) for i, n in pairs)
                terms = _Slice(self, group, source, {op: cells[targets[op]] for op in group})
                b.branch(reduce(partial(b, "and"), inside), partial(terms.iteration, loop))
            for index, cell in cells.items():
                total = b.load(cell)  # An element that got no term may not exist.
                b.branch(b("ne", total, neutral), partial(b.accumulate, array, total, index, kind))

        spans = zip(sizes, lows, highs, strict=True)
        b.parallel([b("add", n, high - low) for n, low, high in spans], element)
        self.moved.update(ops)


class _Slice(Rewriter):
    """Builds only what `roots` need. A loop whose counter is `bound` runs just that iteration."""

    def __init__(
        self, outer: _Gatherer, roots: list[Op], bound: dict[Value, Value], cells: dict[Op, Value]
    ) -> None:
        super().__init__(outer.b)
        self.env = dict(outer.env)
        self.live, self.bound, self.cells = liveness(outer.dependence, roots), bound, cells

    def iteration(self, loop: Op) -> None:
        self.inline(loop.body, [self.bound[counter] for counter in counters(loop)])

    def visit(self, op: Op) -> Values:
        if op not in self.live:
            return [const(0, result.dtype) for result in op.results]
        if op in self.cells:
            self.b.accumulate(self.cells[op], self[op.args[1]], (), op.attr)
            return ()
        if op.code == "for" and op.body.params[0] in self.bound:
            return self.inline(op.body, [self.bound[op.body.params[0]], *self.all(op.args[1:])])
        return self.copy(op)
