"""The compiled math functions against mpmath, and against NumPy at special values."""

import functools
import itertools
import math

import ml_dtypes
import mpmath as mp
import numpy as np
import pytest
import scipy.special

import undertow as ut
from undertow.ir.scalar import TRANSCENDENTAL
from undertow.language.intrinsics import polygamma

FLOATS = [np.float32, np.float64]
LONG = np.longdouble


@ut.kernel
def unary(f, x, out):
    for i in ut.parallel(out.shape[0]):
        out[i] = f(x[i])


@ut.kernel
def binary(f, x, y, out):
    for i in ut.parallel(out.shape[0]):
        out[i] = f(x[i], y[i])


@ut.func
def fmod(x, y):
    return x % y


@ut.func
def fdiv(x, y):
    return x // y


def compiled(name, *xs):
    f = {"fmod": fmod, "fdiv": fdiv, "polygamma": polygamma}.get(name) or getattr(ut, name)
    out = np.empty_like(xs[0])
    with ut.config(backend="cpu"):
        (unary if len(xs) == 1 else binary)(f, *xs, out)
    return out


def any_bits(rng, dtype, count):
    """Finite numbers of every magnitude."""
    x = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    return x[np.isfinite(x)]


def samples(dtype, count, seed=0):
    """Every magnitude, the ranges that programs use, and the neighbours of where methods change."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    edges = [0.5, 0.75, 1, 1.5, 2, 3, 0.5**0.5, 2**0.5, math.log(2) / 2, 2.0**18, 2.0**45]
    edges += [math.log(info.max), math.log(info.tiny), math.log(info.smallest_subnormal)]
    near = 1 + rng.choice([-1, 1], count) * info.eps ** rng.uniform(0.1, 1, count)
    parts = [
        any_bits(rng, dtype, count),
        *(rng.uniform(-limit, limit, count) for limit in (1, 4, 20, 1.5 * info.maxexp)),
        rng.choice([-1, 1], count) * np.exp(rng.uniform(-40, 40, count)),
        rng.choice([-1, 1], count) * rng.choice(edges, count) * near,
        np.round(np.exp(rng.uniform(0, 36, count))) * (np.pi / 2),
        info.tiny * rng.uniform(-2, 2, count // 8),
    ]
    return rng.permutation(np.concatenate(parts).astype(dtype))


def ulps(found, exact):
    """The error of each result in units of its last place. `exact` has more digits."""
    info = np.finfo(found.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(found.dtype)
        unit = np.spacing(np.minimum(np.abs(rounded), info.max / 2).astype(found.dtype))
        error = np.abs(found - exact) / np.where(np.abs(rounded) > info.max / 2, 2 * unit, unit)
    same = ~np.isfinite(rounded) & ((found == rounded) | (np.isnan(found) & np.isnan(rounded)))
    return np.where(same, 0, np.nan_to_num(error, nan=np.inf))


def check(name, xs, exact, limit=4):
    error = ulps(compiled(name, *xs), exact)
    worst = error.argmax()
    assert error[worst] <= limit, f"{name}{tuple(x[worst] for x in xs)}: {error[worst]:.2f} ulp"


def tame(x):
    """Beyond this the exponentials have overflowed or vanished, and mpmath would take long."""
    return mp.mpf(max(-2000, min(x, 2000)))


EXACT = {
    **{name: getattr(mp, name) for name in "sin cos tan asin acos atan atan2 hypot".split()},
    **{name: getattr(mp, name) for name in "log log10 log1p".split()},
    **{
        name: lambda x, name=name: getattr(mp, name)(tame(x))
        for name in "exp expm1 sinh cosh tanh sigmoid erf".split()
    },
    "exp2": lambda x: 2 ** tame(x),
    "log2": lambda x: mp.log(x, 2),
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "lgamma": lambda x: mp.inf if x <= 0 and x % 1 == 0 else mp.loggamma(x).real,
    "pow": lambda x, y: mp.power(x, y),
    "polygamma": lambda n, x: mp.polygamma(int(n), x),
}


def by_mpmath(name, *xs):
    def one(*point):
        with mp.workprec(120):
            y = EXACT[name](*map(float, point))
            if isinstance(y, mp.mpc):
                return LONG("nan")
            if not mp.isfinite(y) or not 1e-300 < abs(y) < 1e300:
                return LONG(float(y))
            return LONG(float(y)) + LONG(float(y - float(y)))

    return np.array([one(*point) for point in zip(*xs, strict=True)], LONG)


UNARY = [name for name, op in TRANSCENDENTAL.items() if op.arity == 1]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", UNARY)
def test_within_four_ulp(name, dtype):
    x = samples(dtype, 100)
    check(name, [x], by_mpmath(name, x))


WIDE = {"erf": scipy.special.erf, "lgamma": scipy.special.gammaln, "sigmoid": scipy.special.expit}


@pytest.mark.parametrize("name", UNARY)
def test_float32_densely_against_float64(name):
    x = samples(np.float32, 20_000)
    with np.errstate(all="ignore"):
        check(name, [x], WIDE.get(name, TRANSCENDENTAL[name].reference)(x.astype(float)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["atan2", "hypot"])
def test_two_operands_within_four_ulp(name, dtype):
    x, y = samples(dtype, 100)[:700], samples(dtype, 100, seed=1)[:700]
    y[::2] = x[::2] * np.linspace(-1, 1, 350, dtype=dtype)
    keep = (x != 0) & (y != 0)
    check(name, [x[keep], y[keep]], by_mpmath(name, x[keep], y[keep]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_pow_over_the_whole_range_of_results(dtype):
    x = np.abs(samples(dtype, 200))
    x = x[(x != 1) & (x != 0)]
    reach = np.random.default_rng(0).uniform(-1.2, 1.1, len(x)) * math.log(np.finfo(dtype).max)
    y = (reach / np.log(x)).astype(dtype)
    x[::4], y[::4] = -x[::4], np.round(y[::4])
    check("pow", [x, y], by_mpmath("pow", x, y))


def test_the_angles_nearest_to_a_multiple_of_a_quarter_turn():
    for x in (np.float32([16367173 * 2.0**72, 252.89821]), np.array([6381956970095103 * 2.0**797])):
        for name in ("sin", "cos", "tan"):
            check(name, [x], by_mpmath(name, x))


@pytest.mark.parametrize("dtype", FLOATS)
def test_lgamma_beside_its_negative_zeros(dtype):
    with mp.workprec(120):
        brackets = [(-2.5, -2.4), (-2.8, -2.7), (-3.2, -3.1), (-3.99, -3.9), (-5.01, -5.005)]
        zeros = [mp.findroot(EXACT["lgamma"], pair, solver="anderson") for pair in brackets]
    x = np.array([float(zero) for zero in zeros], dtype)
    x = np.concatenate([x + k * np.spacing(x) for k in (-1000, -1, 0, 1, 1000)])
    check("lgamma", [x], by_mpmath("lgamma", x))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("order", [0, 1, 2, 3, 6])
def test_polygamma(order, dtype):
    rng = np.random.default_rng(order)
    x = np.concatenate([rng.uniform(0, 15, 60), np.exp(rng.uniform(-30, 60, 30)), [1.4616321]])
    xs = [np.full(len(x), order, dtype), x.astype(dtype)]
    check("polygamma", xs, by_mpmath("polygamma", *xs), limit=4 + order)
    xs[1] = rng.uniform(-15, 0, len(x)).astype(dtype)
    exact, eps = by_mpmath("polygamma", *xs).astype(float), np.finfo(dtype).eps
    np.testing.assert_allclose(compiled("polygamma", *xs), exact, rtol=100 * eps, atol=100 * eps)


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, 1e30, info.max, np.inf, np.nan]
    return np.array([sign * size for size in sizes for sign in (1, -1)], dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", [name for name in TRANSCENDENTAL if name != "polygamma"])
def test_special_values(name, dtype):
    arity, reference = TRANSCENDENTAL[name].arity, TRANSCENDENTAL[name].reference
    points = list(itertools.product(special_values(dtype), repeat=arity))
    found = compiled(name, *np.array(points).T.copy())
    with np.errstate(all="ignore"):
        expected = np.array([reference(*point) for point in points], dtype)
        if name == "pow":  # on scalars NumPy takes a square root instead, which differs at -inf
            expected = reference(*np.array(points).T)
    wrong = ulps(found, expected.astype(LONG)) > np.where(expected == 0, 1, 4)
    wrong |= (np.signbit(found) != np.signbit(expected)) & ~np.isnan(expected)
    assert not wrong.any(), [(points[k], found[k], expected[k]) for k in np.flatnonzero(wrong)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["fmod", "fdiv"])
def test_remainder_and_floor_division_are_numpys(name, dtype):
    x, y = samples(dtype, 3000)[:20_000], samples(dtype, 3000, seed=1)[:20_000]
    with np.errstate(all="ignore"):
        x[::4] = y[::4] * np.arange(5000, dtype=dtype)
        np.testing.assert_array_equal(compiled(name, x, y), TRANSCENDENTAL[name].reference(x, y))


@pytest.mark.parametrize("dtype", FLOATS)
def test_results_that_are_whole_come_out_whole(dtype):
    k = np.arange(11, dtype=dtype)
    same = functools.partial(np.testing.assert_array_equal, strict=True)
    same(compiled("exp2", k), 2**k)
    same(compiled("log2", 2**k), k)
    same(compiled("log10", (10 ** np.arange(11)).astype(dtype)), k)
    same(compiled("cbrt", k * k * k), k)
    same(compiled("hypot", 3 * k, 4 * k), 5 * k)
    base, exponent = np.array(list(itertools.product(range(1, 11), range(8)))).T
    same(
        compiled("pow", base.astype(dtype), exponent.astype(dtype)), (base**exponent).astype(dtype)
    )
    same(compiled("cos", 0 * k), 0 * k + 1)
    same(compiled("tanh", k + 20), 0 * k + 1)


@ut.kernel
def convert(x, out):
    for i in ut.parallel(x.shape[0]):
        out[i] = x[i]


def converted(x, dtype):
    out = np.empty(len(x), dtype)
    with ut.config(backend="cpu"):
        convert(x, out)
    return out


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_every_half_widens_exactly(half):
    x = np.arange(2**16, dtype=np.uint16).view(half)
    found, expected = converted(x, np.float32), x.astype(np.float32)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(expected))


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_narrowing_rounds_once_at_every_tie(half, source):
    infinity = np.array(np.inf, half).view(np.uint16)
    below = np.arange(infinity, dtype=np.uint16)
    low = below.view(half).astype(float)
    ties = (low + np.append(np.diff(low), low[-1] - low[-2]) / 2).astype(source)
    cases = [(np.nextafter(ties, 0), below), (ties, below + below % 2)]
    cases += [(np.nextafter(ties, np.inf), below + 1)]
    for x, bits in cases:
        np.testing.assert_array_equal(converted(x, half).view(np.uint16), bits)
        np.testing.assert_array_equal(converted(-x, half).view(np.uint16), bits | 0x8000)
    ends = converted(np.array([np.inf, -np.finfo(source).max, np.nan], source), half)
    np.testing.assert_array_equal(ends.astype(float), [np.inf, -np.inf, np.nan])
