"""Ordinary Python and Numba that was not written with kernels in mind."""

import functools
import itertools
import operator
from dataclasses import dataclass, field

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import K, M, X, agrees, assert_same, fails

WEIGHTS, OPTIONS = [1.0, 2.0, 0.5], {"scale": 1.5, "shifts": [(0, 1), (1, -1)]}


class Layer:
    __slots__ = ("gain", "weights")

    def __init__(self, weights, gain=2.0):
        self.weights, self.gain = weights, gain

    def __call__(self, x):
        return np.tanh(self.weights @ x) * self.gain


class Shifted(Layer):
    def __init__(self, weights, **options):
        super().__init__(weights, options.get("gain", 1.0))
        self.shift = weights.sum()

    def __call__(self, x):
        return super().__call__(x) + self.shift


@dataclass
class Grid:
    length: float

    def __post_init__(self):
        self.step = self.length / 8


LAYER = Layer(M)


def test_captured_lists_and_dicts_are_read_again_when_they_change(monkeypatch):
    @ut.kernel
    def weighted(m):
        shifted = sum(m[i, j] for i, j in OPTIONS["shifts"])
        return shifted * OPTIONS["scale"] + sum(w * m[k, 0] for k, w in enumerate(WEIGHTS))

    for scale in (1.5, 1.5, 1.5, 1.5, 3.0):
        monkeypatch.setitem(OPTIONS, "scale", scale)
        assert np.isclose(weighted(M), weighted.py_func(M))
    WEIGHTS.append(4.0)
    assert np.isclose(weighted(M), weighted.py_func(M))
    WEIGHTS.pop()


def test_objects_are_made_called_and_given_keywords():
    def network(m, layer, options):
        inner = Shifted(m.T, **options)(layer(m[0]) + LAYER(m[1]))
        return inner * Grid(m[0, 0]).step, len(options), "gain" in options, hasattr(layer, "gain")

    args = M, Layer(2 * M, 0.5), {"gain": 3.0}
    assert_same(ut.kernel(network)(*args), network(*args), dtypes=True)


@agrees((X, M), (-abs(X), M[:2]))
def test_none_until_the_first_iteration(x, m):
    older = previous = best = None
    total = 0.0
    for k in range(len(x)):
        if older is not None:
            total += x[k] * older
        older = previous
        previous = x[k]
        if x[k] > 0 and (best is None or x[k] < x[best]):
            best = k
    row = None
    for each in m:
        row = each * 1 if row is None else row * each
    return total, -1 if best is None else best, row


def first_above(x, limit):
    for k in range(len(x)):
        if x[k] > limit:
            return k, x[k:] * 2
    return None


@agrees((X, 1.0), (X, 9.0), (abs(X), 9.0))
def test_a_result_may_be_none(x, limit):
    found = first_above(x, limit)
    if found is None and first_above(x, -limit) is not None:
        return first_above(-x, 0.0)
    return found


@fails("`best` is None here", -abs(X), error=TypeError)
def test_none_is_not_a_number(x):
    best = None
    for k in range(len(x)):
        if x[k] > 0:
            best = k
    return x[best]  # here


@agrees((M, X))
def test_a_sum_of_arrays_starts_from_zero(m, x):
    rows, waves = 0, 0.0
    for k in range(len(m)):
        rows += m[k]
        for j in range(k + 1):
            if m[k, 0] > -2:
                waves = waves + np.sin(x * j)
    first = waves * 2
    for _ in range(len(m)):
        waves += x
        first += waves
        waves = 0
    return rows, first, sum(row for row in m.T), sum(m.T)


@agrees((X, M, K))
def test_the_standard_library(x, m, k):
    total = sum(m[i, j] * (i - j) for i, j in itertools.product(range(len(m)), (0, 2)))
    total += sum(x[i] * x[j] for i, j in itertools.combinations(range(1, len(x)), 2))
    total += sum(a * b for a, b in itertools.pairwise(itertools.chain(x, (1.0, 2.0))))
    total += functools.reduce(operator.sub, map(abs, filter(None, x)))
    for (i, j), value in np.ndenumerate(m):
        total += i * value - j
    for n in itertools.count(1, 2):
        if x[n] == 0:
            break
    nearest = min(range(len(x)), key=lambda i: abs(x[i] - 2)), max(x[x > 9], default=-1.0)
    ordered = sorted(k, key=abs, reverse=True), sorted((x[2], x[0], x[1]))[1]
    lines = np.apply_along_axis(functools.partial(np.roll, shift=1), 0, m)
    return total, n, nearest, ordered, lines, np.vectorize(max)(x, 0.5), 7 in k, n in {1, 3}


@agrees((M, X, "rk4"))
def test_attributes_and_options_of_arrays(m, x, method):
    with np.errstate(divide="ignore"):
        logs = np.log(abs(x))
    diagonal = m.flat[::4]
    m.flat[::4] = m.itemsize
    shape, key = list(m.shape), [slice(None)] * m.ndim
    shape[0] += 1
    key[1] = np.s_[1:]
    filled = np.full(shape, m[0], order="C") + np.ones_like(m, shape=3) + m.mT[0, 0]
    del shape
    sign = 1 if x[:1] > 0 and method.startswith("rk") else -1
    facts = np.isscalar(sign), np.issubdtype(x.dtype, np.floating), round(x[1], 1)
    converted = np.array(x, ndmin=2), x.astype(int, copy=False), m[0].tolist()
    picked = m[range(len(m)), [k % 3 for k in range(len(m))]], np.sqrt(range(len(x))) * range(7)
    return (
        picked,
        logs,
        diagonal,
        filled,
        m[tuple(key)],
        np.r_[x, sign],
        np.c_[x, x],
        facts,
        converted,
    )


def test_numba():
    numba = pytest.importorskip("numba")

    @numba.vectorize
    def ramp(x):
        return x if x > 0 else 0.0

    @numba.njit(parallel=True)
    def forces(p, x):
        out, ratio, far = np.zeros(p.shape, numba.float64), 1.0, numba.typed.List()
        for i in numba.prange(len(p)):
            ratio /= 2 + p[i, 0]
            for j in range(len(p)):
                if i != j:
                    d = p[j] - p[i]
                    out[i] += d / np.sum(d * d) ** 1.5
        for i in numba.prange(len(x)):
            if x[i] > 5:
                break
            far.append(ramp(x[i]))
        return out, ratio, ramp(x) * len(far)

    def plain(p, x):
        d = p[None] - p[:, None]
        pulls = d / (np.sum(d * d, -1, keepdims=True) + np.eye(len(p))[..., None]) ** 1.5
        return pulls.sum(1), 1 / np.prod(2 + p[:, 0]), np.maximum(x, 0) * np.argmax(x > 5)

    with ut.config(backend="cpu"):
        for ours, theirs in zip(ut.kernel(forces)(M, X), plain(M, X), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-13)


@dataclass
class History:
    totals: np.ndarray = field(default_factory=lambda: np.zeros(5))


class Clock:
    def __init__(self, dt):
        self.dt, self.t, self.history = dt, 0.0, History()
        self.step = self.euler

    def euler(self):
        self.t += self.dt
        self.history.totals[1] += self.t


@agrees((X,))
def test_an_object_is_the_one_that_its_initialiser_saw(x):
    clock = Clock(x[0])
    clock.step()
    clock.step()
    return clock.t, clock.history.totals, History().totals


class Sometimes:
    def __init__(self, x):
        if x < 0:
            self.size = -x


@fails("`size` may not be set by `__init__`", X)
def test_an_attribute_that_only_some_paths_set(x):
    return hasattr(Sometimes(x[0]), "size")  # here


@agrees((X,))
def test_products_read_their_numbers_first(x):
    for a, b in itertools.product(x, x[::-1]):
        x[-1] += 0.01 * a * b
    for a, b in itertools.combinations(x, 2):
        x[-2] += 0.01 * a * b
