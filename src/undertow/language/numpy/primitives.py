"""The builtins and helpers that the definitions share. A shape or an index is always a tuple."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from undertow.frontend.definitions.builtin import Builtin
from undertow.frontend.definitions.routine import CompileTime
from undertow.language.intrinsics import require

Shape = tuple[Any, ...]


def _primitive(name: str) -> Builtin:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"`{name}` runs only in kernels")

    return Builtin(name, refuse)


# `as_array(x)` returns an array as it is, and a copy in memory of a number, vector or tuple.
as_array = _primitive("as_array")
# `as_view(x)` does too, but a write to a vector or to its copy then makes the other unusable.
as_view = _primitive("as_view")
# `generate(shape, f)` returns an array of `f(index)`, or that number if the shape is empty.
generate = _primitive("generate")
# `for_each(shape, f)` calls `f(index)` in any order.
for_each = _primitive("for_each")
# `fold(code, shape, f, dtype)` combines every `f(index)` by "add", "mul", "min" or "max".
fold = _primitive("fold")
# `item(a, index)` reads an element, and `put(a, index, x, code=None)` writes or updates one. The
# index must be in bounds and not negative, since neither tests it.
item = _primitive("item")
put = _primitive("put")
# `map_elements(f, *operands)` applies a function of numbers, with broadcasting.
map_elements = _primitive("map_elements")
broadcast_shapes = _primitive("broadcast_shapes")
# `stretch(a, shape)` returns a broadcast view.
stretch = _primitive("stretch")
# `merge_axes(a, places)` returns a view with axis `k` at `places[k]`. Axes may share a place.
merge_axes = _primitive("merge_axes")
# `slide(a, axis, width)` returns a view with a last axis that runs over each window along `axis`.
slide = _primitive("slide")
# `fortran("blas.gemm", *arguments, writes=arrays)` calls BLAS or LAPACK, inside a `Routine`.
fortran = _primitive("fortran")

# The results of these are known when compiling.
# `whole_array(a)` returns `a` if it shows the whole of an array in order, and otherwise None.
whole_array = _primitive("whole_array")
# `share_array(a, b)` tells whether they may be views of one array, and `same_array` if they must.
share_array = _primitive("share_array")
same_array = _primitive("same_array")
# `is_small(x, rows)` tells whether `x` serves as a vector or matrix with at most so many rows.
is_small = _primitive("is_small")
is_tuple = _primitive("is_tuple")
is_list = _primitive("is_list")
is_in_registers = _primitive("is_in_registers")
in_parallel = _primitive("in_parallel")
is_one = _primitive("is_one")
# A loop over `unroll_if_short(range(n))` is unrolled if `n` is a small constant.
unroll_if_short = _primitive("unroll_if_short")


@CompileTime
def one_axis(axis: Any, rank: int) -> int:
    return normalize_axis_index(axis, rank)


@CompileTime
def some_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """Returns the axes that `axis` names, in its order. None names them all."""
    return normalize_axis_tuple(range(rank) if axis is None else axis, rank)


@CompileTime
def constant(option: Any) -> Any:
    return option


def as_tuple(x: Any) -> Any:
    return x if is_tuple(x) else (x,)


def replaced(items: Shape, axis: int, new: Any) -> Shape:
    return (*items[:axis], new, *items[axis + 1 :])


def inserted(items: Shape, axis: int, new: Any) -> Shape:
    return (*items[:axis], new, *items[axis:])


def removed(items: Shape, axis: int) -> Shape:
    return (*items[:axis], *items[axis + 1 :])


def require_equal(first: Shape, second: Shape, message: Any) -> None:
    """Checks each pair of extents by itself, which tells fusion that they are equal."""
    require(len(first) == len(second), ValueError, message)
    for n, m in zip(first, second, strict=False):
        require(n == m, ValueError, message)


def require_rank(a: Any, rank: int, name: str) -> None:
    require(a.ndim == rank, ValueError, f"`{name}` takes an array of rank {rank}, not {a.ndim}")


def common_dtype(*arrays: Any) -> Any:
    zero = arrays[0].dtype(0)
    for a in arrays[1:]:
        zero = zero + a.dtype(0)
    return zero.dtype


def is_complex(x: Any) -> Any:
    return x.dtype.kind == "c"


def is_inexact(dtype: Any) -> Any:
    return dtype.kind in ("f", "c")


def float_dtype(dtype: Any) -> Any:
    return dtype if is_inexact(dtype) else np.float64


def wide_dtype(dtype: Any) -> Any:
    """Returns the dtype in which sums of floats or complex numbers are added up."""
    return np.complex128 if dtype.kind == "c" else np.float64


def real_dtype(dtype: Any) -> Any:
    return dtype(0).real.dtype


def conjugated(x: Any) -> Any:
    """Unlike `x.conj()`, it never copies a real array."""
    return x.conj() if is_complex(x) else x


def squared_size(x: Any) -> Any:
    return x.real**2 + x.imag**2 if is_complex(x) else x**2


def adjoint(a: Any) -> Any:
    """Returns the conjugate transpose of a matrix."""
    return conjugated(a).T


def is_short(extent: Any) -> Any:
    """Whether an extent is known, when compiling, to be at most 4."""
    return is_one(max(extent - 3, 1))


def named_dtype(dtype: Any, default: Any) -> Any:
    """Returns the dtype that a user's argument, such as `float` or "f4", stands for."""
    return default if dtype is None else np.uint8(0).astype(dtype).dtype


def flat_unless(a: Any, axis: Any) -> Any:
    """Returns the array and the axis to work along. With no axis, the array is flattened."""
    a = as_array(a)
    return (as_array(a.reshape(-1)), 0) if axis is None else (a, one_axis(axis, a.ndim))


def copied(a: Any, dtype: Any) -> Any:
    """Returns a new array with the contents of `a`."""
    return generate(a.shape, lambda index: item(a, index).astype(dtype))


def add_to(target: Any, value: Any) -> None:
    value = as_array(value)
    for_each(target.shape, lambda index: put(target, index, item(value, index), "add"))


def delivered(result: Any, out: Any) -> Any:
    """Returns `result`, or else `out` with the result stored in it."""
    if out is None:
        return result
    require_equal(out.shape, result.shape, f"`out` has shape {out.shape}, not {result.shape}")
    require_castable(result.dtype, out.dtype)
    out[...] = result
    return out


@CompileTime
def require_castable(source: Any, target: Any) -> None:
    is_real_to_float = (
        target.ir.is_float and not source.ir.is_complex
    )  # NumPy knows little of bf16.
    if not (is_real_to_float or np.can_cast(source.dtype, target.dtype, "same_kind")):
        raise TypeError(f"cannot write a result of {source.dtype} into an array of {target.dtype}")
