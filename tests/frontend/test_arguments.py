"""Lists, dicts and objects as arguments, and arrays that a kernel captures."""

import dataclasses
import threading

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import M, X, agrees, fails


@agrees(([X, 2 * X], [0.5, 2]), ([X], [1.0]))
def test_lists(arrays, scales):
    arrays[0] += 1
    return sum([(a * s).sum() for a, s in zip(arrays, scales, strict=True)])


@fails("a list cannot be changed", [X])
def test_replacing_an_item_of_a_list(arrays):
    arrays[0] = 2 * arrays[0]  # here


@fails("a dict cannot be changed", {"x": X})
def test_replacing_an_entry_of_a_dict(fields):
    fields["x"] = 2 * fields["x"]  # here


@fails(r"constant among \['x'\]", {"x": X})
def test_a_missing_key(fields):
    return fields["y"]  # here


def test_dicts():
    @ut.kernel
    def total(fields):
        fields["x"][0] = 3
        return sum([np.sum(v) for v in fields.values()]), [k == "x" for k, _ in fields.items()]

    fields = {"x": np.ones(5), "rate": 0.5}
    assert total(fields) == (7.5, (True, False)) and fields["x"][0] == 3
    gradient = ut.grad(lambda p: total(p)[0])(fields)
    assert gradient["x"].tolist() == [0, 1, 1, 1, 1] and gradient["rate"] == 1


@dataclasses.dataclass
class Spring:
    rest: np.ndarray
    stiffness: float

    def energy(self, x):
        return self.stiffness * ((x - self.rest) ** 2).sum()


def test_a_dataclass_and_its_gradient():
    energy = ut.kernel(lambda spring, x: spring.energy(x))
    by_rest, by_stiffness = ut.grad(lambda *p: energy(Spring(*p), X), (0, 1))(np.zeros(7), 2.0)
    np.testing.assert_allclose(by_rest, -4 * X)
    np.testing.assert_allclose(by_stiffness, X @ X)


class Wave:
    def __init__(self):
        self.now, self.next, self.time, self.rate = X.copy(), np.zeros(7), 0.0, 0.5
        self.lock, self.me = threading.Lock(), self

    def flux(self):
        return self.rate * self.now[:-1]

    def plain_step(self, steps):
        for _ in range(steps):
            self.next[1:] = self.flux()
            self.now, self.next = self.next, self.now
            self.time += self.rate

    step = ut.kernel(plain_step)


def test_a_method_changes_its_object():
    ours, right = Wave(), Wave()
    for steps, rate in [(1, 0.5), (2, 0.25), (3, 2.0)]:
        ours.rate = right.rate = rate
        ours.step(steps)
        right.plain_step(steps)
        np.testing.assert_array_equal([ours.now, ours.next], [right.now, right.next])
        assert ours.time == right.time and type(ours.time) is float


def test_an_object_that_is_both_passed_and_captured():
    wave = Wave()

    @ut.kernel
    def tick(other):
        other.time += 1
        return wave.time

    assert tick(Wave()) == 0
    with pytest.raises(ValueError, match="both passed and captured"):
        tick(wave)


def test_an_attribute_that_cannot_be_passed():
    with pytest.raises(TypeError, match=r"`wave.lock`.* is a lock"):
        ut.kernel(lambda wave: wave.lock)(Wave())
    with pytest.raises(TypeError, match="holds itself"):
        ut.kernel(lambda wave: wave.me.time)(Wave())


def test_a_captured_array_is_used_in_place():
    table, counts = np.arange(7.0), np.zeros(1, int)

    @ut.kernel
    def weigh(x):
        counts[0] += 1
        return (x * table).sum()

    for call in range(1, 6):
        table[0] = call
        assert weigh(X) == pytest.approx(X @ table) and counts[0] == call
    assert weigh(table) == table @ table
    table = np.ones(7, np.float32)
    assert weigh(X) == X.sum()
    np.testing.assert_array_equal(ut.grad(weigh)(X), table)


def test_a_captured_array_has_a_gradient():
    def loss(weights):
        return ut.kernel(lambda x: (x * weights**2).sum())(X)

    for weights in (X, 2 * X):
        np.testing.assert_allclose(ut.grad(loss)(weights), 2 * X * weights)


def test_a_func_that_is_called_at_many_places_may_capture_an_array():
    @ut.func
    def add(x):
        for i in range(len(x)):
            x[i] += M[1, 2]

    def add_often(x):
        add(x), add(x), add(x), add(x), add(x), add(x)

    agrees((X,))(add_often)()


def test_a_func_with_a_rule_may_not_capture_an_array():
    @ut.func
    def scale(x):
        return x * X[0]

    ut.jvp_of(scale)(lambda x, dx: (scale(x), dx))
    with pytest.raises(ut.CompileError, match="cannot read an array that is captured"):
        ut.kernel(lambda x: scale(x))(1.0)


def test_a_numpy_array_of_rank_0_is_changed_in_place():
    @ut.kernel
    def advance(t, x):
        t += x[0]
        x[1] = t

    x, number, plain = np.array([0.5, 0.0]), ut.ones(()), np.ones(())
    for t in (number, plain):
        for _ in range(5):  # Later calls take faster routes.
            advance(t, x)
    assert (float(number), plain, x[1]) == (1, 3.5, 3.5)
    with pytest.raises(TypeError, match="a float result cannot be stored"):
        advance(np.array(1), x)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_numpy_matrix_is_refused_where_its_product_would_differ():
    @ut.kernel
    def combine(m, a, kind):
        if kind == "product":
            return (m + 1) * a
        if kind == "update":
            m *= a
        return m**2 if kind == "power" else m[0, 1] * (2 * m @ a) + a * a

    a = np.arange(4.0).reshape(2, 2)
    assert np.allclose(combine(np.matrix(a), a, ""), combine.py_func(np.matrix(a), a, ""))
    assert np.allclose(combine(a, a, "power"), a * a)
    for kind in ("product", "update", "power"):
        with pytest.raises(ut.CompileError, match=r"np\.matrix"):
            combine(np.matrix(a), a, kind)
