"""Sums of products become matrix products, and still give what the loops give."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import undertow as ut


def normal(*shapes, dtype=np.float64):
    random = np.random.default_rng(0)
    return [random.normal(0, 0.3, shape).astype(dtype) for shape in shapes]


def check(kernel, reference, inputs, shape, products, tolerance=1e-11, options=()):
    """Compares the output and its gradients with PyTorch's, and counts the matrix products."""
    (weights,) = normal(shape, dtype=inputs[0].dtype)

    def run(*arrays):
        out = ut.zeros(shape, weights.dtype)
        kernel(*arrays, *options, out)
        return out

    value, pullback = ut.vjp(run, *inputs)
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    expected = reference(*tensors)
    expected.backward(torch.tensor(weights))
    pairs = zip([value, *pullback(weights)], [expected, *(t.grad for t in tensors)], strict=True)
    for ours, theirs in pairs:
        theirs = theirs.detach().numpy()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * abs(theirs).max())
    assert (
        kernel.inspect(*inputs, *options, weights, stage="llvm").count("call void @matrix")
        >= products
    )


@ut.kernel
def dense(x, w, b, out):
    for i, j in ut.parallel(x.shape[0], w.shape[1]):
        total = b[j]
        for k in range(x.shape[1]):
            total -= 0.5 * x[i, k] * w[k, j]
        out[i, j] = ut.tanh(total)


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-5), (np.float64, 1e-11)])
def test_a_dense_layer_of_odd_sizes_and_any_strides(dtype, tolerance):
    x, w, b = normal((203, 2 * 301), (45, 301), 45, dtype=dtype)
    inputs = x[:, ::2], w.T, b
    check(dense, lambda x, w, b: torch.tanh(b - x @ w / 2), inputs, (203, 45), 1, tolerance)


@ut.kernel
def padded(image, w, out):
    _, channels, height, width = image.shape
    for n, o, y, x in ut.parallel(*out.shape):
        total = 0.0
        for c in range(channels):
            for i in range(3):
                for j in range(3):
                    if 0 <= y + i - 1 < height and 0 <= x + j - 1 < width:
                        total += w[o, c, i, j] * image[n, c, y + i - 1, x + j - 1]
        out[n, o, y, x] = total


def test_a_padded_convolution():
    inputs = normal((3, 13, 11, 27), (18, 13, 3, 3))
    check(padded, lambda x, w: functional.conv2d(x, w, padding=1), inputs, (3, 18, 11, 27), 1)


def test_an_infinite_weight_reaches_only_the_outputs_that_use_it():
    image, w = normal((3, 13, 11, 27), (18, 13, 3, 3))
    image[1, 2, 4, 4] = 0.0
    w[5, 2, 0, 0] = np.inf
    out = np.empty((3, 18, 11, 27))
    padded(image, w, out)
    expected = np.zeros(out.shape, bool)
    expected[:, 5, 1:, 1:] = True
    np.testing.assert_array_equal(~np.isfinite(out), expected)
    assert np.argwhere(np.isnan(out)).tolist() == [[1, 5, 5, 5]]


def test_a_nan_in_a_row_that_is_dropped_does_not_reach_the_gradient():
    x, w, b = normal((203, 301), (301, 45), 45)

    def loss(w, x):
        out = ut.empty((203, 45))
        dense(x, w, b, out)
        return ut.sum(out[1:])

    expected = ut.grad(loss)(w, x)
    x[0] = np.nan
    np.testing.assert_allclose(ut.grad(loss)(w, x), expected, rtol=1e-10)


@ut.kernel
def strided(signal, w, dilation, out):
    for n, t, o in ut.parallel(*out.shape):
        for tap in range(w.shape[0]):
            source = 2 * t - tap * dilation
            if source >= 0:
                for c in range(w.shape[1]):
                    out[n, t, o] += signal[n, source, c] * w[tap, c, o]


def test_a_causal_strided_dilated_convolution_with_channels_last():
    def reference(signal, w):
        signal = functional.pad(signal.mT, (12, 0))
        return functional.conv1d(signal, w.flip(0).permute(2, 1, 0), stride=2, dilation=3).mT

    inputs = normal((2, 150, 24), (5, 24, 30))
    check(strided, reference, inputs, (2, 75, 30), 1, options=[3])


@ut.kernel
def attend(q, k, v, out):
    for h, i in ut.parallel(q.shape[0], q.shape[1]):
        weights, peak, total = ut.zeros(k.shape[1]), -np.inf, 0.0
        for j in range(i + 1):
            weights[j] = q[h, i] @ k[h, j]
            peak = max(peak, weights[j])
        for j in range(i + 1):
            weights[j] = ut.exp(weights[j] - peak)
            total += weights[j]
        for d in range(v.shape[2]):
            mixed = 0.0
            for j in range(i + 1):
                mixed += weights[j] * v[h, j, d]
            out[h, i, d] = mixed / total


def test_causal_attention():
    def reference(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1)

    check(attend, reference, normal(*[(2, 190, 64)] * 3), (2, 190, 64), 2)


@ut.kernel
def recur(x, w, u, out):
    n = out.shape[1]
    for b in ut.parallel(len(x)):
        h, following = ut.zeros(n), ut.zeros(n)
        for t in range(x.shape[1]):
            for j in range(n):
                following[j] = ut.tanh(w[j] @ x[b, t] + u[j] @ h)
            for j in range(n):
                h[j] = following[j]
        out[b, :] = h


def test_a_recurrence_whose_state_is_overwritten():
    def reference(x, w, u):
        h = torch.zeros(len(x), len(u), dtype=x.dtype)
        for given in x.transpose(0, 1):
            h = torch.tanh(given @ w.T + h @ u.T)
        return h

    check(recur, reference, normal((31, 9, 24), (40, 24), (40, 40)), (31, 40), 2)


@ut.kernel
def lower_product(a, b, out):
    for i in range(len(a)):
        for k in range(a.shape[1]):
            if a[i, k] > 0:
                for j in range(i + 1):
                    out[i, j] += ut.sqrt(a[i, k]) * b[k, j]


def test_serial_loops_with_a_triangle_and_a_condition_on_data():
    def reference(a, b):
        return torch.tril((torch.where(a > 0, a, 1).sqrt() * (a > 0)) @ b)

    check(lower_product, reference, normal((120, 90), (90, 120)), (120, 120), 1)


def test_a_sum_that_reads_its_own_results_stays_in_order():
    @ut.kernel
    def substitute(a, x):
        for i in range(len(a)):
            for j in range(x.shape[1]):
                for k in range(i):
                    x[i, j] -= a[i, k] * x[k, j]

    a, x = normal((100, 100), (100, 64))
    expected = np.linalg.solve(np.tril(a / 9, -1) + np.eye(100), x)
    substitute(a / 9, x)
    np.testing.assert_allclose(x, expected, atol=1e-12)


def test_a_sum_that_a_branch_may_drop_is_not_a_product():
    @ut.kernel
    def chosen(a, b, out, counts):
        for i, j in ut.parallel(*out.shape):
            total = 0.0
            for k in range(len(b)):
                proposal = total + a[i, k] * b[k, j]
                if a[i, k] > 0:
                    total = proposal
                    counts[i, j] += 1
            out[i, j] = total

    a, b, out, counts = normal((90, 70), (70, 80), (90, 80), (90, 80))
    chosen(a, b, out, counts)
    np.testing.assert_allclose(out, a.clip(0) @ b, atol=1e-12)


def test_the_same_bits_on_any_number_of_threads():
    x, w, b = normal((700, 120), (120, 64), 64, dtype=np.float32)

    def loss(w):
        out = ut.empty((700, 64), np.float32)
        dense(x, w, b, out)
        return ut.sum(out)

    found = []
    for threads in (1, 3):
        with ut.config(threads=threads, deterministic=True):
            found.append(ut.grad(loss)(w))
    np.testing.assert_array_equal(*found)
