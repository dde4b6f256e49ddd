"""`debug=True` warns where a derivative passes through a singular point, and nowhere else."""

import linecache
import warnings

import numpy as np
import pytest

import undertow as ut

DERIVATIVES = {
    "grad": lambda f: ut.grad(f),
    "jvp": lambda f: lambda x: ut.jvp(f, (x,), (np.ones_like(x),)),
    "forward over reverse": lambda f: lambda x: ut.hvp(f, (x,), (np.ones_like(x),)),
    "reverse over reverse": lambda f: ut.grad(lambda x: ut.sum(ut.grad(f)(x))),
    "reverse over forward": lambda f: ut.grad(lambda x: ut.jvp(f, (x,), (np.ones(x.shape),))[1]),
}
each_derivative = pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)


def blamed_lines(function, *args):
    """The text of each line that is warned of."""
    with warnings.catch_warnings(record=True) as caught, ut.config(debug=True):
        warnings.simplefilter("always")
        function(*args)
    assert all(w.category is ut.SingularPointWarning and w.filename == __file__ for w in caught)
    lines = [linecache.getline(w.filename, w.lineno).strip() for w in caught]
    assert all(line in str(w.message) for line, w in zip(lines, caught, strict=True))
    return set(lines)


def first_line(function):
    return linecache.getline(__file__, function.__code__.co_firstlineno).strip()


# Each has a singular point at the zero vector, and none at (1, 2, 3).
AT_ZERO = {
    "norm": lambda v: ut.norm(v) ** 2,
    "numpy norm": lambda v: ut.cos(np.linalg.norm(v)),
    "normalize": lambda v: ut.normalize(v)[0] * ut.sin(ut.norm(v)),
    "abs": lambda v: abs(v[0]) ** 2,
    "sqrt": lambda v: ut.cos(ut.sqrt(v[0])),
    "sqrt of squares": lambda v: ut.sqrt(ut.dot(v, v)) ** 2,
    "hypot": lambda v: ut.hypot(v[0], v[1]) ** 2,
    "atan2": lambda v: ut.cos(ut.atan2(v[0], v[1])) * v[2],
    "pow": lambda v: ut.pow(v[0], 0.25) ** 4,
    "exponent": lambda v: ut.pow(ut.detach(v[0]), v[1] + 1) ** 2,
    "max": lambda v: ut.max(v[0], v[1]) * ut.min(v[0], v[1]),
    "amax": lambda v: ut.amax(v) ** 2,
}


@each_derivative
@pytest.mark.parametrize("where", ["func", "host"])
@pytest.mark.parametrize("function", AT_ZERO.values(), ids=AT_ZERO)
def test_each_point_is_reported_at_its_line(function, where, derivative):
    f = ut.func(function) if where == "func" else function
    assert blamed_lines(derivative(f), np.zeros(3)) == {first_line(function)}


@pytest.mark.parametrize("where", ["func", "host"])
@pytest.mark.parametrize("function", AT_ZERO.values(), ids=AT_ZERO)
def test_there_is_no_warning_elsewhere_or_without_a_derivative_or_without_debug(function, where):
    f = ut.func(function) if where == "func" else function
    assert not blamed_lines(DERIVATIVES["forward over reverse"](f), np.array([1.0, 2, 3]))
    assert not blamed_lines(f, ut.zeros(3))
    with warnings.catch_warnings(action="error"), ut.config(backend="python"):
        ut.grad(f)(np.zeros(3))


@each_derivative
@pytest.mark.parametrize("where", ["kernel", "host"])
@pytest.mark.parametrize("name", ["norm", "normalize"])
def test_whole_arrays(name, where, derivative):
    f = ut.kernel(AT_ZERO[name]) if where == "kernel" else AT_ZERO[name]
    assert blamed_lines(derivative(f), np.zeros(7)) == {first_line(AT_ZERO[name])}
    assert not blamed_lines(derivative(f), np.array([0.0, 1, -1, 1, 0, 0, 0]))


@pytest.mark.parametrize("dtype", [ut.f16, ut.bf16, ut.f32])
def test_narrow_floats(dtype):
    function = AT_ZERO["sqrt"]
    assert blamed_lines(ut.grad(ut.func(function)), np.zeros(3, dtype)) == {first_line(function)}


@ut.func
def sinc_by_branch(v):
    angle = ut.norm(v)
    if angle < 1e-4:
        return 1 - ut.dot(v, v) / 6
    return ut.sin(angle) / angle


@ut.func
def sinc_by_where(v):
    angle = ut.norm(v)
    return ut.where(angle < 1e-4, 1 - ut.dot(v, v) / 6, ut.sin(angle) / angle)


@ut.func
def overwritten(v):
    scratch = ut.zeros(2)
    scratch[int(v[1])] = ut.sqrt(v[0])
    scratch[int(v[2])] = v[0] * v[0]
    return scratch[0] * v[1]


@ut.func
def root_with_a_rule(x):
    return ut.sqrt(x)


@ut.jvp_of(root_with_a_rule)
def _(x, dx):
    return root_with_a_rule(x), dx / (1 + x)


NOT_PASSING = {
    "branch": sinc_by_branch,
    "where": sinc_by_where,
    "overwritten": overwritten,
    "floor of a norm": ut.func(lambda v: v[0] / max(ut.norm(v), 0.5)),
    "detached": ut.func(lambda v: ut.detach(ut.norm(v)) * v[0] * v[1]),
    "compared": ut.func(lambda v: v[0] * v[1] if abs(v[2]) < 1 else v[0]),
    "whole power": ut.func(lambda v: ut.pow(v[0], ut.detach(v[1]) + 1) * v[2]),
    "custom rule": ut.func(lambda v: root_with_a_rule(v[0]) * v[1]),
    "same operand": ut.func(lambda v: [max(x, x) * x for x in v][0]),  # noqa: RUF015
    "constant on the host": lambda v: ut.sum(ut.sqrt(ut.zeros(3)) * v * v),
}


@each_derivative
@pytest.mark.parametrize("function", NOT_PASSING.values(), ids=NOT_PASSING)
def test_a_point_that_no_derivative_passes_through_is_not_reported(function, derivative):
    assert not blamed_lines(derivative(function), np.zeros(3))


def test_a_point_may_appear_only_at_a_higher_order():
    f = ut.func(lambda x: ut.pow(x, 1.5))
    assert not blamed_lines(ut.grad(f), 0.0)
    assert blamed_lines(ut.grad(ut.grad(f)), 0.0) == {first_line(f.py_func)}


@ut.func
def spring(d):
    return ut.norm(d) ** 2


@ut.kernel
def forces(x: ut.Array[ut.vec3], out: ut.Array[ut.vec3]):
    for i in ut.parallel(len(x)):
        out[i] = ut.hessian(spring)(x[i] - x[0])[0] if i else ut.vec(0.0, 0.0, 0.0)


def test_a_transform_inside_a_kernel():
    assert not blamed_lines(forces, np.eye(3), np.zeros((3, 3)))
    assert blamed_lines(forces, np.ones((3, 3)), np.zeros((3, 3))) == {"return ut.norm(d) ** 2"}


@ut.func
def logarithm(m):
    _, unaffected = ut.eigh(m + ut.mat([[1.0, 0.0], [0.0, 2.0]]))
    w, v = ut.eigh(m)
    return ((v * ut.log(w)) @ v.T)[0, 1] + unaffected[0, 0] ** 2


@ut.func
def squared_stretch(m):
    u, s, _ = ut.svd(m)
    return ((u * s * s) @ u.T)[0, 1]


@ut.func
def squared_polar(m):
    _, s = ut.polar(m)
    return ut.trace(s @ s)


@pytest.mark.parametrize("name", ["grad", "jvp", "forward over reverse"])
@pytest.mark.parametrize(
    ("function", "matrix", "line"),
    [
        (logarithm, np.eye(2), "w, v = ut.eigh(m)"),
        (squared_stretch, np.eye(2), "u, s, _ = ut.svd(m)"),
        (squared_stretch, np.eye(3), "u, s, _ = ut.svd(m)"),
        (squared_polar, np.zeros((2, 2)), "_, s = ut.polar(m)"),
        (squared_polar, np.diag([1.0, 0, 0]), "_, s = ut.polar(m)"),
        (squared_stretch, np.diag([1.0, 2, 3]), None),
        (squared_polar, np.eye(2), None),
        (squared_polar, np.eye(3), None),
    ],
)
def test_decompositions(function, matrix, line, name):
    assert blamed_lines(DERIVATIVES[name](function), matrix) == {line} - {None}


def test_values_of_a_decomposition_are_exact_to_first_order_only():
    def energy(m):
        return ut.sum(ut.svd(m)[1] ** 2)

    f = ut.func(energy)
    assert not blamed_lines(ut.grad(f), np.eye(2))
    for function in (f, energy):
        assert blamed_lines(ut.hessian(function), np.eye(2)) == {"return ut.sum(ut.svd(m)[1] ** 2)"}


def test_the_line_survives_checkpoints_and_a_late_pullback():
    def loss(x):
        for _ in range(3):
            x = ut.sqrt(x)
        return ut.sum(x)

    def late(x):
        _, pullback = ut.vjp(loss, x)
        pullback(1.0)

    for run in (ut.grad(loss, memory=1 << 20), late):
        assert blamed_lines(run, np.zeros(5)) == {"x = ut.sqrt(x)"}


@pytest.mark.parametrize("function", [AT_ZERO["norm"], lambda v: ut.normalize(v)[0]])
def test_a_point_that_is_written_as_a_literal(function):
    slope = ut.grad(ut.func(function))

    @ut.kernel
    def at_rest():
        return slope(ut.vec(0.0, 0.0, 0.0))

    assert blamed_lines(at_rest) == {first_line(function)}
