"""Gives a loop the axes that its body recovers from one flat counter.

    for t in parallel(n * m):           for i, j in parallel(n, m):
        a[t // m, t % m] = f(t)   ->        a[i, j] = f(i * m + j)

The indices are then linear in the counters, as every later analysis needs them to be.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

from undertow.analysis.nest import Nest, counters, extents
from undertow.analysis.quotients import division_of
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.ir.builder import Values
from undertow.ir.nodes import ONE, Const, Function, Op, Value, const
from undertow.ir.operations import ACCESSES
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass
from undertow.passes.loops.short_axes import LONGEST_AXIS

_MOST_LANES = 64  # A loop this short is best left as a few whole vectors.
_LEAST_ROW = 9  # What the flat counter itself indexes is slower in shorter rows.


class _Split(NamedTuple):
    axis: int
    length: Value  # The new inner axis has this extent.
    rows: list[Value]  # The outer one has the product of these.
    # Each of these divides the counter by `length` times the product of its list.
    divisions: dict[Op, list[Value]]


@compiler_pass
def split_flat_loops(function: Function, shape_facts: ShapeFacts) -> Function:
    """Each round splits one more axis off each loop."""
    while any(map(_divides_a_counter, function.body.walk())):
        ranges = Ranges(Nest(function.body), shape_facts)
        loops = (op for op in ranges.nest.order if op.code in ("for", "parallel"))
        splits = {op: split for op in loops if (split := next(_splits(ranges, op), None))}
        if not splits:
            break
        function = _Splitter(splits).function(function)
    return function


def _divisor(op: Op) -> Value | None:
    """Returns what a quotient or a remainder divides by. Powers of two have been folded."""
    if op.code in ("floordiv", "mod"):
        return op.args[1]
    if op.code in ("shr", "and") and isinstance(op.args[1], Const) and op.result.dtype.size == 8:
        n = int(op.args[1].value)
        size = n + 1 if op.code == "and" else 1 << n if 0 < n < 62 else 0
        return const(size) if size > 1 and size.bit_count() == 1 and size < 1 << 62 else None
    return None


def _divides_a_counter(op: Op) -> bool:
    return _divisor(op) is not None and op.args[0].op is None


def _splits(ranges: Ranges, loop: Op) -> Iterator[_Split]:
    nest = ranges.nest
    for axis, (counter, extent) in enumerate(zip(counters(loop), extents(loop), strict=True)):
        if isinstance(extent, Const) and extent.value <= _MOST_LANES:
            continue
        divisors = {
            op: divisor
            for op in loop.body.walk()
            if (divisor := _divisor(op))
            and op.args[0] is counter
            and not nest.is_defined_in(divisor, loop)
        }
        if not any(op.code in ("floordiv", "shr") for op in divisors):
            continue
        if _only_flattens(loop, {op.result for op in divisors}):
            continue
        is_used_whole = any(counter in op.args and op not in divisors for op in loop.body.walk())
        for length in dict.fromkeys(divisors.values()):
            is_unrolled = isinstance(length, Const) and length.value <= LONGEST_AXIS
            least = 2 if is_unrolled or not is_used_whole else _LEAST_ROW
            if not ranges.nonnegative(ranges[length] - least):
                continue
            rows = _cofactors(ranges, extent, length)
            rest = {op: _cofactors(ranges, divisor, length) for op, divisor in divisors.items()}
            if rows and None not in rest.values():
                yield _Split(axis, length, rows, {op: each or [] for op, each in rest.items()})


def _only_flattens(loop: Op, results: set[Value]) -> bool:
    """Whether the results only index whole reshaped arrays, which one long loop suits best."""
    for op in loop.body.walk():
        if _divisor(op) and op.args[0] in results:
            results.add(op.result)
        elif not results.isdisjoint(op.args):
            if op.code not in ACCESSES or not results.isdisjoint(op.args[: -len(op.indices)]):
                return False
            leading, *others = op.indices
            for trailing in others:
                if not (division := division_of(leading, trailing)):
                    return False
                leading = division.dividend
            if leading in results:
                return False
    return True


def _factors(value: Value) -> list[Value]:
    op = value.op
    return [f for arg in op.args for f in _factors(arg)] if op and op.code == "mul" else [value]


def _cofactors(ranges: Ranges, whole: Value, part: Value) -> list[Value] | None:
    """Returns positive values whose product with `part` is `whole`, if their factors show them."""
    rest = _factors(whole)
    for factor in _factors(part):
        for k, other in sorted(enumerate(rest), key=lambda pair: pair[1] is not factor):
            if isinstance(factor, Const) and isinstance(other, Const):
                if factor.value > 0 and other.value % factor.value == 0:
                    rest[k] = const(other.value // factor.value)
                    break
            elif ranges.equal(ranges[factor], ranges[other]):
                del rest[k]
                break
        else:
            return None
    rest = [factor for factor in rest if factor is not ONE]
    product = reduce(lambda p, factor: p * ranges[factor], rest, ranges[part])
    is_positive = all(ranges.nonnegative(ranges[factor] - 1) for factor in rest)
    return rest if is_positive and ranges.equal(product, ranges[whole]) else None


class _Splitter(Rewriter):
    def __init__(self, splits: dict[Op, _Split]) -> None:
        super().__init__()
        self.splits = splits
        self.known: dict[Op, tuple[_Split, Value, Value]] = {}  # These have the two new counters.

    def product(self, factors: Values) -> Value:
        return reduce(partial(self.b, "mul"), self.all(factors), ONE)

    def visit(self, op: Op) -> Values:
        b = self.b
        if op in self.known:
            split, row, column = self.known[op]
            rest = self.product(split.divisions[op])
            if op.code in ("floordiv", "shr"):
                return (b("floordiv", row, rest),)
            return (b("add", b("mul", b("mod", row, rest), self[split.length]), column),)
        if op not in self.splits:
            return self.copy(op)
        split, args = self.splits[op], self.all(op.args)
        axis, rows, length = split.axis, self.product(split.rows), self[split.length]

        def body(*params: Value) -> Values:
            row, column = params[axis : axis + 2]
            self.known.update(dict.fromkeys(split.divisions, (split, row, column)))
            flat = b("add", b("mul", row, length), column)
            return self.inline(op.body, [*params[:axis], flat, *params[axis + 2 :]])

        if op.code == "parallel":
            b.parallel([*args[:axis], rows, length, *args[axis + 1 :]], lambda at: body(*at))
            return ()

        def each_row(row: Value, *state: Value) -> Values:
            return b.loop(length, state, partial(body, row), op.attr)

        return b.loop(rows, args[1:], each_row, op.attr)
