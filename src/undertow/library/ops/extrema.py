"""The least or greatest element of each bucket, and its position.

The position is found first and the value is then read from there, so the whole derivative goes to
the first element of a tie.
"""

import math
from typing import Any

import numpy as np

import undertow as ut
from undertow.interop.specs import ArraySpec
from undertow.library.ops.arrays import accumulation_dtype, is_float
from undertow.library.ops.buckets import Buckets, Reduction, bucket, scatter_specs, with_positions
from undertow.library.ops.calling import operator


@ut.func
def is_better(x: Any, other: Any, greatest: Any) -> Any:
    return x > other if greatest else x < other


@ut.kernel
def scatter_best(src: Any, index: Any, best: Any, worst: Any, greatest: ut.Const[bool]) -> None:
    """Updates `best` with the extreme value of each bucket, skipping NaN."""
    for b, i, k in ut.parallel(*src.shape):
        x, j = ut.detach(src[b, i, k]), bucket(index, b, i, k)
        if greatest:
            ut.atomic_max(best, (b, j, k), x if x == x else worst)
        else:
            ut.atomic_min(best, (b, j, k), x if x == x else worst)


@ut.kernel
def _first_equal(src: Any, index: Any, best: Any, positions: Any) -> None:
    rows = src.shape[1]
    for b, i, k in ut.parallel(*src.shape):
        j = bucket(index, b, i, k)
        ut.atomic_min(positions, (b, j, k), i if src[b, i, k] == best[b, j, k] else rows)


@ut.kernel
def _pick(
    src: Any, positions: Any, values: Any, has_out: ut.Const[bool], greatest: ut.Const[bool]
) -> None:
    rows = src.shape[1]
    for b, j, k in ut.parallel(*values.shape):
        i = positions[b, j, k]
        if i < rows:
            x = src[b, i, k]
            if not has_out or is_better(x, values[b, j, k], greatest):
                values[b, j, k] = x
            else:
                positions[b, j, k] = rows


def pick(reduction: Reduction, positions: ut.Array, greatest: bool) -> tuple[ut.Array, ut.Array]:
    """Returns the values at `positions`, or `out` where it is as good, and the final positions."""
    values = reduction.start(0)
    _pick(reduction.src, positions, values, reduction.out is not None, greatest)
    return reduction.finish(values), positions.reshape(reduction.shape)


def find_best(buckets: Buckets, greatest: bool) -> ut.Array:
    """Returns each bucket's extreme as a constant. An empty bucket gets the opposite limit."""
    dtype = accumulation_dtype(buckets.dtype)
    limits = (
        (-math.inf, math.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    worst = dtype.type(limits[0] if greatest else limits[1])
    best = buckets.full(worst)
    scatter_best(buckets.src, buckets.index, best, worst, greatest)
    return best


def extremum(buckets: Buckets, greatest: bool) -> tuple[ut.Array, ut.Array]:
    positions = buckets.full(buckets.src.shape[1], ut.i64)
    _first_equal(buckets.src, buckets.index, find_best(buckets, greatest), positions)
    return pick(buckets, positions, greatest)


def _extremum_specs(**arguments: Any) -> list[ArraySpec]:
    return with_positions(scatter_specs(**arguments))


@operator(_extremum_specs)
def scatter_min(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None) -> Any:
    """Returns `(values, arg)`: each bucket's least element, and its first position along `dim`.

    NaN is skipped, and an empty bucket gives 0. `out` takes part in the minimum, and wins ties.
    Where no element of `src` was chosen, `arg` is `src.shape[dim]`.
    """
    return extremum(Buckets(src, index, dim, out, dim_size), greatest=False)


@operator(_extremum_specs)
def scatter_max(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None) -> Any:
    """Returns `(values, arg)` as `scatter_min` does, for each bucket's greatest element."""
    return extremum(Buckets(src, index, dim, out, dim_size), greatest=True)
