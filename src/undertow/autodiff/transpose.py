"""Reverse mode's second half: runs the linear part of a block backwards.

    y_tan = mul0(x_tan, p)              y_adj = a_adj[i]
    a_tan[i] = y_tan            ->      a_adj[i] = 0
                                        x_adj = mul0(y_adj, p)

A load becomes an accumulate and an accumulate a load; a store hands its element's adjoint on and
clears it. What is linear is found by following the tangents, so a user's `jvp_of` rule transposes
like built-in code. The rest stays behind as the forward sweep, and `residuals` links the two.
"""

from collections.abc import Iterable, Mapping
from functools import partial

from undertow.analysis.dependence import Dependence, is_read
from undertow.autodiff.activity import dependents
from undertow.autodiff.residuals import Residuals
from undertow.errors import DifferentiationError
from undertow.ir.attributes import Loop
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Block, Const, Function, Op, Value, carried, const, free_values
from undertow.ir.operations import ALLOCATIONS
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import BOOL, F64
from undertow.ir.verify import compiler_pass
from undertow.passes.dead_code import keep_only, remove_dead_code
from undertow.passes.inline import inline
from undertow.passes.simplify import simplify


@compiler_pass
def transpose_function(function: Function, primals: int, values: int = 0) -> Function:
    """Transposes a function that is linear in all but its first `primals` parameters.

    Its first `values` results are ordinary ones, and stay. A cotangent for each other result
    becomes a parameter. A linear array parameter stays, as the adjoint, and a linear number becomes
    a result.
    """
    linear = function.params[primals:]
    function = simplify(_open_linear_calls(function, linear))
    block = function.body
    seeds = [(v, Value(v.type, "seed")) for v in block.yields[values:]]
    arrays = {p: p for p in linear if p.is_array}
    block.yields = block.yields[:values]
    adjoints = _Transposer(block, linear, arrays, seeds).run()
    block.params = (*block.params[:primals], *arrays, *(seed for _, seed in seeds))
    block.yields += tuple(adjoints.get(p) or const(0, p.dtype) for p in linear if not p.is_array)
    return function


def _open_linear_calls(function: Function, inputs: Values) -> Function:
    """Inlines funcs that a rule applies to tangents, whatever rules they have themselves."""
    while True:
        linear = dependents(function.body, inputs)
        calls = {op for op in function.body.walk() if op.code == "call" and linear & set(op.args)}
        if not calls:
            return function
        function = inline(function, calls.__contains__)


def _not_linear(op: Op) -> DifferentiationError:
    return DifferentiationError(
        "a custom rule is not linear in its tangents or cotangents here, so the other mode cannot "
        "be derived from it",
        op.loc,
        "make the rule linear in them, or give the func both a `jvp_of` and a `vjp_of` rule",
    )


class _Transposer:
    """Rewrites `block`, in place, into its forward sweep followed by its backward sweep."""

    def __init__(
        self,
        block: Block,
        inputs: Iterable[Value],
        arrays: Mapping[Value, Value],
        seeds: list[tuple[Value, Value]],
    ) -> None:
        self.block, self.b, self.seeds = block, Builder(), seeds
        self.linear = dependents(block, inputs)
        self.adjoints = dict(arrays)  # The keys are linear values. An adjoint of 0 is left out.
        self.dependence = Dependence(block)
        self.steps = self.linear_steps()
        wanted = [*block.yields, *(v for op in self.steps for v in self.operands(op))]
        self.primal = Residuals(
            self.dependence, self.b, [v for v in wanted if v not in self.linear]
        )

    def linear_steps(self) -> set[Op]:
        """Returns the linear operations, and the regions that hold one or yield its result."""
        steps: set[Op] = set()
        for op, path in self.dependence.nest.path.items():
            if op.code != "dim" and self.linear.intersection((*op.args, *op.results)):
                steps.add(op)
                steps.update(region for region, _ in path)
        return steps

    def operands(self, op: Op) -> Values:
        if op.code == "while":
            return op.results[:1]
        return op.args[:1] if op.code == "for" else op.args

    def run(self) -> dict[Value, Value]:
        """Returns the adjoints of the linear scalars from outside."""
        self.sweep(self.block, self.seeds)
        self.primal.finish()
        # A linear tape stays, with no contents, since its final length sizes its adjoint.
        dropped = {op for op in self.steps if not op.blocks and op.code not in ("tape", "reserve")}
        keep_only(self.block, lambda item: item not in dropped and item not in self.linear)
        self.block.ops += self.b.root.ops
        return self.adjoints

    def add(self, value: Value, adjoint: Value) -> None:
        if value in self.linear and not (isinstance(adjoint, Const) and adjoint.value == 0):
            earlier = self.adjoints.get(value)
            total = self.adjoints[value] = self.b("add", earlier, adjoint) if earlier else adjoint
            if value.name and total.op and not total.name:
                total.name = value.name.removesuffix("_tan") + "_adj"

    def take(self, value: Value) -> Value:
        return self.adjoints.pop(value, None) or const(0, value.dtype)

    def sweep(self, block: Block, seeds: Iterable[tuple[Value, Value]]) -> None:
        """Builds the backward sweep of one block, given adjoints for what it yields."""
        b, steps = self.b, [op for op in block.ops if op in self.steps]
        for op in steps:
            if op.code in ALLOCATIONS:
                self.adjoints[op.result] = b.alloc(op.result.dtype, self.shape(op.result))
        for value, seed in seeds:
            self.add(value, seed)
        for op in reversed(steps):
            b.loc = op.loc
            match op.code:
                case "if":
                    self.branch(op)
                case "for" | "while":
                    self.loop(op)
                case "parallel":
                    self.parallel(op)
                case "linear_call":
                    self.linear_call(op)
                case "load" | "store" | "accumulate" | "clone":
                    self.memory(op)
                case "alloc" | "tape" | "reserve":
                    pass
                case _:
                    self.scalar(op)

    def shape(self, array: Value) -> list[Value]:
        op = array.op
        if op is None:
            return self.b.dims(array)
        if op.code == "tape":
            return [self.primal.final_length(array)]
        return self.shape(op.args[0]) if op.code == "clone" else self.primal.all(op.args)

    def scalar(self, op: Op) -> None:
        b, args = self.b, op.args
        linear = [arg in self.linear for arg in args]
        if op.code not in _LINEAR or op.result not in self.linear:
            raise _not_linear(op)
        is_product = op.code in ("mul", "mul0", "fma")
        if (is_product and all(linear[:2])) or (op.code == "div" and linear[1]):
            raise _not_linear(op)
        if op.code in ("add", "sub") and any(isinstance(a, Const) and a.value for a in args):
            raise _not_linear(op)
        adjoint = self.adjoints.pop(op.result, None)
        if adjoint is None:
            return
        for k, arg in enumerate(args):
            if not linear[k]:
                continue
            if op.code == "select":
                arms = (adjoint, 0) if k == 1 else (0, adjoint)
                self.add(arg, b("select", self.primal[args[0]], *arms))
            elif op.code == "cast":
                self.add(arg, b.cast(adjoint, arg.dtype))
            elif op.code == "neg" or (op.code, k) == ("sub", 1):
                self.add(arg, b("neg", adjoint))
            elif op.code in ("add", "sub") or k == 2:
                self.add(arg, adjoint)
            else:
                code = "mul" if op.code == "fma" else op.code
                factor = self.primal[args[1 - k]]
                self.add(arg, b(code, adjoint, factor, attr=code == "mul0" or None))

    def memory(self, op: Op) -> None:
        b, shadow = self.b, self.adjoints.get(op.args[0])
        if shadow is None:  # This is a clone of tangents that are all 0.
            return
        if op.code == "clone":
            copy = self.adjoints[op.result]
            b.parallel(b.dims(copy), lambda i: b.accumulate(shadow, b.load(copy, i), i))
        elif op.code == "load":
            if op.result in self.adjoints:
                b.accumulate(shadow, self.take(op.result), self.primal.all(op.indices))
        elif op.attr not in (None, "add"):
            raise _not_linear(op)
        else:
            index = self.primal.all(op.indices)
            adjoint = b.load(shadow, index)
            if op.code == "store":
                b.store(shadow, const(0, shadow.dtype), index)
            self.add(op.args[1], adjoint)

    def linear_call(self, op: Op) -> None:
        b, call = self.b, op.attr
        arrays = op.args[call.primals : call.primals + call.arrays]
        seeds = [self.take(result) for result in op.results]
        if not op.writes and all(isinstance(seed, Const) for seed in seeds):
            return
        primals = [self.operand(v, op) for v in op.args[: call.primals]]
        adjoints = [self.adjoints.get(v) or b.alloc(v.dtype, self.shape(v)) for v in arrays]
        cotangents = Rewriter(b).inline(call.function.body, [*primals, *adjoints, *seeds])
        used = const(bool(arrays), BOOL)
        for seed in seeds:
            used = b("or", used, b("ne", seed, 0))
        for tangent, cotangent in zip(
            op.args[call.primals + call.arrays :], cotangents, strict=True
        ):
            self.add(tangent, b("select", used, cotangent, 0))  # See Note [Strong zeros].

    def operand(self, value: Value, op: Op) -> Value:
        """Returns a number or array for the backward sweep that holds what `op` saw in `value`."""
        if not value.is_array:
            return self.primal[value]
        if self.primal.is_intact(value, [op]):
            return value
        if value in op.reads:
            return self.primal.snapshot(value, op)
        return self.b.alloc(value.dtype, self.shape(value), zeroed=False)

    def outer_scalars(self, op: Op) -> list[Value]:
        return [v for v in free_values(op) if v in self.linear and not v.is_array]

    def branch(self, op: Op) -> None:
        outer = self.outer_scalars(op)
        seeds = [self.adjoints.pop(result, None) for result in op.results]
        before = {v: self.adjoints.pop(v) for v in outer if v in self.adjoints}

        def arm(block: Block) -> Values:
            self.primal.enter(block)
            self.adjoints.update(before)
            self.sweep(block, [(v, s) for v, s in zip(block.yields, seeds, strict=True) if s])
            return [self.take(v) for v in outer]

        arms = [partial(arm, block) for block in op.blocks]
        for value, adjoint in zip(
            outer, self.b.branch(self.primal[op.args[0]], *arms), strict=True
        ):
            self.add(value, adjoint)

    def loop(self, op: Op) -> None:
        outer = self.outer_scalars(op)
        columns = [column for column in carried(op) if column[1] in self.linear]
        inits, params, yields, finals = zip(*columns, strict=True) if columns else [()] * 4

        def body(counter: Value, *state: Value) -> Values:
            self.primal.enter(op.body, counter)
            self.sweep(op.body, zip([*yields, *outer], state, strict=True))
            return [self.take(v) for v in (*params, *outer)]

        count = self.primal[self.operands(op)[0]]
        order = Loop(reverse=op.code == "while" or not op.attr.reverse)
        results = self.b.loop(count, [self.take(v) for v in (*finals, *outer)], body, order)
        for value, adjoint in zip([*inits, *outer], results, strict=True):
            self.add(value, adjoint)

    def parallel(self, op: Op) -> None:
        """Builds a parallel loop whose iterations each replay what they need, and run backwards."""
        b, outer = self.b, self.outer_scalars(op)
        cells = {v: b.alloc(F64) for v in outer}
        body = self.transposed_iteration(op, cells)
        replay, holder = Rewriter(b), Op("parallel", (), (), (body,))
        written = {array for inner in body.walk() for array in inner.writes}
        for value in free_values(holder):
            if not value.is_array:
                replay.env[value] = self.primal[value]
            elif value not in self.linear and (uses := self.dependence.nest.uses_in(value, op)):
                reads = [use for use in uses if is_read(use, value)]
                if value in written or not self.primal.is_intact(value, reads):
                    replay.env[value] = self.primal.snapshot(value, op)
        b.parallel(self.primal.all(op.args), partial(replay.inline, body))
        for value, cell in cells.items():
            self.add(value, b.cast(b.load(cell), value.dtype))

    def transposed_iteration(self, op: Op, cells: dict[Value, Value]) -> Block:
        body = Rewriter().function(Function("", op.body)).body
        inputs = [v for v in free_values(op) if v in self.linear]
        arrays = {v: self.adjoints[v] for v in inputs if v.is_array}
        remove_dead_code(body, lambda inner: any(v in arrays for v in inner.writes))
        adjoints = _Transposer(body, inputs, arrays, []).run()
        last = Builder(loc=op.loc)
        for value, cell in cells.items():
            if value in adjoints:
                last.accumulate(cell, last.cast(adjoints[value], F64))
        body.ops += last.root.ops
        outputs = {*arrays.values(), *cells.values()}
        remove_dead_code(body, lambda inner: not outputs.isdisjoint(inner.writes))
        return body


_LINEAR = frozenset({"add", "sub", "neg", "mul", "mul0", "fma", "div", "select", "cast"})
