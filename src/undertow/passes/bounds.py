"""Removes the wrapping and testing of indices that are provably in range, and like checks."""

from undertow.analysis.nest import Nest
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.ir.builder import Values
from undertow.ir.nodes import Const, Function, Op, Value
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import F64, I64

_UNWRAPPED = 2**62  # proofs are about whole numbers, and an i64 within this is one


def remove_bounds_checks(function: Function, shape_facts: ShapeFacts) -> Function:
    return _Remover(Ranges(Nest(function.body), shape_facts)).function(function)


class _Remover(Rewriter):
    def __init__(self, ranges: Ranges) -> None:
        super().__init__()
        self.ranges = ranges
        self.seen: dict[Value, list[Op]] = {}

    def _is_same_test(self, earlier: Op, op: Op) -> bool:
        ranges, path = self.ranges, self.ranges.nest.path
        if path[op][: len(path[earlier])] != path[earlier] or (
            op.attr.failure
            and not (earlier.attr.failure and earlier.attr.required >= op.attr.required)
        ):
            return False
        return ranges.equal(ranges[op.args[1]], ranges[earlier.args[1]])

    def _holds(self, test: Value, at: Op) -> bool:
        op = test.op
        if op and op.code == "and":
            return all(self._holds(part, at) for part in op.args)
        if op and op.code == "eq" and op.args[0].dtype is I64:
            return self.ranges.equal(*(self.ranges[side] for side in op.args))
        if op is None or op.code not in ("lt", "le"):
            return False
        low, high = op.args
        if low.dtype is I64:
            least, most = self.ranges[low], self.ranges[high]
            gaps = most - least - int(op.code == "lt"), least + _UNWRAPPED, -most + _UNWRAPPED
            return all(self.ranges.nonnegative(gap, at) for gap in gaps)
        # The size of a scratch array, which is multiplied out in f64 so that it cannot wrap.
        size = self._product(low) if low.dtype is F64 else None
        if size is None or not (isinstance(high, Const) and 1 <= high.value < 2**53):
            return False
        return self.ranges.nonnegative(-size + (int(high.value) - 1), at)

    def _product(self, value: Value) -> Polynomial | None:
        if isinstance(value, Const):
            return Polynomial.of(int(value.value)) if value.value.is_integer() else None
        op = value.op
        if op and op.code == "mul":
            first, second = map(self._product, op.args)
            return None if first is None or second is None else first * second
        is_integer = op and op.code == "cast" and op.args[0].dtype is I64
        return self.ranges[op.args[0]] if op and is_integer else None

    def visit(self, op: Op) -> Values:
        if op.code == "check" and self._holds(op.args[0], op):
            return ()
        if op.code != "index":
            return self.copy(op)
        raw, extent = self.all(op.args[:2])
        index, size = self.ranges[op.args[0]], self.ranges[op.args[1]]
        if self.ranges.nonnegative(index, op):
            if op.attr.failure is None or self.ranges.nonnegative(size - index - 1, op):
                return (raw,)
        elif (index.constant or 0) < 0 and self.ranges.nonnegative(size + index):
            return (self.b("add", extent, raw),)
        for other in self.seen.setdefault(raw, []):  # an index into two arrays is tested once
            if self._is_same_test(other, op):
                return (self[other.result],)
        self.seen[raw].append(op)
        return self.copy(op)
