"""The builtins that make, multiply and reduce vectors and matrices."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from undertow.frontend.arrays import (
    access,
    lengths,
    reshaping,
    scratch,
    struct_arrays,
    tensors,
    views,
    whole_arrays,
)
from undertow.frontend.arrays.tensors import Operand, items_of, shape_of
from undertow.frontend.unsupported import mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Kind,
    Number,
    Scalar,
    Struct,
    Tensor,
    View,
    describe,
    describe_shape,
    kind_of,
    known,
    number,
)
from undertow.ir.builder import Builder
from undertow.ir.nodes import Value, const
from undertow.ir.scalar import identity
from undertow.ir.types import BOOL, F32, F64, I64, U64, DType

REDUCTIONS = {"sum": "add", "mean": "add", "amin": "min", "amax": "max"}
_LOGICAL = {"any": "max", "all": "min"}


def _vec(context: Context, *items: Any) -> Operand:
    b = context.b
    if len(items) == 1 and isinstance(items[0], tuple):
        raise mistyped("`ut.vec` takes numbers, not a tuple", "unpack it: `ut.vec(*numbers)`")
    return tensors.make(b, (len(items),), [tensors.scalar(b, x, "a component") for x in items])


def _mat(context: Context, rows: Any) -> Operand:
    value = tensors.operand(context.b, rows)
    if len(shape_of(value)) != 2:
        raise mistyped("`ut.mat` takes a list of rows", "write `ut.mat([[a, b], [c, d]])`")
    return Tensor(shape_of(value), items_of(value))


def make_value(context: Context, shape: tuple[int, ...], *parts: Any) -> Operand:
    """Traces a call of a vector or matrix type, such as `ut.vec3(x, y, z)`."""
    items = items_of(tensors.operand(context.b, parts))
    if len(items) != math.prod(shape):
        raise mistyped(f"{describe_shape(shape)} has {math.prod(shape)} numbers, not {len(items)}")
    return Tensor(shape, items)


def _eye(context: Context, n: Any, dtype: Any = None) -> Operand:
    size = known(n)
    if not (isinstance(size, int) and 0 < size <= 32):
        raise mistyped("the size of `eye` must be a constant from 1 to 32")
    kind = Kind(F64, weak=True) if dtype is None else Kind(scratch.dtype_of(dtype))
    items = [number(const(r == c, kind.dtype), kind.weak) for r, c in np.ndindex(size, size)]
    return Tensor((size, size), tuple(items))


def _dot(context: Context, a: Any, b: Any) -> Any:
    code = "mul" if isinstance(a, Scalar) or isinstance(b, Scalar) else "matmul"
    return whole_arrays.binary(context, code, a, b)


def _cross(context: Context, a: Any, b: Any) -> Operand:
    x, y = tensors.operands(context.b, (a, b))
    if shape_of(x) != shape_of(y) or shape_of(x) not in ((2,), (3,)):
        raise mistyped(f"`cross` takes two vectors of 2 or 3, not {describe(x)} and {describe(y)}")
    p, q, apply = items_of(x), items_of(y), partial(numbers.binary, context.b)
    pairs = [(0, 1)] if len(p) == 2 else [(1, 2), (2, 0), (0, 1)]
    items = [apply("sub", apply("mul", p[i], q[j]), apply("mul", p[j], q[i])) for i, j in pairs]
    return tensors.make(context.b, (3,) if len(p) == 3 else (), items)


def _outer(context: Context, a: Any, b: Any) -> Operand:
    p, q = map(items_of, tensors.operands(context.b, (a, b)))
    items = [numbers.binary(context.b, "mul", x, y) for x in p for y in q]
    return tensors.make(context.b, (len(p), len(q)), items)


def _trace(context: Context, m: Any) -> Scalar:
    value = tensors.operand(context.b, m)
    if len(shape_of(value)) != 2:
        raise mistyped(f"`trace` takes a matrix, not {describe(value)}")
    rows, columns = shape_of(value)
    return tensors.combine(context.b, "add", items_of(value)[:: columns + 1][: min(rows, columns)])


def _length_kind(kind: Kind) -> Kind:
    return kind if kind.dtype.is_inexact else Kind(F64, kind.weak)


def _widened(b: Builder, v: Operand) -> tuple[Kind, list[Value]]:
    """Returns the kind of the length of `v`, and its real components as f32 or f64."""
    items = items_of(v)
    if numbers.is_complex(items[0]):
        items = tuple(part for z in items for part in numbers.parts(b, z))
    kind = _length_kind(kind_of(items[0]))
    return kind, [numbers.convert(b, x, F64 if kind.dtype is F64 else F32) for x in items]


def _scaled_length(b: Builder, view: View) -> tuple[Value, Value]:
    """Returns a scale, and the length of the array times that scale. Both are f64."""
    scale = const(1, F64)
    parts = [views.part_of(b, view, k) for k in (0, 1)] if view.dtype.is_complex else [view]

    def total(code: str, term: Callable[[Value], Value]) -> Value:
        return reduce(partial(b, code), [_accumulate(b, x, code, F64, term) for x in parts])

    if view.dtype.part is F64:  # the squares of all other dtypes are within the range of f64
        scale = lengths.array_scale(b, total("max", lambda x: b("abs", b("detach", x))))

    def square(x: Value) -> Value:
        scaled = b("mul", x, scale)
        return b("mul", scaled, scaled)

    return scale, b("sqrt", total("add", square))


def _norm(context: Context, v: Any) -> Any:
    b = context.b
    if whole_arrays.is_long(v):
        scale, root = _scaled_length(b, v)
        return Number(b.cast(b("div", root, scale), _length_kind(Kind(v.dtype.part)).dtype))
    kind, components = _widened(b, tensors.operand(b, v))
    return number(b.cast(lengths.length(b, components), kind.dtype), kind.weak)


def _normalize(context: Context, v: Any) -> Any:
    b = context.b
    if whole_arrays.is_long(v):
        scale, root = _scaled_length(b, v)
        inverse = lengths.reciprocal_or_zero(b, root)

        def divide(x: Scalar) -> Scalar:
            unit = reduce(partial(numbers.binary, b, "mul"), map(Number, (scale, inverse)), x)
            return numbers.as_kind(b, unit, _length_kind(kind_of(x)))

        return whole_arrays.each(context, divide, v)
    value = tensors.operand(b, v)
    kind, components = _widened(b, value)
    items = [number(b.cast(x, kind.dtype), kind.weak) for x in lengths.direction(b, components)]
    if numbers.is_complex(items_of(value)[0]):
        items = list(map(partial(numbers.from_parts, b), items[::2], items[1::2]))
    if isinstance(v, Struct):  # A quaternion stays one.
        return struct_arrays.from_numbers(iter(items), v.kind)
    return tensors.make(b, shape_of(value), items)


def reduction(name: str, context: Context, a: Any, axis: Any = None) -> Operand:
    """Traces `sum`, `mean`, `amin` or `amax`, or for a whole array also `any` or `all`."""
    b = context.b
    if whole_arrays.is_long(a) and axis is None:
        return _reduce_array(name, b, a)
    if isinstance(a, View) and a.may_be_cut_short and axis is None:
        (reduced,) = b.branch(
            access.is_uncut(b, a),
            lambda: [numbers.value_of(b, _reduce_all(name, context, access.assume_uncut(b, a)))],
            lambda: [numbers.value_of(b, _reduce_array(name, b, access.assume_cut(b, a)))],
        )
        return Number(reduced)
    value = tensors.operand(b, a)
    shape, items = shape_of(value), items_of(value)
    kind = _reduced_kind(name, kind_of(items[0]))
    grid = np.arange(len(items)).reshape(shape)
    if axis is not None and known(axis) not in range(-len(shape), len(shape)):
        raise mistyped(f"`axis` must be a constant axis of {describe(value)}", unknowns=(axis,))
    grid = grid.ravel() if axis is None else np.moveaxis(grid, known(axis), -1)
    results = []
    for line in grid.reshape(-1, grid.shape[-1]):
        total = tensors.combine(
            b, REDUCTIONS[name], [numbers.as_kind(b, items[k], kind) for k in line]
        )
        results.append(numbers.binary(b, "div", total, len(line)) if name == "mean" else total)
    return tensors.make(b, grid.shape[:-1], results)


def _reduce_all(name: str, context: Context, view: View) -> Scalar:
    return items_of(reduction(name, context, view))[0]


def _reduced_kind(name: str, kind: Kind) -> Kind:
    if kind.dtype.is_inexact or name in ("amin", "amax"):
        return kind
    return Kind(F64 if name == "mean" else U64 if kind.dtype.kind == "u" else I64, kind.weak)


def _reduce_array(name: str, b: Builder, view: View) -> Scalar:
    if name in _LOGICAL:
        code, dtype = _LOGICAL[name], BOOL
    else:
        code, dtype = REDUCTIONS[name], _reduced_kind(name, Kind(view.dtype)).dtype
    count = tensors.combine(b, "mul", [number(n, weak=True) for n in access.dims(b, view)])
    if name in ("amin", "amax"):
        numbers.check(b, numbers.truth(b, count), ValueError, f"`{name}` of an empty array")
    numbers.require_defined(code, dtype)
    total_dtype = dtype.widest if code == "add" else dtype
    result: Scalar = Number(_accumulate(b, view, code, total_dtype))
    result = numbers.binary(b, "div", result, count) if name == "mean" else result
    return numbers.as_kind(b, result, Kind(dtype))


def _accumulate(
    b: Builder, view: View, code: str, dtype: DType, term: Callable[[Value], Value] = lambda x: x
) -> Value:
    """Casts each element to `dtype`, applies `term`, and combines the results by `code`."""
    total = b.alloc(dtype, zeroed=False)
    b.store(total, const(identity(code, dtype), dtype))

    def include(index: tuple[Value, ...]) -> None:
        x = access.read(b, view, index)
        value = numbers.truth(b, x) if dtype is BOOL else b.cast(x.value, dtype)
        b.accumulate(total, term(value), (), code)

    access.for_each(b, view, include)
    return b.load(total)


MEANINGS: dict[str, Callable[..., Any]] = {
    **reshaping.MEANINGS,
    "vec": _vec,
    "mat": _mat,
    "eye": _eye,
    "dot": _dot,
    "matmul": lambda context, a, b: whole_arrays.binary(context, "matmul", a, b),
    "cross": _cross,
    "outer": _outer,
    "trace": _trace,
    "array_scale": lambda context, x: Number(
        lengths.array_scale(context.b, numbers.convert(context.b, x, F64))
    ),
    "norm": _norm,
    "normalize": _normalize,
    **{name: partial(reduction, name) for name in REDUCTIONS},
}
