"""Operators and methods of structs, arrays of structs, and choices among like arrays."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import M, X, agrees, fails


@ut.struct
class Dual:
    value: float
    slope: float = 0.0

    @staticmethod
    @ut.func
    def variable(x):
        return Dual(x, 1.0)

    @classmethod
    def of(cls, x):
        return x if isinstance(x, cls) else cls(x)

    def __add__(self, other):
        other = Dual.of(other)
        return type(self)(self.value + other.value, self.slope + other.slope)

    __radd__ = __add__

    @ut.func
    def __mul__(self, other):
        if isinstance(other, int | float):
            return Dual(self.value * other, self.slope * other)
        return Dual(self.value * other.value, self.value * other.slope + self.slope * other.value)

    def __matmul__(self, other):
        return NotImplemented

    def __rmatmul__(self, other):
        return self.value - other.slope

    def __isub__(self, other):
        self.value -= other
        return self

    def __neg__(self):
        return self * -1

    def __abs__(self):
        return -self if self < 0.0 else self.copy()

    def __lt__(self, other):
        return self.value < other

    def __bool__(self):
        return bool(self.slope != 0)

    def __call__(self, step):
        return self.value + step * self.slope

    @property
    def doubled(self):
        return 2 * self.value

    @doubled.setter
    def doubled(self, x):
        self.value = x / 2


@ut.struct
class Ring:
    data: ut.Array

    def __len__(self):
        return len(self.data)

    def __getitem__(self, k):
        return self.data[k % len(self)]

    def __setitem__(self, k, x):
        self.data[k % len(self)] = x

    def __contains__(self, x):
        return any(y == x for y in self.data)


class Span(NamedTuple):
    low: float
    high: float

    def __or__(self, other):
        return Span(min(self.low, other.low), max(self.high, other.high))

    def width(self):
        return self.high - self.low


@ut.struct
class Body:
    position: ut.vec2 = ut.vec(1.0, 2.0)
    charge: Dual = Dual(3.0)
    count: ut.i32 = 0

    def move(self, step):
        self.position += step


@ut.struct
class Turn:
    __packed__ = True
    cos: float
    sin: float

    def __mul__(self, other):
        cos = self.cos * other.cos - self.sin * other.sin
        return Turn(cos, self.cos * other.sin + self.sin * other.cos)


@ut.struct
class Pose:
    shear: ut.mat22
    turn: Turn


@agrees((X,), (-X,))
def test_operators_methods_and_properties(x):
    total = Dual(0.0)
    for k in range(len(x)):
        total += 1.5 + abs(Dual.variable(x[k]) * Dual(x[0], 2.0)) * 2
    total -= 1.0
    total.doubled += 3.0
    return total, total(0.5), 1.0 > total, not Dual(1.0), total or Dual(2.0)


@agrees((Ring(X), Span(0.0, 1.0)))
def test_items_of_structs_and_methods_of_named_tuples(ring, span):
    ring[9] = ring[-8] + len(ring)
    ring[10] += 2.0
    return 7.0 in ring, 6.5 not in ring, (span | span._replace(low=ring[1])).width()


@fails("not defined for a float and a Dual.*__rtruediv__")
def test_a_missing_operator_is_named():
    return 1.0 / Dual(1.0)  # here


def test_each_struct_has_its_own_default_vector():
    @ut.kernel
    def moved():
        first, second = Body(), Body()
        first.move(1.0)
        return first.position, second.position

    Body().position[0] = 9
    assert np.array_equal(moved(), [[2, 3], [1, 2]])


def test_arrays_of_structs_on_the_host_and_as_scratch():
    @ut.kernel
    def step(bodies: ut.Array[Body], x):
        saved, arrows = ut.zeros(len(bodies), Body), ut.zeros(bodies.shape, ut.vec2)
        for i in ut.parallel(len(bodies)):
            saved[i] = Body(ut.vec(x[i], 1.0), Dual(x[i]), i)
            saved[i].position.y += x[i] ** 2
            saved[i].charge += Dual(1.0, 2.0)
            body = saved[i]
            body.move(1.0)
            arrows[i] = body.position
        bodies[:] = saved[::-1]
        bodies.count = 2 * bodies.count
        return sum(b.charge.value * b.position.y for b in bodies[1:]) + arrows[0].x, saved.copy()

    bodies = ut.zeros(7, Body)
    total, saved = step(bodies, X)
    assert np.isclose(total, np.sum((X + 1) * (1 + X**2) * (np.arange(7) < 6)) + X[0] + 1)
    assert bodies.shape == (7,) and bodies.count.dtype == np.int32
    assert bodies.count.tolist() == [12, 10, 8, 6, 4, 2, 0]
    assert np.array_equal(saved.position, np.c_[X, 1 + X**2])
    bodies[0] = Body()
    bodies[1].charge.slope = 5
    assert np.array_equal(pickle.loads(pickle.dumps(bodies[:2]))[..., 0], [1, 2, 3, 0, 0])
    assert bodies.charge.slope.tolist() == [0, 5, 2, 2, 2, 2, 2]
    ut.check_grads(lambda x: step(ut.zeros(7, Body), x)[0], (X,))
    assert ut.jit(ut.kernel(lambda a: a[1].charge.slope))(bodies) == 5
    assert ut.ones((2, 1), ut.mat23).shape == (2, 1, 2, 3)
    with pytest.raises(TypeError, match="field `data`"):
        ut.zeros(2, Ring)


def test_structs_of_floats_are_read_from_a_last_axis():
    @ut.kernel
    def turned(poses: ut.Array[Pose], by: Turn, turns: ut.Array[Turn]):
        extra = ut.zeros(len(poses), Turn)
        for i in ut.parallel(len(poses)):
            turns[i] = extra[i] = poses[i].turn * by
            poses[i].shear[1, 0] = ut.norm(turns[i]) + poses[i].shear[0, 1]
        return turns[1:], extra[::-1].copy()

    poses, turns = np.c_[M, M**2], np.zeros((4, 2))
    right = (poses[:, 4] + 1j * poses[:, 5]) * (0.6 + 0.8j)
    tail, extra = turned(poses, np.array([0.6, 0.8]), turns)
    assert np.allclose(turns, np.c_[right.real, right.imag]) and np.shares_memory(tail, turns)
    assert np.array_equal(extra, turns[::-1]) and np.allclose(poses[:, 2], abs(right) + M[:, 1])
    assert ut.zeros(3, Turn).shape == (3, 2) == ut.zeros(3, Pose).turn.shape


@fails("is an element of an array")
def test_a_method_cannot_change_a_copy_of_an_element():
    def move(body):
        body.position += 1.0  # here

    move(ut.zeros(2, Body)[0])


@agrees(((Ring(X), Ring(X[:3] * 2), Ring(X[:4] * 3)), [M, M[:2] + 1], np.array([2, 0, -2, 1])))
def test_a_chosen_array_is_the_array_itself(rings, tables, picks):
    total = 0.0
    for i in range(len(picks)):
        ring, table = rings[picks[i]], tables[i % 2]
        ring[i] += len(ring)
        table[1:] = tables[0][: len(table) - 1]
        total += ring[i + 1] * table[-1, 0] + np.sum(table @ table.T) + np.sum(rings[0].data)
    return total, tables[picks[1]]


def test_a_gradient_reaches_the_chosen_arrays():
    @ut.kernel
    def total(rings, picks):
        s = 0.0
        for i in ut.parallel(len(picks)):
            s += rings[picks[i]][i] ** 2
        return s

    rings, picks = (Ring(X), Ring(X[:2] + 1)), np.array([1, 0, 1])
    first, second = ut.grad(total)(rings, picks)
    assert first.data.tolist() == [0, -2.5, 0, 0, 0, 0, 0] and second.data.tolist() == [6, 0]
    assert "alloc(f64, " not in total.inspect(rings, picks)
