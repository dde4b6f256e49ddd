"""C functions from libm and BLAS, called from IR and differentiated by rules of their own."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import cython_blas

import undertow as ut
from tests.ir.building import BACKENDS, CELL, VECTOR, count, fill, ir, launch, numbers, run
from undertow.autodiff import kernels
from undertow.ir.attributes import External
from undertow.ir.nodes import Callee, const
from undertow.ir.types import F32, F64, I32, ArrayType
from undertow.runtime.launch.program import prepare
from undertow.system import c_library


def from_libm(name, writes=()):
    function = getattr(c_library, name)
    address = ctypes.cast(function, ctypes.c_void_p).value
    return External(f"libm.{name}", lambda: address, frozenset(), frozenset(writes))


def from_blas(name, reads, writes=()):
    capsule, api = cython_blas.__pyx_capi__[name], ctypes.pythonapi
    label = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", api))(capsule, label(capsule))
    return External(f"blas.{name}", lambda: address, frozenset(reads), frozenset(writes))


def by_reference(b, value):
    b.store(cell := b.alloc(value.dtype), value)
    return cell


def length_and_step(b, x):
    return by_reference(b, b.cast(b.dim(x, 0), I32)), by_reference(b, const(1, I32))


def hyperbolic(name, derivative):
    """Returns `sinh` or `cosh` as a callee whose rules call the other one."""

    @ir(F64)
    def function(b, x):
        return b.emit("external", [x], [F64], attr=from_libm(name)).results

    def jvp(b, x, x_tan):
        return *b.call(callee, [x]), b("mul", x_tan, *b.call(derivative(), [x]))

    def vjp(b, x, y, y_adj):
        return b("mul", y_adj, *b.call(derivative(), [x]))

    callee = Callee(function, lambda: ir(F64, F64)(jvp), lambda: ir(F64, F64, F64)(vjp))
    return callee


SINH, COSH = hyperbolic("sinh", lambda: COSH), hyperbolic("cosh", lambda: SINH)


@ir(VECTOR, VECTOR)
def dot(b, x, y):
    n, step = length_and_step(b, x)
    return b.emit("external", [n, x, step, y, step], [F64], attr=from_blas("ddot", range(5))).result


def dot_jvp(b, x, y, x_tan, y_tan):
    return *b.call(DOT, [x, y]), b("add", *b.call(DOT, [x_tan, y]), *b.call(DOT, [x, y_tan]))


@ir(F64, VECTOR, VECTOR)
def axpy(b, a, x, y):
    n, step = length_and_step(b, x)
    operands = [n, by_reference(b, a), x, step, y, step]
    b.emit("external", operands, attr=from_blas("daxpy", range(6), [4]))


def axpy_jvp(b, a, x, y, a_tan, x_tan, y_tan):
    b.call(AXPY, [a_tan, x, y_tan])
    b.call(AXPY, [a, x_tan, y_tan])
    b.call(AXPY, [a, x, y])


def axpy_vjp(b, a, x, y, x_adj, y_adj):
    b.call(AXPY, [a, y_adj, x_adj])
    return b.call(DOT, [x, y_adj])


def dot_vjp(b, x, y, x_adj, y_adj, seed):
    b.call(AXPY, [seed, y, x_adj])
    b.call(AXPY, [seed, x, y_adj])


DOT = Callee(
    dot,
    lambda: ir(*[VECTOR] * 4)(dot_jvp),
    lambda: ir(*[VECTOR] * 4, F64)(dot_vjp),
    takes_adjoints=True,
)
AXPY = Callee(
    axpy,
    lambda: ir(*[F64, VECTOR, VECTOR] * 2)(axpy_jvp),
    lambda: ir(F64, *[VECTOR] * 4)(axpy_vjp),
)


@ir(VECTOR, VECTOR, CELL)
def with_sinh(b, x, y, out):
    def add_term(i):
        b.accumulate(out, b("mul", *b.call(SINH, [b.load(x, i)]), b.load(y, i)))

    b.parallel(b.dims(x), add_term)


@ir(VECTOR, VECTOR, CELL)
def with_dot(b, x, y, out):
    b.store(out, b("sin", *b.call(DOT, [x, y])))


@ir(VECTOR, VECTOR, CELL)
def with_axpy(b, x, y, out):
    def step(k):
        b.call(AXPY, [b.load(y, [k]), x, y])
        fill(b, x, lambda i: b("sin", b.load(y, i)))

    b.loop(const(2), (), step)
    b.parallel(b.dims(x), lambda i: b.accumulate(out, b("mul", b.load(x, i), b.load(y, i))))


def axpy_in_numpy(x, y):
    for k in range(2):
        y = y + y[k] * x
        x = np.sin(y)
    return x @ y


PROGRAMS = {
    "sinh": (prepare(with_sinh, "sinh"), lambda x, y: np.sinh(x) @ y),
    "dot": (prepare(with_dot, "dot"), lambda x, y: np.sin(x @ y)),
    "axpy": (prepare(with_axpy, "axpy"), axpy_in_numpy),
}
X, Y = numbers(6) / 2, numbers(6, seed=1) / 2


def derivatives_at_one(f):
    """Returns the value and three derivatives of an analytic function, by Cauchy's formula."""
    radius, points = 0.1, 32
    values = [f(1 + radius * np.exp(2j * np.pi * k / points)) for k in range(points)]
    return (np.fft.fft(values)[:4] / points / radius ** np.arange(4)).real * [1, 1, 2, 6]


def slope(f):
    return lambda t: ut.jvp(f, (t,), (1.0,))[1]


def along_a_line(name, step):
    """Returns a program as a function of one number, and its true value and derivatives at 1."""
    program, in_numpy = PROGRAMS[name]

    def f(t):
        out = ut.zeros((), np.float64)
        launch(program, (ut.asarray(X) * t)[::step], (ut.asarray(Y) + t)[::step], out)
        return out[()]

    return f, derivatives_at_one(lambda t: in_numpy((X * t)[::step], (Y + t)[::step]))


@pytest.mark.parametrize("d", [ut.grad, slope])
@pytest.mark.parametrize("name", PROGRAMS)
def test_three_orders_in_mixed_modes(name, d):
    f, expected = along_a_line(name, -2)
    with ut.config(backend="python"):
        found = [g(1.0) for g in (f, d(f), ut.grad(d(f)), d(ut.grad(d(f))))]
    assert_allclose(found, expected, rtol=1e-8)


@pytest.mark.parametrize(("backend", "step"), [("cpu", -2), ("cuda-sim", 1)])
@pytest.mark.parametrize("name", ["sinh", "axpy"])
def test_compiled_gradients(name, backend, step):
    f, expected = along_a_line(name, step)
    with ut.config(backend=backend):
        assert_allclose(ut.value_and_grad(f)(1.0), expected[:2], rtol=1e-8)


def test_debug_passes_arrays_as_pointers_too():
    f, expected = along_a_line("axpy", -2)
    with ut.config(debug=True):
        assert_allclose(ut.value_and_grad(f)(1.0), expected[:2], rtol=1e-8)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_strided_operand_is_written_back_and_its_gaps_are_kept(backend):
    x, y = numbers(3), numbers(7, seed=1)
    expected = y.copy()
    expected[1::2] += 2 * x[::-1]
    run(axpy, 2.0, x[::-1], y[1::2], backend=backend)
    assert_allclose(y, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_operands(backend):
    assert run(dot, np.zeros(0), np.zeros(0), backend=backend) == [0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.skipif(not hasattr(c_library, "frexpf"), reason="Windows defines it inline")
def test_narrow_operands_and_results(backend):
    @ir(F32, I32, ArrayType(I32, ()))
    def narrow(b, x, n, exponent):
        y = b.emit("external", [x, n], [F32], attr=from_libm("ldexpf")).result
        fraction = b.emit("external", [y, exponent], [F32], attr=from_libm("frexpf", [1])).result
        return fraction, b.emit("external", [y], [I32], attr=from_libm("ilogbf")).result

    exponent = np.zeros((), np.int32)
    assert run(narrow, 3.0, -5, exponent, backend=backend) == [0.75, -4]
    assert exponent == -3


def test_a_parallel_loop_that_calls_out_becomes_serial():
    assert count(PROGRAMS["sinh"][0].function, "parallel") == 0


def test_without_a_rule_only_an_active_call_is_refused():
    @ir(VECTOR, VECTOR, CELL)
    def bare(b, x, y, out):
        b.store(out, b("mul", *b.call(Callee(dot), [y, y]), b.load(x, [const(0)])))

    x_adj = np.zeros(6)
    run(kernels.reverse(bare, frozenset({0})).function, X, Y, np.zeros(()), x_adj, np.ones(()))
    assert_allclose(x_adj[0], Y @ Y)
    with pytest.raises(ut.DifferentiationError, match=r"blas\.ddot.*no derivative rule"):
        kernels.reverse(bare, frozenset({1}))
