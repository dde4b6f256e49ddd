"""`ut.vmap`, against a Python loop over the samples."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut


def uniform(*shape):
    return np.random.default_rng(len(shape)).uniform(0.1, 9, shape)


@ut.kernel
def halve_and_bend(x, k):
    for i in ut.parallel(len(x)):
        while x[i] > 1.0:
            x[i] *= 0.5
        x[i] = ut.sin(x[i]) * k


def simulate(x):
    x = x.copy()
    for _ in range(3):
        halve_and_bend(x, 0.9)
        x = x + 0.5 * x * x
    return ut.sum(x * x)


@ut.kernel
def recurrence(x):
    state = 0.5
    for i in range(len(x)):
        state = ut.sin(state * x[i]) if x[i] > 3 else state + x[i]
    return state


@ut.kernel
def diffuse(x):
    u = x.copy()
    for _ in range(3):
        u[1:-1] += 0.02 * u[1:-1] * (u[:-2] - 2 * u[1:-1] + u[2:])
    return np.sum(u**2)


@ut.kernel
def factorise(x):
    matrix = np.outer(x, x) + 20 * np.eye(len(x))
    return np.linalg.solve(matrix, x) @ (matrix @ x**2)


@ut.func
def clipped_slope(x):
    return x * x


@ut.vjp_of(clipped_slope)
def _(x, cotangent):
    return min(2 * x, 5.0) * cotangent


@ut.kernel
def with_rule(x):
    total = 0.0
    for i in ut.parallel(len(x)):
        total += clipped_slope(x[i])
    return total


def partly_constant(x):
    weights = ut.ones(len(x)) * 2
    before = ut.sum(weights * weights)
    weights[1:3] = x[:2]
    return before * ut.sum(weights * x)


INDEX = np.array([0, 2, 2, 1, 0, 2])
MATRIX = uniform(6, 6) / 9

FUNCTIONS = {
    "simulate": simulate,
    "recurrence": recurrence,
    "diffuse": diffuse,
    "factorise": factorise,
    "partly constant": partly_constant,
    "product": lambda x: ut.sum(ut.tanh(ut.asarray(x) @ MATRIX / 9)),
    "gather": lambda x: ut.sum(ut.asarray(x)[INDEX] ** 2) * ut.amax(x),
    "scatter": lambda x: ut.sum(ut.ops.scatter_add(x * x, INDEX, dim_size=3) ** 2),
}


def loop(f, xs):
    return np.array([np.asarray(f(x)) for x in xs])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_in_either_order(name):
    f, xs = FUNCTIONS[name], uniform(11, 6)
    assert_allclose(ut.vmap(f)(xs), loop(f, xs), rtol=1e-10)
    right = loop(ut.grad(f), xs)
    assert_allclose(ut.vmap(ut.grad(f))(xs), right, rtol=1e-9)
    assert_allclose(ut.grad(lambda xs: ut.sum(ut.vmap(f)(xs)))(xs), right, rtol=1e-9)


@pytest.mark.parametrize("f", [simulate, diffuse])
def test_second_derivatives_and_jit(f):
    xs = uniform(5, 6)
    right = loop(lambda x: ut.hvp(f, (x,), (x,))[0], xs)
    assert_allclose(ut.jvp(ut.vmap(ut.grad(f)), (xs,), (xs,))[1], right, rtol=1e-9)
    outside = ut.grad(lambda ys: ut.sum(ut.vmap(ut.grad(f))(ys) * xs))
    assert_allclose(outside(xs), right, rtol=1e-9)
    for fast in ut.jit(ut.vmap(ut.grad(f))), ut.vmap(ut.jit(ut.grad(f))):
        for ys in xs, xs + 1:
            assert_allclose(fast(ys), loop(ut.grad(f), ys), rtol=1e-9)


def test_a_rule_of_a_func_is_kept():
    xs = uniform(7, 6)
    assert_allclose(ut.grad(lambda xs: ut.sum(ut.vmap(with_rule)(xs)))(xs), np.minimum(2 * xs, 5))


@pytest.mark.parametrize("backend", ["cpu", "python", "cuda-sim"])
def test_nested_maps_with_a_differentiated_unmapped_argument(backend):
    xs, ws = uniform(3, 5), uniform(2, 5, 1)[..., 0]
    table = ut.vmap(ut.vmap(lambda x, w: ut.sum(x * w * w), (0, None)), (None, 0))
    with ut.config(backend=backend):
        assert_allclose(table(xs, ws), ws**2 @ xs.T)
        dx, dw = ut.grad(lambda xs, ws: ut.sum(table(xs, ws)), (0, 1))(xs, ws)
    assert_allclose(dx, np.broadcast_to((ws**2).sum(0), (3, 5)))
    assert_allclose(dw, 2 * ws * xs.sum(0))


@pytest.mark.parametrize("backend", ["cpu", "python", "cuda-sim"])
def test_a_kernel_that_reads_only_the_shape_of_a_mapped_array(backend):
    @ut.kernel
    def mean_weight(x, w):
        return np.sum(w) / len(x)

    xs, w = uniform(3, 5), uniform(4)
    scaled = ut.vmap(lambda x, w: x * mean_weight(x, w), (0, None))
    with ut.config(backend=backend):
        assert_allclose(scaled(xs, w), xs * w.sum() / 5)
        assert_allclose(ut.grad(lambda w: ut.sum(scaled(xs, w)))(w), np.full(4, xs.sum() / 5))


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("part", [np.s_[...], np.s_[::-1], np.s_[::2, 1:]])
def test_a_mapped_argument_is_written_in_place(axis, part):
    found, right = uniform(6, 7), uniform(6, 7)
    assert ut.vmap(halve_and_bend, (axis, None))(found[part], 0.9) is None
    for row in np.moveaxis(right[part], axis, 0):
        halve_and_bend(row, 0.9)
    assert_allclose(found, right)


def test_a_plain_array_that_the_function_makes_is_one_for_each_sample():
    def f(k):
        row = np.array([0.5, 3.0])
        halve_and_bend(row, k)
        return row

    ks = np.array([1.0, 2.0, 3.0])
    assert_allclose(ut.vmap(f)(ks), np.outer(ks, np.sin([0.5, 0.75])))


def test_an_array_that_is_passed_twice_is_one_array():
    def f(a, b):
        a += 1
        return b * 1

    xs = np.zeros((3, 2))
    assert_array_equal(ut.vmap(f)(xs, xs), np.ones((3, 2)))


@dataclass
class Pair:
    x: object
    scale: object


def test_axes_may_follow_containers():
    def f(pair, shift):
        return {"y": pair.x * pair.scale + shift, "same": (ut.ones(2), 3.0)}

    xs, shifts = uniform(2, 5), np.arange(5.0)
    found = ut.vmap(f, (Pair(1, None),), {"y": -1, "same": (None, 0)})(Pair(xs, 2), shift=shifts)
    assert_allclose(found["y"], 2 * xs + shifts)
    assert_array_equal(found["same"][0], [1, 1])
    assert_array_equal(found["same"][1], [3] * 5)


def test_results_have_the_callers_kind_and_dtype():
    found = ut.vmap(lambda x: 0.5 * ut.sum(x))(torch.ones(3, 4))
    assert found.dtype == torch.float32 and found.tolist() == [2, 2, 2]


def test_a_long_float32_sum_stays_accurate():
    xs = np.full((2, 3_000_000), 0.1, np.float32)
    assert_allclose(ut.vmap(ut.sum)(xs), 300_000, rtol=1e-6)


def test_the_launches_do_not_grow_with_the_batch():
    counts = []
    for size in 2, 200:
        with ut.profile() as profile:
            ut.vmap(ut.grad(simulate))(uniform(size, 6))
        counts.append(sum(row.launches for row in profile.rows))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("compile", [lambda f: f, ut.jit])
def test_unseeded_random_numbers_differ_between_samples_and_calls(compile):
    f = compile(ut.vmap(ut.vmap(lambda x: ut.ops.dropout(x, 0.5))))
    masks = np.concatenate([f(np.ones((2, 3, 64))) for _ in range(2)]).reshape(12, 64)
    assert len(np.unique(masks, axis=0)) == 12


@ut.custom
def cube(x):
    return np.asarray(x) ** 3


@ut.vjp_of(cube)
def _(x, cotangent):
    return 3 * np.asarray(x) ** 2 * np.asarray(cotangent)


@pytest.mark.parametrize("size", [0, 1, 4])
def test_a_custom_function_gets_one_sample_at_a_time(size):
    xs = uniform(size, 3)
    assert_allclose(ut.vmap(cube)(xs), xs**3)
    assert_allclose(ut.vmap(ut.grad(lambda x: ut.sum(cube(x))))(xs), 3 * xs**2)
    assert_allclose(ut.grad(lambda xs: ut.sum(ut.vmap(cube)(xs)))(xs), 3 * xs**2)


def test_a_custom_function_is_called_once_for_each_sample():
    seen = []
    note = ut.custom(lambda x: seen.append(x[0]) or 2 * x)
    assert_array_equal(ut.vmap(note)(XS), 2 * XS)
    assert seen == [0, 2, 4]


def scaled_down(x, w):
    w = ut.asarray(w) * 1
    while ut.sum(w * w) > 1:
        w *= 0.5
    if (w > 0).all():
        w[1:] += x[1:]
    return ut.sum(w * x)


def test_host_code_may_branch_on_what_all_samples_share():
    xs, w = uniform(5, 6), uniform(6)
    mapped, slopes = (
        ut.vmap(scaled_down, (0, None)),
        loop(lambda x: ut.grad(scaled_down, 1)(x, w), xs),
    )
    assert_allclose(mapped(xs, w), loop(lambda x: scaled_down(x, w), xs))
    assert_allclose(ut.vmap(ut.grad(scaled_down, 1), (0, None))(xs, w), slopes)
    assert_allclose(ut.grad(lambda w: ut.sum(mapped(xs, w)))(w), slopes.sum(0))
    with pytest.raises(ut.DifferentiationError):
        ut.grad(lambda w: ut.sum(ut.vmap(lambda x: x * float(ut.sum(w)))(xs)))(w)
    with pytest.raises(ValueError, match="needs the value"):
        ut.jit(mapped)(xs, w)


def test_a_mapped_index_picks_a_row():
    table, rows = uniform(4, 3), np.array([0, 3, -1, 1, 0])
    pick = ut.vmap(lambda table, i: ut.asarray(table)[i], (None, 0))
    assert_array_equal(pick(table, rows), table[rows])
    assert_array_equal(ut.grad(lambda t: ut.sum(pick(t, rows)))(table)[:, 0], [2, 1, 0, 2])

    def stale(x, i):
        row = x[i]
        x += 1
        return row

    with pytest.raises(ValueError, match="still in use"):
        ut.vmap(stale)(uniform(5, 4, 3), rows)


def test_it_pickles():
    xs = uniform(3, 2)
    assert_allclose(pickle.loads(pickle.dumps(ut.vmap(ut.sum, 1)))(xs), xs.sum(0))


SHARED = np.zeros(2)
XS = np.arange(6.0).reshape(3, 2)


@ut.custom
def positive(x):
    return np.asarray(x)[np.asarray(x) > 0]


def add_to(a, b):
    a += b


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ut.vmap(lambda x: halve_and_bend(SHARED, x[0]))(XS), "unmapped or captured"),
        (lambda: ut.vmap(halve_and_bend, (None, 0))(SHARED, XS[:, 0]), "unmapped or captured"),
        (lambda: ut.vmap(add_to)(XS[1:], XS[:-1]), "share memory"),
        (lambda: ut.vmap(add_to, (0, None))(XS, XS[1]), "share memory"),
        (lambda: ut.vmap(lambda x: x if x[0] > 0 else -x)(XS), "needs the value"),
        (lambda: ut.vmap(positive)(XS), "sizes cannot depend on data"),
        (lambda: ut.vmap(add_to)(XS, XS[:2]), "`a` has 3, and `b` has 2"),
        (lambda: ut.vmap(add_to)(XS, 1.0), "cannot map over `b`"),
        (lambda: ut.vmap(add_to, (0,))(XS, XS), "1 entries"),
        (lambda: ut.vmap(ut.sum, 2)(XS), "axis 2"),
        (lambda: ut.vmap(ut.sum, None)(XS), "to map over"),
        (lambda: ut.vmap(ut.sum, 0, None)(XS), "differs between samples"),
    ],
)
def test_refusals_leave_the_arrays_alone(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert_array_equal(SHARED, 0)
    assert_array_equal(XS.ravel(), range(6))


@pytest.mark.parametrize(("transform", "error"), [(ut.vmap, ValueError), (ut.jit, TypeError)])
def test_a_result_whose_size_depends_on_data_is_refused(transform, error):
    positives = ut.kernel(lambda x: x[x > 0])
    with pytest.raises(error, match="size of an array that this kernel returns"):
        transform(lambda x: ut.sum(positives(x)))(uniform(3, 5))
