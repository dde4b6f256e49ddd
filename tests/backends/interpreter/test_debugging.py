"""`backend="python"` and `debug=True`, through the public interface."""

import subprocess
import sys

import numpy as np
import pytest

import undertow as ut

WITHOUT_LLVM = """
import sys
sys.modules["llvmlite"] = None
import numpy as np
import undertow as ut

@ut.kernel
def cube(x):
    for i in ut.parallel(x.shape[0]):
        x[i] *= x[i] * x[i]

def loss(x):
    cube(x)
    return ut.sum(x[::-1] * 2)

ut.config(backend="python")
x = np.array([1.0, 2.0])
print(ut.grad(loss)(x), ut.hvp(loss, (x,), (x,))[0], ut.det(np.eye(2)))
"""


def test_the_python_backend_differentiates_without_llvm(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(WITHOUT_LLVM)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout == "[ 6. 24.] [12. 48.] 1.0\n", done.stderr


@ut.kernel
def shift(x):
    for i in ut.parallel(x.shape[0] - 1):
        x[i] = x[i + 1]


@ut.kernel
def copy_next(source, target):
    for i in ut.parallel(source.shape[0]):
        target[i] = source[i - 1]


@ut.kernel
def overwrite_first(x):
    for i in ut.parallel(x.shape[0]):
        x[0] = i


@ut.kernel
def mix_updates(x):
    for i in ut.parallel(x.shape[0]):
        if i % 2:
            x[0] += 1
        else:
            x[0] *= 2


@ut.kernel
def read_while_adding(x):
    for i in ut.parallel(x.shape[0]):
        x[i // 2] += x[0]


@ut.kernel
def share_scratch(x):
    scratch = ut.zeros(1, x.dtype)
    for i in ut.parallel(x.shape[0]):
        scratch[0] += x[i]
        x[i] = scratch[0] * 2


@ut.kernel
def read_before_and_within(x):
    first = x[0]
    for i in ut.parallel(x.shape[0]):
        x[i] = x[0] + first


@ut.kernel
def write_rows(x):
    for i, j in ut.parallel(2, 2):
        x[i] = j


@pytest.mark.parametrize(
    ("launch", "element", "line"),
    [
        (shift, "x[1]", "x[i] = x[i + 1]"),
        (overwrite_first, "x[0]", "x[0] = i"),
        (mix_updates, "x[0]", "x[0] *= 2"),
        (read_while_adding, "x[0]", "x[i // 2] += x[0]"),
        (share_scratch, "scratch[0]", "scratch[0] += x[i]"),
        (read_before_and_within, "x[0]", "x[i] = x[0] + first"),
        (write_rows, "x[0]", "x[i] = j"),
        (lambda x: copy_next(x, x), "[0]", "target[i] = source[i - 1]"),
    ],
)
def test_a_race_names_the_element_and_the_line(launch, element, line):
    def loss(x):
        launch(x)
        return ut.sum(x)

    for run in (launch, ut.grad(loss)):
        with ut.config(debug=True), pytest.raises(ut.RaceError) as caught:
            run(np.arange(4.0))
        assert element in str(caught.value) and line in str(caught.value)


@ut.kernel
def collide_lawfully(x, bins, counts, totals, peaks):
    total = 0.0
    for i in ut.parallel(x.shape[0]):
        private = ut.zeros(2, x.dtype)
        for k in ut.parallel(2):
            private[k] = x[i - k] * x[0]
        ut.atomic_add(counts, bins[i], 1)
        totals[bins[i]] += private[0] * private[1]
        ut.atomic_max(peaks, bins[i], x[i])
        total += x[i] ** 2
    totals[0] *= total


def test_lawful_collisions_and_their_derivatives_are_not_races():
    def loss(x):
        totals, peaks = ut.zeros(2), ut.zeros(2)
        collide_lawfully(x, np.arange(5) % 2, np.zeros(2, int), totals, peaks)
        return ut.sum(totals * peaks)

    x = np.linspace(1, 2, 5)
    expected = ut.grad(loss)(x), ut.hvp(loss, (x,), (x,))[0]
    with ut.config(debug=True):
        np.testing.assert_allclose((ut.grad(loss)(x), ut.hvp(loss, (x,), (x,))[0]), expected)


@ut.func
def root(x):
    return ut.sqrt(x - 2)


@ut.kernel
def roots(x, y, guarded):
    for i in ut.parallel(x.shape[0]):
        y[i] = ut.where(guarded and x[i] < 2, 0, root(x[i])) * x[i]


def sum_of_roots(x, guarded=False):
    y = ut.zeros_like(x)
    roots(x * 1, y, guarded)
    return ut.sum(y * y)


@pytest.mark.parametrize(
    "derivative", [ut.grad(sum_of_roots), lambda x: ut.jvp(sum_of_roots, (x,), (x,))]
)
def test_the_first_nan_in_a_derivative_is_traced_to_its_line(derivative):
    with ut.config(debug=True), pytest.raises(ut.DifferentiationError) as caught:
        derivative(np.array([3.0, 1.0]))
    assert "sqrt(-1.0)" in str(caught.value) and "ut.sqrt(x - 2)" in str(caught.value)


def test_a_nan_that_is_dropped_or_in_no_derivative_is_not_reported():
    x = np.array([3.0, 1.0])
    with ut.config(debug=True):
        assert np.isnan(float(sum_of_roots(x)))
        np.testing.assert_allclose(ut.grad(sum_of_roots)(x, True), [15, 0])
        assert ut.jvp(lambda x: sum_of_roots(x, True), (x,), (x,))[1] == pytest.approx(45)


def test_a_nan_is_traced_to_where_a_finite_value_has_no_derivative():
    @ut.kernel
    def angle(x):
        for i in ut.parallel(x.shape[0]):
            x[i] = ut.acos(x[i]) - ut.acos(x[i] ** 3)

    def loss(x):
        angle(x)
        return ut.sum(x)

    with ut.config(debug=True), pytest.raises(ut.DifferentiationError, match=r"ut\.acos"):
        ut.grad(loss)(np.ones(2))


def test_memory_changed_behind_asarray_is_reported():
    weights = np.array([1.0, 2.0])
    with ut.config(debug=True):
        _, pullback = ut.vjp(lambda x: ut.sum(x * ut.asarray(weights)), np.ones(2))
        weights[0] = 5
        with pytest.raises(ut.DifferentiationError, match="asarray"):
            pullback(1.0)
