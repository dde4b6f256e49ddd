"""Long inner loops of short parallel loops, which are spread over the device in stages."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut
from undertow.backends.cuda.schedule import long_loops
from undertow.backends.llvm import cache

RNG = np.random.default_rng(0)


@pytest.fixture
def spread(monkeypatch):
    """Makes short loops count as long, and gives a list that grows whenever a loop is spread."""
    monkeypatch.setattr(long_loops, "ALONG_MEMORY", (256, 20))
    monkeypatch.setattr(long_loops, "ACROSS_MEMORY", (256, 20))
    monkeypatch.setattr(long_loops, "LEAST_WORK", 1)
    monkeypatch.setattr(long_loops, "PARTS", {3: 64, 256: 8})
    monkeypatch.setattr(cache, "variants", lambda key: [])
    monkeypatch.setattr(cache, "add", lambda *args: None)
    seen, build = [], long_loops._Stages.build
    monkeypatch.setattr(long_loops._Stages, "build", lambda self: seen.append(build(self)))
    return seen


def standardise(x, out):
    for i in ut.parallel(range(1, x.shape[0])):
        total, peak = x[i - 1, 0], -1e9
        for j in range(x.shape[1]):
            total += x[i, j]
            peak = max(peak, x[i, j])
        mean = total / x.shape[1]
        squares = 0.0
        for j in range(x.shape[1]):
            squares += (x[i, j] - mean) ** 2
            out[i, j] = x[i, j] - peak
        for j in range(x.shape[1]):
            out[i, j] /= ut.sqrt(squares)
        out[i, 0] += mean


def through_scratch(x, out):
    for i in ut.parallel(x.shape[0]):
        row = ut.zeros(x.shape[1], x.dtype)
        for j in range(x.shape[1]):
            row[j] += ut.sin(x[i, j])
        best = 0
        for j in range(x.shape[1]):
            if row[j] > row[best]:
                best = j
        for j in range(row.shape[0]):
            out[i, j] = row[x.shape[1] - 1 - j] * row[best]


def by_columns(x, out):
    for j in ut.parallel(3):
        product, count = 1.0, 0
        for i in range(x.shape[0] * x.shape[1] // 3):
            value = x[i % x.shape[0], (i + j) % x.shape[1]]
            if value > 0:
                product *= 1 + value / 50
                count += 1
        out[0, j] = product * count


def nested(x, out):
    for i in ut.parallel(2):
        total = 0.0
        for j in range(x.shape[0]):
            for k in range(x.shape[1]):
                total += x[j, k] * x[i, k]
        out[i, 0] = total


def into_shared_elements(x, out):
    for i in ut.parallel(x.shape[0]):
        for j in range(x.shape[1]):
            out[i, j % 3] += x[i, j] * x[i, 0]


@pytest.mark.parametrize(
    ("function", "deterministic"),
    [
        (standardise, False),
        (standardise, True),
        (through_scratch, False),
        (by_columns, False),
        (nested, False),
        (into_shared_elements, False),
    ],
)
def test_values_and_gradients(device, spread, function, deterministic):
    kernel = ut.kernel(function)
    x, weights = RNG.normal(size=(2, 5, 53))

    def f(x):
        kernel(x, out := ut.zeros_like(x))
        return out

    def plain(x):
        function(x, out := np.zeros_like(x))
        return out

    with ut.config(deterministic=deterministic):
        value, pullback = ut.vjp(f, ut.asarray(x, device=device))
        assert spread
        (gradient,) = pullback(ut.asarray(weights, device=device))
    assert_allclose(np.asarray(value), plain(x), atol=1e-12)
    direction = RNG.normal(size=x.shape)
    change = (plain(x + 1e-6 * direction) - plain(x - 1e-6 * direction)) / 2e-6
    assert_allclose(np.sum(np.asarray(gradient) * direction), np.sum(weights * change), rtol=1e-6)


def test_a_failure_stops_the_later_stages(device, spread):
    @ut.kernel
    def copy_rows(x, rows, out):
        for i in ut.parallel(rows.shape[0]):
            first = x[rows[i], 0]
            for j in range(x.shape[1]):
                out[i, j] = x[rows[i], j] - first

    x = RNG.normal(size=(4, 40))

    def run(*rows):
        out = ut.zeros((2, 40), ut.f64, device)
        copy_rows(ut.asarray(x, device=device), ut.asarray(np.array(rows), device=device), out)
        return np.asarray(out)

    with pytest.raises(IndexError):
        run(1, 1 << 40)
    assert_allclose(run(-1, 2), (x - x[:, :1])[[-1, 2]])
    assert spread


def test_reductions_at_their_real_thresholds(device):
    x = RNG.normal(size=(70_001, 3))
    assert_allclose(np.asarray(ut.sum(ut.asarray(x, device=device), axis=0)), x.sum(0))
    powers = np.exp(x)
    softmax = ut.ops.softmax(ut.asarray(x, device=device), axis=None)
    assert_allclose(np.asarray(softmax), powers / powers.sum())
