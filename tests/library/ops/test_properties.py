"""The scatter family against NumPy and PyTorch, over random shapes, strides and dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import undertow as ut

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INDEX_TYPES = [np.int64, np.int32, np.uint8, np.uint64]

seeded = settings(max_examples=12, deadline=None, derandomize=True, database=None)
generators = st.integers(0, 2**32).map(np.random.default_rng)


def strided(rng, x):
    """The same values, with permuted, reversed and gapped strides."""
    order, steps = rng.permutation(x.ndim), rng.choice([1, 1, 2, -1], x.ndim)
    room = np.zeros([x.shape[a] * abs(steps[a]) for a in order], x.dtype)
    view = room.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view[...] = x
    return view


def values(rng, shape, dtype):
    """Few distinct ones, so that there are ties and zeros."""
    whole = rng.integers(-4, 5, shape)
    return strided(rng, (whole * 29 if dtype in INTEGERS else whole / 2).astype(dtype))


def scatter_case(rng, dtypes):
    """`src`, `index`, `dim`, the number of buckets, and the index of each element."""
    shape = tuple(rng.choice([0, 1, 2, 3, 5, 6, 7], rng.integers(1, 4), p=[0.04, *[0.16] * 6]))
    dim, size = int(rng.integers(-len(shape), len(shape))), int(rng.integers(1, 5))
    if rng.random() < 0.4 or len(shape) == 1:
        index = rng.integers(size, size=shape[dim])
        padded = np.expand_dims(index, [a for a in range(len(shape)) if a != dim % len(shape)])
    else:
        own = [n if rng.random() < 0.7 else 1 for n in shape[: rng.integers(2, len(shape) + 1)]]
        index = rng.integers(size, size=own)
        padded = index.reshape(own + [1] * (len(shape) - len(own)))
    src = values(rng, shape, dtypes[rng.integers(len(dtypes))])
    index = strided(rng, index.astype(INDEX_TYPES[rng.integers(4)]))
    return src, index, dim, size, np.broadcast_to(padded, shape)


def by_bucket(f, src, full, dim, size, start):
    """`f(elements, their positions, the start)` for each bucket."""
    src, full, start = (np.moveaxis(x, dim, -1) for x in (src, full, start))
    found = [
        f(src[at][full[at] == j], np.flatnonzero(full[at] == j), start[(*at, j)])
        for at in np.ndindex(src.shape[:-1])
        for j in range(size)
    ]
    return np.moveaxis(np.reshape(found, start.shape), -1, dim)


def result_shape(src, dim, size):
    return tuple(size if a == dim % src.ndim else n for a, n in enumerate(src.shape))


def widened(x):
    return x if x.dtype in INTEGERS else x.astype(float)


def mean(x, _, start):
    total = np.add.reduce(x, dtype=x.dtype, initial=start)
    return total // max(len(x), 1) if x.dtype in INTEGERS else total / max(len(x), 1)


REDUCTIONS = {
    "sum": lambda x, _, start: np.add.reduce(x, dtype=x.dtype, initial=start),
    "mul": lambda x, _, start: np.multiply.reduce(x, dtype=x.dtype, initial=start),
    "mean": mean,
}


def assert_same(found, expected, dtype):
    assert found.dtype == dtype and found.shape == expected.shape
    if dtype in INTEGERS:
        assert_array_equal(found, expected)
    else:
        tolerance = 8 * float(ml_dtypes.finfo(dtype).eps)
        assert_allclose(found.astype(float), expected, tolerance, tolerance)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("reduce", REDUCTIONS)
@seeded
@given(generators, st.booleans())
def test_arithmetic_against_numpy(reduce, rng, has_out):
    src, index, dim, size, full = scatter_case(rng, INTEGERS + FLOATS)
    shape = result_shape(src, dim, size)
    start = values(rng, shape, src.dtype) if has_out else np.full(shape, reduce == "mul", src.dtype)
    expected = by_bucket(REDUCTIONS[reduce], widened(src), full, dim, size, widened(start))
    found = ut.ops.scatter(src, index, dim, start if has_out else None, size, reduce)
    assert (found is start) == has_out
    assert_same(found, expected, src.dtype)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(("name", "choose"), [("min", np.argmin), ("max", np.argmax)])
@seeded
@given(generators, st.booleans())
def test_extrema_against_numpy(name, choose, rng, has_out):
    src, index, dim, size, full = scatter_case(rng, INTEGERS + FLOATS)
    shape = result_shape(src, dim, size)
    start = values(rng, shape, src.dtype) if has_out else np.zeros(shape, src.dtype)

    def winner(x, positions, start):
        rivals = [(start, src.shape[dim])] * (has_out or not len(x))
        rivals += zip(x, positions, strict=True)
        return rivals[choose([value for value, _ in rivals])]

    expected = [
        by_bucket(lambda *a, k=k: winner(*a)[k], widened(src), full, dim, size, widened(start))
        for k in range(2)
    ]
    found, arg = getattr(ut.ops, f"scatter_{name}")(
        src, index, dim, start if has_out else None, size
    )
    assert_same(found, expected[0], src.dtype)
    assert_same(arg, expected[1], np.int64)


@pytest.mark.usefixtures("interpreted")
@seeded
@given(generators)
def test_statistics_against_scipy(rng):
    src, index, dim, size, full = scatter_case(rng, FLOATS)
    x, zeros = widened(src), np.zeros(result_shape(src, dim, size))
    lse = by_bucket(lambda x, *_: special.logsumexp(x) if len(x) else 0, x, full, dim, size, zeros)
    std = by_bucket(lambda x, *_: x.std(ddof=1) if len(x) > 1 else 0, x, full, dim, size, zeros)
    logs = x - np.take_along_axis(lse, full, dim)
    assert_same(ut.ops.scatter_logsumexp(src, index, dim, None, size, eps=0), lse, src.dtype)
    assert_same(ut.ops.scatter_std(src, index, dim, None, size), std, src.dtype)
    assert_same(ut.ops.scatter_log_softmax(src, index, dim, eps=0), logs, src.dtype)
    assert_same(ut.ops.scatter_softmax(src, index, dim), np.exp(logs), src.dtype)


TORCH_NAMES = {"sum": "sum", "mul": "prod", "mean": "mean", "min": "amin", "max": "amax"}


def assert_agrees_with_torch(f, src, full, dim, size, reduce, tolerance):
    x = torch.tensor(np.array(src), requires_grad=True)
    start = x.new_full(result_shape(src, dim, size), reduce == "mul")
    expected = start.scatter_reduce(
        dim, torch.tensor(np.array(full)), x, TORCH_NAMES[reduce], include_self=reduce == "mul"
    )
    cotangent = torch.arange(expected.numel(), dtype=x.dtype).cos().reshape(expected.shape)
    found, pullback = ut.vjp(f, src)
    assert_allclose(found, expected.detach(), tolerance, tolerance)
    gradient = torch.autograd.grad(expected, x, cotangent)[0]
    assert_allclose(pullback(cotangent.numpy())[0], gradient, tolerance, tolerance)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("reduce", TORCH_NAMES)
@seeded
@given(generators)
def test_gradients_against_torch(reduce, rng):
    src, index, dim, size, full = scatter_case(rng, [np.float64])
    if reduce in ("min", "max"):  # PyTorch shares the gradient of a tie
        src += rng.random(src.shape)
    f = lambda x: ut.ops.scatter(x, index, dim, None, size, reduce)  # noqa: E731
    assert_agrees_with_torch(f, src, full, dim, size, reduce, 1e-12)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
@seeded
@given(generators, st.booleans())
def test_segments_against_torch(reduce, rng, is_csr):
    batches, rows, size = tuple(rng.integers(1, 3, rng.integers(2))), rng.integers(7), 4
    src = strided(rng, rng.normal(size=(*batches, rows, *rng.integers(1, 6, rng.integers(2)))))
    index = np.sort(rng.integers(size, size=(*[rng.choice([1, n]) for n in batches], rows)))
    indptr = strided(rng, (index[..., None] < np.arange(size + 1)).sum(-2, dtype=np.int32))
    full = np.broadcast_to(index.reshape(index.shape + (1,) * (src.ndim - index.ndim)), src.shape)

    def f(x):
        if is_csr:
            return ut.ops.segment_csr(x, indptr, reduce=reduce)
        return ut.ops.segment_coo(x, index, dim_size=size, reduce=reduce)

    assert_agrees_with_torch(f, src, full, len(batches), size, reduce, 1e-12)
    if reduce == "sum":
        gather, key = (ut.ops.gather_csr, indptr) if is_csr else (ut.ops.gather_coo, index)
        found, pullback = ut.vjp(lambda y: gather(y, key), sums := f(src))
        assert_array_equal(found, np.take_along_axis(sums, full, len(batches)))
        assert_allclose(pullback(src)[0], sums)


@pytest.mark.parametrize("features", [1, 19])
@pytest.mark.parametrize("reduce", ["sum", "mul", "max", "csr"])
def test_compiled_on_threads_with_a_hot_bucket(reduce, features):
    rng, rows, size = np.random.default_rng(0), 600_000 // features, 500
    src = rng.uniform(0.99, 1.01, (rows, features))
    index = np.sort(np.where(rng.random(rows) < 0.1, 7, rng.integers(size, size=rows)))
    indptr = np.searchsorted(index, np.arange(size + 1))
    if reduce != "csr":
        rng.shuffle(index)

    def f(x):
        if reduce == "csr":
            return ut.ops.segment_sum_csr(x, indptr)
        return ut.ops.scatter(x, index, 0, None, size, reduce)

    full = np.broadcast_to(index[:, None], src.shape)
    with ut.config(threads=3):
        assert_agrees_with_torch(f, src, full, 0, size, reduce.replace("csr", "sum"), 1e-10)
