"""`norm` and `normalize` over the whole range of each dtype, against mpmath."""

import ml_dtypes
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut

DTYPES = [ut.f16, ut.bf16, ut.f32, ut.f64]


@ut.kernel
def norm_of_vector(v: ut.vec3):
    return ut.norm(v)


@ut.kernel
def norm_of_array(v):
    return ut.norm(v)


@ut.kernel
def normalize_vector(v: ut.vec3):
    return ut.normalize(v)


@ut.kernel
def normalize_array(v):
    v[:] = ut.normalize(v)


def normalized_in_place(v):
    v = v.copy()
    normalize_array(v)
    return v


def on_the_host(f):
    return lambda v: f(v if isinstance(v, ut.Array) else ut.asarray(v))


WAYS = {
    "vector": (3, norm_of_vector, normalize_vector),
    "array in a kernel": (9, norm_of_array, normalized_in_place),
    "short array on the host": (3, on_the_host(ut.norm), on_the_host(ut.normalize)),
    "array on the host": (9, on_the_host(ut.norm), on_the_host(ut.normalize)),
    "numpy": (9, ut.norm, ut.normalize),
}


def vectors(dtype, count):
    """Vectors from the subnormal to one whose length overflows, with their lengths and units."""
    limits = ml_dtypes.finfo(dtype.dtype)
    exponents = np.linspace(limits.minexp - 3, limits.maxexp - 2, 24).round()
    for size in (*2.0**exponents, float(limits.max)):
        v = (np.resize([0.9, -0.8, 0.3], count) * size).astype(dtype)
        exact = [mpmath.mpf(float(x)) for x in v]
        length = mpmath.norm(exact)
        yield v, length, np.array([float(x / length) for x in exact])


def assert_close(found, wanted, dtype):
    limits = ml_dtypes.finfo(dtype.dtype)
    assert np.asarray(found).dtype == dtype.dtype
    with np.errstate(over="ignore"):
        rounded = np.asarray(wanted, float).astype(dtype).astype(float)
    found, least = np.asarray(found).astype(float), 2 * float(limits.smallest_subnormal)
    assert_allclose(found, rounded, 8 * float(limits.eps), least)


@pytest.mark.parametrize("dtype", DTYPES, ids=repr)
@pytest.mark.parametrize(("count", "norm", "normalize"), WAYS.values(), ids=WAYS)
def test_values_and_gradient_at_every_size(count, norm, normalize, dtype):
    for v, length, unit in vectors(dtype, count):
        assert_close(norm(v), float(length), dtype)
        assert_close(normalize(v), unit, dtype)
        assert_close(ut.grad(norm)(v), unit, dtype)


@pytest.mark.parametrize("dtype", [ut.f32, ut.f64], ids=repr)
@pytest.mark.parametrize(("count", "norm", "normalize"), WAYS.values(), ids=WAYS)
def test_the_direction_turns_at_the_right_rate_at_every_size(count, norm, normalize, dtype):
    push = np.eye(count, dtype=dtype)[2]
    for v, length, unit in list(vectors(dtype, count))[1:-2]:
        turn = (push - unit * unit[2]) / float(length)
        assert_close(ut.jvp(normalize, (v,), (push,))[1], turn, dtype)
        assert_close(ut.vjp(normalize, v)[1](push)[0], turn, dtype)
        assert_close(ut.hvp(norm, (v,), (push,))[0], turn, dtype)


@pytest.mark.parametrize(("count", "norm", "normalize"), WAYS.values(), ids=WAYS)
def test_zero_infinity_and_nan(count, norm, normalize):
    v = np.zeros(count, np.float32)
    assert float(norm(v)) == 0
    for result in (normalize(v), ut.grad(norm)(v), ut.jvp(normalize, (v,), (v + 1e30,))[1]):
        assert_array_equal(np.asarray(result), v)
    for special in (np.inf, -np.inf, np.nan, -np.nan):
        v[1] = special
        assert_array_equal(float(norm(v)), abs(special))


@pytest.mark.parametrize("norm", [ut.norm, on_the_host(ut.norm), norm_of_array])
def test_more_halves_than_a_half_can_count(norm):
    assert float(norm(np.ones(90_000, np.float16))) == 300


@pytest.mark.parametrize("backend", ["cpu", "python", "cuda-sim"])
def test_lanes_of_mixed_sizes(backend):
    @ut.kernel
    def total(x: ut.Array[ut.vec2]):
        result = 0.0
        for i in ut.parallel(len(x)):
            result += ut.norm(x[i])
        return result

    sizes = np.resize([1.0, 1e30, 0.0, 1e-30, 7.0], (37, 1))
    with ut.config(backend=backend):
        value, slope = ut.value_and_grad(total)((sizes * [3, 4]).astype(np.float32))
    assert_allclose(value, 5 * sizes.sum(), 1e-6)
    assert_allclose(slope, (sizes > 0) * [0.6, 0.8], 1e-6)
