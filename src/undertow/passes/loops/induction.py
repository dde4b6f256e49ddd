"""Computes induction variables from the loop's counter, and counts the `while` loops that it can.

    while i < n:                for k in range(n - i):
        y[i] = f(x[i])    ->        y[i + k] = f(x[i + k])
        i += 1                  i += max(n - i, 0)

Iterations then no longer depend on each other through the variable.
"""

from undertow.analysis.nest import Nest
from undertow.analysis.ranges import Ranges
from undertow.analysis.reductions import reduction_kind
from undertow.ir.attributes import Loop
from undertow.ir.builder import Values
from undertow.ir.nodes import Const, Function, Op, Value, carried
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import I64
from undertow.ir.verify import compiler_pass


@compiler_pass
def replace_induction_variables(function: Function) -> Function:
    """A variable that an inner loop advances can be replaced in the outer one a round later."""
    while loops := [op for op in function.body.walk() if any(_step(*c[1:3]) for c in carried(op))]:
        nest = Nest(function.body)
        steps = {
            param: step
            for loop in loops
            for first, param, following, _ in carried(loop)
            if (step := _step(param, following)) and _is_worth_replacing(nest, loop, first, step)
        }
        if not steps:
            break
        function = _Replacer(nest, steps).function(function)
    return function


def _is_worth_replacing(nest: Nest, loop: Op, first: Value, step: Value) -> bool:
    """A count that runs on through rows of unequal length is better left as a filter's."""
    if nest.is_defined_in(step, loop) or (loop.code == "for" and loop.attr.reverse):
        return False
    outer = nest.owner.get(first)
    return not (loop.code == "for" and outer and nest.is_defined_in(loop.args[0], outer))


def _step(param: Value, following: Value) -> Value | None:
    op = following.op
    if param.dtype is I64 and op and op.code == "add" and op.args.count(param) == 1:
        return op.args[op.args[0] is param]
    return None


def _shows_its_order(loop: Op) -> bool:
    """Whether lanes could change which error comes first, or where a product overflows."""
    floats = (param for _, param, _, _ in carried(loop) if param.dtype.is_inexact)
    has_product = any(reduction_kind(loop, param) == "mul" for param in floats)
    return has_product or any(op.code == "check" for op in loop.walk())


class _Replacer(Rewriter):
    def __init__(self, nest: Nest, steps: dict[Value, Value]) -> None:
        super().__init__()
        self.nest, self.ranges, self.steps = nest, Ranges(nest), steps

    def visit(self, op: Op) -> Values:
        columns = carried(op)
        if self.steps.keys().isdisjoint(param for _, param, _, _ in columns):
            return self.copy(op)
        b, kept = self.b, [k for k, column in enumerate(columns) if column[1] not in self.steps]
        inits, is_while = [self[columns[k][0]] for k in kept], op.code == "while"
        count = self.count(op) if is_while else self[op.args[0]]

        def after(trips: Value, state: Values) -> Values:
            others = iter(state)
            return [
                b("add", self[first], b("mul", trips, self[self.steps[param]]))
                if param in self.steps
                else next(others)
                for first, param, _, _ in columns
            ]

        def body(k: Value, *state: Value) -> Values:
            following = self.inline(op.body, [k, *after(k, state)])
            return [*following[: count is None], *(following[is_while + n] for n in kept)]

        if count is None:
            loc, params = b.loc, [Value(v.type) for v in (op.result, *inits)]
            with b.block(params, is_loop=True) as block:
                block.yields = tuple(body(*params))
            b.loc = loc
            args, types = (self[op.args[0]], *inits), [param.type for param in params]
            trips, *finals = b.emit("while", args, types, (block,), op.attr).results
        else:
            finals = [*b.loop(count, inits, body, Loop() if is_while else op.attr)]
            trips = b("max", count, 0)
        return [*[trips] * is_while, *after(trips, finals)]

    def count(self, loop: Op) -> Value | None:
        """Returns the trips of a `while` that only tests an induction variable against a limit."""
        b, test = self.b, loop.body.yields[0].op
        if not (test and test.code in ("lt", "le")) or _shows_its_order(loop):
            return None
        for first, param, following, _ in carried(loop):
            step = self.steps.get(param)
            if not (isinstance(step, Const) and 0 < abs(step.value) < 1 << 32):
                continue
            moving, limit = test.args if step.value > 0 else test.args[::-1]
            if moving is not following or self.nest.is_defined_in(limit, loop):
                continue
            low, high = self.all((first, limit) if step.value > 0 else (limit, first))
            if b(test.code, low, high) is not self[loop.args[0]]:
                continue
            if not self.ranges.nonnegative(self.ranges[first if step.value > 0 else limit]):
                continue  # The distance might not fit in an i64.
            sign = 1 if abs(step.value) == 1 else -1  # A floor of the negative gives a ceiling.
            distance = b("sub_saturated", *(high, low)[::sign])
            distance = b("sub_saturated", distance, -sign) if test.code == "le" else distance
            return distance if sign == 1 else b("neg", b("floordiv", distance, abs(step.value)))
        return None
