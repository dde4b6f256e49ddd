"""What a `for` can run over."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from undertow.frontend.arrays import access, tensors
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import Scalar, Scoped, Tensor, View, describe, known, number

_MOST_UNROLLED = 4096


@dataclass(eq=False)
class Items(Scoped):
    """`item(k)` for k below `count`, which may be negative. If `unrolled`, k must be constant."""

    count: Scalar
    item: Callable[[Scalar], Any]
    unrolled: bool = False
    is_range: bool = False
    is_iterator: bool = False
    description = "a sequence"


@dataclass(eq=False)
class Parallel(Scoped):
    axes: list[Items]
    description = "`ut.parallel(...)`"


def make_range(context: Context, *args: Any) -> Items:
    b = context.b
    if not 1 <= len(args) <= 3:
        raise mistyped(f"`range` takes 1 to 3 arguments, not {len(args)}")
    bounds = [tensors.scalar(b, x, "a bound of a range") for x in args]
    values = [number(numbers.as_index(b, x, "a bound of a range"), weak=True) for x in bounds]
    start, stop, step = (0, values[0], 1) if len(values) == 1 else (*values, 1)[:3]

    def apply(code: str, x: Scalar, y: Scalar) -> Scalar:
        return numbers.binary(context.b, code, x, y)

    numbers.check(b, numbers.truth(b, step), ValueError, "the step of a range must not be zero")
    if step == 1:
        count = apply("sub", stop, start)
    elif step == -1:
        count = apply("sub", start, stop)
    else:
        behind = (numbers.value_of(b, x) for x in (apply("sub", start, stop), step))
        count = number(b("neg", b("floordiv", *behind)), weak=True)
    return Items(count, lambda k: apply("add", start, apply("mul", k, step)), is_range=True)


def items_of(context: Context, value: Any) -> Items:
    if isinstance(value, Items):
        return value
    if isinstance(value, range):
        return make_range(context, value.start, value.stop, value.step)
    if isinstance(value, tuple):
        return Items(len(value), lambda k: value[known(k)], unrolled=True)
    if isinstance(value, Tensor):
        return Items(value.shape[0], lambda k: tensors.get(context, value, [k], ""), unrolled=True)
    if isinstance(value, View) and value.extents:
        count = number(access.dims(context.b, value)[0], weak=True)
        return Items(count, lambda k: access.settle(context.b, access.index(context, value, [k])))
    if isinstance(value, Parallel):
        raise Unsupported("`ut.parallel(...)` can only be what a `for` statement runs over")
    raise mistyped(f"cannot iterate over {describe(value)}", "loop over a `range`")


def constant_count(items: Items) -> int:
    count = known(items.count)
    if count is None or count > _MOST_UNROLLED:
        raise Unsupported(
            "the length of this sequence must be a small constant", "write a `for` statement"
        )
    return max(int(count), 0)


def unpack(context: Context, value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple):
        return tuple(value)
    items = items_of(context, value)
    return tuple(items.item(k) for k in range(constant_count(items)))


def length(context: Context, value: Any) -> Scalar:
    if isinstance(value, Scalar):
        raise mistyped("a number has no length")
    items = items_of(context, value)
    return numbers.binary(context.b, "max", items.count, 0) if items is value else items.count


def reverse(context: Context, value: Any) -> Items:
    items = items_of(context, value)
    last = numbers.binary(context.b, "sub", items.count, 1)

    def item(k: Scalar) -> Any:
        return items.item(numbers.binary(context.b, "sub", last, k))

    return Items(items.count, item, items.unrolled, items.is_range, is_iterator=True)


def number_items(context: Context, value: Any, start: Any = 0) -> Items:
    items, first = items_of(context, value), tensors.scalar(context.b, start, "`start`")

    def item(k: Scalar) -> Any:
        return numbers.binary(context.b, "add", k, first), items.item(k)

    return Items(items.count, item, items.unrolled, is_iterator=True)


def zip_items(context: Context, first: Any, *rest: Any, strict: bool = False) -> Items:
    b = context.b
    columns = [items_of(context, value) for value in (first, *rest)]
    counts = [length(context, column) for column in columns]
    for count in counts[1:] if strict else ():
        same = numbers.truth(b, numbers.compare(b, "eq", count, counts[0]))
        numbers.check(b, same, ValueError, "the arguments of `zip` differ in length")
    count = counts[0] if strict else tensors.combine(b, "min", counts)
    unrolled = any(column.unrolled for column in columns)
    return Items(count, lambda k: tuple(c.item(k) for c in columns), unrolled, is_iterator=True)


def unroll_if_short(context: Context, value: Any) -> Items:
    items = items_of(context, value)
    count = known(items.count)
    return replace(items, unrolled=True) if count is not None and count <= 32 else items


def make_parallel(context: Context, first: Any, *rest: Any) -> Parallel:
    if isinstance(first, tuple):
        raise mistyped("`ut.parallel` takes extents, not a tuple", "write `ut.parallel(*a.shape)`")
    axes = [
        items_of(context, x) if isinstance(x, Items | range) else make_range(context, x)
        for x in (first, *rest)
    ]
    if not all(axis.is_range for axis in axes):
        raise mistyped("an axis of `ut.parallel` is an integer or a `range`")
    return Parallel(axes)
