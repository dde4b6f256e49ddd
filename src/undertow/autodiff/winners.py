"""Differentiates only the iterations that win a search, and not the whole loop.

    for j in range(n):                      (the same loop, detached, which also finds the first
        least = min(least, f(j))     ->      and last j at which f(j) is least)
                                            for j in range(first, last + 1):
                                                least = min(least, f(j))

The second loop usually runs once, and shares the derivative among ties as the first would. A
variable that is set under a condition, as by `if f(j) < least`, is treated in the same way: its
last assignment wins. So is a parallel loop that accumulates a minimum or maximum into one number.
"""

from collections.abc import Iterator
from typing import NamedTuple

from undertow.analysis.effects import codes_in
from undertow.analysis.nest import Nest, counters, extents
from undertow.ir.attributes import Loop
from undertow.ir.builder import Values
from undertow.ir.nodes import ZERO, Block, Const, Function, Op, Value, carried, const, free_values
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass

# These round alike wherever they are compiled, so a candidate made of them can be found again.
_EXACT = frozenset({"load", "index", "dim", "cast", "neg", "abs", "add", "sub", "mul", "fma"})
_SHORT_LOOP = 8  # A loop with a constant count up to this is left alone.


class _Search(NamedTuple):
    column: int  # This is the variable's position among those that a serial loop carries.
    update: Op  # This `min`, `max`, `select`, `if` or `accumulate` takes the candidate.
    arm: int  # The candidate is this arm of a choice.
    candidate: Value
    ops: list[Op]  # These compute the candidate from the loop's counters.


@compiler_pass
def isolate_winners(function: Function, active: set[Value]) -> Function:
    nest, searches = Nest(function.body), {}
    for loop in nest.order:
        count = loop.args[0] if loop.code in ("for", "parallel") else ZERO
        if not isinstance(count, Const) or count.value > _SHORT_LOOP:
            find = _carried_searches if loop.code == "for" else _accumulated_searches
            if found := list(find(nest, loop, active)):
                searches[loop] = found
    return _Isolator(searches).function(function) if searches else function


def _carried_searches(nest: Nest, loop: Op, active: set[Value]) -> Iterator[_Search]:
    for column, (_, param, following, result) in enumerate(carried(loop)):
        update = following.op
        if result not in active or update is None or update not in loop.body.ops:
            continue
        if update.code == "if":
            choices = tuple(arm.yields[update.results.index(following)] for arm in update.blocks)
        elif update.code in ("min", "max", "select"):
            choices = update.args[-2:]
        else:
            continue
        if choices.count(param) != 1 or _has_other_use(loop, update, {param, following}, active):
            continue
        arm = 1 - choices.index(param)
        inside = update.blocks[arm].ops if update.blocks else []
        if (ops := _slice(nest, loop, update, inside, choices[arm])) is not None:
            yield _Search(column, update, arm, choices[arm], ops)


def _accumulated_searches(nest: Nest, loop: Op, active: set[Value]) -> Iterator[_Search]:
    for op in loop.body.ops:
        if op.code != "accumulate" or op.attr not in ("min", "max") or op.indices:
            continue
        cell, candidate = op.args
        is_shared = any(outer.code == "parallel" for outer in nest.loops(loop, cell))
        if cell in active and nest.uses_in(cell, loop) == [op] and not is_shared:
            ops = None if nest.is_defined_in(cell, loop) else _slice(nest, loop, op, [], candidate)
            if ops is not None:
                yield _Search(0, op, 0, candidate, ops)


def _has_other_use(loop: Op, update: Op, values: set[Value], active: set[Value]) -> bool:
    """Whether a derivative also passes through the running value, so that nothing is gained."""
    users = (op for op in loop.body.walk() if op is not update and not values.isdisjoint(op.args))
    return any(active.intersection((*op.results, *op.writes)) for op in users)


def _slice(nest: Nest, loop: Op, update: Op, arm: list[Op], value: Value) -> list[Op] | None:
    """Returns what computes `value` before `update` or in its arm, if that can run again later."""
    needed, found = {value}, []
    for op in reversed([*loop.body.ops[: loop.body.ops.index(update)], *arm]):
        changed = [array for inner in op.walk() for array in _changes(inner)]
        if needed.isdisjoint((*op.results, *changed)):
            continue
        if "print" in codes_in(op):
            return None
        found.append(op)
        needed.update(op.args, free_values(op))
    for each in needed:
        if each in loop.body.params[len(counters(loop)) :]:
            return None
        if each.is_array and not nest.is_defined_in(each, loop):
            if any(each in _changes(op) for op in nest.uses_in(each, loop)):
                return None
    return found[::-1]


def _changes(op: Op) -> Values:
    """Returns the arrays that an operation writes or makes longer."""
    return op.args[:1] if op.code == "reserve" else op.writes


class _Isolator(Rewriter):
    def __init__(self, searches: dict[Op, list[_Search]]) -> None:
        super().__init__()
        self.searches = searches
        self.logs: dict[Op, Value] = {}  # These hold the candidates that might round otherwise.
        self.detached: dict[Op, Value] = {}  # These cells stand in for those of accumulates.

    def visit(self, op: Op) -> Values:
        b = self.b
        if op in self.detached:
            return self.copy(op, [self.detached[op], b("detach", self[op.args[1]])])
        if op not in self.searches:
            return self.copy(op)
        shape = [b("max", n, 0) for n in self.all(extents(op))]
        for search in self.searches[op]:
            is_exact = all(each.code in _EXACT for each in search.ops)
            if search.update.code not in ("if", "select") and not is_exact:
                self.logs[search.update] = b.alloc(search.candidate.dtype, shape, zeroed=False)
        return self.serial(op) if op.code == "for" else self.parallel(op)

    def iteration(self, loop: Op, params: Values) -> list[Value]:
        following = self.inline(loop.body, params)
        for search in self.searches[loop]:
            if log := self.logs.get(search.update):
                value = self.b("detach", self[search.candidate])
                self.b.store(log, value, params[: len(counters(loop))])
        return following

    def serial(self, loop: Op) -> Values:
        b, searches, (count, *inits) = self.b, self.searches[loop], self.all(loop.args)
        choices = [s for s in searches if s.update.code in ("if", "select")]

        def body(k: Value, *state: Value) -> Values:
            following = self.iteration(loop, [k, *state[: len(inits)]])
            for search, winner in zip(choices, state[len(inits) :], strict=True):
                arms = (winner, k) if search.arm else (k, winner)
                following.append(b("select", self[search.update.args[0]], *arms))
            return following

        results = list(b.loop(count, [*inits, *[const(-1)] * len(choices)], body, loop.attr))
        winners = iter(results[len(inits) :])
        for search in searches:
            best, start = b("detach", results[search.column]), inits[search.column]
            if search.update.code in ("if", "select"):
                again = self.choice(loop, search, next(winners), start)
            else:
                again = self.extremum(loop, search, best, start)
            results[search.column] = b("graft", best, again)
        return results[: len(inits)]

    def choice(self, loop: Op, search: _Search, winner: Value, start: Value) -> Value:
        def again() -> Values:
            return [self.candidate(loop, search, [winner])]

        return self.b.branch(self.b("le", 0, winner), again, lambda: [start])[0]

    def extremum(self, loop: Op, search: _Search, best: Value, start: Value) -> Value:
        b = self.b
        first, length = self.winners(loop, search, best)

        def compare(k: Value, value: Value) -> Values:
            return [
                b(search.update.code, value, self.candidate(loop, search, [b("add", first, k)]))
            ]

        return b.loop(length, [start], compare, Loop(reverse=loop.attr.reverse))[0]

    def parallel(self, loop: Op) -> Values:
        b = self.b
        for search in self.searches[loop]:
            cell = self.detached[search.update] = b.alloc(search.candidate.dtype, zeroed=False)
            b.store(cell, b("detach", b.load(self[search.update.args[0]])))
        b.parallel(self.all(loop.args), lambda index: self.iteration(loop, index))
        for search in self.searches[loop]:
            self.accumulate_winners(loop, search)
        return ()

    def accumulate_winners(self, loop: Op, search: _Search) -> None:
        b, update = self.b, search.update
        first, length = self.winners(loop, search, b.load(self.detached[update]))

        def again(index: Values) -> None:
            value = self.candidate(loop, search, [b("add", first, index[0]), *index[1:]])
            b.accumulate(self[update.args[0]], value, (), update.attr)

        b.parallel([length, *self.all(loop.args[1:])], again)

    def candidate(self, loop: Op, search: _Search, index: Values) -> Value:
        again = Rewriter(self.b)
        again.env = {value: self[value] for value in free_values(loop)}
        return again.inline(Block(counters(loop), search.ops, (search.candidate,)), index)[0]

    def winners(self, loop: Op, search: _Search, best: Value) -> tuple[Value, Value]:
        """Returns the start and length of the range of the first counter that has all winners."""
        b, counts, log = self.b, self.all(extents(loop)), self.logs.get(search.update)
        ends = {"min": b("max", counts[0], 0), "max": const(-1)}
        cells = {kind: b.alloc(value.dtype, zeroed=False) for kind, value in ends.items()}

        def locate(index: Values) -> None:
            value = b.load(log, index) if log else self.candidate(loop, search, index)
            wins = b("or", b("eq", value, best), b("ne", best, best))
            for kind, cell in cells.items():
                b.accumulate(cell, b("select", wins, index[0], ends[kind]), (), kind)

        for kind, cell in cells.items():
            b.store(cell, ends[kind])
        b.parallel(counts, locate)
        first, last = map(b.load, cells.values())
        return first, b("add", b("sub", last, first), 1)
