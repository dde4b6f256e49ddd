"""The sequences that a `for` can run over, and the built-ins that make them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from undertow.frontend.arrays import access, list_items, struct_arrays, tensors
from undertow.frontend.definitions.builtin import meaning_of
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Dict,
    GrowingList,
    LocalList,
    Scalar,
    Scoped,
    Struct,
    Tensor,
    View,
    describe,
    known,
    number,
)
from undertow.ir.attributes import Bounds, Failure
from undertow.ir.builder import Builder
from undertow.ir.nodes import ONE, ZERO, Const, Value
from undertow.ir.types import I64, U64

_MOST_UNROLLED = 4096
_LARGEST_SMALL_STEP = 2**12  # A range with a saturated distance then still has 2**51 items.


@dataclass(eq=False)
class Items(Scoped):
    """The sequence of `item(k)` for each k below `count`, which may be negative."""

    count: Scalar
    item: Callable[[Scalar], Any]
    unrolled: bool = False  # If so, `item` takes only constants.
    is_range: bool = False
    is_iterator: bool = False
    lists: tuple[LocalList | GrowingList, ...] = ()  # Its items come from these, which can change.
    # The count of a range that no loop could finish may be too low. This raises in that case.
    require_exact_count: Callable[[], None] = lambda: None
    description = "a sequence"


@dataclass(eq=False)
class Parallel(Scoped):
    """The result of `ut.parallel(...)`."""

    axes: list[Items]
    is_optional: bool = False  # A `prange` that is left early is a plain `range`, as in Numba.
    description = "`ut.parallel(...)`"


@dataclass(eq=False)
class Generator(Scoped):
    """A call of a function that yields. Its body is traced by the `for` that runs over it."""

    function: Any
    values: dict[str, Any]  # of its parameters
    loop_depth: int  # This many loops are around the call.
    consumer: Hashable = None  # It names that `for`, once it has been traced.
    description = "a generator"


def make_range(context: Context, *args: Any) -> Items:
    b = context.b
    if not 1 <= len(args) <= 3:
        raise mistyped(f"`range` takes 1 to 3 arguments, not {len(args)}")
    bounds = [tensors.scalar(b, x, "a bound of a range") for x in args]
    values = [numbers.as_index(b, x, "a bound of a range") for x in bounds]
    for x in bounds if len(bounds) > 1 else ():
        numbers.require_fit(b, x, I64)
    start, stop, step = (ZERO, values[0], ONE) if len(values) == 1 else (*values, ONE)[:3]
    numbers.check(b, b("ne", step, 0), ValueError, "the step of a range must not be zero")

    def item(k: Scalar) -> Scalar:
        return number(b("add", start, b("mul", numbers.value_of(b, k), step)), weak=True)

    count, is_exact = _range_count(b, start, stop, step)

    def require_exact_count() -> None:
        message = "this range is too long for its items to be counted"
        numbers.check(b, is_exact(), OverflowError, message)

    return Items(
        number(count, weak=True), item, is_range=True, require_exact_count=require_exact_count
    )


def _range_count(
    b: Builder, start: Value, stop: Value, step: Value
) -> tuple[Value, Callable[[], Value]]:
    """Returns the count of a range, and a function that builds the test of whether it is exact.

    The distance between two i64s may not fit in one. A small constant step divides a saturated
    distance, which range analysis understands. Any other step divides an unsigned distance.
    """
    if not (isinstance(step, Const) and 0 < abs(step.value) <= _LARGEST_SMALL_STEP):
        rises = b("lt", 0, step)
        low, high = b("select", rises, start, stop), b("select", rises, stop, start)
        distance, stride = b.cast(b("sub", high, low), U64), b.cast(b("abs", step), U64)
        unsigned = b("add", b("floordiv", b("sub", distance, 1), stride), 1)
        count = b("select", b("lt", low, high), unsigned, 0)
        return b.cast(b("min", count, 2**63 - 1), I64), lambda: b("lt", count, 2**63)
    low, high = (start, stop) if step.value > 0 else (stop, start)
    if abs(step.value) == 1:
        count = _difference(b, high, low)
    else:
        count = b("neg", b("floordiv", _difference(b, low, high), abs(step.value)))
    return count, lambda: b("le", _difference(b, high, low), b("sub", high, low))


def _difference(b: Builder, x: Value, y: Value) -> Value:
    """Returns `x - y`, saturated. As with Python's ints, `(y + n) - y` is always `n`."""
    is_offset = x.op is not None and x.op.code == "add" and y in x.op.args
    return b("sub" if is_offset or x is y or y is ZERO else "sub_saturated", x, y)


def items_of(context: Context, value: Any) -> Items:
    """Returns `value` as a sequence, as Python's `iter` does."""
    if isinstance(value, Items):
        return value
    if isinstance(value, GrowingList):
        return Items(value.count.read(), partial(list_items.item, context, value), lists=(value,))
    if isinstance(value, range):
        return make_range(context, value.start, value.stop, value.step)
    if isinstance(value, Dict):
        value = tuple(value.entries)
    if isinstance(value, tuple):
        lists = (value,) if isinstance(value, LocalList) else ()
        return Items(len(value), lambda k: value[known(k)], unrolled=True, lists=lists)
    if isinstance(value, Tensor):
        return Items(value.shape[0], lambda k: tensors.get(context, value, [k], ""), unrolled=True)
    if isinstance(value, View) and value.extents:
        if context.frame.is_library:  # Built-ins for vectors need a constant length.
            value = access.require_uncut(context.b, value)
        count = number(access.dims(context.b, value)[0], weak=True)
        return Items(
            count, lambda k: access.load_if_element(context.b, access.index(context, value, [k]))
        )
    if isinstance(value, Generator):
        raise Unsupported(
            "only `for`, `list` and the like can run over a generator", "make a `list(...)` of it"
        )
    if struct_arrays.is_array(value):
        count, *_ = struct_arrays.shape_of(context.b, value)
        return Items(count, lambda k: struct_arrays.item(context, value, k))
    if isinstance(value, Parallel):
        raise Unsupported("`ut.parallel(...)` can only be what a `for` statement runs over")
    raise mistyped(f"cannot iterate over {describe(value)}", "loop over a `range`")


def constant_count(items: Items) -> int:
    count = known(items.count)
    if count is None or count > _MOST_UNROLLED:
        raise Unsupported(
            "the length of this sequence must be a small constant",
            "write a `for` statement",
            unknowns=(items.count,),
        )
    return max(int(count), 0)


def has_constant_length(context: Context, value: Any) -> bool:
    if isinstance(value, Generator | GrowingList):
        return False
    is_short = isinstance(value, View) and value.may_be_cut_short and value.small_shape[0] <= 4  # type: ignore[index]
    count = 0 if is_short else known(items_of(context, value).count)
    return count is not None and count <= _MOST_UNROLLED


def is_map_of_tuples(value: Any) -> bool:
    """Whether `value` is an unused `map` over tuples or lists, whose items may differ in type."""
    if not isinstance(value, Generator) or value.consumer is not None:
        return False
    if getattr(value.function, "py_func", None) is not meaning_of(map):
        return False
    return all(isinstance(x, tuple) for x in (value.values["first"], *value.values["rest"]))


def _mapped(context: Context, function: Any, position: int, args: tuple[Any, ...]) -> Any:
    with context.within(position):
        return context.usable(context.call(function, args, {}), "an item of `map`")


def unpack(context: Context, value: Any) -> tuple[Any, ...]:
    """Returns the items of a sequence whose length is a small constant."""
    if isinstance(value, tuple):
        return tuple(value)
    if is_map_of_tuples(value) and value.loop_depth == context.b.loop_depth:
        value.consumer = "unpacked"
        function, first, rest = value.values.values()
        rows = enumerate(zip(first, *rest, strict=False))
        return tuple(_mapped(context, function, k, row) for k, row in rows)
    if isinstance(value, View):
        value = access.require_uncut(context.b, value)
    items = items_of(context, value)
    return tuple(items.item(k) for k in range(constant_count(items)))


def length(context: Context, value: Any) -> Scalar:
    if isinstance(value, Scalar):
        raise mistyped("a number has no length")
    items = items_of(context, value)
    items.require_exact_count()
    return _clamped_count(context.b, items) if items.is_range or items is value else items.count


def position(context: Context, items: Items, key: Scalar) -> Scalar:
    """Returns an index of a range, wrapped and tested."""
    b, bounds = context.b, Bounds(Failure(IndexError, "index {0} is outside a range of {1}"))
    count = numbers.value_of(b, length(context, items))
    return number(b.index(numbers.as_index(b, key, "an index"), count, (), bounds), weak=True)


def _clamped_count(b: Builder, items: Items) -> Scalar:
    return numbers.binary(b, "max", items.count, 0)


def reverse(context: Context, value: Any) -> Items:
    """Implements `reversed`."""
    items = items_of(context, value)
    items.require_exact_count()
    last = numbers.binary(context.b, "sub", items.count, 1)

    def item(k: Scalar) -> Any:
        return items.item(numbers.binary(context.b, "sub", last, k))

    return replace(items, item=item, is_iterator=True)


def number_items(context: Context, value: Any, start: Any = 0) -> Items:
    """Implements `enumerate`."""
    items, first = items_of(context, value), tensors.scalar(context.b, start, "`start`")

    def item(k: Scalar) -> Any:
        return numbers.binary(context.b, "add", k, first), items.item(k)

    return Items(items.count, item, items.unrolled, is_iterator=True, lists=items.lists)


def zip_items(context: Context, first: Any, *rest: Any, strict: bool = False) -> Items:
    b = context.b
    columns = [items_of(context, value) for value in (first, *rest)]
    counts = [_clamped_count(b, column) for column in columns]
    for count in counts[1:] if strict else ():
        same = numbers.truth(b, numbers.compare(b, "eq", count, counts[0]))
        numbers.check(b, same, ValueError, "the arguments of `zip` differ in length")
    count = counts[0] if strict else tensors.combine(b, "min", counts)
    unrolled = any(  # A vector or matrix can also be indexed at run time.
        column.unrolled and not (isinstance(value, Tensor) and known(count) is None)
        for value, column in zip((first, *rest), columns, strict=True)
    )
    lists = tuple(each for column in columns for each in column.lists)

    def item(k: Scalar) -> Any:
        return tuple(column.item(k) for column in columns)

    return Items(count, item, unrolled, is_iterator=True, lists=lists)


def unroll_if_short(context: Context, value: Any) -> Any:
    if isinstance(value, Generator | Struct):
        return value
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
