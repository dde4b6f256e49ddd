"""Forward mode: beside each active operation, the linear one that pushes its tangent on.

    y = sin(x)                  y = sin(x)
    a[i] = y            ->      y_tan = mul0(x_tan, cos(x))
                                a[i] = y
                                a_tan[i] = y_tan

Note [Strong zeros]. A value that is computed and then dropped, by a branch, a `where` or an
overwrite, has adjoint 0 and may have a NaN or infinite partial. `mul0` keeps that product 0. It is
an operation with a rule of its own: spelt as a select, it would lose second derivatives wherever
the first happens to vanish.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum

from undertow.autodiff.activity import active_parameters, active_values, dependents
from undertow.autodiff.linear_calls import LinearCall
from undertow.autodiff.nonlinear_accumulates import expand_nonlinear_accumulates
from undertow.autodiff.partials import CONSTANT_LAST, PARTIALS, PRODUCTS
from undertow.autodiff.terms import summed, times
from undertow.autodiff.transpose import transpose_function
from undertow.errors import DifferentiationError
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Callee, Const, Function, Op, Value, carried, const, per_function
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass


class Mode(Enum):
    FORWARD = "forward"
    REVERSE = "reverse"  # The result will be transposed.
    FAST_FORWARD = "forward, without zero tests"

    @property
    def is_forward(self) -> bool:
        return self in (Mode.FORWARD, Mode.FAST_FORWARD)

    @property
    def has_zero_tests(self) -> bool:
        return self is not Mode.FAST_FORWARD


# It gives a separate callee's own `jvp` or `vjp`, as the mode asks, for its active parameters.
MakeRule = Callable[[Function, tuple[int, ...], Mode], Function]


@compiler_pass
def linearize(
    function: Function, positions: Iterable[int], mode: Mode, make_rule: MakeRule | None = None
) -> Function:
    """Adds a tangent parameter for each of `positions`, and a tangent for each float result.

    Without `make_rule`, the derivative of every callee is inlined.
    """
    inputs = [function.params[k] for k in positions]
    function = expand_nonlinear_accumulates(function, active_values(function.body, inputs))
    linearizer = _Linearizer(active_values(function.body, inputs), mode, make_rule)
    tangents = [Value(p.type, f"{p.name}_tan") for p in inputs]
    linearizer.tangents.update(zip(inputs, tangents, strict=True))
    result = linearizer.function(function)
    result.body.params += tuple(tangents)
    result.body.yields += tuple(linearizer.tangent(v) for v in floats(function.body.yields))
    return result


_active_parameters = per_function(active_parameters)


def floats(values: Values) -> list[Value]:
    return [v for v in values if v.dtype.is_float]


def _other_factor(product: Value, factor: Value) -> Value | None:
    op = product.op
    if op is None or op.code != "mul" or factor not in op.args:
        return None
    return op.args[op.args[0] is factor]


class _RuleInliner(Rewriter):
    """Gives a rule's products with `linear` values the strong zeros that built-in ones have."""

    def __init__(self, builder: Builder, linear: set[Value], mode: Mode) -> None:
        super().__init__(builder)
        self.linear, self.mode = linear, mode
        self.call_site = builder.loc

    def visit(self, op: Op) -> Values:
        if op.code in ("singular", "call"):  # A rule has the lines of the first call that used it.
            self.b.loc = self.call_site
        if op.code not in ("mul", "mul0", "fma") or self.linear.isdisjoint(op.args[:2]):
            return self.copy(op)
        b, (p, q, *addend) = self.b, self.all(op.args)
        is_plain = not self.mode.has_zero_tests and not any(isinstance(v, Const) for v in (p, q))
        product = b("mul" if is_plain else "mul0", p, q)
        return (b("add", product, *addend) if addend else product,)


class _Linearizer(Rewriter):
    def __init__(self, active: set[Value], mode: Mode, make_rule: MakeRule | None) -> None:
        super().__init__()
        self.active, self.mode, self.make_rule = active, mode, make_rule
        # The keys are old values. A tangent of 0 is left out.
        self.tangents: dict[Value, Value] = {}

    def tangent(self, old: Value) -> Value:
        return self.tangents.get(old) or const(0, old.dtype)

    def bind(self, olds: Values, tangents: Values) -> None:
        for old, tangent in zip(olds, tangents, strict=True):
            if not isinstance(tangent, Const):
                self.tangents[old] = tangent
                if old.name and tangent.op and not tangent.name:
                    tangent.name = f"{old.name}_tan"

    def visit(self, op: Op) -> Values:
        if op.code == "if":
            return self.branch(op)
        if op.code in ("for", "while"):
            return self.loop(op)
        if op.code in ("call", "external") and self.active.intersection((*op.results, *op.writes)):
            return self.call(op)
        results = self.copy(op)
        if op.code in ("store", "accumulate", "reserve") and op.args[0] in self.active:
            self.write(op)
        elif op.results and op.result in self.active:
            self.bind(op.results, [self.result_tangent(op, results[0])])
        return results

    def write(self, op: Op) -> None:
        shadow, rest = self.tangents[op.args[0]], self.all(op.args[1:])
        if op.code != "reserve":
            rest[0] = self.tangent(op.args[1])
        if op.code != "accumulate" or not isinstance(rest[0], Const):
            self.copy(op, [shadow, *rest])

    def result_tangent(self, op: Op, result: Value) -> Value:
        """Returns the tangent of an operation's one result."""
        b, args = self.b, self.all(op.args)
        match op.code:
            case "alloc" | "tape":
                return self.copy(op)[0]
            case "clone" if op.args[0] not in self.active:
                return b.alloc(result.dtype, b.dims(result))
            case "clone" | "load" | "cast":
                return self.copy(op, [self.tangent(op.args[0]), *args[1:]])[0]
            case "select":
                return b("select", args[0], *map(self.tangent, op.args[1:]))
        # In forward mode a product's partials are infinite only where the product itself is lost.
        plain = self.mode.is_forward and op.code in PRODUCTS
        scale = "mul" if plain or not self.mode.has_zero_tests else "mul0"
        if op.code in PRODUCTS:
            terms = self.product(op, scale)
        else:
            pairs = zip(op.args, PARTIALS[op.code](b, result, *args), strict=True)
            terms = [
                times(b, scale, self.tangents[old], partial(), is_new=op.code in CONSTANT_LAST)
                for old, partial in pairs
                if partial and old in self.tangents
            ]
        return summed(b, terms) if terms else const(0, result.dtype)

    def product(self, op: Op, scale: str) -> list[Value]:
        """Returns the terms of a product's tangent. The repeated `r` of `m * r * r` gets one."""
        b, (rest, factor, *addend) = self.b, op.args
        if _other_factor(factor, rest):
            rest, factor = factor, rest
        base, power = rest, 1
        while inner := _other_factor(base, factor):
            base, power = inner, power + 1
        # The addend goes first, so that each product can become an `fma`.
        terms = [self.tangents[v] for v in addend if v in self.tangents]
        if base is not factor and base in self.tangents:
            terms.append(self.tangents[base])
            for _ in range(power):
                terms[-1] = times(b, scale, terms[-1], self[factor])
        if factor in self.tangents:
            count = power + (base is factor)
            terms.append(times(b, scale, self.tangents[factor], self[rest], count))
        return terms

    def branch(self, op: Op) -> Values:
        active = [k for k, result in enumerate(op.results) if result in self.active]

        def arm(k: int) -> Values:
            block = op.blocks[k]
            return self.inline(block) + [self.tangent(block.yields[k]) for k in active]

        results = self.b.branch(self[op.args[0]], lambda: arm(0), lambda: arm(1))
        self.bind([op.results[k] for k in active], results[len(op.results) :])
        return results[: len(op.results)]

    def loop(self, op: Op) -> Values:
        b, old = self.b, op.body
        columns = [column for column in carried(op) if column[1] in self.active]
        inits, params, yields, finals = zip(*columns, strict=True) if columns else [()] * 4
        shadows = [Value(p.type, p.name and f"{p.name}_tan") for p in params]
        with b.block([*(Value(p.type, p.name) for p in old.params), *shadows], True) as body:
            self.bind(params, shadows)
            following = self.inline(old, body.params[: len(old.params)])
            body.yields = (*following, *map(self.tangent, yields))
        b.loc = op.loc
        args = [*self.all(op.args), *map(self.tangent, inits)]
        types = [v.type for v in (*op.results, *finals)]
        results = b.emit(op.code, args, types, (body,), op.attr).results
        self.bind(finals, results[len(op.results) :])
        return results[: len(op.results)]

    def call(self, op: Op) -> Values:
        if op.code == "external":
            message = f"`{op.attr.symbol}` is an external function, and has no derivative rule"
            raise DifferentiationError(message, op.loc)
        callee: Callee = op.attr
        function, is_forward = callee.function, self.mode.is_forward
        positions = tuple(k for k, v in enumerate(op.args) if v.dtype.is_float)
        if callee.separate and not callee.has_rules and self.make_rule:
            active = tuple(k for k in positions if op.args[k] in self.active)
            positions = _active_parameters(function, active)
            rule = self.make_rule(function, positions, self.mode)
            return (
                self.apply_jvp(op, rule, positions)
                if is_forward
                else self.apply_vjp(op, rule, positions)
            )
        if callee.vjp and not (is_forward and callee.jvp):
            if callee.writes or callee.takes_adjoints:
                return self.apply_vjp(op, callee.vjp(), positions)
            if not any(v.is_array and v in self.active for v in op.args):
                return self.apply_scalar_vjp(op, callee.vjp())
            if not callee.jvp:
                raise DifferentiationError(
                    f"`{function.name}` reads an array that is being differentiated, and a "
                    "`vjp_of` rule in a kernel cannot return an array's cotangent",
                    op.loc,
                    "pass the elements that it needs, or give it a `jvp_of` rule",
                )
        rule = callee.jvp() if callee.jvp else linearize(function, positions, self.mode)
        return self.apply_jvp(op, rule, positions)

    def apply_jvp(self, op: Op, rule: Function, positions: Sequence[int]) -> Values:
        """Inlines a rule that takes a tangent for each of `positions`, in place of the call."""
        count, inputs = len(op.results), rule.params[len(op.args) :]
        linear = dependents(rule.body, inputs) if op.attr.jvp else set()
        args = [*self.all(op.args), *(self.shadow(op.args[k]) for k in positions)]
        both = _RuleInliner(self.b, linear, self.mode).inline(rule.body, args)
        self.bind(floats(op.results), both[count:])
        return both[:count]

    def apply_vjp(self, op: Op, rule: Function, positions: Sequence[int]) -> Values:
        """Uses a rule that takes an adjoint for each array among `positions`."""
        count = len(op.args)
        arrays = [k for k in positions if op.args[k].is_array]
        numbers = [k for k in positions if k not in arrays]
        written = frozenset(count + n for n, k in enumerate(arrays) if k in op.attr.writes)
        operands = [*self.all(op.args), *(self.shadow(op.args[k]) for k in arrays + numbers)]
        self.linear_call(op, LinearCall(rule, count, len(arrays), written), operands)
        return self.copy(op)

    def apply_scalar_vjp(self, op: Op, rule: Function) -> Values:
        """Uses a rule that takes the call's results, and gives cotangents only to numbers."""
        results = self.copy(op)
        primals = [*self.all(op.args), *results]
        tangents = [self.tangent(v) for v in floats(op.args) if not v.is_array]
        self.linear_call(op, LinearCall(rule, len(primals)), primals + tangents)
        return results

    def linear_call(self, op: Op, linear: LinearCall, operands: Values) -> None:
        outputs = floats(op.results)
        if self.mode.is_forward:
            rule = transpose_function(linear.function, linear.primals)
            tangents: Values = Rewriter(self.b).inline(rule.body, operands)
        else:
            types = [v.type for v in outputs]
            tangents = self.b.emit("linear_call", operands, types, attr=linear).results
        self.bind(outputs, tangents)

    def shadow(self, old: Value) -> Value:
        """Returns the tangent of a number or array. An inactive array gets a new one of zeros."""
        if old.is_array and old not in self.tangents:
            return self.b.alloc(old.dtype, self.b.dims(self[old]))
        return self.tangent(old)
