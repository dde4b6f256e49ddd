"""Funcs, arguments, annotations and captured constants."""

import enum
import functools
import sys
import types
from typing import NamedTuple

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import X, agrees

OFFSETS = ((0, 1.0), (1, -2.0))
GRAVITY = ut.vec(0.0, -9.8)
SETTINGS = types.SimpleNamespace(gain=2.0)


@ut.func
def affine(x, /, scale=2.0, *rest, shift=0.0):
    return x * scale + shift + sum(rest)


@ut.func
def twice(f, x):
    return f(f(x))


@ut.func
def either(x, bias=None):
    if bias is None:
        return x
    return x + bias


HALVE = functools.partial(affine, scale=0.5)


@agrees((1.5,))
def test_ways_to_pass_arguments(x):
    return affine(x), affine(x, 3, 4, 5), affine(x, shift=1, scale=0), either(x), either(x, 2)


@agrees((affine, 1.5), (ut.sin, 1.5), (np.tanh, 0.5), (abs, -1.0))
def test_funcs_as_arguments(f, x):
    return twice(f, x), twice(lambda y: twice(f, y) + x, x), twice(HALVE, x)


@agrees((X,))
def test_captured_constants(x):
    total = GRAVITY * x[0]
    for offset, weight in OFFSETS:
        total += weight * x[offset] * SETTINGS.gain
    return total, ut.vec(*OFFSETS[1])


class Mode(enum.Enum):
    ADD = "add"
    SCALE = "scale"


@agrees((1.5, Mode.ADD, "a"), (1.5, Mode.SCALE, "b"))
def test_enums_and_strings_choose_code(x, mode, label):
    x = x + 1 if mode is Mode.ADD else x * 3
    return -x if label in ("a", "c") else x


class Hit(NamedTuple):
    depth: float
    index: int = -1


@agrees((X, Hit(1.0, 2)))
def test_named_tuples(x, start):
    best = Hit(start.depth)
    for i in range(len(x)):
        if x[i] < best.depth:
            best = Hit(index=i, depth=x[i])
    return best, best.index


def test_rebinding_recompiles(monkeypatch):
    scale = 1.0

    @ut.kernel
    def read():
        return scale * SETTINGS.gain * GRAVITY.y + either(OFFSETS[0][1])

    assert read() == -18.6
    scale = 0.0
    assert read() == 1.0
    monkeypatch.setattr(sys.modules[__name__], "either", affine)
    assert read() == 2.0
    scale = 1.0
    monkeypatch.setattr(SETTINGS, "gain", 1.0)
    assert read() == pytest.approx(-7.8)
    monkeypatch.setattr(GRAVITY, "y", 3.0)
    assert read() == 5.0


def test_const_specialises():
    @ut.kernel
    def identity(n: ut.Const[int]):
        return ut.eye(n)

    for n in (2, 3):
        np.testing.assert_array_equal(identity(n), np.eye(n))


def test_number_annotations_do_not_convert():
    @ut.kernel
    def same(x: float, n: int, flag: bool):
        return x, n, flag

    found = same(np.float32(1), np.int8(2), True)
    assert [np.asarray(x).dtype for x in found] == [np.float32, np.int8, np.bool_]


def test_annotations_as_strings():
    element = ut.vec2

    @ut.kernel
    def first(a: "ut.Array[element]"):
        return a[0].y, a.ndim

    assert first(np.array([[1.0, 2.0]])) == (2.0, 1)


@pytest.mark.parametrize(
    ("note", "value"),
    [
        (ut.Array[ut.f32], X),
        (ut.Array[ut.f64, 2], X),
        (ut.Array[ut.vec3], np.zeros((3, 2))),
        (ut.Array, 1.0),
        (int, 1.5),
        (bool, 1),
        (float, X),
        (ut.vec3, ut.vec(1, 2)),
        (ut.Const[int], 1.5),
    ],
    ids=repr,
)
def test_annotations_are_checked(note, value):
    @ut.kernel
    def take(given: note):
        pass

    with pytest.raises(TypeError, match="argument `given` of `take` must be"):
        take(value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ut.Array[str],
        lambda: ut.Array[ut.f32, -1],
        lambda: ut.Vec[0],
        lambda: ut.Mat[2],
        lambda: ut.Const[list],
        lambda: ut.kernel(3),
        lambda: ut.vec((1, 2)),
        lambda: ut.mat([1, 2]),
        lambda: ut.sin(1, 2),
        lambda: ut.jvp_of(np.sin),
    ],
)
def test_malformed_declarations(make):
    with pytest.raises(TypeError):
        make()


def test_lambdas_that_share_a_line():
    double, square = ut.func(lambda x: 2 * x), ut.func(lambda x: x * x)
    assert (double(3), square(3)) == (6, 9)


def test_kernel_calls_a_kernel():
    @ut.kernel
    def bump(x):
        for i in ut.parallel(len(x)):
            x[i] += 1

    @ut.kernel
    def bump_rows(m):
        for i in ut.parallel(len(m)):
            bump(m[i])

    m = np.zeros((2, 3))
    bump_rows(m)
    assert (m == 1).all()
