"""Removes the tests that provably pass, and the wrapping and saturation that never happen.

for i in range(len(x)):                  for i in range(len(x)):
    x[index(i, len(x))] = 0      ->          x[i] = 0
"""

from itertools import product

from undertow.analysis.nest import Nest
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.ir.builder import Values
from undertow.ir.nodes import FALSE, TRUE, ZERO, Const, Function, Op, Value, const
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import F64, I64
from undertow.ir.verify import compiler_pass

# No parallel loop this long ends, unless it raises. Cutting a longer one short thus changes no
# result, and keeps the arithmetic that divides it among threads from overflowing.
_LONGEST_AXIS = 2**60


@compiler_pass
def remove_bounds_checks(function: Function, shape_facts: ShapeFacts) -> Function:
    return _Remover(Ranges(Nest(function.body), shape_facts)).function(function)


@compiler_pass
def settle_choices(function: Function, shape_facts: ShapeFacts) -> Function:
    """Makes a constant of each `provable`, so that only one arm of its branch is compiled."""
    if not any(op.code == "provable" for op in function.body.walk()):
        return function
    prover = _Remover(Ranges(Nest(function.body), shape_facts))

    class Settler(Rewriter):
        def visit(self, op: Op) -> Values:
            if op.code == "provable":
                return (TRUE if prover.holds(op.args[0], op) else FALSE,)
            return self.copy(op)

    return Settler().function(function)


def _tests_a_slice(test: Value) -> bool:
    """Returns whether `test` compares an extent that a slice has clipped at 0.

    Other branches are left alone, since each question about sizes may add a variant.
    """
    op = test.op
    if op and op.code == "and":
        return all(map(_tests_a_slice, op.args))
    clipped = op.args[0].op if op and op.code == "eq" else None
    return clipped is not None and clipped.code == "max"


def _guards_a_load(branch: Op) -> bool:
    then, otherwise = branch.blocks
    return [op.code for op in then.ops] == ["load"] and not otherwise.ops


class _Remover(Rewriter):
    def __init__(self, ranges: Ranges) -> None:
        super().__init__()
        self.ranges = ranges
        self.kept: dict[Value, list[Op]] = {}  # the `index` operations that remain, by operand
        self.checks: dict[Value, list[Op]] = {}  # the checks so far, by condition

    def visit(self, op: Op) -> Values:
        if op.code == "check" and (self._is_repeated(op) or self.holds(op.args[0], op)):
            return ()
        if op.code == "sub_saturated" and self.ranges[op.result] != Polynomial.of(op.result):
            return (self.b("sub", *self.all(op.args)),)
        if self.ranges.is_never_negative_case(op):
            return (self[op.args[2]],)
        if op.code == "min" and (end := self._unclipped(op)):
            return (self[end],)
        if op.code == "if" and (_tests_a_slice(op.args[0]) or _guards_a_load(op)):
            if self.holds(op.args[0], op):
                return self.inline(op.body)
        if op.code == "parallel":
            return self.copy(op, [self._capped(extent) for extent in op.args])
        return self._index(op) if op.code == "index" else self.copy(op)

    def _unclipped(self, op: Op) -> Value | None:
        """Returns the end of a moving slice, such as `a[i : i + 5]`, if it is never cut short."""
        ranges, (end, extent) = self.ranges, op.args
        if end.dtype is not I64 or not (extent.op and extent.op.code == "dim"):
            return None
        is_moving = any(atom in ranges.nest.owner for atom in ranges[end].atoms())
        return end if is_moving and ranges.nonnegative(ranges[extent] - ranges[end]) else None

    def _is_repeated(self, check: Op) -> bool:
        """Returns whether an earlier check of the same condition has always passed by then."""
        path, earlier = self.ranges.nest.path, self.checks.setdefault(check.args[0], [])
        if any(path[check][: len(path[op])] == path[op] for op in earlier):
            return True
        earlier.append(check)
        return False

    def _capped(self, extent: Value) -> Value:
        is_too_long = self.ranges.nonnegative(self.ranges[extent] - _LONGEST_AXIS - 1)
        return const(_LONGEST_AXIS) if is_too_long else self[extent]

    def _index(self, op: Op) -> Values:
        ranges, (raw, extent) = self.ranges, self.all(op.args[:2])
        size = ranges[op.args[1]]
        for index in ranges.polynomials(op.args[0], op):
            if ranges.nonnegative(index, op):
                if op.attr.failure is None or ranges.nonnegative(size - index - 1, op):
                    return (raw,)
            elif (index.constant or 0) < 0 and ranges.nonnegative(size + index):
                return (self.b("add", extent, raw),)
        for earlier in self.kept.setdefault(raw, []):  # An index into two arrays is tested once.
            if self._subsumes(earlier, op):
                return (self[earlier.result],)
        self.kept[raw].append(op)
        return self.copy(op)

    def _subsumes(self, earlier: Op, op: Op) -> bool:
        """Returns whether an earlier `index` of the same value does all that `op` would do."""
        ranges, path = self.ranges, self.ranges.nest.path
        if path[op][: len(path[earlier])] != path[earlier]:
            return False
        is_as_strict = earlier.attr.failure and earlier.attr.required >= op.attr.required
        if op.attr.failure and not is_as_strict:
            return False
        return ranges.equal(ranges[op.args[1]], ranges[earlier.args[1]])

    def holds(self, test: Value, at: Op) -> bool:
        pending = [test]
        while pending:
            op = pending.pop().op
            if op and op.code == "and":
                pending += reversed(op.args)
            elif not (op and self._comparison_holds(op, at)):
                return False
        return True

    def _comparison_holds(self, op: Op, at: Op) -> bool:
        ranges = self.ranges
        if op.code not in ("eq", "ne", "lt", "le"):
            return False
        left, right = op.args
        if op.code == "ne":  # It is the test of a divisor.
            return left.dtype is I64 and right is ZERO and ranges.is_positive(left, at)
        if op.code == "eq":
            return left.dtype is I64 and ranges.equal(ranges[left], ranges[right])
        if left.dtype is I64:
            pairs = product(ranges.polynomials(left, at), ranges.polynomials(right, at))
            return any(ranges.nonnegative(q - p - int(op.code == "lt"), at) for p, q in pairs)
        # The size of a scratch array is multiplied out in f64, so that it cannot wrap.
        size = self._float_product(left) if left.dtype is F64 else None
        if size is None or not (isinstance(right, Const) and 1 <= right.value < 2**53):
            return False
        return ranges.nonnegative(-size + (int(right.value) - 1), at)

    def _float_product(self, value: Value) -> Polynomial | None:
        """Returns `value` as a polynomial, if it is a product of integers that were cast to f64."""
        if isinstance(value, Const):
            return Polynomial.of(int(value.value)) if value.value.is_integer() else None
        op = value.op
        if op and op.code == "mul":
            first, second = map(self._float_product, op.args)
            return None if first is None or second is None else first * second
        is_integer = op and op.code == "cast" and op.args[0].dtype is I64
        return self.ranges[op.args[0]] if op and is_integer else None
