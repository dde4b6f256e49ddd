"""Vectors and matrices as tuples of numbers: broadcasting, indexing and products."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from undertow.frontend.arrays import access
from undertow.frontend.definitions.annotations import is_packed
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.holes import python_extreme
from undertow.frontend.values.traced import (
    Number,
    Scalar,
    Scoped,
    Struct,
    Tensor,
    View,
    describe,
    describe_shape,
    kind_of,
    known,
    leaves,
)
from undertow.ir.attributes import Bounds, Failure
from undertow.ir.builder import Builder
from undertow.ir.nodes import TRUE, Value, const

Operand = Scalar | Tensor
Shape = tuple[int, ...]
Choice = tuple[Value, list[int]]  # a condition, and the positions that an index means under it


def make(b: Builder, shape: Shape, items: Sequence[Scalar]) -> Operand:
    """Returns the tensor of `items`, promoted to one kind, or a number if `shape` is empty."""
    if not shape:
        return items[0]
    if not items:
        raise mistyped("a vector or matrix cannot be empty")
    kind = numbers.promote(set(map(kind_of, items)))
    return Tensor(shape, tuple([numbers.as_kind(b, x, kind) for x in items]))


def shape_of(x: Operand) -> Shape:
    return x.shape if isinstance(x, Tensor) else ()


def items_of(x: Operand) -> tuple[Scalar, ...]:
    return x.items if isinstance(x, Tensor) else (x,)


def operand(b: Builder, value: Any, shape: Shape | None = None) -> Operand:
    """Returns `value` as a number, vector or matrix. An array of run-time size needs `shape`."""
    if isinstance(value, Scalar | Tensor):
        return value
    if isinstance(value, View):
        return access.load(b, value, shape)
    if isinstance(value, Struct) and is_packed(value.kind):
        return operand(b, tuple(leaves(value)))
    if isinstance(value, tuple) and value:
        rows = operands(b, value)
        if len({shape_of(row) for row in rows}) > 1:
            raise mistyped(f"rows differ in shape: {', '.join(map(describe, rows))}")
        return make(b, (len(rows), *shape_of(rows[0])), [x for r in rows for x in items_of(r)])
    raise mistyped(f"expected a number, a vector or a matrix, not {describe(value)}")


def operands(b: Builder, values: Sequence[Any]) -> list[Operand]:
    """Applies `operand` to each. An array of run-time size takes the shape of another operand."""
    shapes = {len(x.shape): x.shape for x in values if isinstance(x, Tensor)}
    return [
        operand(b, x, shapes.get(len(x.extents)) if isinstance(x, View) else None) for x in values
    ]


def scalar(b: Builder, value: Any, what: str) -> Scalar:
    """Returns `value` as a number. `what` names it in the error."""
    if isinstance(value, View) and not value.extents:
        value = access.load(b, value)
    if not isinstance(value, Scalar):
        raise mistyped(f"{what} must be a number, not {describe(value)}")
    return value


def _grid(shape: Shape) -> Any:
    """Returns an array of `shape` that holds the row-major position of each item."""
    return np.arange(math.prod(shape)).reshape(shape)


def broadcast(x: Operand, shape: Shape) -> Sequence[Scalar]:
    """Returns the items of `x` broadcast to `shape`."""
    items = items_of(x)
    if shape_of(x) == shape or not shape_of(x):
        return items * (math.prod(shape) // len(items))
    try:
        return [items[k] for k in np.broadcast_to(_grid(shape_of(x)), shape).flat]
    except ValueError:
        raise mistyped(f"expected {describe_shape(shape)}, not {describe(x)}") from None


def common_shape(shapes: Sequence[Shape]) -> Shape | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def each(b: Builder, f: Callable[..., Scalar], *values: Any) -> Operand:
    """Applies `f` elementwise, with NumPy's broadcasting."""
    if all(isinstance(x, Scalar) for x in values):
        return f(*values)
    xs = operands(b, values)
    if (shape := common_shape([shape_of(x) for x in xs])) is None:
        raise mistyped(f"shapes do not match: {' and '.join(map(describe, xs))}")
    return make(b, shape, list(map(f, *(broadcast(x, shape) for x in xs))))


def binary(b: Builder, code: str, x: Any, y: Any) -> Operand:
    if code == "matmul":
        return matmul(b, x, y)
    operator = python_extreme if code in ("min", "max") else numbers.binary
    return each(b, functools.partial(operator, b, code), x, y)


def combine(b: Builder, code: str, items: Sequence[Scalar]) -> Scalar:
    """Reduces `items` from left to right by the operator `code`."""
    return functools.reduce(functools.partial(numbers.binary, b, code), items)


def inner(b: Builder, xs: Sequence[Scalar], ys: Sequence[Scalar]) -> Scalar:
    return combine(b, "add", [numbers.binary(b, "mul", x, y) for x, y in zip(xs, ys, strict=True)])


def matmul(b: Builder, left: Any, right: Any) -> Operand:
    if isinstance(left, Tensor) and isinstance(right, View):
        right = operand(b, right, left.shape[-1:])
    if isinstance(right, Tensor) and isinstance(left, View):
        left = operand(b, left, right.shape[:1])
    x, y = operand(b, left), operand(b, right)
    p, q = shape_of(x), shape_of(y)
    if not (0 < len(p) <= 2 and 0 < len(q) <= 2 and p[-1] == q[0]):
        raise mistyped(f"cannot take the product of {describe(x)} and {describe(y)}")
    xs, ys, n = items_of(x), items_of(y), q[0]
    width = len(ys) // n
    items = [
        inner(b, xs[start : start + n], ys[column::width])
        for start in range(0, len(xs), n)
        for column in range(width)
    ]
    return make(b, p[:-1] + q[1:], items)


def transpose(x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    items, grid = x.items, _grid(x.shape).transpose(order)
    return Tensor(grid.shape, tuple(items[k] for k in grid.flat), [x])


def static_slice(key: slice) -> slice:
    parts = key.start, key.stop, key.step
    if any(x is not None and not isinstance(known(x), int) for x in parts) or known(key.step) == 0:
        message = "a slice needs constant integer bounds, and a step that is not 0"
        raise Unsupported(message, unknowns=parts)
    return slice(*map(known, parts))


def position(context: Context, shape: Shape, axis: int, key: Any, name: str) -> Value:
    """Returns `key` wrapped into an axis, and tested."""
    raw = numbers.as_index(context.b, key, f"an index of `{name}`")
    template = (
        f"index {{0}} is out of bounds for axis {axis} of `{access.escape(name)}`, "
        f"whose shape is {shape}"
    )
    failure = Failure(IndexError, template) if context.checked else None
    return context.b.index(raw, const(shape[axis]), (), Bounds(failure))


def choices(
    context: Context, shape: Shape, keys: Sequence[Any], name: str
) -> tuple[Shape, list[Choice]]:
    """Returns the shape of `x[keys]`, and its items for each value of the run-time indices."""
    given = sum(key is not None and key is not Ellipsis for key in keys)
    if given > len(shape) or sum(key is Ellipsis for key in keys) > 1:
        raise Unsupported(f"too many indices for `{name}`, which is {describe_shape(shape)}")
    b, axis = context.b, -1
    axes: list[list[tuple[Value, Any]]] = []
    for key in keys:
        if key is None or key is Ellipsis:
            axes.append([(TRUE, key)])
            axis += 0 if key is None else len(shape) - given
            continue
        axis += 1
        if isinstance(key, slice):
            axes.append([(TRUE, static_slice(key))])
            continue
        n = shape[axis]
        wrapped, fixed = position(context, shape, axis, key, name), known(key)
        options = [(b("eq", wrapped, k), k) for k in range(n)] if fixed is None else None
        axes.append(options or [(TRUE, fixed % n)])
    grid, found = _grid(shape), []
    for combination in itertools.product(*axes):
        part = grid[tuple(k for _, k in combination)]
        condition = functools.reduce(lambda p, q: b("and", p, q), (c for c, _ in combination), TRUE)
        found.append((condition, part.ravel().tolist()))
    if not part.size:
        raise mistyped("a vector or matrix cannot be empty")
    return part.shape, found


def get(context: Context, x: Tensor, keys: Sequence[Any], name: str) -> Operand:
    """Returns `x[keys]`."""
    items = x.items
    if len(x.shape) == len(keys) == 1 and type(keys[0]) is int and 0 <= keys[0] < len(items):
        return items[keys[0]]
    return read(context.b, x, *choices(context, x.shape, keys, name))


def read(b: Builder, x: Tensor, shape: Shape, found: Sequence[Choice]) -> Operand:
    """Returns the part of `x` that `choices` described."""
    items = x.items
    picked = [items[k] for k in found[0][1]]
    for condition, positions in found[1:]:
        pairs = zip(positions, picked, strict=True)
        picked = [numbers.select(b, condition, items[k], old) for k, old in pairs]
    return Tensor(shape, tuple(picked), [x]) if shape else picked[0]


def replaced(
    context: Context, x: Tensor, found: Sequence[Choice], values: Sequence[Scalar]
) -> tuple[Scalar, ...]:
    """Returns the items of `x` with a part replaced. Only weak items change their dtype."""
    b, kind = context.b, kind_of(x.items[0])
    if kind.weak:
        kind = numbers.promote({kind, *map(kind_of, values)})
    else:
        values = [Number(numbers.cast(context, value, kind.dtype)) for value in values]
    items = [numbers.as_kind(b, item, kind) for item in x.items]
    for condition, positions in found:
        for k, value in zip(positions, values, strict=True):
            items[k] = numbers.select(b, condition, value, items[k])
    return tuple(items)


def truth(b: Builder, value: Any) -> Value:
    """Returns `bool(value)` as an IR value."""
    if isinstance(value, View) and not value.extents:
        value = access.load(b, value)
    if isinstance(value, Scalar):
        return numbers.truth(b, value)
    if isinstance(value, Tensor | View | Struct | Scoped):
        size = tuple(map(Number, access.dims(b, value))) if isinstance(value, View) else ()
        raise mistyped(
            f"the truth of {describe(value)} is ambiguous", "use `any(...)` or `all(...)`", (size,)
        )
    return numbers.truth(b, bool(value))
