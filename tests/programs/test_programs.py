"""Each program against its plain-Python meaning, in each mode, at two SIMD widths."""

import numpy as np
import pytest

import undertow as ut
from tests.programs import corpus, plain

SMALL, LARGE = 19, 20011  # neither fills a whole number of vectors
NAMES = corpus.names()
WIDTHS = (1, 4, 8, 16)


@pytest.fixture(params=range(len(NAMES)), ids=[name for _, name in NAMES])
def program(request):
    path, name = NAMES[request.param]
    return getattr(corpus.load(path, ut), name), getattr(corpus.load(path, plain), name)


def assert_close(actual, expected, tolerance):
    scale = max(1.0, float(np.max(np.abs(expected))))
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=tolerance * scale)


def everything(args):
    return tuple(range(len(args)))


def directions(args):
    rng = np.random.default_rng(1)
    return tuple(rng.uniform(-1, 1, a.shape) for a in args)


@pytest.mark.parametrize("turn", range(2))
def test_value_and_gradient(program, turn, request):
    f, reference = program
    lanes = WIDTHS[2 * turn + request.node.callspec.params["program"] % 2]
    args = reference.inputs(SMALL)
    with ut.config(_lanes=lanes):
        value, gradients = ut.value_and_grad(f, argnums=everything(args))(*args)
    assert_close(value, float(reference(*[a.copy() for a in args])), 1e-9)
    for actual, expected in zip(gradients, corpus.differences(reference, args), strict=True):
        assert_close(actual, expected, 2e-6)


def test_threads_agree_with_forward_mode(program):
    f, reference = program
    args = reference.inputs(LARGE if reference.scales else SMALL)
    direction = directions(args)
    with ut.config(threads=4):
        value, gradients = ut.value_and_grad(f, argnums=everything(args))(*args)
        _, slope = ut.jvp(f, tuple(args), direction)
    assert_close(value, float(reference(*[a.copy() for a in args])), 1e-9)
    assert_close(slope, sum(np.vdot(g, d) for g, d in zip(gradients, direction, strict=True)), 1e-8)


def test_second_order(program):
    f, reference = program
    args, step = reference.inputs(7), 1e-6
    direction = directions(args)
    gradient = ut.grad(f, argnums=everything(args))

    def slope(*xs):
        return sum(ut.sum(g * d) for g, d in zip(gradient(*xs), direction, strict=True))

    with ut.config(backend="python"):
        ahead, behind = (
            gradient(*[a + h * d for a, d in zip(args, direction, strict=True)])
            for h in (step, -step)
        )
        ways = ut.hvp(f, tuple(args), direction), ut.grad(slope, argnums=everything(args))(*args)
    for products in ways:
        for actual, up, down in zip(products, ahead, behind, strict=True):
            assert_close(actual, (up - down) / (2 * step), 2e-5)
