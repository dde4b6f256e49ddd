"""Integers at the ends of their dtypes, and integers of different dtypes where paths meet."""

import itertools
import sys

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import agrees, fails

MAX, MIN = sys.maxsize, -sys.maxsize - 1
EXTREMES = (MIN, MIN + 1, -(2**62), -3, 0, 2, 2**62, MAX - 1, MAX)
BYTES = np.array([70, 90, -3], np.int8)
WORDS = np.array([70, 90, 2**31 - 1], np.int32)
UNSIGNED = np.array([2**62 + 1, 2**64 - 1], np.uint64)


@pytest.fixture(params=["python", "cpu"])
def _each_backend(request):
    with ut.config(backend=request.param):
        yield


pytestmark = pytest.mark.usefixtures("_each_backend")


@pytest.mark.parametrize("constant", [None, 1, -1, 3, -3, 2**62, MIN])
def test_ranges_with_extreme_bounds(constant):
    @ut.kernel
    def first_items(start, stop, step, out):
        count = 0
        for i in range(start, stop, step if constant is None else constant):
            out[count] = i
            count += 1
            if count == len(out):
                break
        return count

    steps = [constant] if constant else [1, -1, 7, 2**62, MIN, MAX]
    for bounds in itertools.product(EXTREMES, EXTREMES, steps):
        out = np.zeros(5, np.int64)
        assert out[: first_items(*bounds, out)].tolist() == list(range(*bounds)[:5]), bounds


@pytest.mark.parametrize("step", [1, -1, 5, 2**61])
def test_the_length_of_a_range_is_right_or_raises(step):
    @ut.kernel
    def count_and_last(start, stop):
        for i in reversed(range(start, stop, step)):
            return len(range(start, stop, step)), i
        return 0, 0

    for start, stop in itertools.product(EXTREMES, EXTREMES):
        items = range(start, stop, step)
        try:
            assert count_and_last(start, stop) == ((len(items), items[-1]) if items else (0, 0))
        except OverflowError:
            assert abs(stop - start) > MAX


@agrees((np.array([5, MAX, 2]), np.array([MIN + 2, -9, 4]), np.zeros(3)))
def test_an_empty_range_whose_distance_wraps(starts, stops, out):
    for i in ut.parallel(len(out)):
        for _ in range(starts[i], stops[i]):
            out[i] += 1


@fails("does not fit in i64", UNSIGNED, error=OverflowError)
def test_a_range_cannot_start_beyond_i64(u):
    for i in range(u[1] - 2, u[1]):  # here
        print(i)


@agrees((WORDS, MAX), (WORDS[:0], MAX), (BYTES, 1000), (BYTES, -1000), (BYTES, 80))
def test_a_minimum_keeps_its_python_start(x, start):
    by_branch = by_builtin = in_parallel = start
    literal = sys.maxsize
    for v in x:
        if v < by_branch:
            by_branch = v
        by_builtin = min(by_builtin, v)
        literal = min(v, literal)
    for i in ut.parallel(len(x)):
        in_parallel = min(in_parallel, x[i])
    return by_branch, by_builtin, literal, in_parallel


@agrees(*((np.zeros(n), BYTES, flag) for n in (100, 300) for flag in (False, True)))
def test_a_length_meets_a_byte(x, small, flag):
    n = small[1] if flag else len(x)
    trips = 0
    for _ in range(n):
        trips += 1
    # Only the byte wraps.
    return n, trips, n * 2, -n * n // 7, n / 3, max(len(x), small[0]), (small[0], len(x))[flag + 0]


@agrees((BYTES, 300, 0), (BYTES, 300, 1), (BYTES, 300, 2))
def test_vectors_and_returns_merge_like_numbers(small, n, mode):
    v = ut.vec(n, 0)
    if mode == 1:
        v = ut.vec(small[0], small[1])
    if mode == 2:
        return small[2]
    return v[0] + v[1] // 100


@agrees((BYTES, 1), (BYTES, 400))
def test_a_counter_that_a_byte_may_replace(small, reset_at):
    k = 0
    for i in range(300):
        if i == reset_at * 299:
            k = small[0]
        else:
            k += 1
    return k


@agrees((np.array([7, 2**32 - 5, 99], np.uint32), 2166136261))
def test_a_hash_that_starts_from_a_python_int_still_wraps(words, h):
    for w in words:
        if w > 7:
            h = (h ^ w) * 16777619
            h ^= h >> 15
    return h


@agrees((WORDS[:2],), dtypes=True)
def test_a_literal_that_fits_takes_the_narrow_dtype(x):
    total, best = 0, 100
    for _ in range(len(x)):
        for v in x:
            if v > 80:
                total += v
            best = min(best, v)
    return total, best


@agrees((np.array([-1]), UNSIGNED), (np.array([MAX]), UNSIGNED))
def test_signed_meets_unsigned(signed, u):
    key = signed[0] if signed[0] > 0 else u[0]
    found = -1
    if signed[0] < 0:
        found = u[0]
    return key % 1000, found % 1000, min(signed[0], u[1]) % 1000, max(signed[0], u[0]) % 1000


@fails("18446744073709551615 does not fit in i64", np.array([-1]), UNSIGNED, error=OverflowError)
def test_an_unsigned_value_that_a_merge_cannot_hold(signed, u):
    return u[1] if signed[0] < 0 else signed[0]  # here


@fails("300 does not fit in i8", BYTES, 300, error=OverflowError)
def test_numpy_functions_do_not_cut_a_python_int_short(small, n):
    return np.maximum(small[0], n)  # here
