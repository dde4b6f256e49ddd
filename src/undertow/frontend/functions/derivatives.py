"""Traces transforms inside kernels.

Each traces its function into an IR function of its own, and emits a `jvp` or `vjp` of that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from undertow.frontend.arrays import tensors
from undertow.frontend.definitions.func import Transformed
from undertow.frontend.functions.flattening import (
    by_value,
    is_inexact,
    matched,
    refuse_writes,
    result_values,
    with_values,
)
from undertow.frontend.unsupported import Unsupported, located_errors, mistyped
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Cell,
    Mutable,
    Number,
    Scalar,
    Scoped,
    Tensor,
    View,
    describe,
    kind_of,
    known,
    leaves,
    map_leaves,
    map_parts,
    number,
    quoted,
)
from undertow.ir.builder import Builder
from undertow.ir.nodes import Callee, Differentiate, Function, Op, Value, const, free_values
from undertow.ir.rewrite import Rewriter

_READ_ONLY = "comes from outside a function that is differentiated inside a kernel"


class _TracedFunction:
    """`function` traced at `args`, as an IR function whose first parameters are the active ones."""

    def __init__(
        self,
        context: Context,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Sequence[int],
    ) -> None:
        outer = self.b = context.b
        self.primals = tuple(_active_argument(outer, function, args, k) for k in argnums)
        _, active = result_values(outer, self.primals, "")
        params = [Value(v.type, v.name) for v in active]
        name = getattr(function, "__name__", "")
        name = name if name.isidentifier() else "function"

        context.b = inner = Builder(params, outer.loc)
        with located_errors(inner):
            with context.region() as region:
                copies = dict(zip(argnums, with_values(self.primals, iter(params)), strict=True))
                args = [copies.get(k, x) for k, x in enumerate(args)]
                result = context.call(function, args, kwargs)
                self.result, yields = result_values(inner, result, name)
            for cell in region.changes:
                raise Unsupported(f"cannot change {quoted(cell.name)} in place: it {_READ_ONLY}")
            inner.root.yields = tuple(yields)
            # The values that the body uses from outside become parameters too.
            free = free_values(Op("call", (), blocks=[inner.root]))
            closed = Rewriter(Builder([*params, *(Value(v.type, v.name) for v in free)]))
            inner.root.params += tuple(free)
            root = closed.b.root
            root.yields = tuple(closed.inline(inner.root, root.params))
            self.function = Function(name, root)
            refuse_writes(context, self.function, _READ_ONLY)
        context.b = outer
        self.inputs, self.active = [*active, *free], active
        self.outputs = [v for v in root.yields if v.dtype.is_inexact]

    def emit(self, b: Builder, code: str, seeds: Sequence[Value]) -> tuple[Any, Sequence[Value]]:
        """Emits a `jvp` or `vjp` on `seeds`. Returns the function's result and the derivatives."""
        yields = self.function.body.yields
        types = [v.type for v in (*yields, *(self.outputs if code == "jvp" else self.active))]
        attr = Differentiate(self.function, tuple(range(len(self.active))))
        results = b.emit(code, (*self.inputs, *seeds), types, attr=attr).results
        return with_values(self.result, iter(results)), results[len(yields) :]


def _active_argument(b: Builder, function: Any, args: Sequence[Any], k: int) -> Any:
    """Returns argument `k` by value, after checking that it is made of floats."""
    while isinstance(function, Transformed):
        function = function.function
    names = list(function.signature.parameters) if hasattr(function, "signature") else []
    subject = f"argument `{names[k]}`" if k < len(names) else f"argument {k}"

    def check(x: Any) -> None:
        if isinstance(x, View):
            raise mistyped(
                f"cannot differentiate with respect to {subject} inside a kernel: it is an array",
                "pass numbers or vectors, or differentiate on the host",
            )
        if not (isinstance(x, Scalar | Tensor) and all(map(is_inexact, leaves(x)))):
            what = describe(x.items[0] if isinstance(x, Tensor) else x)
            raise mistyped(
                f"cannot differentiate with respect to {subject}: it holds {what}",
                "pass a float, or leave it out of `argnums`",
            )

    value = by_value(b, args[k])
    map_parts(value, check)
    return value


def _positions(argnums: Any, count: int) -> list[int]:
    chosen = [known(k) for k in (argnums if isinstance(argnums, tuple | list) else (argnums,))]
    if not all(isinstance(k, int) and -count <= k < count for k in chosen):
        raise mistyped(
            f"`argnums` must be constants that pick from the {count} positional arguments"
        )
    if len({k % count for k in chosen}) < len(chosen):
        raise mistyped("`argnums` names an argument twice")
    return [k % count for k in chosen]


def _unit_seeds(values: Sequence[Value], k: int) -> list[Value]:
    """Returns a seed for each of `values`, which is 1 at position `k` and 0 elsewhere."""
    return [const(j == k, v.dtype) for j, v in enumerate(values)]


def call_transformed(
    context: Context, f: Transformed, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    function, has_many_argnums = f.function, isinstance(f.argnums, tuple | list)
    if f.transform == "hessian":
        function = Transformed("jacobian", function, f.argnums, f.has_aux)
    traced = _TracedFunction(context, function, args, kwargs, _positions(f.argnums, len(args)))
    if f.has_aux and not (isinstance(traced.result, tuple) and len(traced.result) == 2):
        raise mistyped(f"with `has_aux`, the result must be a pair, not {describe(traced.result)}")
    output = traced.result[0] if f.has_aux else traced.result
    primals = traced.primals if has_many_argnums else traced.primals[0]
    if f.transform in ("jacobian", "hessian"):
        value, derivative = _jacobian(context.b, traced, output, primals)
    else:
        if not (isinstance(output, Scalar) and kind_of(output).dtype.is_float):
            raise mistyped(
                f"`grad` needs a scalar float result, but `{traced.function.name}` "
                f"returns {describe(output)}",
                "use `ut.jacobian`",
            )
        value, cotangents = traced.emit(context.b, "vjp", _unit_seeds(traced.outputs, 0))
        derivative = with_values(primals, iter(cotangents))
    if f.transform == "value_and_grad":
        return value, derivative
    return (derivative, value[1]) if f.has_aux else derivative


def _jacobian(b: Builder, traced: _TracedFunction, output: Any, primals: Any) -> tuple[Any, Any]:
    """Returns the function's result and its Jacobian.

    The Jacobian has the structure of `output`. Each part of that holds the structure of `primals`,
    whose parts are the blocks.
    """
    outputs = list(leaves(output))
    if not outputs or not all(map(is_inexact, outputs)):
        raise mistyped(f"a Jacobian needs a result that is made of floats, not {describe(output)}")
    if any(v.dtype.is_complex for v in (*traced.active, *traced.outputs)):
        raise mistyped("a Jacobian needs real arguments and results", "use `.real` and `.imag`")
    forward = len(outputs) >= len(traced.active) > 1 or len(outputs) > len(traced.active)
    code, seeds = ("jvp", traced.active) if forward else ("vjp", traced.outputs)
    passes = [
        traced.emit(b, code, _unit_seeds(seeds, k))
        for k in range(len(traced.active) if forward else len(outputs))
    ]
    rows = iter(range(len(outputs)))

    def blocks(part: Any) -> Any:
        own, columns = [next(rows) for _ in leaves(part)], iter(range(len(traced.active)))

        def block(primal: Any) -> Any:
            dtype, weak = kind_of(tensors.items_of(primal)[0])
            picked = [next(columns) for _ in leaves(primal)]
            entries = [passes[c][1][r] if forward else passes[r][1][c] for r in own for c in picked]
            shape = tensors.shape_of(part) + tensors.shape_of(primal)
            return tensors.make(b, shape, [number(b.cast(v, dtype), weak) for v in entries])

        return map_parts(primals, block)

    return passes[0][0], map_parts(output, blocks)


def jvp(context: Context, f: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    if not (isinstance(primals, tuple) and isinstance(tangents, tuple)):
        raise mistyped("`primals` and `tangents` must be tuples", "write `(x,), (dx,)`")
    traced = _TracedFunction(context, f, primals, {}, range(len(primals)))
    seeds = matched(context.b, traced.primals, tangents, "a tangent")
    value, found = traced.emit(context.b, "jvp", seeds)
    rest = iter(found)
    return value, map_leaves(
        value, lambda x: Number(next(rest), kind_of(x).weak) if is_inexact(x) else 0.0
    )


def hvp(context: Context, f: Any, primals: Any, tangents: Any) -> Any:
    count = len(primals) if isinstance(primals, tuple) else 0
    return jvp(context, Transformed("grad", f, tuple(range(count))), primals, tangents)[1]


@dataclass(eq=False)
class Pullback(Scoped):
    """The function that `ut.vjp` returns inside a kernel."""

    traced: _TracedFunction
    # This counts as an alias of the arrays that the function reads, so a write to one makes it
    # unusable.
    witness: Mutable
    description = "a pullback"

    def apply(self, context: Context, cotangent: Any) -> Any:
        self.witness.cells[0].read()
        seeds = matched(context.b, self.traced.result, cotangent, "the cotangent")
        _, found = self.traced.emit(context.b, "vjp", seeds)
        return with_values(self.traced.primals, iter(found))


def vjp(context: Context, f: Any, *primals: Any, memory: Any = None) -> tuple[Any, Pullback]:
    traced = _TracedFunction(context, f, primals, {}, range(len(primals)))
    types = [v.type for v in traced.function.body.yields]
    results = context.b.emit("call", traced.inputs, types, attr=Callee(traced.function)).results
    read = [context.memories[v] for v in traced.inputs if v in context.memories]
    witness = Mutable([Cell((), "this pullback")], read)
    return with_values(traced.result, iter(results)), Pullback(traced, witness)


def transform(
    name: str, context: Context, f: Any, argnums: Any = 0, has_aux: Any = False, memory: Any = None
) -> Transformed:
    if known(has_aux) is None:
        raise mistyped("`has_aux` must be a constant")
    return _TransformedInKernel(name, f, argnums, bool(known(has_aux)))


class _TransformedInKernel(Transformed, Scoped):
    """A transform applied inside a kernel, perhaps to a function that was defined there."""

    description = "a transformed function"
