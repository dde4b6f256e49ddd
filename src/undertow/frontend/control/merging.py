"""Merges values where paths meet: after a branch, and at the top of a loop.

1. `snapshot` records a value, with the contents of its mutable parts as one path left them.
2. `join` combines two snapshots into a form, which has a `Hole` wherever their numbers differ.
3. `supply` gives the IR values that one path has for the holes. They become what its block yields.
4. `fill` puts the results of the `if` or the loop into the holes, and gives the merged value.
"""

import functools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from undertow.frontend.arrays import access, choices
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Changes
from undertow.frontend.values.holes import Hole
from undertow.frontend.values.traced import (
    DEAD,
    UNASSIGNED,
    Cell,
    Kind,
    List,
    LocalList,
    MaybeAssigned,
    Memory,
    Mutable,
    Number,
    Scalar,
    Scoped,
    Struct,
    Tensor,
    Unassigned,
    Unusable,
    View,
    describe,
    known,
    number,
)
from undertow.frontend.values.windows import Axis, Window
from undertow.ir.attributes import Bounds, Failure
from undertow.ir.builder import Builder
from undertow.ir.nodes import ZERO, Value, const
from undertow.ir.types import I64, DType


@dataclass(frozen=True)
class Node:
    """A compound value in a snapshot or a form.

    If it is `merged`, `fill` builds a new object like `like` from its `parts`. Otherwise it stands
    for the object `like` itself. With `options`, it is the one of those arrays that its part picks.
    """

    like: Any  # a tuple, Tensor, Struct, View or MaybeAssigned
    parts: tuple[Any, ...]
    merged: bool = False
    sources: tuple[Mutable, ...] = ()
    options: tuple[Memory, ...] = ()


@dataclass(eq=False)
class Buffer:
    """The form of an array that each path copies into one place. See `rebinding.py`."""

    name: str
    dtype: DType
    rank: int
    element: int
    view: View | Unusable | None = None
    is_resizable: bool = False  # If so, the array is a corner of `view`, and its extents are holes.
    is_enlarged: bool = False  # If so, `view` has room for all that a loop adds.

    @staticmethod
    def like(view: View) -> "Buffer":
        return Buffer(view.name, view.dtype, len(view.extents), view.element)


# A short slice starts here on a path that gives it no value. It would otherwise seem cut short.
_NO_ORIGIN = const(-(2**62))
_ESCAPES = Unusable(
    "was made inside a branch or a loop, and cannot be used outside it",
    "make it beforehand, and change it in place",
)


def snapshot(value: Any, changes: Changes) -> Any:
    sources: tuple[Mutable, ...] = ()
    if isinstance(value, tuple):
        parts = value
    elif isinstance(value, Mutable):
        parts, sources = tuple(changes.get(cell, cell.value) for cell in value.cells), (value,)
    elif isinstance(value, View):
        staleness = value.memory.staleness
        if isinstance(stale := changes.get(staleness, staleness.value), Unusable):
            return stale
        parts = tuple(
            number(k, weak=True) for k in (value.window.values if value.window else value.prefix)
        )
    elif isinstance(value, MaybeAssigned):
        parts = (value.assigned, value.value)
    else:
        return value
    return Node(value, tuple([snapshot(part, changes) for part in parts]), False, sources)


def with_holes(form: Any, start: int, constants: bool = False) -> Any:
    """Returns `form` with holes for its numbers, so that it can leave the region from `start`."""
    if isinstance(form, Scalar):
        return Hole.of(form) if constants or known(form) is None else form
    if isinstance(form, Scoped | slice):
        return _ESCAPES
    if not isinstance(form, Node):
        return form
    if choice := _choice(start, form):
        return choice
    if isinstance(form.like, View) and form.like.memory.created > start:
        return Buffer.like(form.like)
    _freeze_lists(form)
    parts = tuple(with_holes(part, start, constants) for part in form.parts)
    if _short_slice_origin(form):
        parts = (Hole.of(parts[0]), *parts[1:])
    return Node(form.like, parts, True, form.sources)


def _short_slice_origin(form: Any) -> Value | None:
    is_short = _is_a(form, View) and form.like.may_be_cut_short
    return next(iter(form.like.window.origin), None) if is_short else None


def _choice(start: int, *forms: Any) -> Node | None:
    """Returns a form that picks one of several whole arrays, if a copy of them will not do."""
    if not all(_is_a(x, View) and x.like.is_whole and not x.like.small_shape for x in forms):
        return None
    found = {x: None for form in forms for x in form.options or form.like.memory.originals}
    options = tuple(sorted(found, key=lambda memory: memory.created))
    is_alike = len({(x.like.dtype, x.like.rank, x.like.element) for x in forms}) == 1
    is_needed = len(options) > 1 and any(x.must_not_be_copied for x in options)
    if not (is_alike and is_needed and options[-1].created < start):
        return None
    return Node(forms[0].like, (Hole(Kind(I64, weak=True)),), True, options=options)


def _freeze_lists(*nodes: Node) -> None:
    """A merge copies a list, so the copy would miss any later change to it."""
    for node in nodes:
        if isinstance(node.like, LocalList) and not node.like.was_changed:
            node.like.frozen = "may be what an earlier branch or loop gave another variable"


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Node) and isinstance(b, Node):
        return a.like is b.like and not (a.merged or b.merged)
    if isinstance(a, float) and isinstance(b, float):
        return struct.pack("d", a) == struct.pack("d", b)
    return a is b or (type(a) is type(b) and isinstance(a, Number | int | str) and a == b)


def _as_maybe(form: Any) -> Node:
    if isinstance(form, Node) and isinstance(form.like, MaybeAssigned):
        return form
    parts = (False, DEAD) if form is None or isinstance(form, Unassigned) else (True, form)
    return Node(MaybeAssigned(*parts), parts)


def _is_a(form: Any, kind: type) -> bool:
    return isinstance(form, Node) and isinstance(form.like, kind)


def _layout(node: Node) -> Any:
    """Returns a key that is equal for nodes that can be merged part by part."""
    like = node.like
    if node.options:
        return node.options
    if isinstance(like, View):
        return like.memory, like.element, len(node.parts), like.window and like.window.layout
    if isinstance(like, Mutable):
        return (
            like.shape
            if isinstance(like, Tensor)
            else (getattr(like, "kind", None), *getattr(like, "fields", ()))
        )
    return len(node.parts), tuple if isinstance(like, List) else type(like)


def _as_tensor(form: Any, other: Any) -> Any:
    """Returns a small array as a vector or matrix, if it meets one or an unlike short slice."""
    if not (_is_a(form, View) and (shape := form.like.small_shape)):
        return form
    if _is_a(other, View):
        is_unlike = (form.like.window or other.like.window) and _layout(form) != _layout(other)
        if not (is_unlike and other.like.small_shape == shape):
            return form
    elif not (_is_a(other, Tensor) and other.like.shape == shape):
        return form
    holes = (Hole(Kind(form.like.dtype)),) * math.prod(shape)
    return Node(Tensor(shape, ()), (Node((), holes, True),), True, (form.like.memory,))


def _broadcast(form: Any, other: Any) -> Any:
    """Returns a number that meets a vector, a matrix or an array as one of that shape."""
    if isinstance(form, Scalar | Hole) and _is_a(other, Tensor):
        items = Node((), (Hole.of(form),) * math.prod(other.like.shape), True)
        return Node(other.like, (items,), True)
    if isinstance(form, Scalar | Hole) and _is_a(other, View):
        buffer = Buffer.like(other.like)
        return replace(
            buffer, dtype=numbers.promote((Kind(buffer.dtype), Hole.of(form).kind)).dtype
        )
    return other if isinstance(form, Scalar) and isinstance(other, Buffer) else form


def _clear(b: Builder, buffer: Buffer, start: Scalar) -> list[Value]:
    """Fills the buffer of a sum that is still the number `start`, and returns its extents."""
    message = "a sum of arrays must start from 0, or from an array of their shape"
    numbers.check(b, b("not", numbers.truth(b, start)), ValueError, message)
    if not isinstance(buffer.view, View):
        return []
    array = buffer.view.memory.array
    b.parallel(b.dims(array), lambda index: b.store(array, const(0, array.dtype), index))
    return b.dims(array)


def join_in(cell: Cell, a: Any, b: Any, start: int, own: frozenset[Value] = frozenset()) -> Any:
    """Returns the `join` of two values of `cell`."""
    if cell.is_sum:
        a, b = _broadcast(a, b), _broadcast(b, a)
    values = [x for x in (a, b) if isinstance(x, Scalar | Hole | Node | Buffer)]
    if (cell.name or cell.may_be_none) and values and (a is None or b is None):
        cell.may_be_none = True
        a, b = (UNASSIGNED if x is None else x for x in (a, b))
    form = join(a, b, start, own)
    if isinstance(form, Buffer) and cell.name.isidentifier():
        form.name = cell.name
    return form


def join(a: Any, b: Any, start: int, own: frozenset[Value] = frozenset()) -> Any:
    """Returns the form of a value that is `a` or `b` after a region that opened at `start`.

    At the top of a loop, `own` holds the loop's parameters for `a`. One that comes round unchanged
    is no new Python int, so `s = 0` and `if c: s += x[i]` give `s` the dtype of `x`.
    """
    if _is_same(a, b):
        return a
    if a is DEAD or b is DEAD:
        return with_holes(b if a is DEAD else a, start)
    for side in (a, b):
        if isinstance(side, Unusable) and not isinstance(side, Unassigned):
            return Unusable(side.reason, side.hint, side.unknowns)
    if isinstance(a, Unassigned) and isinstance(b, Unassigned):
        return a
    if any(isinstance(side, Unassigned) or _is_a(side, MaybeAssigned) for side in (a, b)):
        a, b = _as_maybe(a), _as_maybe(b)
    if isinstance(a, Scalar | Hole) and isinstance(b, Scalar | Hole):
        first, second = Hole.of(a), Hole.of(b)
        return first.join(second.without(own) if first.kind.weak else second)
    if choice := _choice(start, a, b):
        return choice
    a, b = _as_tensor(a, b), _as_tensor(b, a)
    if isinstance(a, Node) and isinstance(b, Node) and _layout(a) == _layout(b):
        if isinstance(a.like, View) and a.like.memory.created > start:
            return Buffer.like(a.like)
        _freeze_lists(a, b)
        parts = tuple(join(p, q, start, own) for p, q in zip(a.parts, b.parts, strict=True))
        if isinstance(a.like, Tensor):
            parts = (_of_one_kind(parts[0]),)
        unusable = [part for part in parts if isinstance(part, Unusable) and part is not DEAD]
        if unusable and isinstance(a.like, tuple | MaybeAssigned):
            return unusable[0]
        return Node(a.like, parts, True, tuple(dict.fromkeys(a.sources + b.sources)))
    if buffer := _join_arrays(a, b) or _join_arrays(b, a):
        return buffer
    return Unusable(
        f"is {_describe(a)} on one path to here and {_describe(b)} on another",
        "give it one type and shape on every path",
    )


def is_conflict(form: Any, a: Any, b: Any) -> bool:
    """Returns whether `form`, the join of `a` and `b`, is unusable though neither of those is."""
    return type(form) is Unusable and not any(isinstance(side, Unusable) for side in (a, b))


def as_buffer(form: Any, name: str) -> Buffer | None:
    """Returns the form of an array that can hold a vector, a matrix or a small array."""
    if _is_a(form, View):
        return Buffer.like(form.like)
    if _is_a(form, Tensor) and isinstance(items := form.parts[0], Node) and items.parts:
        return Buffer(name, Hole.of(items.parts[0]).kind.dtype, len(form.like.shape), 0)
    return None


def _join_arrays(a: Any, b: Any) -> Buffer | Unusable | None:
    """Returns the form of the array `a`, joined with another array, a vector or a matrix."""
    if not (isinstance(a, Buffer) or _is_a(a, View)):
        return None
    buffer = a if isinstance(a, Buffer) else Buffer.like(a.like)
    if _is_a(b, View):
        other = Buffer.like(b.like)
        if (other.rank, other.element) != (buffer.rank, buffer.element):
            return None
        kind = Kind(other.dtype)
    elif _is_a(b, Tensor) and len(b.like.shape) == buffer.rank:
        if isinstance(items := b.parts[0], Unusable):
            return items
        if buffer is not a and a.like.small_shape:
            return None
        kind = Hole.of(items.parts[0]).kind
    else:
        return None
    dtype = numbers.promote((Kind(buffer.dtype), kind)).dtype
    # Integers would no longer wrap, round or truncate as they do on their own path.
    strong = {buffer.dtype} | (set() if kind.weak else {kind.dtype})
    if any(own is not dtype and (not own.is_inexact) for own in strong):
        return Unusable(
            f"is an array of {buffer.dtype} on one path to here and of {kind.dtype} on another",
            "give it one dtype from the start, with `.astype(...)`",
        )
    return buffer if dtype is buffer.dtype else replace(buffer, dtype=dtype, view=None)


def _of_one_kind(items: Any) -> Any:
    """Returns the form of a tensor's items, with all of them widened if any had to be."""
    if len({hole.dtypes for hole in holes(items)}) < 2:
        return items
    common = functools.reduce(Hole.join, map(Hole.of, items.parts))
    return replace(items, parts=(common,) * len(items.parts))


def _describe(form: Any) -> str:
    if isinstance(form, Buffer):
        return f"an array of {form.dtype} and rank {form.rank}"
    return "a number" if isinstance(form, Hole) else describe(getattr(form, "like", form))


def holes(form: Any) -> Iterator[Hole]:
    if isinstance(form, Hole):
        yield form
    elif isinstance(form, Buffer) and form.is_resizable:
        yield from [Hole(Kind(I64, weak=True))] * form.rank
    elif isinstance(form, Node) and form.merged:
        for part in form.parts:
            yield from holes(part)


def nodes(form: Any) -> Iterator[Node]:
    if isinstance(form, Node) and form.merged:
        yield form
        for part in form.parts:
            yield from nodes(part)


def fingerprint(form: Any) -> Any:
    """Returns a key that is equal for forms that give the same code."""
    if isinstance(form, Node):
        return (
            (_layout(form), [fingerprint(p) for p in form.parts]) if form.merged else id(form.like)
        )
    if isinstance(form, Hole):
        return form.kind, form.is_mixed
    if isinstance(form, Buffer):
        return form
    return Unusable if isinstance(form, Unusable) else id(form)


def widen(form: Any, wider: Iterator[Hole]) -> Any:
    """Returns `form` with each hole promoted by the next of `wider`."""
    if isinstance(form, Hole):
        return form.join(Hole(next(wider).kind))
    if isinstance(form, Node) and form.merged:
        return replace(form, parts=tuple(widen(part, wider) for part in form.parts))
    return form


def supply(b: Builder, form: Any, path: Any) -> Iterator[Value]:
    """Yields the IR values that the snapshot `path` has for the holes of `form`."""
    if (
        isinstance(form, Node)
        and form.merged
        and isinstance(form.like, MaybeAssigned)
        and path is not DEAD
    ):
        path = _as_maybe(path)
    if path is DEAD:
        yield from _placeholders(form)
    elif isinstance(form, Hole):
        yield from form.supply(b, path)
    elif isinstance(form, Buffer) and isinstance(path, Scalar):
        yield from _clear(b, form, path)[: form.rank * form.is_resizable]
    elif isinstance(form, Buffer) and form.is_resizable:
        yield from checked_extents(b, form, path.like)
    elif isinstance(form, Node) and form.options:
        yield choices.position_among(b, path.like.memory.array, form.options)
    elif isinstance(form, Node) and form.merged:
        if isinstance(path, Scalar):  # A sum is broadcast.
            yield from (v for hole in holes(form) for v in hole.supply(b, path))
            return
        if isinstance(form.like, Tensor) and isinstance(path.like, View):
            yield from _loaded(b, form, path)
            return
        for part, supplied in zip(form.parts, path.parts, strict=True):
            yield from supply(b, part, supplied)


def _placeholders(form: Any) -> list[Value]:
    """Returns values for the holes of `form`, on a path after which nothing reads it."""
    if not (isinstance(form, Node) and form.merged):
        return [zero for hole in holes(form) for zero in hole.zeros()]
    values = [value for part in form.parts for value in _placeholders(part)]
    return [_NO_ORIGIN, *values[1:]] if _short_slice_origin(form) else values


def _loaded(b: Builder, form: Node, path: Node) -> Sequence[Value]:
    """Returns the elements of a small array, for the holes of a vector or a matrix."""

    def load() -> tuple[Value, ...]:
        return tuple(supply(b, form, snapshot(access.load(b, path.like), {})))

    has_value = b("ne", _short_slice_origin(path) or ZERO, _NO_ORIGIN)
    return b.branch(has_value, load, lambda: tuple(_placeholders(form)))


def extents_of(b: Builder, source: View | Tensor) -> list[Value]:
    return access.dims(b, source) if isinstance(source, View) else list(map(const, source.shape))


def checked_extents(b: Builder, buffer: Buffer, source: View | Tensor) -> list[Value]:
    """Returns the extents of `source`, and tests that it suits the buffer.

    The test is an optional `index` that the extents depend on, so that it disappears with a copy
    that nothing reads. A variable may thus be reused for arrays of several shapes.
    """
    target = buffer.view
    assert isinstance(target, View)
    old, new = access.dims(b, target), extents_of(b, source)
    tests = map(functools.partial(b, "le" if buffer.is_resizable else "eq"), new, old)
    suits = functools.reduce(functools.partial(b, "and"), tests)
    message = (
        f"{access.escape(target.label)} has the shape {access.shape_template(2, len(old))} before "
        f"this loop and {access.shape_template(2 + len(old), len(new))} after an iteration; "
        "a kernel cannot give it more room, so make an array of the greatest size and use slices"
    )
    bounds = Bounds(Failure(ValueError, message), required=target.memory.is_read)
    zero = b.index(b("select", suits, 0, 1), const(1), (*old, *new), bounds)
    target.memory.shape_tests += [zero.op] if zero.op else []
    return [b("add", n, zero) for n in (new if buffer.is_resizable else old)]


def buffer_sources(form: Any, path: Any) -> Iterator[tuple[Buffer, View | Tensor]]:
    """Yields each buffer in `form` for which the snapshot `path` has contents, and those."""
    if _is_a(form, MaybeAssigned) and path is not DEAD:
        path = _as_maybe(path)
    if not isinstance(path, Node):
        return
    if isinstance(form, Buffer):
        like = path.like
        yield (
            form,
            like if isinstance(like, View) else Tensor(like.shape, path.parts[0].like, [like]),
        )
    elif isinstance(form, Node) and form.merged and not isinstance(form.like, Tensor | View):
        for part, supplied in zip(form.parts, path.parts, strict=True):
            yield from buffer_sources(part, supplied)


def fill(b: Builder, form: Any, values: Iterator[Value], name: str = "") -> Any:
    """Returns the value of `form`, with the next of `values` in each hole."""
    if isinstance(form, Hole):
        filled = form.fill(values)
        if isinstance(filled, Number):
            give_name(filled.value, name)
        return filled
    if isinstance(form, Buffer):
        if not isinstance(form.view, View):
            return form.view or _ESCAPES
        view = replace(form.view, name=name if name.isidentifier() else "")
        if not form.is_resizable:
            return view
        # The `min` changes nothing, but is a bound for the host and for later buffers.
        axes = tuple(Axis(b("min", next(values), n), k) for k, n in enumerate(access.dims(b, view)))
        return replace(view, window=Window((ZERO,) * form.rank, axes))
    if not isinstance(form, Node):
        return form
    like = form.like
    if not form.merged:
        return like
    if form.options:
        return replace(like, memory=choices.choose(b, next(values), form.options, name), name=name)
    parts = [fill(b, part, values, name) for part in form.parts]
    if isinstance(like, Tensor):
        return Tensor(like.shape, parts[0], form.sources)
    if isinstance(like, Struct):
        return Struct(like.kind, dict(zip(like.fields, parts, strict=True)), form.sources)
    if isinstance(like, View):
        indices = tuple(k.value if isinstance(k, Number) else const(k) for k in parts)
        if like.window:
            return replace(like, window=like.window.with_values(iter(indices)))
        return replace(like, prefix=indices)
    if unusable := [part for part in parts if isinstance(part, Unusable) and part is not DEAD]:
        return unusable[0]
    if isinstance(like, MaybeAssigned):
        return parts[1] if parts[0] is True else MaybeAssigned(*parts)
    return getattr(type(like), "_make", tuple)(parts)


def give_name(value: Value, name: str) -> None:
    """Names `value` in printed IR, unless it has a name. Constants are shared, and have none."""
    if not value.name and type(value) is Value and name.isidentifier():
        value.name = name
