"""Softmax, ReLU and angle: on arrays, and on vectors inside kernels."""

import math
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import undertow as ut
from undertow import ops

X = np.cos(np.arange(30.0)).reshape(5, 6)
MAXIMA = ["max_val", "max_indicator", "arg_max", "arg_max_indicator"]

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(("axis", "gain"), [(-1, 2.0), (0, -0.5), (None, 1.0), (-1, 1e30)])
def test_softmax_against_scipy(axis, gain):
    assert_allclose(ops.softmax(X, axis, gain), special.softmax(gain * X, axis), 1e-13)
    assert_allclose(ops.log_softmax(X, axis, gain), special.log_softmax(gain * X, axis), 1e-13)


def test_softmax_masks_with_minus_infinity():
    x = np.array([1.0, -math.inf, 1.0])
    y, pullback = ut.vjp(lambda x, gain: ops.softmax(x, gain=gain), x, 1.0)
    assert_array_equal(y, [0.5, 0, 0.5])
    assert_array_equal(pullback(np.array([1.0, 5, 0]))[0], [0.25, 0, -0.25])
    assert pullback(np.array([1.0, 5, 0]))[1] == 0


@pytest.mark.usefixtures("backend")
def test_output_kinds_at_a_tie():
    x = np.log([1.0, 2, 2])
    found = [ops.softmax(x, kind=kind.upper()) for kind in MAXIMA]
    assert_allclose(found, [[0, 0.4, 0.4], [0, 1, 1], [0, 0.4, 0], [0, 1, 0]])


def test_prob_draws_one_position_from_the_softmax():
    x = np.broadcast_to(np.log([1.0, 3, 6]) + 1, (20_000, 3))
    with ut.config(backend="cpu"):
        drawn = ops.softmax(x, kind="prob_indicator", seed=3)
        assert_array_equal(ops.softmax(x, kind="prob", seed=3), drawn * x)
    assert_array_equal(drawn.sum(1), 1)
    assert_allclose(drawn.mean(0), [0.1, 0.3, 0.6], atol=0.01)


@pytest.mark.parametrize("axis", [-1, 0, None])
def test_softmax_derivative_is_the_jacobian(axis):
    x, options = X[:2, :3], {"axis": axis, "gain": 1.5}
    whole = ut.jacobian(partial(ops.softmax, **options))(x)
    lines = {-1: np.einsum("ijik->ijk", whole), 0: np.einsum("ijkj->ijk", whole)}
    expected, s = lines.get(axis, whole.reshape(2, 3, 6)), ops.softmax(x, **options)
    assert_allclose(ops.softmax_derivative(x, **options), expected)
    assert_allclose(ops.softmax_derivative(output=s, **options), expected)


@pytest.mark.parametrize("kind", MAXIMA)
def test_the_derivative_of_a_maximum_is_its_row(kind):
    expected = ut.grad(lambda x: ut.sum(ops.softmax(x, gain=2.0, kind=kind)))(X)
    assert_allclose(ops.softmax_derivative(X, gain=2.0, kind=kind), expected)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(("gain", "leak"), [(2.0, 0.1), (-2.0, 0.0), (1.0, 3.0), (0.5, -1.0)])
def test_relu_and_its_slope(gain, leak):
    x, options = np.array([-2, 0.25, 0.5, 1, 3]), {"gain": gain, "bias": 0.5, "leak": leak}
    z = gain * (x - 0.5)
    y, pullback = ut.vjp(partial(ops.relu, **options), x)
    slope = np.where(z > leak * z, gain, gain * leak)
    assert_allclose(y, np.maximum(z, leak * z))
    assert_allclose(pullback(np.ones(5))[0], slope)
    assert_allclose(ops.relu_derivative(x, **options), slope)
    if leak >= 0:
        assert_allclose(ops.relu_derivative(output=y, **options), slope)
    else:
        with pytest.raises(ValueError, match="an output fits two inputs"):
            ops.relu_derivative(output=y, **options)


def test_relu_of_special_values_and_with_learned_parameters():
    assert_array_equal(ops.relu([-math.inf, math.inf, math.nan]), [0, math.inf, math.nan])
    ut.check_grads(lambda *args: ut.sum(ops.relu(*args) ** 2), (X, 1.5, X[0] / 3, 0.2), order=2)


@pytest.mark.usefixtures("backend")
def test_angle():
    (s0, s1, s2), (c0, c1, c2) = np.sin(X[:, :3]).T, np.cos(X[:, :3]).T
    assert_allclose(ops.angle(X[:, :3]).T, [c0, s0 * c1, s0 * s1 * c2, s0 * s1 * s2])
    assert_allclose(ops.angle(X[:, :3], legacy=True).T, [c0, c1 * s2, c2, s1 * s2])


@pytest.mark.parametrize("f", [ops.softmax, ops.log_softmax, ops.angle, ops.softmax_derivative])
def test_second_derivatives(f):
    ut.check_grads(lambda x: ut.sum(ut.sin(3 * f(x))), (np.array([0.7, 0.0, -1.2]),), order=2)


@ut.kernel
def each_row(f, x: ut.Array[ut.vec3], kind: ut.Const[str], y):
    for i in ut.parallel(len(x)):
        v = f(x[i], kind)
        for k in range(len(v)):
            y[i, k] = v[k]


@pytest.mark.parametrize(
    ("f", "kind"),
    [
        *[(lambda v, kind: ops.softmax(v, gain=2.0, kind=kind), k) for k in ["All", *MAXIMA]],
        (lambda v, kind: ops.log_softmax(v, gain=-1.0), ""),
        (lambda v, kind: ops.relu(v, 2.0, leak=0.1), ""),
        (lambda v, kind: ops.angle(v), ""),
        (lambda v, kind: ut.ops.angle(v, legacy=True), ""),
    ],
)
def test_vectors_in_kernels_agree_with_arrays(f, kind):
    expected, pull_expected = ut.vjp(lambda x: f(x, kind), X[:, :3])

    def in_kernel(x):
        each_row(ut.func(f), x, kind, y := ut.empty(expected.shape))
        return y

    found, pull_found = ut.vjp(in_kernel, X[:, :3])
    assert_allclose(found, expected)
    cotangent = X[:, : found.shape[1]]
    assert_allclose(pull_found(cotangent), pull_expected(cotangent), atol=1e-15)


def test_a_draw_in_a_kernel_agrees_with_one_outside():
    @ut.kernel
    def draw(v: ut.vec3, seed):
        return ops.softmax(v, kind="prob", seed=seed)

    v = ut.vec(0.1, 0.2, 0.3)
    for seed in range(8):
        assert_array_equal(draw(v, seed), ops.softmax(v, kind="prob", seed=seed))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.softmax(X, kind="top"), ValueError, "`kind` must be one of all, max_val"),
        (lambda: ops.softmax(X, axis=2), ValueError, "`axis` is 2"),
        (lambda: ops.softmax_derivative(X, kind="prob"), ValueError, "has no derivative"),
        (lambda: ops.softmax_derivative(), TypeError, "needs `input` or `output`"),
        (lambda: ops.angle([1.0], legacy=True), ValueError, "at least 2 angles"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
