"""Indexing, reading and writing arrays."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from undertow.errors import CompileError
from undertow.frontend.arrays import views
from undertow.frontend.unsupported import TraceAgain, Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Memory,
    Number,
    Scalar,
    Tensor,
    Unusable,
    View,
    describe_shape,
    kind_of,
    number,
    quoted,
)
from undertow.ir.attributes import Bounds, Failure
from undertow.ir.builder import Builder
from undertow.ir.nodes import ONE, TRUE, Const, Value, const
from undertow.ir.types import BOOL


def escape(text: str) -> str:
    """Returns `text` as part of a `str.format` template."""
    return text.replace("{", "{{").replace("}", "}}")


def shape_template(first: int, rank: int) -> str:
    """Returns the template of a shape whose extents are the values from `first` on."""
    fields = ", ".join(f"{{{first + axis}}}" for axis in range(rank))
    return f"({fields}{',' if rank == 1 else ''})"


def dims(b: Builder, view: View) -> list[Value]:
    """Returns the extents of the axes that are not fixed."""
    if view.window:
        return [axis.extent for axis in view.window.axes]
    return b.dims(view.memory.array)[len(view.prefix) :]


def shape_of(b: Builder, view: View) -> tuple[Scalar, ...]:
    """Returns `.shape`, which leaves out the axes of an element."""
    return tuple(number(n, weak=True) for n in dims(b, view)[: view.rank])


def index(context: Context, view: View, keys: Sequence[Any]) -> View:
    """Returns `view[keys]` for integer keys, with nothing loaded."""
    pairs = enumerate(without_trailing_slices(view, keys))
    return at(context.b, view, tuple(position(context, view, axis, key) for axis, key in pairs))


def without_trailing_slices(view: View, keys: Sequence[Any]) -> list[Any]:
    """Returns `keys` without the last ones that take a whole axis."""
    keys = list(keys)
    given = sum(key is not Ellipsis and key is not None for key in keys)
    if given > len(view.extents):
        raise Unsupported(
            f"too many indices for {view.label}: it has rank {len(view.extents)}, "
            f"and {given} were given"
        )
    if sum(key is Ellipsis for key in keys) > 1:
        raise Unsupported("an index can have only one `...`")
    if Ellipsis in keys:
        k = keys.index(Ellipsis)
        keys[k : k + 1] = [slice(None)] * (len(view.extents) - given)
    while keys and keys[-1] == slice(None):
        keys.pop()
    return keys


def position(context: Context, view: View, axis: int, key: Any) -> Value:
    """Returns `key` wrapped into an axis of `view`, and tested."""
    b = context.b
    if isinstance(key, Tensor):
        raise mistyped("a vector cannot index an array", "write `a[v[0], v[1]]` or `a[*v]`")
    key = load(b, key) if isinstance(key, View) and not key.extents else key
    raw = numbers.as_index(b, key, f"an index of {view.label}")
    if view.window:
        subject, shape = f"a view of {view.label}", dims(b, view)
    else:  # A row is reported as part of the whole array.
        subject, shape, axis = view.label, b.dims(view.array), len(view.prefix) + axis
    template = (
        f"index {{0}} is out of bounds for axis {axis} of {escape(subject)}, "
        f"whose shape is {shape_template(2, len(shape))}"
    )
    bounds = Bounds(Failure(IndexError, template) if context.checked else None)
    return b.index(raw, shape[axis], shape, bounds)


def linear_terms(value: Value) -> Counter[Value]:
    """Returns an integer as a sum of multiples of other values. The constant is that of `ONE`."""
    terms, factors = Counter[Value](), Counter({value: 1})
    while factors:
        value = next(iter(factors))  # Taking the oldest lets the uses of a shared operand add up.
        op, factor = value.op, factors.pop(value)
        if isinstance(value, Const):
            terms[ONE] += factor * value.value
        elif op and op.code in ("add", "sub", "neg"):
            signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[op.code]
            for operand, sign in zip(op.args, signs, strict=True):
                factors[operand] += sign * factor
        elif op and op.code == "mul" and isinstance(constant := op.args[1], Const):
            factors[op.args[0]] += factor * constant.value
        else:
            terms[value] += factor
    return Counter({value: factor for value, factor in terms.items() if factor})


def at(b: Builder, view: View, indices: Sequence[Value]) -> View:
    """Returns `view[indices]`, for indices that are known to be in bounds."""
    if (window := view.window) is None:
        return replace(view, prefix=(*view.prefix, *indices))
    origin = window.origin
    for axis, steps in zip(window.axes, indices, strict=False):
        origin = views.moved(b, origin, axis, steps)
    return replace(view, window=replace(window, origin=origin, axes=window.axes[len(indices) :]))


def address(b: Builder, view: View, index: Sequence[Value]) -> tuple[Value, ...]:
    """Returns the index in the whole array of an element of `view`."""
    element = at(b, view, index)
    if element.window is None:
        return element.prefix
    part = () if view.part is None else (const(view.part),)
    if not element.window.is_flat:
        return (*element.window.origin, *part)
    (rest,), trailing = element.window.origin, list[Value]()
    for extent in reversed(b.dims(view.array)[1:]):
        divisor = b("max", extent, 1)  # The division may be hoisted out of a loop that never runs.
        trailing.append(b("mod", rest, divisor))
        rest = b("floordiv", rest, divisor)
    return (rest, *reversed(trailing), *part)


def read(b: Builder, view: View, index: Sequence[Value]) -> Number:
    """Loads an element of `view`, whose index is known to be in bounds."""
    return Number(b.load(view.array, address(b, view, index)))


def is_uncut(b: Builder, view: View) -> Value:
    """Returns whether a short slice has its `small_shape`."""
    pairs = zip(dims(b, view), view.small_shape or (), strict=True)
    return functools.reduce(functools.partial(b, "and"), (b("eq", n, m) for n, m in pairs), TRUE)


def assume_uncut(b: Builder, view: View) -> View:
    """Returns a short slice with its `small_shape` as constant extents."""
    pairs = zip(views.window_of(b, view).axes, view.small_shape or (), strict=True)
    return views.with_axes(b, view, [replace(axis, extent=const(n)) for axis, n in pairs])


def assume_cut(b: Builder, view: View) -> View:
    """Returns a short slice as an array of run-time size, which cannot stand for a vector."""
    axes = views.window_of(b, view).axes
    return views.with_axes(b, view, [replace(axis, full_extent=None) for axis in axes])


def require_uncut(b: Builder, view: View) -> View:
    """Returns `view`, with constant extents if it is a short slice, which must be whole."""
    if not view.may_be_cut_short:
        return view
    message = (
        f"a slice of {escape(view.label)} is used as {describe_shape(view.small_shape or ())}, "
        f"but it is out of bounds and has only the shape {shape_template(0, len(view.extents))}; "
        "to compute with what is left, bound it by `min`, as in `a[k : min(k + 3, len(a))]`"
    )
    numbers.check(b, is_uncut(b, view), IndexError, message, *dims(b, view))
    return assume_uncut(b, view)


def load_if_element(b: Builder, view: View) -> Any:
    """Returns a copy of the number, vector or matrix that `view` is, or else the view itself."""
    if view.rank > 0:
        return view
    value = load(b, view)
    if isinstance(value, Tensor):
        value.is_element = True
    return value


def _positions(shape: Sequence[int]) -> list[tuple[Value, ...]]:
    return list(itertools.product(*([const(k) for k in range(n)] for n in shape)))


def require_shape(b: Builder, view: View, shape: tuple[int, ...]) -> None:
    """Tests that `view` has `shape`: now, or at run time for extents that are not yet known."""
    extents, wanted = view.extents, describe_shape(shape)
    if len(extents) != len(shape) or any(
        n not in (None, m) for n, m in zip(extents, shape, strict=True)
    ):
        shown = ", ".join("n" if n is None else str(n) for n in extents)
        raise mistyped(f"expected {wanted}, but this part of {view.label} has shape ({shown})")
    actual = dims(b, view)
    message = f"expected {wanted}, but this part of {escape(view.label)} has shape "
    for n, m in zip(actual, shape, strict=True):
        template = message + shape_template(0, len(shape))
        numbers.check(b, b("eq", n, m), ValueError, template, *actual)


def load(b: Builder, view: View, shape: tuple[int, ...] | None = None) -> Scalar | Tensor:
    """Returns the contents of `view`, which must be small or else have `shape`."""
    if view.small_shape is not None:
        shape = view.small_shape
    elif shape is None:
        raise mistyped(
            f"{quoted(view.name, 'this operand')} is an array here, "
            "where a number, a vector or a matrix is needed",
            "index it down to a number, or annotate it, as in `ut.Array[ut.vec3]`",
        )
    view = require_uncut(b, view)
    require_shape(b, view, shape)
    items = [read(b, view, rest) for rest in _positions(shape)]
    return Tensor(shape, tuple(items)) if shape else items[0]


def for_each(b: Builder, view: View, visit: Callable[[tuple[Value, ...]], object]) -> None:
    """Calls `visit` on the index, within `view`, of each of its numbers."""
    if view.small_shape is not None and not view.may_be_cut_short:
        for rest in _positions(view.small_shape):
            visit(rest)
    else:
        nest_loops(b, dims(b, view), visit)


def nest_loops(
    b: Builder, extents: Sequence[Value], visit: Callable[[tuple[Value, ...]], object]
) -> None:
    """Calls `visit` on each index within `extents`, in serial loops."""

    def nest(rest: tuple[Value, ...]) -> None:
        if len(rest) == len(extents):
            visit(rest)
        else:
            b.loop(extents[len(rest)], (), lambda k: nest((*rest, k)))

    nest(())


def for_each_unordered(
    context: Context, view: View, visit: Callable[[tuple[Value, ...]], object]
) -> None:
    """Does what `for_each` does, as one parallel loop unless it is inside another."""
    b = context.b
    if view.small_shape is None and not context.in_parallel:
        b.parallel(dims(b, view), lambda indices: visit(tuple(indices)))
    else:
        for_each(b, view, visit)


def write(context: Context, view: View, value: Scalar | Tensor, code: str | None = None) -> Any:
    """Stores `value`, which is a number or has the shape of `view`, or combines it by `code`.

    Returns the old value if `code` is an atomic's and the array holds integers.
    """
    b = context.b
    old: Tensor | Number | None = None
    if isinstance(value, Tensor):
        view = require_uncut(b, view)
        require_shape(b, view, value.shape)
        pairs = zip(_positions(value.shape), value.items, strict=True)
        olds = [_write_one(context, view, rest, item, code) for rest, item in pairs]
        old = Tensor(value.shape, tuple(olds)) if olds[0] else None
    elif not view.extents:
        old = _write_one(context, view, (), value, code)
    else:
        for_each_unordered(context, view, lambda rest: _write_one(context, view, rest, value, code))
    note_write(context, view)
    return old


def note_write(context: Context, view: View) -> None:
    """Records that the array was written, which spoils the copies that stand for it."""
    axes = view.window.axes if view.window else ()
    repeats = any(axis.source is None and axis.static_extent != 1 for axis in axes)
    if repeats or (view.window and view.window.is_read_only):
        raise Unsupported(
            f"a broadcast view of {view.label} cannot be written", "write a `.copy()`"
        )
    if any(memory.holds_a_list for memory in view.memory.originals):
        raise Unsupported(
            f"an item of the list {view.memory.label} cannot be changed", "change a `.copy()` of it"
        )
    for memory in view.memory.overlapping():
        memory.writes += 1
        if len(memory.aliases) > 1:
            context.invalidate_aliases(memory, view.label)
        if memory.partners:
            _invalidate_partners(context, replace(view, memory=memory))


def _invalidate_partners(context: Context, view: View) -> None:
    stale = Unusable(
        f"may be the same array as {view.label}, which line {getattr(context.b.loc, 'line', 0)} "
        "changes in place: one of them comes from rebinding, reshaping or appending the other",
        "make that one from a `.copy()`",
    )
    is_buffer = view.memory.array.op is not None
    for partner in view.memory.partners:
        if is_buffer and isinstance(partner, Memory) and partner.array.op is None:
            _require_apart(context, view, partner)
            continue
        for alias in partner.aliases:
            for cell in alias.cells if alias is not view.memory else ():
                context.write(cell, stale)


def _require_apart(context: Context, view: View, argument: Memory) -> None:
    """Lets a copy be written only where it does not stand for `argument`."""
    message = f"cannot change {view.label} in place: after rebinding or reshaping, it "
    hint = "start from a `.copy()` of the argument, or change the argument itself"
    if condition := view.memory.apart_if.get(argument):
        message += f"is still the argument {argument.label}, since a loop ran no times; {hint}"
        return numbers.check(context.b, condition, CompileError, escape(message))
    lessons, loop = context.lessons, view.memory.loop
    if loop and loop not in lessons.peeled:
        lessons.peeled.add(loop)
        raise TraceAgain
    params = context.b.root.params
    if argument.array in params and params.index(argument.array) not in lessons.uncopied:
        lessons.uncopied.add(params.index(argument.array))
        lessons.peeled.clear()
        raise TraceAgain
    message += f"may or may not be the argument {argument.label}"
    raise Unsupported(message, hint, unknowns=view.memory.chosen_by)


def _write_one(
    context: Context, view: View, rest: tuple[Value, ...], x: Scalar, code: str | None
) -> Number | None:
    b, array, where = context.b, view.array, address(context.b, view, rest)
    dtype, source = view.dtype, kind_of(x).dtype
    if code is None:
        b.store(array, numbers.cast(context, x, dtype), where)
        return None
    atomic, code = code.startswith("atomic_"), code.removeprefix("atomic_")
    # Converting `x` first must not change the result, as it would for `counts[i] *= 0.5`.
    convertible = dtype.is_inexact or source is BOOL or (dtype.is_integer and source.is_integer)
    if not convertible and (atomic or (context.in_parallel and code in ("add", "sub", "mul"))):
        raise mistyped(
            f"{view.label} holds {dtype}, and cannot be updated by a {source}",
            f"use an array of floats, or convert the operand with `ut.{dtype}(...)` if it is whole",
        )
    numbers.require_defined(code, dtype)
    updates = ("add", "mul", "min", "max") + (() if dtype is BOOL else ("sub",))
    if not convertible or code not in updates:
        result = numbers.binary(b, code, Number(b.load(array, where)), x)
        b.store(array, numbers.cast(context, result, dtype), where)
        return None
    value = numbers.convert(b, x, dtype)
    if code == "sub":
        code, value = "add", b("neg", value)
    if dtype is BOOL:
        code = {"add": "max", "mul": "min"}.get(code, code)
    types = (dtype,) if atomic and dtype.is_integer else ()
    op = b.emit("accumulate", (array, value, *where), types, attr=code)
    return Number(op.result) if types else None
