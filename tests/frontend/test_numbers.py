"""Arithmetic has NumPy 2's types and Python's values."""

import itertools
import math
import operator

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import K, X, agrees, assert_same

SAMPLES = [True, 3, -2, 2.5, np.True_, np.int8(-7), np.uint8(5), np.int32(3), np.uint64(2)]
SAMPLES += [np.int64(-3), np.float16(1.5), np.float32(-2.25), np.float64(0.75)]
OPERATIONS = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "truediv": lambda a, b: a / b,
    "floordiv": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "pow": lambda a, b: a**b,
    "and_": lambda a, b: a & b,
    "xor": lambda a, b: a ^ b,
    "lshift": lambda a, b: a << b,
    "rshift": lambda a, b: a >> b,
    "lt": lambda a, b: a < b,
    "eq": lambda a, b: a == b,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_pair_of_types(name):
    kernel = ut.kernel(OPERATIONS[name])
    for a, b in itertools.product(SAMPLES, repeat=2):
        try:
            with np.errstate(all="ignore"):
                expected = getattr(operator, name)(a, b)
        except TypeError:
            with pytest.raises(ut.CompileError):
                kernel(a, b)
        except (OverflowError, ValueError):
            pass  # NumPy tests a Python int against the range of the dtype; a kernel wraps it
        else:
            if name == "pow" and type(a) in (int, bool) and type(b) is int and b < 0:
                with pytest.raises(ValueError, match="negative power"):
                    kernel(a, b)
            elif not isinstance(expected, complex):
                assert_same(kernel(a, b), expected, dtypes=True)


@agrees(*[(a, b) for a in (7, -7, 7.5, -7.5) for b in (2, -2, 0.7)], dtypes=True)
def test_division(a, b):
    return a / b, a // b, a % b, divmod(a, b), -a // b, 2**-1, a**2, a**-1


@agrees(*[(x,) for x in (2.5, 3.5, -2.5, -0.4, np.float64(7.7))], dtypes=True)
def test_rounding(x):
    return (
        (int(x), round(x), math.floor(x), math.ceil(x), math.trunc(x), float(x), bool(x)),
        (np.floor(x), np.round(x), np.rint(x), ut.floor(x), ut.round(x), ut.i32(x), np.int8(x)),
    )


@agrees((np.float32(0.3), 2), (0.3, np.int32(2)), dtypes=True)
def test_math_and_numpy_keep_their_types(x, n):
    return (
        (math.sin(x), math.sqrt(n), math.pow(n, n), math.log(x, n), math.hypot(x, n, 1), math.pi),
        (np.sin(x), np.sqrt(n), np.power(n, n), np.maximum(x, n), np.clip(x, 0, 0.1), np.abs(n)),
        (ut.sin(x) * np.float32(1), np.sin(x) * np.float32(1), math.sin(x) * np.float32(1)),
        (math.isnan(x), math.copysign(x, -n), math.fabs(n), np.where(x > 0, x, n), np.sign(n)),
    )


@agrees((0.3, -2.0), (np.float32(-7.5), np.float32(2)), dtypes=True)
def test_more_of_math_and_numpy(x, y):
    return (
        (math.radians(x), math.degrees(x), math.fmod(x, y), math.prod((x, y, 2))),
        (np.radians(x), np.rad2deg(x), np.fmod(x, y), np.mod(x, y), np.fabs(x), np.negative(x)),
        (np.add(x, y), np.multiply(x, y), np.divide(x, y), np.logical_and(x > 0, y > 0)),
    )


@agrees((X.astype(np.float32), 0.5), dtypes=True)
def test_float32_stays_float32(x, scale):
    total = 0.0
    for i in range(len(x)):
        total += scale * x[i] * i / len(x) + float(i) * ut.sqrt(2.0)
    return total, ut.sin(scale) * x[0], x[0] ** 2, x[0] if scale > 0 else 1.0


@agrees((K > 0,), dtypes=True)
def test_bools(flags):
    a, b = flags[0], flags[1]
    weak = len(flags) > 2
    return a + b, a * b, ~a, a ^ b, a + 1, weak + weak, -weak, weak & a, sum(flags), int(a)


@agrees((np.array([200, 100], np.uint8), np.array([2**31 - 1], np.int32)), dtypes=True)
def test_narrow_integers_wrap(small, large):
    small[0] += small[1]
    return small[1] * 3, -small[1], small[1] > -1, small[1] < 300, large[0] + 1, abs(-large[0])


@agrees((12345,), (-7,))
def test_hashes_that_mask_python_ints(n):
    h = (n * 0x9E3779B1) & 0xFFFFFFFF
    h ^= h >> 15
    return h, (1 << 40) | n, ~n, 10**18 // 7


@agrees((X, K.copy()))
def test_stores_convert(x, k):
    for i in range(len(x)):
        k[i] = x[i]
        x[i] = k[i] > 0
    k[0] += 1.9
    k[1] /= 2
    k[2] **= 2
    x[2] %= 0.3


@agrees((np.float64(0), np.float64(1)))
def test_floats_never_raise(zero, one):
    nan = zero / zero
    return one / zero, -one // zero, one % zero, ut.log(zero), ut.min(nan, one), nan == nan


@agrees((X, K), (X.astype(np.float32), K.astype(np.uint8)), dtypes=True)
def test_dtypes_are_values(x, k):
    wide = x.dtype == np.float64
    return wide, x.dtype.type(3), k.dtype != ut.u8, np.finfo(x.dtype).eps, np.iinfo(k.dtype).max


@agrees((0.2,), (np.float32(1.5),), dtypes=True)
def test_shader_functions(x):
    return ut.clamp(x, 0, 1), ut.lerp(1, 3, x), ut.smoothstep(0, 1, x), ut.sigmoid(x), ut.rsqrt(x)


@agrees((1,), (3,), (-2,))
def test_tuples(i):
    table = (1.5, 2, 3, 4.0)
    pairs = ((0, 1), (2, 3), (4, 5), (6, 7))
    return table[i], pairs[i][1], (i, 1) == (1, 1), i in (1, 2), i not in range(0, 9, 3), table[1:]


def test_print(capfd):
    @ut.kernel
    def speak(x, n):
        print("a {b} 100%", x[0], n, n > 1, ut.vec(1, 2), (n, 2), sep="|")
        print(f"{x[1]:.3f} and {n:03d}{{}}")
        print()

    speak(np.array([0.5, 2], np.float32), 4)
    assert capfd.readouterr().out == "a {b} 100%|0.5|4|True|[1 2]|(4, 2)\n2.000 and 004{}\n\n"
