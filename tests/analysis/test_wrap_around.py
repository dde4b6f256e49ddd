"""Range proofs must hold for i64 values that wrap. NumPy's int64 arithmetic is the reference."""

import itertools

import numpy as np
import pytest

import undertow as ut

MAX = 2**63 - 1
FACTORS = (1, -1, 2**31, 2**62, 2**62 + 1, 0x5851F42D4C957F2D, MAX, -MAX - 1)
X = np.arange(1.0, 11.0)


def below_the_length(x, y, i, a):
    if i * a < len(x):
        y[i] = x[i * a]


def capped(x, y, i, a):
    y[i] = x[min(i + a, len(x) - 1)]


def above_zero(x, y, i, a):
    if -i * a - 1 >= 0:
        y[i] = x[max(-i * a - 1, 0)]


def shifted(x, y, i, a):
    y[i] = x[min((i * a) >> 60, 9)]


def through_a_test_of_the_next(x, y, i, a):
    j = i * a
    if j >= 0 and j + 1 < len(x):
        y[i] = x[j]


def in_an_inner_loop(x, y, i, a):
    for j in range(max(i * a, 0), min(i * a + 2, len(x))):
        y[i] += x[j]


def outcome(run, *args):
    y = np.zeros(8)
    try:
        with np.errstate(over="ignore"):
            run(X, y, *args)
    except IndexError:
        return "IndexError"
    return y.tolist()


@pytest.mark.parametrize(
    "body",
    [below_the_length, capped, above_zero, shifted, through_a_test_of_the_next, in_an_inner_loop],
)
def test_an_index_that_wraps_is_still_checked(body):
    func = ut.func(body)

    @ut.kernel
    def compiled(x, y, a):
        for i in ut.parallel(len(y)):
            func(x, y, i, a)

    def reference(x, y, a):
        for i in np.arange(len(y)):
            body(x, y, i, np.int64(a))

    for a in FACTORS:
        assert outcome(compiled, a) == outcome(reference, a), a


def test_an_unsigned_argument_that_turns_negative():
    @ut.kernel
    def pick(x, y, u):
        k = ut.i64(u)
        y[0] = x[min(k, len(x) - 1)]

    assert outcome(pick, np.uint64(2**64 - 2))[0] == X[-2]
    assert outcome(pick, np.uint64(2**63)) == "IndexError"


def test_guards_of_products_beyond_128_bits():
    @ut.kernel
    def pick(x, y, a, b, c):
        y[0] = x[a * b * c]

    def reference(x, y, *factors):
        y[0] = x[np.prod(factors)]

    for factors in itertools.product((1, 2**43, 2**62, -1), repeat=3):
        assert outcome(pick, *factors) == outcome(reference, *factors), factors


def test_iterations_that_meet_by_wrapping_depend_on_each_other():
    @ut.kernel
    def square(x):
        for i in range(len(x)):
            if i % 4 == 0:
                x[i * 2**62] = x[i * 2**62] ** 2  # This is always x[0].
        return x[0]

    value, gradient = ut.value_and_grad(square)(np.full(9, 1.1))
    assert (value, gradient[0]) == pytest.approx((1.1**8, 8 * 1.1**7))


@pytest.mark.parametrize("extents", [(MAX, 1), (MAX - 3, 2), (2**32, 2**32)])
def test_an_endless_parallel_loop_is_not_skipped(extents):
    @ut.kernel
    def fill(x, y, n, m):
        for i, j in ut.parallel(n, m):
            y[i + j] = 1

    assert outcome(fill, *extents) == "IndexError"


def test_a_flattened_index_keeps_the_iterations_of_a_gradient_apart():
    @ut.kernel
    def update(image, flat):
        n, m = image.shape
        for i in range(n):
            for j in range(m):
                flat[i * m + j] = ut.sin(flat[i * m + j])

    text = update.inspect(np.ones((3, 4)), np.ones(12), stage="ir", grad=True)
    assert "tape(" not in text


def test_ordinary_indices_need_no_checks():
    @ut.kernel
    def blur(image, flat, centres, n, m):
        for i, j in ut.parallel(range(1, n - 1), m):
            flat[i * m + j] = image[i - 1, j] + image[i + 1, j]
            c = int(image[i, j])
            if 0 <= c < m - 1:
                flat[i * m + j] += image[i, c + 1]
            for k in range(max(centres[i] - 2, 0), min(centres[i] + 3, m)):
                flat[i * m + j] += image[i, k]

    args = np.ones((6, 5)), np.ones(30), np.ones(6, np.int64), 6, 5
    assert "out of bounds" not in repr(_sites(blur, args))


def _sites(kernel, args):
    """Returns the errors that the CPU code of a launch can raise."""
    from undertow.backends.cpu import pipeline

    found, lower = [], pipeline.lower

    def spy(*args):
        found.append(lowered := lower(*args))
        return lowered

    with pytest.MonkeyPatch.context() as patch, ut.config(backend="cpu"):
        patch.setattr(pipeline, "lower", spy)
        kernel.inspect(*args, stage="llvm")
    return found[0].unit.sites.table
