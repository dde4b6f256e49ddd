"""Applies a function of numbers to every element, as a kernel that the compiler differentiates.

Operands are broadcast, and axes that can be walked as one are merged, so a few kernels serve every
shape.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from undertow import frontend
from undertow.backends.locks import compiler_lock
from undertow.errors import CompileError
from undertow.frontend.definitions.func import Func
from undertow.frontend.functions.signature import (
    Arg,
    ConstantArg,
    GroupArg,
    NumberArg,
    Output,
    Signature,
)
from undertow.frontend.values.traced import PYTHON_NUMBERS as PYTHON_NUMBERS
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import FROM_NUMPY, ArrayType, DType
from undertow.runtime.devices import device_among, opened
from undertow.runtime.launch.dispatch import Send, launch
from undertow.runtime.launch.program import Program, prepare
from undertow.runtime.memory.layout import (
    Layout,
    Role,
    Shape,
    broadcast_strides,
    coalesce,
    dense,
    strided,
)
from undertow.runtime.memory.storage import Span, allocate, split_complex


@Func
def apply(f: Any, operands: Any) -> Any:
    return f(*operands)


class Constant(NamedTuple):
    """An operand whose value the kernel is compiled for."""

    value: Hashable
    type: type


class _ScalarType(NamedTuple):
    dtype: DType
    weak: bool


class _Access(NamedTuple):
    """A parameter of a loop nest: an array indexed by `loops`, or a scalar if that is None."""

    type: ArrayType | DType
    loops: tuple[int, ...] | None


class _Plan(NamedTuple):
    program: Program
    sources: tuple[tuple[int, Layout | None], ...]  # Each slot is this view of this operand.
    result: Layout


def elementwise(
    f: Any, operands: Sequence[Any], out: Span | None = None, send: Send = launch
) -> Span:
    """Applies a func, builtin or ufunc to each element of spans and of Python or NumPy numbers.

    The result is cast to `out`, which may be one of the operands but must overlap no other.
    """
    everything = [*operands, out] if out else [*operands]
    program, sources, result = _plan_elementwise(f, _describe(everything), out is not None)
    if out is None:
        everything.append(out := allocate(result, device_among(operands) if opened else "cpu"))
    slots = []
    for k, layout in sources:
        x = everything[k]
        if layout:
            slots.append(x if layout is x.layout else x.seen_as(layout))
        else:
            slots.append(x.item() if isinstance(x, np.generic) else x)
    send(program, split_complex(slots) if program.takes_complex else slots)
    return out


def result_dtype(f: Any, operands: Sequence[Any]) -> DType:
    return _trace(f, tuple(_scalar_type(layout) for layout, _ in _describe(operands)))[1].dtype


_Operands = tuple[tuple[Any, int], ...]


def position_of(span: Span, operands: Sequence[Any]) -> int:
    """Returns the position of the first operand that is the same view, or else their number."""
    storage = span.storage
    for k, x in enumerate(operands):
        if x is span or (type(x) is Span and x.storage is storage and x.is_same_view(span)):
            return k
    return len(operands)


def _describe(operands: Sequence[Any]) -> _Operands:
    """Returns each operand's layout or type, with the first operand that is the same view."""
    described: list[tuple[Any, int]] = []
    for k, x in enumerate(operands):
        if type(x) is Span:
            described.append((x.layout, k and position_of(x, operands)))
        else:
            described.append((x if type(x) is Constant else type(x), k))
    return tuple(described)


def _scalar_type(layout: Any) -> _ScalarType | Constant:
    if isinstance(layout, Constant):
        return layout
    if isinstance(layout, Layout):
        return _ScalarType(layout.dtype, layout.role == "weak")
    if layout in PYTHON_NUMBERS:
        return _ScalarType(PYTHON_NUMBERS[layout], True)
    return _ScalarType(FROM_NUMPY[np.dtype(layout)], False)


def _arrange(
    described: _Operands, shape: Shape
) -> tuple[tuple[tuple[int, Layout | None], ...], tuple[_Access, ...]]:
    """Returns the slots and parameters of a loop nest over `shape`.

    An operand is indexed only by the loops along which it was not broadcast.
    """
    layouts = {k: f for k, (f, first) in enumerate(described) if first == k and type(f) is Layout}
    strides = [broadcast_strides(layout, shape) for layout in layouts.values()]
    # Strides of 0 and 1 tell where each view is broadcast, and keep such axes from merging.
    present = [
        tuple(int(n != 1) for n in _padded(layout.shape, shape)) for layout in layouts.values()
    ]
    extents, steps, flags = _merge_axes(shape, strides, present)
    sources: list[tuple[int, Layout | None]] = []
    accesses = []
    for k, (layout, first) in enumerate(described):
        if k in layouts:
            row = list(layouts).index(k)
            loops = tuple(n for n, flag in enumerate(flags[row]) if flag)
            own = tuple(extents[n] for n in loops), tuple(steps[row][n] for n in loops)
            sources.append((k, view := strided(layout.dtype, *own)))
            accesses.append(_Access(view.type, loops))
        elif first == k and isinstance(number := _scalar_type(layout), _ScalarType):
            sources.append((k, None))
            accesses.append(_Access(number.dtype, None))
    return tuple(sources), tuple(accesses)


def _padded(own: Shape, shape: Shape) -> Shape:
    return (1,) * (len(shape) - len(own)) + own


def _merge_axes(
    extents: Shape, strides: list[Shape], present: list[Shape]
) -> tuple[list[int], list[list[int]], list[list[int]]]:
    """Applies `coalesce` to each run of axes along which the same operands are broadcast.

    Returns the merged extents, and for each operand its strides and whether it has each axis.
    """
    merged: list[int] = []
    steps: list[list[int]] = [[] for _ in strides]
    flags: list[list[int]] = [[] for _ in strides]
    axes = [(axis, n) for axis, n in enumerate(extents) if n != 1]
    for pattern, run in itertools.groupby(axes, lambda pair: [p[pair[0]] for p in present]):
        run_axes, run_shape = zip(*run, strict=True)
        shape, found = coalesce(run_shape, [tuple(s[a] for a in run_axes) for s in strides])
        merged += shape
        for row, flag in enumerate(pattern):
            steps[row] += found[row]
            flags[row] += [flag] * len(shape)
    return merged, steps, flags


def _positions(described: _Operands, sources: Sequence[tuple[int, Any]]) -> tuple[int, ...]:
    """Returns the position of each operand's slot. Constants have none."""
    slot = {k: n for n, (k, _) in enumerate(sources)}
    return tuple(slot[first] for _, first in described if first in slot)


def _broadcast(layouts: Sequence[Any]) -> Shape:
    return np.broadcast_shapes(*(layout.shape for layout in layouts if isinstance(layout, Layout)))


@functools.lru_cache(4096)
def _plan_elementwise(f: Any, described: _Operands, has_out: bool) -> _Plan:
    layouts = [layout for layout, _ in described]
    shape = _broadcast(layouts)
    numbers = tuple(map(_scalar_type, layouts[: len(layouts) - has_out]))
    if has_out:
        result = layouts[-1]
        if shape != result.shape:
            raise ValueError(f"cannot write a result of shape {shape} into shape {result.shape}")
    else:
        output = _trace(f, numbers)[1]
        roles = {layout.role for layout in layouts if isinstance(layout, Layout) and layout.shape}
        role: Role = "weak" if output.weak else "value" if roles else "array"
        result = dense(output.dtype, shape, "array" if "array" in roles else role)
        described = (*described, (result, len(described)))
    sources, accesses = _arrange(described, shape)
    program = _map_program(f, numbers, accesses, _positions(described, sources))
    return _Plan(program, sources, result)


@functools.cache
def _trace(f: Any, numbers: tuple[_ScalarType | Constant, ...]) -> tuple[Function, Output]:
    """Traces `f` on numbers, as a kernel that stores its result in its last parameter."""
    args: list[Arg] = []
    slots: list[DType] = []
    for number in numbers:
        if isinstance(number, Constant):
            args.append(ConstantArg(*number))
        else:
            args.append(NumberArg(len(slots), number.weak))
            slots.append(number.dtype)
    signature = Signature((ConstantArg(f, type(f)), GroupArg(tuple, tuple(args))), tuple(slots))
    try:
        with compiler_lock:
            traced = frontend.trace(apply, signature)
    except CompileError as error:
        raise TypeError(str(error).partition("\n")[0]) from None
    output = traced.returned
    assert isinstance(output, Output)
    if isinstance(f, np.ufunc) and all(isinstance(x, Constant) or x.weak for x in numbers):
        # Operators are ufuncs too, and arithmetic on Python's numbers gives Python's numbers.
        output = output._replace(weak=output.dtype in PYTHON_NUMBERS.values())
    return traced.function, output


class _RedirectStores(Rewriter):
    """Calls `store` in place of each store to `target`."""

    def __init__(self, b: Builder, target: Value, store: Callable[[Value], None]) -> None:
        super().__init__(b)
        self._target, self._store = target, store

    def visit(self, op: Op) -> Values:
        if op.code == "store" and op.args[0] is self._target:
            self._store(self[op.args[1]])
            return ()
        return self.copy(op)


@functools.cache
def _map_program(
    f: Any,
    numbers: tuple[_ScalarType | Constant, ...],
    accesses: tuple[_Access, ...],
    positions: tuple[int, ...],
) -> Program:
    """Builds a kernel with these parameters. The last of `positions` is the output."""
    *inputs, output = positions
    names = ["result" if k == output else f"operand{k + 1}" for k in range(len(accesses))]
    params = [Value(access.type, name) for access, name in zip(accesses, names, strict=True)]
    b, scalar, out = Builder(params), _trace(f, numbers)[0], params[output]
    extents: dict[int, Value] = {}
    for param, access in zip(params, accesses, strict=True):
        for axis, loop in enumerate(access.loops or ()):
            if loop not in extents or param.shape[axis] is not None:
                extents[loop] = b.dim(param, axis)

    def body(indices: Values) -> None:
        def load(k: int) -> Value:
            loops = accesses[k].loops
            return params[k] if loops is None else b.load(params[k], [indices[n] for n in loops])

        loaded, result = {k: load(k) for k in dict.fromkeys(inputs)}, scalar.params[-1]
        rewriter = _RedirectStores(b, result, lambda x: b.store(out, b.cast(x, out.dtype), indices))
        rewriter.inline(scalar.body, [*(loaded[k] for k in inputs), result])

    b.parallel([extents[loop] for loop in range(len(extents))], body)
    for op in b.root.walk():  # An error should show the user's traceback, and no line of ours.
        op.loc = None
    fills = () if output in inputs else (output,)
    return prepare(Function(f.__name__, b.root), f.__name__, fills, is_builtin=True)
