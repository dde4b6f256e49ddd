"""Errors that only running can show have Python's class, and name the line."""

import numpy as np

import undertow as ut
from tests.frontend.cases import K, M, X, fails

WIDE = np.zeros((2, 30))


@fails(
    r"index -4 is out of bounds for axis 1 of `m`, whose shape is \(4, 3\)", M, -4, error=IndexError
)
def test_index(m, i):
    m[0, i] = 1.0  # here


@fails("index 7", X, error=IndexError)
def test_index_whose_value_is_unused(x):
    x[len(x)]  # here


@fails("out of bounds", X, np.uint64(2**64 - 1), error=IndexError)
def test_huge_unsigned_index(x, i):
    return x[i]  # here


@fails("index 2 is out of bounds for axis 0 of `v`", 2, error=IndexError)
def test_vector_index(i):
    v = ut.vec(1, 2)
    return v[i]  # here


@fails("index 1 is out of bounds", X, error=IndexError)
def test_tuple_index(x):
    return x.shape[1]  # here


@fails(r"used as a vector of 3, but it is out of bounds.*shape \(2,\)", X, 5, error=IndexError)
def test_slice_past_the_end(x, i):
    return ut.norm(x[i : i + 3])  # here


@fails(r"only the shape \(0,\)", X, -1, error=IndexError)
def test_slice_across_zero(x, i):
    return ut.vec(1, 2, 3) * x[i : i + 3]  # here


@fails("by zero", K, error=ZeroDivisionError)
def test_integer_division(k):
    return k[0] % k[2]  # here


@fails(r"assert x\[1\] > 0", X, error=AssertionError)
def test_assertion(x):
    assert x[1] > 0  # here


@fails("^x is -1.25 {}", X, error=AssertionError)
def test_assertion_message(x):
    assert x[1] > 0, f"x is {x[1]} {{}}"  # here


@fails("`y` is read before it is assigned", -1.0, error=UnboundLocalError)
def test_unassigned(x):
    if x > 0:
        y = x
    return y  # here


@fails("`i` is read before it is assigned", 0, error=UnboundLocalError)
def test_variable_of_an_empty_loop(n):
    for i in range(n):  # noqa: B007
        pass
    return i  # here


@fails("cannot convert NaN", np.nan, error=ValueError)
def test_nan_to_int(x):
    return int(x)  # here


@fails("cannot convert inf", np.inf, error=OverflowError)
def test_infinity_to_int(x):
    return round(x)  # here


@fails("step of a range must not be zero", 0, error=ValueError)
def test_zero_step(n):
    return len(range(0, 3, n))  # here


@fails("cannot have the extent -1", -1, error=ValueError)
def test_negative_extent(n):
    ut.zeros(n)  # here


@fails("too large", 2**40, error=MemoryError)
def test_huge_scratch_array(n):
    ut.zeros((n, n))  # here


@fails(r"expected a vector of 2, but this part of `m` has shape \(30,\)", WIDE, error=ValueError)
def test_row_of_the_wrong_length(m):
    m[0] = ut.vec(1.0, 2.0)  # here


@fails(r"from shape \(7,\) into shape \(30,\)", WIDE, X, error=ValueError)
def test_rows_of_different_lengths(m, x):
    m[0] = x  # here


@fails("differ in length", M, X, error=ValueError)
def test_strict_zip(m, x):
    for _ in zip(m, x, strict=True):  # here
        pass


@fails("empty sequence", X, error=ValueError)
def test_extreme_of_nothing(x):
    return max(a for a in x if a > 100)  # here


@fails("empty array", X[:0], error=ValueError)
def test_extreme_of_an_empty_array(x):
    return x.max()  # here
