"""Sparse matrices. Blocks are stored as their numbers."""

import dataclasses
import operator
import sys
from typing import Any

import numpy as np

import undertow as ut
from undertow.frontend.definitions.builtin import define
from undertow.language.intrinsics import require
from undertow.library.inputs import as_array, as_floats, as_integers, require_count
from undertow.library.sparse.assembly import add_up, compress, expand_rows
from undertow.library.sparse.slices import Slices, multiply, sliced
from undertow.runtime.array.host_array import deliver, kind_among
from undertow.runtime.launch.dispatch import in_force, is_recording


@ut.struct
class Matrix:
    """A sparse matrix, made by `ut.sparse.matrix`. `shape` counts numbers, not blocks."""

    _values: ut.Array  # These are in the order of `_slices`.
    _slices: Slices
    _starts: ut.Array  # These three list the entries in compressed rows.
    _indices: ut.Array
    _places: ut.Array
    _slots: ut.Array | None  # Each number that the matrix was given was added at this place.
    shape: tuple[int, int]

    __array_ufunc__ = None  # NumPy then leaves `x @ a` to `__rmatmul__`.

    def __repr__(self) -> str:
        return f"<sparse matrix of shape {self.shape} and dtype {self.dtype}>"

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._values.dtype

    @property
    def T(self) -> "Matrix":
        self._require_places()
        turned = matrix(self._values[self._places], self._indices, self._rows(), self.shape[::-1])
        if self._slots is None:
            return dataclasses.replace(turned, _slots=None)
        new_places = ut.zeros_like(self._slices.columns)
        new_places[self._places] = turned._slots
        return dataclasses.replace(turned, _slots=new_places[self._slots])

    def with_values(self, values: Any) -> "Matrix":
        """Returns what `matrix` would for these values and the same places, without sorting."""
        self._require_places()
        if self._slots is None:
            raise ValueError("a matrix from SciPy, or a product of two, cannot take other values")
        given = as_floats(values, "values").to(self._slots.device)
        if given.shape != self._slots.shape:
            raise ValueError(f"`values` must have shape {self._slots.shape}, not {given.shape}")
        return dataclasses.replace(self, _values=_summed(given, self._slots, self._slices))

    def diagonal(self) -> Any:
        """Returns the numbers on the main diagonal."""
        self._require_places()
        return _diagonal(self)

    def to_scipy(self) -> Any:
        """Returns a copy as a SciPy CSR array."""
        import scipy.sparse

        self._require_places()
        starts = np.array(self._starts, np.int32)
        values, indices = np.array(self._values)[self._places], np.array(self._indices, np.int32)
        parts = values[: starts[-1]], indices[: starts[-1]], starts
        return scipy.sparse.csr_array(parts, self.shape)

    def __matmul__(self, x: Any) -> Any:
        """Multiplies a vector, a dense matrix, a sparse one, or a vector with a row for a block."""
        # The usual call skips the conversions below, which would be much of a small product's time.
        is_plain = type(x) is np.ndarray and not in_force() and self._values.device == "cpu"
        if is_plain and x.shape == self.shape[1:] and x.dtype == self.dtype:
            multiply(self._slices, self._values, x, product := np.empty(self.shape[0], x.dtype))
            return product
        self._require_places()
        if is_sparse(x):
            return self._times_sparse(as_matrix(x))
        given = as_array(x, "x")
        vector = given.reshape(-1) if self._is_in_blocks(given.shape) else given
        if vector.ndim not in (1, 2) or len(vector) != self.shape[1]:
            raise ValueError(f"cannot multiply shapes {self.shape} and {given.shape}")
        dtype, device = np.result_type(self.dtype, vector.dtype), self._values.device
        out = ut.empty((self.shape[0], *vector.shape[1:]), dtype, device)
        multiply(self._slices, self._values, vector.to(device), out)
        out = out if vector is given else out.reshape(-1, given.shape[1])
        return deliver(out.to(given.device)._span, kind_among([x]))

    def __rmatmul__(self, x: Any) -> Any:
        if is_sparse(x):
            return as_matrix(x) @ self
        return deliver((self.T @ as_array(x, "x").T).T._span, kind_among([x]))

    def _require_places(self) -> None:
        """A derivative has None or zeros in place of every integer, so it is no matrix."""
        if self._starts is None or len(self._starts) - 1 != self.shape[0]:
            raise TypeError(
                "a derivative of a sparse matrix, or with respect to one, cannot be used as a "
                "matrix; differentiate with respect to `values`, and call `a.with_values(values)` "
                "inside the function"
            )

    def _is_in_blocks(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape is one vector, with a row for each column of blocks."""
        size = self._slots.shape[-1] if self._slots is not None and self._slots.ndim == 3 else 1
        return shape == (self.shape[1] // size, size) and shape[0] != self.shape[1]

    def _rows(self) -> ut.Array:
        rows = ut.zeros_like(self._indices)  # Spare entries count as zeros at (0, 0).
        expand_rows(self._starts, rows)
        return rows

    def _times_sparse(self, other: "Matrix") -> "Matrix":
        """Lists every product of two entries. Their number depends on the data."""
        if self.shape[1] != other.shape[0]:
            raise ValueError(f"cannot multiply shapes {self.shape} and {other.shape}")
        starts, middle = np.array(other._starts, np.int64), np.array(self._indices, np.int64)
        counts = np.diff(starts)[middle]
        left = np.repeat(np.arange(len(middle)), counts)
        right = np.arange(len(left)) + (starts[middle] + counts - np.cumsum(counts))[left]
        values = self._values[self._places[left]] * other._values[other._places[right]]
        shape = self.shape[0], other.shape[1]
        product = matrix(values, self._rows()[left], other._indices[right], shape)
        return dataclasses.replace(product, _slots=None)


def matrix(values: Any, rows: Any = None, columns: Any = None, shape: Any = None) -> Matrix:
    """Returns the matrix with `values[k]` at `(rows[k], columns[k])`. Duplicates are summed.

    `values` may be square blocks, and the other three then count blocks. A SciPy sparse array may
    take the place of all four.
    """
    if is_sparse(values) and rows is columns is shape is None:
        return as_matrix(values)
    values = as_floats(values, "values")
    height, width = _extents(shape)
    device = values.device
    rows, columns = as_integers(rows, "rows", device), as_integers(columns, "columns", device)
    size = values.shape[-1] if values.ndim == 3 else 1
    if values.ndim not in (1, 3) or values.shape[1:] not in ((), (size, size)) or not size:
        raise ValueError(f"`values` must have shape (n,) or (n, b, b), not {values.shape}")
    if not rows.shape == columns.shape == values.shape[:1]:
        raise ValueError(
            f"there are {len(values)} values, but `rows` has shape {rows.shape} and `columns` "
            f"has {columns.shape}"
        )
    require_count(values.size, "numbers in `values`")
    require_count(max(height, width) * size, "rows or columns")
    starts, slots = ut.empty(height * size + 1, ut.u32, device), ut.empty_like(values, ut.u32)
    indices = ut.zeros(values.size, ut.u32, device)
    # One dtype for all indices spares compiling the sort again, as for a transpose.
    rows, columns = (x if x.dtype == np.int64 else x.astype(ut.i64) for x in (rows, columns))
    compress(rows, columns, width, starts, indices, slots.reshape(len(values), size, size))
    if not is_recording():  # Under `ut.jit`, no size may depend on the data.
        indices = indices[: int(starts[-1])].copy()
    slices, places = sliced(starts, indices, width * size)
    slots, shape = places[slots], (height * size, width * size)
    return Matrix(_summed(values, slots, slices), slices, starts, indices, places, slots, shape)


def _summed(values: ut.Array, slots: ut.Array, slices: Slices) -> ut.Array:
    sums = ut.zeros_like(slices.columns, values.dtype)
    add_up(values.reshape(-1), slots.reshape(-1), sums)
    return sums


def is_sparse(a: Any) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return isinstance(a, Matrix) or bool(scipy and scipy.issparse(a))


def as_matrix(a: Any) -> Matrix:
    """Takes a `Matrix`, or a SciPy sparse array."""
    if isinstance(a, Matrix):
        a._require_places()
        return a
    height, width = _extents(a.shape)
    require_count(max(a.nnz, height, width), "entries, rows or columns")
    a = a.tocsr(copy=True)
    a.check_format(full_check=True)
    a.sum_duplicates()
    indices, starts = (ut.asarray(x.astype(np.uint32)) for x in (a.indices, a.indptr))
    slices, places = sliced(starts, indices, width)
    values = _summed(as_floats(a.data, "a"), places, slices)
    return Matrix(values, slices, starts, indices, places, None, (height, width))


def _extents(shape: Any) -> tuple[int, int]:
    try:
        height, width = map(operator.index, shape)
    except (TypeError, ValueError):
        raise TypeError(f"`shape` must be two integers, not {shape!r}") from None
    if min(height, width) < 0:
        raise ValueError(f"`shape` cannot have a negative extent: {shape!r}")
    return height, width


@ut.kernel(checked=False)
def _diagonal(a: Matrix) -> Any:
    out = np.zeros(min(len(a._starts) - 1, a.shape[1]), a._values.dtype)
    for row in ut.parallel(len(out)):
        for k in range(a._starts[row], a._starts[row + 1]):
            if a._indices[k] == row:
                out[row] = a._values[a._places[k]]
    return out


@ut.func
def _product_in_kernel(a: Matrix, x: Any) -> Any:
    require(len(x) == a.shape[1], ValueError, f"cannot multiply shapes {a.shape} and {x.shape}")
    dtype = (a._values.dtype.type(0) * x.dtype.type(0)).dtype
    out = np.empty((len(a._starts) - 1, *x.shape[1:]), dtype)
    multiply(a._slices, a._values, x, out)
    return out


define(Matrix.diagonal, _diagonal)
define(Matrix.__matmul__, _product_in_kernel)
