"""Arithmetic on arrays whose extents are not small constants. Each result is a scratch array."""

from collections.abc import Callable
from functools import partial
from typing import Any

from undertow.frontend.arrays import access, tensors
from undertow.frontend.unsupported import mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import Kind, Number, Scalar, Tensor, View, describe
from undertow.ir.builder import Builder
from undertow.ir.nodes import Value, const
from undertow.ir.types import F64


def is_long(value: Any) -> bool:
    return isinstance(value, View) and value.small_shape is None


def each(context: Context, f: Callable[..., Scalar], *values: Any) -> Any:
    """`f` applied elementwise, to numbers, vectors, matrices or arrays."""
    b, long = context.b, [x for x in values if is_long(x)]
    if not long or any(isinstance(x, Tensor | tuple) for x in values):
        return tensors.each(b, f, *values)
    widest = max(long, key=lambda view: len(view.extents))
    operands = [_aligned(b, x, widest) for x in values]
    depth, extents, made = b.depth, access.dims(b, widest), list[Value]()

    def compute(at: tuple[Value, ...]) -> None:
        value = numbers.value_of(b, f(*(read(at) for read in operands)))
        with b.at(depth):  # only now is the dtype known
            made.append(b.alloc(value.dtype, extents, zeroed=False))
        b.store(made[0], value, at)

    access.for_each_unordered(context, widest, compute)
    return context.view(made[0], "", widest.element)


def _aligned(b: Builder, value: Any, target: View) -> Callable[[tuple[Value, ...]], Scalar]:
    """Reads `value` at an index of `target`, whose last extents it must have."""
    if not isinstance(value, View):
        x = tensors.scalar(b, value, "an operand")
        return lambda at: x
    skipped = len(target.extents) - len(value.extents)
    if skipped < 0:
        raise mistyped(f"shapes do not match: {describe(target)} and {describe(value)}")
    message = "arrays differ in shape: one has the extent {} where the other has {}"
    for n, m in zip(access.dims(b, target)[skipped:], access.dims(b, value), strict=True):
        numbers.check(b, b("eq", n, m), ValueError, message, n, m)
    return lambda at: Number(b.load(value.array, value.prefix + at[skipped:]))


def write(context: Context, target: View, source: View, code: str | None) -> None:
    """`target[...] = source`, or `target op= source`."""
    b = context.b
    read = _aligned(b, source, target)
    # Views of equal rank are the same or disjoint. One of lower rank may be a row of the target.
    if source.memory is target.memory and len(source.extents) < len(target.extents):
        read = _aligned(b, each(context, lambda x: x, source), target)
    access.for_each_unordered(
        context, target, lambda at: access.write(context, access.at(target, at), read(at), code)
    )


def are_vectors(*values: Any) -> bool:
    return all(is_long(x) and len(x.extents) == 1 for x in values)


def inner(b: Builder, x: View, y: View) -> Scalar:
    """The dot product. Like other sums of arrays, it accumulates floats in float64."""
    kind = numbers.promote(Kind(view.array.dtype) for view in (x, y))
    dtype, reads = F64 if kind.dtype.is_float else kind.dtype, [_aligned(b, v, x) for v in (x, y)]

    def add(k: Value, total: Value) -> list[Value]:
        p, q = (Number(numbers.convert(b, read((k,)), dtype)) for read in reads)
        product = numbers.binary(b, "mul", p, q)
        return [numbers.value_of(b, numbers.binary(b, "add", Number(total), product))]

    (total,) = b.loop(access.dims(b, x)[0], [const(0, dtype)], add)
    return Number(b.cast(total, kind.dtype))


def binary(context: Context, code: str, x: Any, y: Any) -> Any:
    b = context.b
    if code != "matmul":
        return each(context, partial(numbers.binary, b, code), x, y)
    return inner(b, x, y) if are_vectors(x, y) else tensors.matmul(b, x, y)
