"""A jitted loss, composed with the kernels that lead to it, against PyTorch."""

import numpy as np
import pytest
import torch

import undertow as ut
from tests.programs.tapes import normalise_rows
from undertow.transforms.tape import sweep, tallies

ROWS, COLUMNS = 45, 19
X, W = np.random.default_rng(0).uniform(0.5, 1.5, (2, ROWS, COLUMNS))


@ut.kernel
def upper_half(x, out):
    for i, j in ut.parallel(x.shape[0], x.shape[1]):
        if x[i, j] > 1.0:
            out[i, j] += ut.sqrt(x[i, j] - 1.0)


@ut.kernel
def row_lengths(x, out):
    for i in ut.parallel(x.shape[0]):
        total = 0.0
        for j in range(x.shape[1]):
            total += x[i, j] * x[i, j]
        out[i] = ut.sqrt(total)


@ut.kernel
def half_dot(a, b):
    total = 0.0
    for i in ut.parallel(a.shape[0]):
        total += a[i] * b[i]
    return total / 2


@ut.kernel
def offset_dot(a, b):
    total = 1.0
    for i in ut.parallel(a.shape[0]):
        total += a[i] * b[i]
    return total


@ut.kernel
def differences(a):
    total = 0.0
    for i in ut.parallel(a.shape[0] - 1):
        total += (a[i + 1] - a[i]) ** 2
    return total


def made(kernel, x, shape=None):
    out = ut.zeros(shape or x.shape, x.dtype)
    kernel(x, out)
    return out


class Ours:
    sum, mean, sqrt, detach = ut.sum, ut.mean, ut.sqrt, ut.detach
    softmax = lambda x: made(normalise_rows, x)  # noqa: E731
    upper = lambda x: made(upper_half, x)  # noqa: E731
    lengths = lambda x: made(row_lengths, x, x.shape[:1])  # noqa: E731
    half_dot, offset_dot, differences = half_dot, offset_dot, differences


class Theirs:
    sum, mean, sqrt, detach = torch.sum, torch.mean, torch.sqrt, torch.detach
    softmax = lambda x: torch.softmax(x, 1)  # noqa: E731
    upper = lambda x: torch.where(x > 1, torch.sqrt((x - 1).clamp(min=1e-30)), 0)  # noqa: E731
    lengths = lambda x: x.norm(dim=1)  # noqa: E731
    half_dot = lambda a, b: a @ b / 2  # noqa: E731
    offset_dot = lambda a, b: a @ b + 1  # noqa: E731
    differences = lambda a: (a.diff() ** 2).sum()  # noqa: E731


def diamond(m, x, w):
    y = m.softmax(x)
    return m.sum((y + w) * (y * x))


def two_sums(m, x, w):
    y = m.softmax(x)
    return m.sum(y * w) * m.sum(y * y)


def detached(m, x, w):
    y = m.softmax(x)
    return m.sum(m.detach(y) * y * w)


def input_overwritten(m, x, w):
    z = x * 2
    y = z + w
    z[3] = 0.0
    return m.sum(y * y) + m.sum(z)


def output_overwritten(m, x, w):
    y = x + w
    y[3] = 0.0
    return m.sum(y * y)


def long_chain(m, x, w):
    for _ in range(6):
        x = x * 0.5 + w
    return m.mean(x * x)


# Each with whether a composed kernel should run.
LOSSES = {
    "flattened": (lambda m, x, w: m.half_dot(m.softmax(x).reshape(-1), w.reshape(-1)), True),
    "mean square": (lambda m, x, w: m.mean((m.softmax(x) - w) ** 2), True),
    "scaled after": (lambda m, x, w: m.sqrt(m.sum(m.upper(x) * w)), False),
    "zeros at first": (lambda m, x, w: m.sum(m.upper(x) * w), True),
    "side by side": (lambda m, x, w: m.sum(m.softmax(x) * m.upper(w)), True),
    "rows to numbers": (lambda m, x, w: m.sum(m.lengths(m.softmax(x)) * w[:, 0]), True),
    "broadcast": (lambda m, x, w: m.sum(m.softmax(x) * w[0]), True),
    "transposed": (lambda m, x, w: m.sum(m.softmax(x).T * w.T), None),
    "a part": (lambda m, x, w: m.sum(m.softmax(x)[1:] * w[1:]), None),
    "not from zero": (lambda m, x, w: m.offset_dot(m.upper(x).reshape(-1), w.reshape(-1)), False),
    "neighbours": (lambda m, x, w: m.differences(m.softmax(x * w).reshape(-1)), False),
    "diamond": (diamond, True),
    "two sums": (two_sums, None),
    "detached": (detached, None),
    "input overwritten": (input_overwritten, None),
    "output overwritten": (output_overwritten, None),
    "long chain": (long_chain, True),
}


def is_composed(profile):
    return any("+" in row.kernel for row in profile.rows)


@pytest.mark.parametrize("name", LOSSES)
def test_value_and_gradient(name):
    loss, composes = LOSSES[name]
    inputs = [torch.tensor(a, requires_grad=True) for a in (X, W)]
    value = loss(Theirs, *inputs)
    expected = torch.autograd.grad(value, inputs)
    with ut.profile() as profile:
        got, gradients = ut.jit(ut.value_and_grad(lambda x, w: loss(Ours, x, w), (0, 1)))(X, W)
    assert composes in (None, is_composed(profile))
    np.testing.assert_allclose(got, value.item(), rtol=1e-12)
    for gradient, want in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(gradient, want, rtol=1e-9, atol=1e-15)


@ut.kernel
def masked_root(x, out):
    for i, j in ut.parallel(x.shape[0], x.shape[1]):
        out[i, j] = ut.where(x[i, j] > 1.0, ut.sqrt(x[i, j] - 1.0), 0.0)


@pytest.mark.parametrize("least", [0, 1 << 30], ids=["summed by the kernel", "searched"])
def test_a_dropped_nan_stays_out_and_leaves_no_trace(monkeypatch, least):
    monkeypatch.setattr(sweep, "_WORTH_SPECIALISING", least)
    monkeypatch.setattr(tallies, "_SEARCH_COST", 0)
    fast, counts = ut.jit(ut.grad(lambda x: ut.sum(made(masked_root, x)))), []
    for x in X + 1, X, X + 1:
        with ut.profile() as profile:
            gradient = fast(x)
        np.testing.assert_allclose(gradient, np.where(x > 1, 0.5 / np.sqrt(abs(x - 1)), 0))
        counts.append([(row.kernel, row.phase, row.launches) for row in profile.rows])
        assert [row.phase for row in profile.rows if "+" in row.kernel] == ["backward"]
    assert sorted(counts[0]) == sorted(counts[2])
    twice = ut.grad(lambda x: ut.sum(made(masked_root, x)) + ut.sum(ut.sqrt(x)))(X)
    np.testing.assert_allclose(twice, fast(X) + 0.5 / np.sqrt(X))


def test_a_sum_or_an_array_may_be_returned_beside_the_loss():
    def beside(choose):
        def loss(x):
            y = made(normalise_rows, x)
            return choose(ut.sum(y * y), y)

        return ut.value_and_grad(loss, has_aux=True)

    for choose in lambda s, y: (s, y), lambda s, y: (s, s), lambda s, y: (2.0, s):
        (value, aux), gradient = ut.jit(beside(choose))(X)
        (right, right_aux), right_gradient = beside(choose)(X)
        for found, expected in (value, right), (aux, right_aux), (gradient, right_gradient):
            np.testing.assert_allclose(found, expected, atol=1e-15)


def test_a_factor_of_zero_or_infinity_does_not_hide_a_nan_loss():
    @ut.kernel
    def scaled(x, times, over):
        total = 0.0
        for i in ut.parallel(len(x)):
            total += x[i] * x[i]
        return total * times / over

    for loss, x, expected in [
        (lambda x: scaled(x * 2, 3.0, 2.0), [1.0, 2.0], 30),
        (lambda x: scaled(x * 2, 0.0, 1.0), [np.inf, 2.0], np.nan),
        (lambda x: scaled(x * 2, 1.0, 0.0), [0.0, 0.0], np.nan),
        (lambda x: scaled(x * 2, 1.0, x[0]), [0.0, 0.0], np.nan),
        (lambda x: ut.mean(x * x), [], np.nan),
    ]:
        with ut.profile() as profile:
            np.testing.assert_equal(ut.jit(ut.value_and_grad(loss))(np.array(x))[0], expected)
        assert is_composed(profile) == (expected == 30)


def test_a_kernel_that_fails_is_not_composed():
    @ut.kernel
    def shifted(x, out):
        for i, j in ut.parallel(x.shape[0], x.shape[1]):
            out[i, j] = x[i + 1, j]

    with pytest.raises(IndexError):
        ut.jit(ut.grad(lambda x: ut.sum(made(shifted, x))))(X)


def test_second_order():
    inner = ut.jit(ut.grad(lambda x: ut.sum(made(normalise_rows, x) * ut.asarray(W))))
    got = ut.grad(lambda x: ut.sum(inner(x) ** 2))(X)
    x = torch.tensor(X, requires_grad=True)
    (first,) = torch.autograd.grad((x.softmax(1) * torch.tensor(W)).sum(), x, create_graph=True)
    np.testing.assert_allclose(got, torch.autograd.grad((first**2).sum(), x)[0], atol=1e-15)


def test_a_rule_that_clips_sees_the_true_cotangent():
    @ut.func
    def clipped(x):
        return x

    @ut.vjp_of(clipped)
    def _(x, g):
        return (ut.clamp(g, -1.0, 1.0),)

    @ut.kernel
    def through(x, out):
        for i, j in ut.parallel(x.shape[0], x.shape[1]):
            out[i, j] = clipped(x[i, j])

    fast = ut.jit(ut.value_and_grad(lambda x: ut.sum(100 * made(through, x))))
    value, gradient = fast(X)
    np.testing.assert_allclose(value, 100 * X.sum())
    np.testing.assert_array_equal(gradient, 1)


def test_an_empty_view_of_the_output_as_an_input():
    @ut.kernel
    def offset(x, out, others):
        for i, j in ut.parallel(x.shape[0], x.shape[1]):
            out[i, j] = x[i, j] + others.shape[0]

    def loss(x):
        out = ut.zeros_like(x)
        offset(x, out, out[:0])
        return out[1, 2]

    assert ut.jit(ut.value_and_grad(loss))(X)[0] == X[1, 2]


@pytest.mark.parametrize("name", ["mean square", "two sums", "detached"])
def test_deterministic_gives_the_same_bits_on_every_call(name):
    loss = ut.jit(ut.value_and_grad(lambda x, w: LOSSES[name][0](Ours, x, w)))
    found = set()
    for threads in (1, 3, 3):
        with ut.config(deterministic=True, threads=threads):
            found.add(b"".join(x.tobytes() for x in loss(X, W)))
    assert len(found) == 1
