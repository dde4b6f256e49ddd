"""A loss composed with the kernels that lead to it, against PyTorch."""

import numpy as np
import pytest
import torch

import undertow as ut
from tests.programs.tapes import normalise_rows
from undertow.transforms.tape import loss_fusion, summing

ROWS, COLUMNS = 45, 19
X, W = np.random.default_rng(0).uniform(0.5, 1.5, (2, ROWS, COLUMNS))


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(loss_fusion, "_WORTH_POSTPONING", 0)
    monkeypatch.setattr(summing, "_WORTH_WATCHING", X.nbytes)
    for kernel in loss_fusion._kernels.values():
        for whole in kernel.sums.values():
            whole.is_wasteful = False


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
    "scaled after": (lambda m, x, w: m.sqrt(m.sum(m.upper(x) * w)), True),
    "times zero": (lambda m, x, w: 0 * m.sum(m.upper(x) * w), True),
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
    for _ in range(2):  # the second call knows what the first has wasted
        with ut.profile() as profile:
            got, gradients = ut.value_and_grad(lambda x, w: loss(Ours, x, w), (0, 1))(X, W)
        assert composes in (None, is_composed(profile))
        np.testing.assert_allclose(got, value.item(), rtol=1e-12)
        for gradient, want in zip(gradients, expected, strict=True):
            np.testing.assert_allclose(gradient, want, rtol=1e-9, atol=1e-15)


@ut.kernel
def masked_root(x, out):
    for i, j in ut.parallel(x.shape[0], x.shape[1]):
        out[i, j] = ut.where(x[i, j] > 1.0, ut.sqrt(x[i, j] - 1.0), 0.0)


@pytest.mark.parametrize("x", [X, X[:-1]], ids=["watched", "searched"])
def test_a_dropped_nan_stays_out(x):
    for kernel in loss_fusion._kernels.values():
        kernel.sums.clear()
    with ut.profile() as profile:
        gradient = ut.grad(lambda x: ut.sum(made(masked_root, x)))(x)
    assert is_composed(profile)
    np.testing.assert_allclose(gradient, np.where(x > 1, 0.5 / np.sqrt(abs(x - 1)), 0))


def test_an_array_that_is_returned_is_filled_and_ends_the_composing():
    def loss(x):
        y = made(normalise_rows, x)
        return ut.sum(y * y), y

    for composes in (True, False):
        with ut.profile() as profile:
            _, y = ut.grad(loss, has_aux=True)(X)
        assert is_composed(profile) == composes
        np.testing.assert_allclose(y, torch.softmax(torch.tensor(X), 1))


def test_an_array_that_escapes_is_filled_before_its_inputs_are_free_to_change():
    w, escaped = W.copy(), []

    def loss(x):
        escaped.append(x + ut.asarray(w))
        return ut.sum(x)

    ut.grad(loss)(X)
    w[:] = 0
    np.testing.assert_array_equal(escaped[0], X + W)


def test_a_plain_array_may_change_after_a_launch():
    def loss(x):
        w = W.copy()
        y = x + w
        w[:] = 0
        return ut.sum(y * y)

    np.testing.assert_allclose(ut.grad(loss)(X), 2 * (X + W))


def test_a_kernel_that_fails_does_so_at_its_launch():
    @ut.kernel
    def shifted(x, out):
        for i, j in ut.parallel(x.shape[0], x.shape[1]):
            out[i, j] = x[i + 1, j]

    def loss(x):
        with pytest.raises(IndexError):
            made(shifted, x)
        return ut.sum(x)

    np.testing.assert_array_equal(ut.grad(loss)(X), 1)


def test_second_order():
    inner = ut.grad(lambda x: ut.sum(made(normalise_rows, x) * ut.asarray(W)))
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

    np.testing.assert_array_equal(ut.grad(lambda x: 100 * ut.sum(made(through, x)))(X), 1)


@pytest.mark.parametrize(
    ("rate", "shift", "x"),
    [(100.0, 0.0, X / X.max() * 0.8), (1e-4, -90.0, X)],
    ids=["overflow", "underflow"],
)
def test_the_gradient_keeps_its_range(rate, shift, x):
    x = x.astype(np.float32)
    x[0, 0] = 0.85
    got = ut.grad(lambda x: ut.log(ut.sum(ut.exp(x * rate + shift))))(x)
    want = rate * torch.softmax(torch.tensor(x).double().ravel() * rate, 0)
    np.testing.assert_allclose(got.ravel(), want, rtol=1e-3)


def test_a_time_loop_is_not_put_off_whole():
    @ut.kernel
    def step(x, out):
        for i in ut.parallel(x.shape[0]):
            out[i] = x[x.shape[0] - 1 - i]

    def loss(x):
        for _ in range(400):
            x = made(step, x)
        return ut.sum(x * x)

    np.testing.assert_allclose(ut.grad(loss)(X.ravel()), 2 * X.ravel())


def test_promised_memory_that_no_derivative_needs_may_change_after_a_launch():
    def loss(x):
        buffer = W.copy()
        y = x + ut.asarray(buffer)
        buffer[:] = 5
        return ut.mean(y * y)

    np.testing.assert_allclose(ut.grad(loss)(X), 2 * (X + W) / X.size)


def test_inside_the_handler_of_an_interrupt():
    x, escaped = np.ones(20_000), []
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        ut.grad(lambda x: (escaped.append(x * 2), x[0])[1])(x)
    x[:] = 7
    np.testing.assert_array_equal(escaped[0], 2)


def test_an_empty_view_of_the_output_as_an_input():
    @ut.kernel
    def offset(x, out, others):
        for i, j in ut.parallel(x.shape[0], x.shape[1]):
            out[i, j] = x[i, j] + others.shape[0]

    def loss(x):
        out = ut.zeros_like(x)
        offset(x, out, out[:0])
        return out[1, 2]

    assert ut.value_and_grad(loss)(X)[0] == X[1, 2]


@pytest.mark.parametrize("name", ["mean square", "two sums", "detached"])
def test_deterministic_gives_the_same_bits_on_every_call(name):
    loss = ut.value_and_grad(lambda x, w: LOSSES[name][0](Ours, x, w))
    found = set()
    for threads in (1, 3, 3):
        with ut.config(deterministic=True, threads=threads):
            found.add(b"".join(x.tobytes() for x in loss(X, W)))
    assert len(found) == 1
