"""`ut.Array` against NumPy for values, and against differences for derivatives."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut

A, B = np.random.default_rng(0).uniform(0.5, 1.5, (2, 3, 4))


def assigned(a, b):
    a = a.copy()
    a[1:, ::2] = b[:-1, 1::2] * a[0, 0]
    a[:, 1:] += a[:, :-1]
    a[[0, 2], 3] = b[1, :2]
    return a


EXPRESSIONS = {
    "broadcast": lambda a, b: a[:, None] * b[None] / (1 + b[0]) - a[1, 2],
    "power": lambda a, b: a**b + 2**a + -(b**2),
    "matmul": lambda a, b: a @ b.T @ a[:, 0],
    "reshape": lambda a, b: a.T.reshape(2, -1) * b.reshape(2, 6)[::-1],
    "reductions": lambda a, b: a.sum(axis=0) * b.mean() + a.max(axis=1)[0] - b.min(axis=0),
    "gather": lambda a, b: a[[2, 0, 2]] * b[:, [1, 1, 0, 3]],
    "mask": lambda a, b: a[B > 1].sum() * b,
    "numpy": lambda a, b: np.concatenate([np.sin(a), np.where(a > b, a, b * b)]),
    "assignment": assigned,
    "views": lambda a, b: np.flip(a, 1)[:, :2] * np.split(np.swapaxes(b, 0, 1), 2)[1].T,
    "windows": lambda a, b: np.lib.stride_tricks.sliding_window_view(ut.asarray(a) * b, 2, 1),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions(name):
    f = EXPRESSIONS[name]
    assert_allclose(np.asarray(f(ut.asarray(A), ut.asarray(B))), f(A, B))
    ut.check_grads(f, (A, B))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_indexing(data):
    shape = data.draw(arrays.array_shapes(max_dims=3, min_side=0, max_side=4))
    index = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    expected = np.arange(np.prod(shape), dtype=float).reshape(shape)
    with ut.config(backend="python"):
        found = ut.asarray(expected.copy())
        assert_array_equal(np.asarray(found[index]), expected[index], strict=True)
        found[index] *= -2
    expected[index] *= -2
    assert_array_equal(np.asarray(found), expected)


KEYS = [
    np.s_[[2, -1, 2]],
    np.s_[1:, [3, 0], None, ::-2],
    np.s_[1, :, [4, 0]],
    np.s_[:, [1, 2], ..., [0, 1]],
    np.s_[..., np.array([[1], [4]], np.uint8)],
    np.s_[np.eye(3, 4, dtype=bool), -1],
    np.s_[:, [True, False, True, True]],
    np.s_[True, 1],
    np.s_[[], 1:],
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_arrays_of_indices(key):
    expected = np.arange(60.0).reshape(3, 4, 5)
    with ut.config(backend="python"):
        found = ut.asarray(expected.copy())
        assert_array_equal(np.asarray(found[key]), expected[key], strict=True)
        found[key] = -found[key]
        found[key] += 1
    expected[key] = -expected[key]
    expected[key] += 1
    assert_array_equal(np.asarray(found), expected)


@pytest.mark.parametrize("key", [[0, 3], [True, False], [0.5], ([0], 0, 0), ([0, 1], [0, 1, 2])])
def test_a_bad_index_writes_nothing(key):
    array = ut.asarray(A.copy())
    with ut.config(backend="python"), pytest.raises(IndexError) as caught:
        array[key] = 0
    assert ut.__path__[0] not in str(caught.value)
    assert_array_equal(np.asarray(array), A)


@pytest.mark.parametrize("left", ["?", "i1", "u1", "i8", "f2", "f4"])
@pytest.mark.parametrize("right", [2, 2.5, np.int16(2), np.float32(2)], ids=repr)
def test_promotion(left, right):
    a = np.arange(3).astype(left)
    assert_array_equal(np.asarray(ut.asarray(a) * right), a * right, strict=True)


def test_memory_is_shared_and_pickles_are_not():
    base = A.copy()
    array = ut.asarray(base[:, ::2])
    copy = pickle.loads(pickle.dumps(array))
    torch.from_dlpack(array)[0] = 7
    assert_array_equal(base[0], [7, A[0, 1], 7, A[0, 3]])
    assert np.shares_memory(np.asarray(array), base)
    assert_array_equal(np.asarray(copy), A[:, ::2])


def test_a_part_that_hid_its_origin_aliases_the_whole():
    memory = np.zeros(6)
    part = ut.asarray(np.from_dlpack(memory[:3]))
    whole = ut.asarray(memory)

    def f(x):
        part[:] = x * x
        return ut.sum(whole)

    assert_array_equal(ut.grad(f)(np.arange(3.0)), [0, 2, 4])


@ut.kernel
def add_one(x):
    for i, j in ut.parallel(*x.shape):
        x[i, j] += 1


@pytest.mark.parametrize("make", [np.array, ut.asarray, torch.tensor])
def test_a_repeated_call_follows_its_arguments(make):
    """Native code takes over after a few calls, and must notice what changes."""
    whole, expected = make(np.zeros((6, 6))), np.zeros((6, 6))
    for view in [np.s_[:], np.s_[:2], np.s_[:, ::2], np.s_[1:, 3:], np.s_[:0]] * 2:
        for _ in range(5):
            add_one(whole[view])
            expected[view] += 1
    assert_array_equal(np.asarray(whole), expected)
    with pytest.raises(ValueError, match="read-only"):
        add_one(np.broadcast_to(expected, (6, 6)))


@pytest.mark.parametrize("size", [131_072, 131_135, 3_000_001, 9_000_003])
@pytest.mark.parametrize("threads", [1, 3])
def test_large_copies_and_zeros(size, threads):
    source = np.random.default_rng(0).integers(1, 256, size + 1, np.uint8)[1:]
    with ut.config(threads=threads):
        assert_array_equal(np.asarray(ut.asarray(source).copy()), source)
        assert not np.asarray(ut.zeros(size, np.uint8)).any()  # in the memory that the copy had


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: ut.ones(2, ut.i32) // 0, "by zero"),
        (lambda: ut.ones(5) @ ut.ones(6), r"\(5,\) and \(6,\)"),
        (lambda: ut.ones(()) @ ut.ones(()), "cannot multiply"),
        (lambda: ut.amax(ut.ones(0)), "empty"),
        (lambda: ut.cross(ut.ones(3), ut.ones(2)), "two vectors"),
        (
            lambda: ut.ones(3) + ut.ones(3, device="cuda-sim"),
            "one on cuda-sim:0 and another on cpu",
        ),
        (lambda: ut.det(np.ones(3)), r"square matrix\n.*test_arrays"),
        (lambda: ut.hvp(lambda x: x, (A,), (B,)), "ut.hvp needs"),
        (lambda: ut.hessian(lambda x: 1)(A), "ut.hessian needs"),
        (lambda: ut.vjp(lambda x: (x, "text"), A), r"returned a str at `\[1\]`"),
    ],
)
def test_a_message_shows_none_of_undertows_own_code(fault, message):
    with pytest.raises(Exception, match=message) as caught:
        fault()
    assert ut.__path__[0] not in str(caught.value)


def test_a_constant_argument_is_told_apart_by_its_sign_bit():
    @ut.kernel
    def store(out, value: ut.Const[float]):
        out[0] = value

    out = np.zeros(1)
    for value in [0.0] * 5 + [-0.0] * 5 + [np.float64(0.0), np.float32(-0.0), 0.0]:
        store(out, value)
        assert np.signbit(out[0]) == np.signbit(value)
