"""Runs across SIMD lanes a loop that filters values into an array.

    for k in range(n):                  for k in range(n):  # 16 lanes
        if x[k] > 0:            ->          append(out, x[k], x[k] > 0, count)
            out[count] = x[k]               count += count_lanes(x[k] > 0)
            count += 1

The lanes then share one count, and no branch depends on the data.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from undertow.analysis.dependence import Dependence
from undertow.analysis.independence import first_link
from undertow.analysis.nest import Nest
from undertow.analysis.ranges import Ranges
from undertow.backends.interface import Contiguity
from undertow.ir.builder import Values
from undertow.ir.nodes import ONE, ZERO, Op, Value, carried
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import I64


class Compaction(NamedTuple):
    position: Value  # The loop carries this count.
    stores: list[Op]
    checks: list[Op]  # These are the bounds checks on it.


def find_compactions(
    dependence: Dependence, contiguities: dict[Value, Contiguity], loop: Op
) -> list[Compaction]:
    """Returns those of a `for`, if nothing else makes its iterations run in order."""
    nest, ranges = dependence.nest, dependence.ranges
    found = [
        compaction
        for first, count, following, _ in carried(loop)
        if count.dtype is I64
        and (compaction := _compaction(nest, loop, count, following))
        and _is_nonnegative(ranges, first, set())
    ]
    stores = [op for each in found for op in each.stores]
    if not found or loop.attr.reverse:
        return []
    for store in stores:
        array = store.args[0]
        is_row = contiguities.get(array) != "strided" and not (array.op and array.op.code == "tape")
        is_fixed = not any(nest.is_defined_in(v, loop) for v in (array, *store.indices[:-1]))
        if not (is_row and is_fixed and nest.uses_in(array, loop) == [store]):
            return []
    known: set[Op | Value] = {*stores, *(each.position for each in found)}
    return [] if first_link(dependence, loop, ignored=known) else found


def _compaction(nest: Nest, loop: Op, count: Value, following: Value) -> Compaction | None:
    """One block must store at `count` and add 1 to it, and nothing else may use it."""
    expected, block = Counter([following]), loop.body
    while (op := following.op) and op.code == "if" and op in block.ops:
        k = op.results.index(following)
        arms = [arm for arm in op.blocks if arm.yields[k] is not count]
        if len(arms) != 1:
            return None
        block, following = arms[0], arms[0].yields[k]
        expected.update((count, following))
    if not (op and op.code == "add" and op.args == (count, ONE)):
        return None
    checks = [op for op in block.ops if op.code == "index" and op.args[0] is count]
    places = {count, *(op.result for op in checks)}
    stores = [op for op in block.ops if op.code == "store" and op.indices and op.args[-1] in places]
    if not stores or any(nest.is_defined_in(v, loop) for op in checks for v in op.args[1:]):
        return None
    expected.update([count] * (1 + len(checks)) + [op.args[-1] for op in stores])
    used = Counter(v for op in loop.body.walk() for v in op.args)
    used.update(v for op in loop.walk() for block in op.blocks for v in block.yields)
    is_private = all(used[v] == expected[v] for v in (*places, *expected))
    return Compaction(count, stores, checks) if is_private else None


def _is_nonnegative(ranges: Ranges, value: Value, assumed: set[Value]) -> bool:
    """Whether it starts from values that are, and only counts upwards from there."""
    if value in assumed or ranges.nonnegative(ranges[value]):
        return True
    assumed.add(value)
    op, sources = value.op, list[Value]()
    if op and op.code == "add" and op.args[1] is ONE:
        sources.append(op.args[0])
    elif op and op.code == "if":
        sources += [arm.yields[op.results.index(value)] for arm in op.blocks]
    else:
        loops = (op for op in ranges.nest.order if op.code in ("for", "while"))
        columns = (column for loop in loops for column in carried(loop))
        sources += next((c[::2] for c in columns if value in c[1::2]), ())
    return bool(sources) and all(_is_nonnegative(ranges, v, assumed) for v in sources)


class Compactor(Rewriter):
    """Builds one iteration. It runs the old body with counts of 0, so that they end as flags."""

    def __init__(self, outer: Rewriter, compactions: Sequence[Compaction]) -> None:
        super().__init__(outer.b)
        self.outer, self.env, self.compactions = outer, outer.env, compactions
        self.checks = {op for each in compactions for op in each.checks}
        self.cells = {
            op: self.b.alloc(op.args[0].dtype) for each in compactions for op in each.stores
        }

    def visit(self, op: Op) -> Values:
        if op in self.cells:
            self.b.store(self.cells[op], self[op.args[1]])
            return ()
        if op in self.checks:
            return (ZERO,)
        return self.copy(op) if op.code == "if" else self.outer.visit(op)

    def iteration(self, loop: Op, params: Values) -> Values:
        b, olds, counts = self.b, loop.body.params, {each.position for each in self.compactions}
        pairs = zip(olds, params, strict=True)
        following = self.inline(loop.body, [ZERO if old in counts else new for old, new in pairs])
        for each in self.compactions:
            k = olds.index(each.position)
            count, is_taken = params[k], b("ne", following[k - 1], 0)
            taken = b.emit("count_lanes", (is_taken,), (I64,)).result
            following[k - 1] = b("add", count, taken)
            for check in each.checks:
                self.check(check, count, following[k - 1])
            for store in each.stores:
                b.loc, value = store.loc, b.load(self.cells[store])
                index = [*self.all(store.indices[:-1]), count]
                b.emit("append", (self[store.args[0]], value, is_taken, *index))
        return following

    def check(self, old: Op, start: Value, stop: Value) -> None:
        """Fails as the first index from `start` to `stop` would that is past the end."""
        b, (extent, *shape) = self.b, self.all(old.args[1:])
        b.loc, first = old.loc, b("max", start, extent)

        def fail() -> None:
            b.index(first, extent, shape, old.attr._replace(required=True))

        if old.attr.failure:
            b.branch(b("lt", first, stop), fail)


def shared_counts(loop: Op) -> set[Value]:
    """Returns the carried variables of a vector loop that `Compactor` has made uniform."""
    steps = {op.result for op in loop.body.ops if op.code == "count_lanes"}
    return {p for _, p, then, _ in carried(loop) if then.op and not steps.isdisjoint(then.op.args)}
