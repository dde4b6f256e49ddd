"""Variables that hold different arrays on different paths.

    for _ in range(steps):                  buffer[:] = u
        u = u + f(u)                ->      for _ in range(steps):
                                                buffer[:] = buffer + f(buffer)

Arrays do not flow through the IR's branches and loops, so each path copies its array into a buffer
that was allocated beforehand. A copy that nothing reads is dead code, and fusion removes many more.
An array whose size changes, as in `x = x[x > 0]`, lies in a corner of a buffer with room for the
largest, and its extents flow through the branch or loop as numbers.

In Python the variable would be one of those arrays, and not a copy. The buffer and the arrays that
it may stand for are therefore `Memory.partners`, and writing one makes the others unusable. A
program is refused if it then reads one of them, or if the caller could.

Where the caller could, the kernel is first traced again in other ways: with the loop's first
iteration apart, or with the variable choosing among the arrays themselves, which is slower.
"""

import ast
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from undertow.frontend.arrays import access, whole_arrays
from undertow.frontend.arrays.extents import upper_bound
from undertow.frontend.control.merging import Buffer, buffer_sources, checked_extents, extents_of
from undertow.frontend.unsupported import TraceAgain
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import Memory, Mutable, Number, Tensor, Unusable, View
from undertow.ir.builder import Builder
from undertow.ir.nodes import ONE, TRUE, Block, Const, Value, const
from undertow.ir.scalar import SCALAR

Source = View | Tensor
Sources = dict[Buffer, Source]  # what one path copies into each buffer

_UNKNOWN_SIZE = Unusable(
    "is an array whose size is only known inside a branch or a loop, and cannot be used outside it",
    "make it beforehand, and change it in place",
)


def sources_of(forms: Iterable[Any], path: Iterable[Any]) -> Sources:
    """Returns the arrays that the snapshots in `path` have for the buffers in `forms`."""
    return dict(pair for both in zip(forms, path, strict=True) for pair in buffer_sources(*both))


def allocate(
    context: Context, condition: Value, first: Sources, second: Sources, blocks: Sequence[Block]
) -> None:
    """Gives an array to each buffer that lacks one, ahead of `blocks`.

    It has the shape of the source in `first` if `condition` holds, and else of that in `second`.
    """
    b = context.b
    for buffer in [buffer for buffer in first | second if buffer.view is None]:
        sources = [path[buffer] for path in (first, second) if buffer in path]
        sources = sources[: 1 if condition is TRUE else 2]
        own = [n for x in sources for n in extents_of(b, x)]
        if (outer := hoisted_extents(b, own, blocks)) is None:
            room = [n for x in sources for n in _room(b, x)]
            outer = hoisted_extents(b, own, blocks, True) or hoisted_extents(b, room, blocks, True)
            buffer.is_resizable = outer is not None
        if outer is None:
            buffer.view = _UNKNOWN_SIZE
            continue
        pairs = zip(outer[: buffer.rank], outer[len(outer) - buffer.rank :], strict=True)
        extents = [
            b("max", n, m) if buffer.is_resizable else b("select", condition, n, m)
            for n, m in pairs
        ]
        buffer.view = context.view(b.alloc(buffer.dtype, extents), buffer.name, buffer.element)


def _room(b: Builder, source: Source) -> list[Value]:
    """Returns the extents of the array that `source` is a slice of, or else its own."""
    if not (isinstance(source, View) and source.window and source.array.op):
        return extents_of(b, source)
    is_slice = source.array.op.code == "alloc" and not source.window.is_flat
    return [
        b.dim(source.array, axis.source) if is_slice and axis.source is not None else axis.extent
        for axis in source.window.axes
    ]


def allow_resizing(b: Builder, last: Sources, body: Block) -> bool:
    """Makes resizable the buffers whose shape a loop seems to change, and returns whether any are.

    The others keep fixed extents, which lets their loops fuse, and a check keeps them right.
    """
    inner, found = _defined_in([body]), False
    for buffer, source in last.items():
        if isinstance(buffer.view, View) and not buffer.is_resizable:
            pairs = zip(access.dims(b, buffer.view), extents_of(b, source), strict=True)
            if any(_example(n, inner) is not _example(m, inner) for n, m in pairs):
                buffer.is_resizable = found = True
    return found


def make_room(context: Context, last: Sources, body: Block, loop: ast.AST, count: Value) -> bool:
    """Enlarges the resizable buffers that a loop seems to outgrow, and returns whether any are.

    An extent that follows from the one before, as with `np.append`, is taken to grow by the same
    amount in each of `count` iterations. A check keeps that right too. If it grows in another way,
    the loop must be unrolled.
    """
    b, inner, found = context.b, _defined_in([body]), False

    def enlarged(room: Value, extent: Value) -> Value:
        parts = _operations_on(extent, body.params[1:])
        is_unbounded = "mul" in parts or (parts and isinstance(loop, ast.While))
        if is_unbounded and _is_larger(extent, room, set()):
            request_unrolling(context, loop)
        (bound,) = hoisted_extents(b, [extent], [body], True) or [room]
        if not _is_larger(bound, room, inner):
            return room
        times = b("max", count, 1) if parts else ONE
        return b("add", room, b("mul", times, b("max", b("sub", bound, room), 0)))

    for buffer, source in last.items():
        if isinstance(buffer.view, View) and buffer.is_resizable and not buffer.is_enlarged:
            old = access.dims(b, buffer.view)
            if (new := list(map(enlarged, old, extents_of(b, source)))) != old:
                buffer.view = context.view(b.alloc(buffer.dtype, new), buffer.name, buffer.element)
                buffer.is_enlarged = found = True
    return found


def _is_larger(first: Value, second: Value, inner: set[Value]) -> bool:
    n, m = (getattr(_example(x, inner), "value", 0) for x in (first, second))
    return bool(n > m)


def _operations_on(extent: Value, params: Sequence[Value]) -> set[str]:
    """Returns the codes of the operations that lead from any of `params` to `extent`."""

    @functools.cache
    def codes(value: Value) -> set[str]:
        op = value.op
        if not (op and op.code in SCALAR):
            return {"param"} if value in params else set()
        found = set[str]().union(*map(codes, op.args))
        is_doubled = op.code == "add" and op.args[0] is op.args[1]
        return found and found | {"mul" if is_doubled else op.code}

    return codes(extent)


def request_unrolling(context: Context, loop: ast.AST) -> None:
    context.lessons.unrolled.add(loop)
    raise TraceAgain


def must_differ(first: Value, second: Value) -> bool:
    """Whether two extents follow from the same values, and differ when those are large."""

    @functools.cache
    def sources(value: Value) -> frozenset[Value]:
        if value.op and value.op.code in SCALAR:
            return frozenset[Value]().union(*map(sources, value.op.args))
        return frozenset() if isinstance(value, Const) else frozenset([value])

    is_comparable = sources(first) == sources(second)
    return is_comparable and _example(first, set()) is not _example(second, set())


def _example(extent: Value, inner: set[Value]) -> Value:
    """Returns the constant that an extent would be if all given sizes were one large number."""
    b = Builder()

    @functools.cache
    def example(value: Value) -> Value:
        op = value.op
        if op and op.code in SCALAR:
            return b(op.code, *map(example, op.args), attr=op.attr)
        is_given = value not in inner or (op and op.code == "dim")
        return const(5040, value.dtype) if is_given and not isinstance(value, Const) else value

    return example(extent)


def note_choices(
    context: Context, condition: Value, first: Sources, second: Sources, blocks: Sequence[Block]
) -> None:
    """Records which buffers of a branch copy a parameter, which can then be returned itself."""
    b = context.b

    def position(source: Source | None, buffer: Buffer) -> Value | None:
        if not (isinstance(source, View) and source.is_whole):
            return None
        if source.dtype is buffer.dtype and source.array in b.root.params:
            return const(b.root.params.index(source.array))
        return source.memory.chosen_param if source.dtype is buffer.dtype else None

    for view, _ in _allocated(first):
        view.memory.chosen_by = (Number(condition),)
    for buffer in first:
        p, q = (position(path.get(buffer), buffer) for path in (first, second))
        if p and q and isinstance(buffer.view, View):
            if outer := hoisted_extents(b, [p, q], blocks):
                buffer.view.memory.chosen_param = b("select", condition, *outer)


def hoisted_extents(
    b: Builder, extents: list[Value], blocks: Sequence[Block], or_bounds: bool = False
) -> list[Value] | None:
    """Returns the extents, or bounds on them, as computed ahead of `blocks`, or else None."""
    inner = _defined_in(blocks)

    def exact(value: Value) -> Value | None:
        try:
            return _hoisted(b, value, inner)
        except _DependsOnBlock:
            return None

    found = [upper_bound(b, n, exact) if or_bounds else exact(n) for n in extents]
    return [_nonnegative(b, n) for n in found if n] if all(found) else None


class _DependsOnBlock(Exception):
    """A value cannot be computed ahead of the block that defines it."""


def _defined_in(blocks: Sequence[Block]) -> set[Value]:
    ops = [op for block in blocks for op in block.walk()]
    params = (v for block in (*blocks, *(x for op in ops for x in op.blocks)) for v in block.params)
    return {*params, *(v for op in ops for v in op.results)}


def _hoisted(b: Builder, value: Value, inner: set[Value]) -> Value:
    """Returns `value` computed again in the open block, if it is one of the `inner` values."""
    if value not in inner:
        return value
    if value.op and value.op.code == "dim" and value.op.args[0] not in inner:
        return b.dim(value.op.args[0], value.op.attr)
    if value.op and value.op.code in SCALAR:
        return b(value.op.code, *(_hoisted(b, x, inner) for x in value.op.args), attr=value.op.attr)
    raise _DependsOnBlock


def _nonnegative(b: Builder, extent: Value) -> Value:
    """Clips an extent, which may have been moved ahead of its check."""
    op = extent.op
    if op and op.code == "select" and all(_nonnegative(b, n) is n for n in op.args[1:]):
        return extent
    is_clipped = op and (op.code == "dim" or (op.code == "max" and op.args[1] is const(0)))
    return extent if is_clipped or isinstance(extent, Const) else b("max", extent, 0)


def _allocated(sources: Sources) -> list[tuple[View, Source]]:
    return [(x.view, source) for x, source in sources.items() if isinstance(x.view, View)]


def link(sources: Sources, start: int) -> bool:
    """Records what the buffers may stand for, among what is older than `start` and each other.

    Returns whether any of that is new.
    """
    pairs, is_new = [(view.memory, shared_by(x)) for view, x in _allocated(sources)], False
    holders = [_holder(source) for _, source in _allocated(sources)]
    for memory, shared in pairs:
        for other in shared:
            is_new |= other.created < start and memory.may_stand_for(other)
    for j, k in itertools.combinations(range(len(pairs)), 2):
        if not pairs[j][1].isdisjoint(holders[k].roots):
            is_new |= pairs[j][0].may_stand_for(pairs[k][0])
    return is_new


def note_apart(condition: Value, sources: Sources) -> None:
    """Records what the buffers cannot be if `condition` holds, since they then copy `sources`."""
    for view, source in _allocated(sources):
        others = view.memory.partners.keys() - shared_by(source)
        view.memory.apart_if = dict.fromkeys(others, condition)


def _holder(source: Source) -> Mutable:
    return source.memory if isinstance(source, View) else source


def shared_by(source: Source) -> set[Mutable]:
    """Returns all that a source may be in Python, including itself."""
    roots = _holder(source).roots
    return {*roots, *(x for root in roots if isinstance(root, Memory) for x in root.and_partners())}


def fill_buffers(context: Context, sources: Sources, check_shapes: bool = False) -> None:
    """Copies each source into its buffer. A source may itself be one of the buffers."""
    b, copies = context.b, []
    targets = {view.memory for view, _ in _allocated(sources)}
    for buffer, source in sources.items():
        if not isinstance(target := buffer.view, View):
            continue
        array = whole_arrays.as_array(context, source)
        if array.memory is target.memory and array.is_whole:
            continue
        extents = checked_extents(b, buffer, array) if check_shapes else access.dims(b, array)
        is_overwritten = targets & {*array.memory.originals}
        copies.append(
            (target, whole_arrays.copy(context, array) if is_overwritten else array, extents)
        )
    for target, array, extents in copies:
        copy = functools.partial(copy_element, b, target, array)
        whole_arrays.for_each_index(context, extents, copy)


def copy_element(b: Builder, target: View, source: View, index: tuple[Value, ...]) -> None:
    """Copies without `note_write`, since the program itself changes nothing."""
    value = b.cast(access.read(b, source, index).value, target.dtype)
    b.store(target.array, value, access.address(b, target, index))
