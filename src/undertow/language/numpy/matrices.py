"""What the functions of `linalg` share: their operands, and stacks of matrices.

LAPACK reads matrices by columns, so it is given transposed copies, which it may overwrite.
"""

from typing import Any

import numpy as np

from undertow.language.intrinsics import require
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    broadcast_shapes,
    conjugated,
    copied,
    for_each,
    generate,
    is_complex,
    item,
    real_dtype,
    stretch,
)

LinAlgError = np.linalg.LinAlgError


def working_dtype(*arrays: Any) -> Any:
    is_single = all([real_dtype(a.dtype) == np.float32 for a in arrays])  # noqa: C419
    if any([is_complex(a) for a in arrays]):  # noqa: C419
        return np.complex64 if is_single else np.complex128
    return np.float32 if is_single else np.float64


def matrices(a: Any, name: str) -> Any:
    a = as_array(a)
    require(a.ndim >= 2, LinAlgError, f"`{name}` takes a matrix, not shape {a.shape}")
    return a


def square_matrices(a: Any, name: str) -> Any:
    a = matrices(a, name)
    is_square = a.shape[-2] == a.shape[-1]
    require(is_square, LinAlgError, f"`{name}` takes a square matrix, not shape {a.shape}")
    return a


def over_stack(f: Any, results: Any, *operands: Any) -> Any:
    """Applies a function of matrices to stacks of them, which are broadcast together.

    `f` returns a tuple, and `results` has the shape and dtype of each of its items.
    """
    if all([x.ndim == 2 for x in operands]):  # noqa: C419
        return f(*operands)
    stack = broadcast_shapes(*[x.shape[:-2] for x in operands])
    stacks = [stretch(x, stack + x.shape[-2:]) for x in operands]
    outputs = [np.empty(stack + shape, dtype) for shape, dtype in results]

    def visit(index: Shape) -> None:
        for out, part in zip(outputs, f(*[x[index] for x in stacks]), strict=True):
            out[index] = part

    for_each(stack, visit)
    return tuple(outputs)


def by_columns(a: Any) -> Any:
    """Returns a copy of a matrix as LAPACK takes it, and its leading dimension."""
    return copied(a.T, a.dtype), max(len(a), 1)


def hermitian(a: Any) -> Any:
    """Returns the symmetric or Hermitian matrix that has the lower triangle of `a`."""
    a = as_array(a)

    def element(index: Shape) -> Any:
        x, (i, j) = item(a, (max(index), min(index))), index
        if not is_complex(a):
            return x
        return np.where(i > j, x, np.where(i < j, conjugated(x), x.real))

    return generate(a.shape, element)


def lower_half(a: Any) -> Any:
    """Returns the lower triangle, with its diagonal halved."""
    return (np.tril(a) + np.tril(a, -1)) / 2
