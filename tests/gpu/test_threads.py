"""Each way of mapping a loop to threads, against NumPy."""

import numpy as np
import pytest

import undertow as ut
from undertow.backends.cuda.emit import ptx
from undertow.backends.cuda.schedule import gathers, mapping
from undertow.errors import InternalError

RNG = np.random.default_rng(0)


def on(device, *arrays):
    return [ut.asarray(array, device=device) for array in arrays]


def pull(f, device, weights, *args):
    """The value and its weighted gradients, as NumPy arrays."""
    value, pullback = ut.vjp(f, *on(device, *args))
    return [np.asarray(x) for x in (value, *pullback(*on(device, weights)))]


def assert_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-10, atol=1e-10)


@ut.kernel
def softmax_rows(x, out):
    for i in ut.parallel(x.shape[0]):
        peak = -np.inf
        for j in range(x.shape[1]):
            peak = max(peak, x[i, j])
        total = 0.0
        for j in range(x.shape[1]):
            out[i, j] = ut.exp(x[i, j] - ut.detach(peak))
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total


def softmax(x):
    softmax_rows(x, out := ut.empty_like(x))
    return out


# Part of a warp, a warp with the row in registers, and a block that loops.
@pytest.mark.parametrize("shape", [(301, 7), (4500, 45), (3, 5001)])
def test_teams_share_rows(device, shape):
    x, weights = RNG.normal(size=(2, *shape))
    y = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    gradient = y * (weights - (weights * y).sum(1, keepdims=True))
    assert_close(pull(softmax, device, weights, x), [y, gradient])


def test_a_row_is_read_once_and_written_once():
    x = np.zeros((16384, 256), np.float32)
    text = softmax_rows.inspect(x, x.copy(), stage="ptx")
    assert "shfl.sync" in text
    assert text.count("ld.global") == text.count("st.global") == 256 // 32


@ut.kernel
def reverse_and_mix(x, out):
    for i in ut.parallel(x.shape[0]):
        m = x.shape[1]
        row = ut.zeros(m, x.dtype)
        for j in range(m):
            row[j] = x[i, j] * x[i, j]
        row[0] += row[m - 1]
        for j in range(m):
            out[i, j] = row[m - 1 - j]


@pytest.mark.parametrize("shape", [(700, 61), (9, 1500)])
def test_threads_of_a_team_see_one_another_s_writes(device, shape):
    x, out = RNG.normal(size=shape), ut.empty(shape, device=device)
    reverse_and_mix(*on(device, x), out)
    squares = x * x
    squares[:, 0] += squares[:, -1]
    assert_close([np.asarray(out)], [squares[:, ::-1]])


@ut.kernel
def statistics(x, bins, counts):
    total, product, least = 0.0, 1, np.inf
    for i in ut.parallel(x.shape[0]):
        total += x[i]
        product *= -1 if x[i] < 0 else 1
        least = min(least, x[i])
        counts[bins[i]] += 1
    return total, product, least


@pytest.mark.parametrize("deterministic", [False, True])
def test_reductions_and_small_histograms(device, deterministic):
    x, bins = RNG.normal(size=30011), RNG.integers(13, size=30011)
    counts = ut.zeros(13, ut.i32, device)
    with ut.config(deterministic=deterministic):
        actual = statistics(*on(device, x, bins), counts)
    assert_close(actual, [x.sum(), np.prod(np.sign(x)), x.min()])
    assert counts.tolist() == np.bincount(bins).tolist()


def test_a_sum_into_a_half_float_is_rounded_once(device):
    @ut.kernel
    def add_up(x, total):
        for i in ut.parallel(x.shape[0]):
            total[0] += x[i]

    x, total = ut.full(20000, 0.1, ut.bf16, device), ut.zeros(1, ut.bf16, device)
    add_up(x, total)
    assert float(total) == float(np.float32(20000 * float(x[0])).astype(ut.bf16))


def test_batches_of_iterations_cover_every_element(device, monkeypatch):
    @ut.kernel
    def number(x):
        for i, j, k in ut.parallel(*x.shape):
            x[i, j, k] += i * 10000 + j * 100 + k

    monkeypatch.setattr(mapping, "_BATCHED", 1)
    i, j, k = np.indices((23, 17, 31))
    x = ut.ones((31, 23, 17), ut.i32, device).transpose(1, 2, 0)
    number(x)
    np.testing.assert_array_equal(np.asarray(x), 1 + i * 10000 + j * 100 + k)


@ut.kernel
def blur_rows(u, c, out):
    n, m = u.shape
    for i, j in ut.parallel(range(1, n - 1), m):
        left = u[i, j - 1] if j > 0 else 0.0
        out[i, j] = c[i, j] * (u[i - 1, j] + 2 * u[i + 1, j] * u[i, j] - left)


@ut.kernel
def attract(x, mass, out):
    for i in ut.parallel(x.shape[0]):
        for j in range(x.shape[0]):
            out[i] += mass[j] * ut.sin(x[j] - x[i])


def into_zeros(kernel):
    def f(*args):
        kernel(*args, out := ut.zeros_like(args[0]))
        return out

    return f


@pytest.mark.parametrize(("kernel", "shape"), [(blur_rows, (21, 33)), (attract, (150,))])
def test_gathers_replace_atomics(device, kernel, shape, monkeypatch):
    monkeypatch.setattr(gathers, "LEAST_ITERATIONS", 1)
    weights, *args = RNG.normal(size=(3, *shape))
    assert "atom" not in kernel.inspect(*args, weights, stage="ptx", grad=True)
    f = into_zeros(kernel)
    assert_close(pull(f, device, weights, *args), pull(f, "cpu", weights, *args))


@pytest.mark.parametrize("instruction", ["call float @llvm.sin.f32(float %x)", "frem float %x, %x"])
def test_what_would_abort_llvm_is_an_exception(instruction):
    declaration = "declare float @llvm.sin.f32(float)\n" * ("sin" in instruction)
    text = f"{declaration}define float @f(float %x) {{\n%y = {instruction}\nret float %y\n}}"
    with pytest.raises(InternalError, match="no instruction for"):
        ptx.to_ptx(text, 80)
