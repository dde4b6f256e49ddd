"""Transforms inside kernels. Each traces its function apart, and emits `jvp` or `vjp` of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from undertow.frontend.arrays import tensors
from undertow.frontend.definitions.func import Transformed
from undertow.frontend.functions.rules import (
    by_value,
    is_float,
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
)
from undertow.ir.builder import Builder
from undertow.ir.nodes import Callee, Differentiate, Function, Op, Value, const, free_values
from undertow.ir.rewrite import Rewriter

_READ_ONLY = "comes from outside a function that is differentiated inside a kernel"


class _Linearised:
    """`function` traced at `args`, as an IR function whose first parameters are the varied ones."""

    def __init__(
        self,
        context: Context,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Sequence[int],
    ) -> None:
        outer = self.b = context.b
        self.primals = tuple(_varied(outer, function, args, k) for k in argnums)
        _, varied = result_values(outer, self.primals, "")
        params = [Value(v.type, v.name) for v in varied]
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
                raise Unsupported(f"cannot change `{cell.name}` in place: it {_READ_ONLY}")
            inner.root.yields = tuple(yields)
            # All else that the body uses is outside it so far, and becomes a parameter too.
            free = free_values(Op("call", (), blocks=[inner.root]))
            closed = Rewriter(Builder([*params, *(Value(v.type, v.name) for v in free)]))
            inner.root.params += tuple(free)
            root = closed.b.root
            root.yields = tuple(closed.inline(inner.root, root.params))
            self.function = Function(name, root)
            refuse_writes(context, self.function, _READ_ONLY)
        context.b = outer
        self.inputs, self.varied = [*varied, *free], varied
        self.outputs = [v for v in root.yields if v.dtype.is_float]

    def emit(self, b: Builder, code: str, seeds: Sequence[Value]) -> tuple[Any, Sequence[Value]]:
        """The function's result, and the derivatives that `jvp` or `vjp` makes of `seeds`."""
        yields = self.function.body.yields
        types = [v.type for v in (*yields, *(self.outputs if code == "jvp" else self.varied))]
        attr = Differentiate(self.function, tuple(range(len(self.varied))))
        results = b.emit(code, (*self.inputs, *seeds), types, attr=attr).results
        return with_values(self.result, iter(results)), results[len(yields) :]


def _varied(b: Builder, function: Any, args: Sequence[Any], k: int) -> Any:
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
        if not (isinstance(x, Scalar | Tensor) and all(map(is_float, leaves(x)))):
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


def _units(values: Sequence[Value], k: int) -> list[Value]:
    return [const(j == k, v.dtype) for j, v in enumerate(values)]


def call_transformed(
    context: Context, f: Transformed, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    function, many = f.function, isinstance(f.argnums, tuple | list)
    if f.transform == "hessian":
        function = Transformed("jacobian", function, f.argnums, f.has_aux)
    linear = _Linearised(context, function, args, kwargs, _positions(f.argnums, len(args)))
    if f.has_aux and not (isinstance(linear.result, tuple) and len(linear.result) == 2):
        raise mistyped(f"with `has_aux`, the result must be a pair, not {describe(linear.result)}")
    main = linear.result[0] if f.has_aux else linear.result
    primals = linear.primals if many else linear.primals[0]
    if f.transform in ("jacobian", "hessian"):
        value, derivative = _jacobian(context.b, linear, main, primals)
    else:
        if not (isinstance(main, Scalar) and is_float(main)):
            raise mistyped(
                f"`grad` needs a scalar float result, but `{linear.function.name}` "
                f"returns {describe(main)}",
                "use `ut.jacobian`",
            )
        value, cotangents = linear.emit(context.b, "vjp", _units(linear.outputs, 0))
        derivative = with_values(primals, iter(cotangents))
    if f.transform == "value_and_grad":
        return value, derivative
    return (derivative, value[1]) if f.has_aux else derivative


def _jacobian(b: Builder, linear: _Linearised, main: Any, primals: Any) -> tuple[Any, Any]:
    """The result, and for each part of `main`, for each part of `primals`, a block."""
    outputs = list(leaves(main))
    if not outputs or not all(map(is_float, outputs)):
        raise mistyped(f"a Jacobian needs a result that is made of floats, not {describe(main)}")
    forward = len(outputs) >= len(linear.varied) > 1 or len(outputs) > len(linear.varied)
    code, seeds = ("jvp", linear.varied) if forward else ("vjp", linear.outputs)
    runs = [
        linear.emit(b, code, _units(seeds, k))
        for k in range(len(linear.varied) if forward else len(outputs))
    ]
    rows = iter(range(len(outputs)))

    def blocks(output: Any) -> Any:
        own, columns = [next(rows) for _ in leaves(output)], iter(range(len(linear.varied)))

        def block(primal: Any) -> Any:
            dtype, weak = kind_of(tensors.items_of(primal)[0])
            picked = [next(columns) for _ in leaves(primal)]
            entries = [runs[c][1][r] if forward else runs[r][1][c] for r in own for c in picked]
            shape = tensors.shape_of(output) + tensors.shape_of(primal)
            return tensors.make(b, shape, [number(b.cast(v, dtype), weak) for v in entries])

        return map_parts(primals, block)

    return runs[0][0], map_parts(main, blocks)


def jvp(context: Context, f: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    if not (isinstance(primals, tuple) and isinstance(tangents, tuple)):
        raise mistyped("`primals` and `tangents` must be tuples", "write `(x,), (dx,)`")
    linear = _Linearised(context, f, primals, {}, range(len(primals)))
    seeds = matched(context.b, linear.primals, tangents, "a tangent")
    value, found = linear.emit(context.b, "jvp", seeds)
    rest = iter(found)
    return value, map_leaves(
        value, lambda x: Number(next(rest), kind_of(x).weak) if is_float(x) else 0.0
    )


def hvp(context: Context, f: Any, primals: Any, tangents: Any) -> Any:
    count = len(primals) if isinstance(primals, tuple) else 0
    return jvp(context, Transformed("grad", f, tuple(range(count))), primals, tangents)[1]


@dataclass(eq=False)
class Pullback(Scoped):
    linear: _Linearised
    witness: Mutable  # kin of the arrays that the function reads, so it notices a write to one
    description = "a pullback"

    def apply(self, context: Context, cotangent: Any) -> Any:
        self.witness.cells[0].read()
        seeds = matched(context.b, self.linear.result, cotangent, "the cotangent")
        _, found = self.linear.emit(context.b, "vjp", seeds)
        return with_values(self.linear.primals, iter(found))


def vjp(context: Context, f: Any, *primals: Any, memory: Any = None) -> tuple[Any, Pullback]:
    linear = _Linearised(context, f, primals, {}, range(len(primals)))
    types = [v.type for v in linear.function.body.yields]
    results = context.b.emit("call", linear.inputs, types, attr=Callee(linear.function)).results
    read = [context.memories[v] for v in linear.inputs if v in context.memories]
    witness = Mutable([Cell((), "this pullback")], read)
    return with_values(linear.result, iter(results)), Pullback(linear, witness)


def transform(
    name: str, context: Context, f: Any, argnums: Any = 0, has_aux: Any = False, memory: Any = None
) -> Transformed:
    if known(has_aux) is None:
        raise mistyped("`has_aux` must be a constant")
    return _Made(name, f, argnums, bool(known(has_aux)))


class _Made(Transformed, Scoped):
    """A transform applied inside a kernel, perhaps to a function that was defined there."""

    description = "a transformed function"
