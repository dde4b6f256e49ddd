"""Complex numbers in kernels, judged by NumPy and `cmath`."""

import cmath

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import K, M, X, agrees, fails

Z = X + 1j * X[::-1]
W = M + 1j * M[::-1] ** 2
TURN, PHASES = 0.6 + 0.8j, ut.vec(1j, 2.0)


@agrees(
    (Z, X, 2 - 1j),
    (Z.astype("F"), X.astype("f"), 1j),
    (Z[::2], K[:4], np.complex64(1j)),
    dtypes=True,
)
def test_arithmetic_and_promotion(z, x, w):
    total = 0
    for k in range(len(z)):
        total = total * 0.5 + z[k] / w - x[k] if z[k] != 0 else -total
    return total, z * w + x, x / (z + 9), z**2 * TURN, (z + 9) ** -2, x * 1j, z == w, w * 2.0


@agrees((Z, W, X), dtypes=True)
def test_parts_are_views(z, w, x):
    z.real += x
    z[1:].imag = z[:-1].real
    w.T.imag[1] *= 2
    w.reshape(-1).real[::5] = 0.25
    part = np.imag(w)[1:]
    part[0, 0] = 3
    return part, x.real, x.imag, z.conj(), np.conj(w[0]), abs(z), np.angle(z), z[0].imag, np.sign(z)


@agrees((Z, W))
def test_reductions_vectors_and_scratch(z, w):
    total, product, found = 0.0, 1, np.zeros(2, complex)
    for k in ut.parallel(len(z)):
        total += z[k]
        product *= z[k] + 0.5j
        found[k % 2] -= z[k]
        z[k] *= TURN
    v = ut.vec(z[0], 1.0) * PHASES
    small = np.outer(v, v.conj()) @ v, ut.norm(v), ut.normalize(v), v.real, w[:3] @ w[0]
    return (
        total,
        product,
        found,
        small,
        z @ z,
        ut.norm(z),
        z[abs(z) > 2],
        z.any(),
    )


@agrees((0.3 - 2j, 3), (-2 + 0j, -2), (np.complex128(1j), 0), dtypes=True)
def test_cmath_and_powers(z, n):
    r, phi = cmath.polar(z)
    made = complex(r, n), complex(z, z), complex(n), cmath.rect(r, phi), cmath.sqrt(-4)
    return made, cmath.exp(z), cmath.log(z, 2), cmath.isfinite(z), z**n, z**0.5, 2**z, z**z


FUNCTIONS = (
    *(np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.sqrt, np.sin, np.cos),
    *(np.tan, np.arcsin, np.arccos, np.arctan, np.sinh, np.cosh, np.tanh),
)


@ut.kernel
def every_function(z, out):
    for k in ut.parallel(len(z)):
        for n, f in enumerate(FUNCTIONS):
            out[n, k] = f(z[k])


@pytest.mark.parametrize(("dtype", "tolerance"), [("D", 1e-14), ("F", 3e-6)])
def test_functions_on_the_axes_and_on_both_sides_of_each_cut(dtype, tolerance):
    parts = [-30, -1.5, -0.25, -0.0, 0.0, 1e-9, 0.75, 3]
    z = np.array([complex(x, y) for x in parts for y in parts if x or y], dtype)
    out = np.zeros((len(FUNCTIONS), len(z)), dtype)
    every_function(z, out)
    for f, found in zip(FUNCTIONS, out, strict=True):
        rough = f is np.log1p and 2e-16  # NumPy's own is inexact near 0.
        np.testing.assert_allclose(found, f(z.astype("D")), tolerance, rough, err_msg=f.__name__)


def test_derivatives_of_the_functions_hold_on_the_axes():
    def values(z):
        out = ut.zeros((len(FUNCTIONS), len(z)), complex)
        every_function(z, out)
        return out

    z, h = np.array([0.5, 0.5j, -0.3j, 0.4 - 2j, -0.7 + 0.1j]), 1e-6
    right = np.array([(f(z + h) - f(z - h)) / (2 * h) for f in FUNCTIONS])
    for direction in (1, 1j):
        tangent = ut.jvp(values, (z,), (np.full_like(z, direction),))[1]
        np.testing.assert_allclose(tangent, right * direction, 1e-7, 1e-9)
    power = ut.kernel(lambda z, w: z**w)
    assert [ut.jvp(lambda z, w=w: power(z, w), (0j,), (1,))[1] for w in (0.0, 1.0, 2.0, 1)] == [
        0,
        1,
        0,
        1,
    ]


def test_rules_transforms_and_separate_callees_inside_a_kernel():
    @ut.func
    def cube(z):
        return z * z * z

    @ut.jvp_of(cube)
    def _(z, dz):
        return cube(z), 3 * z * z * dz

    @ut.func
    def wave(x):
        return ut.sin(x)

    @ut.jvp_of(wave)
    def _(x, dx):
        return wave(x), cmath.exp(1j * x).real * dx

    def turn(z, w):
        for k in ut.parallel(len(z)):
            z[k] = z[k] * w

    @ut.kernel
    def mixed(z, w):
        for each in (w, 1j, w, 0.5j, w, 2j):
            turn(z, each)
        return ut.grad(lambda u: abs(cube(u) + z[0]) ** 2)(w) + z[1]

    assert np.isclose(mixed(Z.copy(), 1j), 2 * (-1j - Z[0]) * -3 - Z[1])
    ut.check_grads(mixed, (Z[:2], 0.5 + 0.2j), order=2)
    assert np.isclose(ut.grad(wave)(0.3), np.cos(0.3))


def test_printing(capsys):
    ut.kernel(lambda z: print(z, f"{z:.1f}"))(1.5 - 2.5j)
    assert capsys.readouterr().out == "(1.5-2.5j) 1.5-2.5j\n"


@fails("cannot become a f64", X, 1j, error=TypeError)
def test_an_imaginary_part_is_never_dropped(x, z):
    x[0] += z  # here


@fails("`<` does not take complex", Z, error=TypeError)
def test_complex_numbers_have_no_order(z):
    return z > 0  # here


@fails("`max` does not take complex", Z, error=TypeError)
def test_complex_arrays_have_no_maximum(z):
    return z.max()  # here


@agrees((np.array([4 + 0j, -4 + 0j, complex(4, -0.0), complex(-4, -0.0)]), -1.0))
def test_a_real_operand_leaves_a_number_on_numpys_side_of_a_cut(z, k):
    return np.sqrt(k * z), np.sqrt(-z / 2), np.sqrt(z**2 * k), np.sqrt(1 - z), np.log(2 * z)
