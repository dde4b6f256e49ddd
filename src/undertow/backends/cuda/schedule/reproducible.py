"""Makes the result of each parallel loop independent of the order of its atomics.

Sums and products of floats are gathered as integers, as `fixed_point` describes. That takes a first
run of the loop, which computes only the terms, and a last pass over the array:

                                    for i in parallel(n):
                                        rank[j[i]] = max(rank[j[i]], rank_of(x[i]))
    for i in parallel(n):           for i in parallel(n):
        a[j[i]] += x[i]     ->          digits[j[i]] += split(x[i], rank[j[i]])
                                    for k in parallel(len(a)):
                                        a[k] += join(digits[k], rank[k])

A loop runs serially instead if it uses the result of an atomic, or also reads or assigns the array.
"""

from functools import partial

from undertow.analysis.dependence import Dependence
from undertow.analysis.liveness import liveness
from undertow.analysis.ranges import ShapeFacts
from undertow.backends.cuda.schedule import fixed_point
from undertow.backends.cuda.schedule.sharing import depends_on_order, sharing
from undertow.backends.private_copies import FixedIndices, group_by_fixed_indices
from undertow.ir.attributes import Loop
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import ONE, ZERO, Block, Function, Op, Value, const
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import F64, I64
from undertow.ir.verify import compiler_pass
from undertow.language.math.terms import Term, apply
from undertow.passes.serialise import serialise


@compiler_pass
def accumulate_as_integers(function: Function, shape_facts: ShapeFacts) -> Function:
    return _Host(Dependence(function.body, shape_facts)).function(function)


def serialise_ordered_atomics(function: Function, shape_facts: ShapeFacts) -> Function:
    """Makes serial each loop whose result would still depend on the order of its atomics."""
    dependence = Dependence(function.body, shape_facts)
    return serialise(function, lambda loop: bool(_ordered_atomics(dependence, loop)), Loop())


def _ordered_atomics(dependence: Dependence, loop: Op) -> list[Op]:
    atomics = sharing(dependence, loop).atomics
    return [op for op in loop.body.walk() if op in atomics and depends_on_order(op)]


def _zeros(b: Builder, shape: Values) -> Value:
    array = b.alloc(I64, shape, zeroed=False)
    b.parallel(shape, partial(b.store, array, ZERO))
    return array


class _Totals:
    """The rank and the digits of each element that some accumulates into one array can reach."""

    def __init__(self, host: Rewriter, first: Op, fixed: FixedIndices, terms: Value) -> None:
        self.b, self.array, self.kind, self.terms = host.b, host[first.args[0]], first.attr, terms
        self.fixed = [index and host[index] for index in fixed]
        self.shape = self.kept(self.b.dims(self.array))
        self.digit_count = fixed_point.digit_count(self.kind, self.array.dtype)
        self.words = _zeros(self.b, [*self.shape, const(1 + self.digit_count)])

    def kept(self, index: Values) -> list[Value]:
        return [i for i, fixed in zip(index, self.fixed, strict=True) if fixed is None]

    def _load(self, array: Value, *index: Value) -> Term:
        return Term(self.b, self.b.load(array, index))

    def _width(self) -> Term:
        return fixed_point.width_for(self._load(self.terms))

    def note_rank(self, x: Term, place: Values) -> None:
        rank = fixed_point.rank_of(self.kind, x)
        self.b.accumulate(self.words, rank.value, [*place, ZERO], "max")
        self.b.accumulate(self.terms, ONE)

    def add_digits(self, x: Term, place: Values) -> None:
        rank = self._load(self.words, *place, ZERO)
        digits = fixed_point.split(self.kind, x, rank, self._width(), self.digit_count)
        for k, digit in enumerate(digits, 1):
            self.b.accumulate(self.words, digit.value, [*place, const(k)])

    def deliver(self, place: Values) -> None:
        words = [self._load(self.words, *place, const(k)) for k in range(1 + self.digit_count)]
        moving = iter(place)
        index = [fixed or next(moving) for fixed in self.fixed]

        def update() -> None:
            total = fixed_point.join(self.kind, words[1:], words[0], self._width())
            new = apply(self.kind, self._load(self.array, *index).cast(F64), total)
            self.b.store(self.array, new.cast(self.array.dtype).value, index)

        # A fixed index may be out of bounds if the loop never used it.
        self.b.branch(words[0].differs(0).value, update)


class _Host(Rewriter):
    def __init__(self, dependence: Dependence) -> None:
        super().__init__()
        self.dependence, self.nest = dependence, dependence.nest

    def visit(self, op: Op) -> Values:
        updates = _ordered_atomics(self.dependence, op) if op.code == "parallel" else []
        if not updates or not all(self.can_wait(update, op) for update in updates):
            return self.copy(op)
        checks = [inner for inner in op.body.walk() if inner.code in ("check", "index")]
        needed = liveness(Dependence(Block((), [op])), [*updates, *checks])
        written = (a for x in op.body.walk() if x in needed and x not in updates for a in x.writes)
        changed = [a for a in dict.fromkeys(written) if not self.nest.is_defined_in(a, op)]
        if any(array.op and array.op.code == "tape" for array in changed):
            return self.copy(op)
        self.convert(op, updates, needed, changed)
        return ()

    def can_wait(self, update: Op, loop: Op) -> bool:
        """Returns whether nothing in the loop would notice if the update came after it."""
        uses = self.nest.uses_in(update.args[0], loop)
        return all(use.attr == update.attr and not use.results for use in uses)

    def convert(
        self, loop: Op, updates: list[Op], needed: set[Op | Value], changed: list[Value]
    ) -> None:
        b, terms, totals = self.b, _zeros(self.b, ()), dict[Op, _Totals]()
        for array in dict.fromkeys(op.args[0] for op in updates):
            own = [op for op in updates if op.args[0] is array]
            for fixed, ops in group_by_fixed_indices(self.nest, loop, own).items():
                totals |= dict.fromkeys(ops, _Totals(self, ops[0], fixed, terms))
        first = _Run(self, totals, needed)
        for array in changed:  # The first run must leave no trace, so it writes copies.
            first.env[array] = b.alloc(array.dtype, b.dims(self[array]), zeroed=False)
            b.copy(first.env[array], self[array])
        first.copy(loop)
        _Run(self, totals, None).copy(loop)
        for each in dict.fromkeys(totals.values()):
            b.parallel(each.shape, each.deliver)


class _Run(Rewriter):
    """Builds the first run, which has only the `needed` operations, or the second if it is None."""

    def __init__(
        self, host: Rewriter, totals: dict[Op, _Totals], needed: set[Op | Value] | None
    ) -> None:
        super().__init__(host.b)
        self.env, self.totals, self.needed = dict(host.env), totals, needed

    def visit(self, op: Op) -> Values:
        if totals := self.totals.get(op):
            step = totals.note_rank if self.needed else totals.add_digits
            step(Term(self.b, self[op.args[1]]).cast(F64), totals.kept(self.all(op.indices)))
            return ()
        if self.needed and op not in self.needed:
            return [const(0, result.dtype) for result in op.results]
        return self.copy(op)
