"""Memory that NumPy can also reach gives the right derivative or an error, at every size."""

import array
import gc
import weakref

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut
from undertow.runtime.array import copying

SIZES = pytest.mark.parametrize("n", [6, 30_000])
WRAPPERS = pytest.mark.parametrize("given", [np.asarray, ut.asarray, torch.from_numpy])


@ut.kernel
def accumulate(x, w, total):
    for i in ut.parallel(x.shape[0]):
        total[i] += x[i] * w[i]


TRANSFORMS = {
    "grad": lambda f, x: ut.grad(f)(x),
    "budget": lambda f, x: ut.grad(f, memory=1 << 24)(x),
    "vjp": lambda f, x: ut.vjp(f, x),
    "jvp": lambda f, x: ut.jvp(f, (x,), (x,)),
    "hvp": lambda f, x: ut.hvp(f, (x,), (x,)),
}


@SIZES
@WRAPPERS
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "log", [ut.detach, lambda x: x, lambda x: x[1:]], ids=["detach", "x", "view"]
)
def test_logged_iterates_keep_their_values(n, given, transform, log):
    logged, results, memory = [], [], np.ones(n)

    def f(x):
        logged.append(log(x))
        return ut.sum(x * x)

    for _ in range(3):
        results.append(TRANSFORMS[transform](f, given(memory)))
        memory[3] += 1
    assert [float(x[3 - n]) for x in logged] == [1, 2, 3]


@SIZES
def test_an_argument_that_is_kept_by_a_function_that_raises(n):
    logged, memory = [], np.ones(n)
    with pytest.raises(ZeroDivisionError):
        ut.grad(lambda x: logged.append(x) or 1 / 0)(ut.asarray(memory))
    memory[:] = 5
    assert_array_equal(logged[0], 1)


@SIZES
@pytest.mark.parametrize("given", [np.asarray, torch.from_numpy])
def test_one_element_of_the_callers_array_may_change_during_the_call(n, given):
    memory = np.ones(n)

    def f(x):
        memory[5] = 7
        total = ut.sum(x * x)
        memory[4] = 7
        return total

    assert_array_equal(ut.grad(f)(given(memory)), 2)


@SIZES
@pytest.mark.parametrize("route", ["promised", "earlier view", "later view", "assignment"])
def test_detach_gives_a_copy(n, route):
    memory = np.ones(n)
    a = ut.asarray(memory) if route == "promised" else ut.ones(n)
    if route == "earlier view":
        memory = np.asarray(a)
    detached = ut.detach(a)
    {"later view": np.asarray, "assignment": lambda a: a}.get(route, lambda _: memory)(a)[2] = 3
    assert float(a[2]) == 3
    assert_array_equal(detached, 1)


def test_a_promised_argument_is_not_copied(monkeypatch):
    x, copies = ut.asarray(np.ones(30_000)), []
    duplicate = copying._duplicate

    def counting(source, **options):
        copies.append(source.shape)
        return duplicate(source, **options)

    monkeypatch.setattr(copying, "_duplicate", counting)
    assert_array_equal(ut.grad(lambda x: ut.sum(x * x))(x), 2)
    assert not any(copies)  # Only numbers were copied.


@SIZES
@pytest.mark.parametrize("export", [np.asarray, torch.from_dlpack, lambda a: np.asarray(a)[2:]])
@pytest.mark.parametrize("transform", ["grad", "jvp"])
def test_a_live_view_of_an_active_array_warns_and_debug_refuses_it(n, export, transform):
    total = ut.zeros(n)
    view = export(total)

    def f(x):
        accumulate(x, np.ones(n), total)
        return ut.sum(total)

    message = r"(?s)`total` of `accumulate`.*delete"
    with pytest.raises(ut.DifferentiationError, match=message), ut.config(debug=True):
        TRANSFORMS[transform](f, np.ones(n))
    with pytest.warns(RuntimeWarning, match=message):
        TRANSFORMS[transform](f, np.ones(n))
    assert_array_equal(view, 1)
    del view
    assert_array_equal(ut.grad(f)(np.ones(n)), 1)


@SIZES
@pytest.mark.filterwarnings("ignore:.*still has a view")
@pytest.mark.parametrize("memory", [None, 1 << 30])
def test_a_frame_that_is_kept_between_gradients_does_no_harm(n, memory):
    state = ut.zeros(n)

    def f(x):
        state[:] = x * x
        for _ in range(12):
            accumulate(x, np.ones(n), state)
        return ut.sum(state)

    for k in range(4):
        assert_array_equal(ut.grad(f, memory=memory)(np.full(n, float(k))), 2 * k + 12)
        frame = np.asarray(state)
        assert_array_equal(frame, k * k + 12 * k)


@SIZES
@pytest.mark.filterwarnings("ignore:.*still has a view")
@pytest.mark.parametrize("step", [0, 7, 11])
@pytest.mark.parametrize("transform", ["grad", "jvp"])
def test_a_write_through_a_live_view_of_an_active_array_raises(n, step, transform):
    total = ut.zeros(n)
    view, weights = np.asarray(total), ut.ones(n)

    def f(x):
        for k in range(12):
            accumulate(x, weights, total)
            if k == step:
                view[n // 2] = 0
        return ut.sum(total)

    with pytest.raises(ut.DifferentiationError, match="changed by another route"):
        TRANSFORMS[transform](f, np.ones(n))


@SIZES
@pytest.mark.parametrize("promise", ["dropped", "on another part"])
def test_a_promise_covers_only_the_array_that_asarray_returned(n, promise):
    weights = ut.ones(n)
    view = np.asarray(weights)
    promised = ut.asarray(view[:2])
    if promise == "dropped":
        del promised

    def f(x):
        total = ut.zeros(n)
        accumulate(x, weights, total)
        view[2:] = 5
        accumulate(x, weights, total)
        return ut.sum(total)

    assert_array_equal(ut.grad(f)(np.ones(n))[1:3], [2, 6])


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
@pytest.mark.parametrize("again", [ut.asarray, lambda plain: plain])
def test_memory_stays_active_after_its_ut_array_is_dropped(make, again):
    def f(x):
        buffers = [make(3) for _ in range(5)]
        for buffer in buffers:
            accumulate(x, np.ones(3), ut.asarray(buffer))
        return sum(ut.sum(again(buffer)) for buffer in buffers)

    assert_array_equal(ut.grad(f)(np.ones(3)), 5)
    assert ut.jvp(f, (np.ones(3),), (np.ones(3),))[1] == 15


def test_active_memory_that_nothing_leads_to_is_freed():
    def f(x):
        buffers = []
        for _ in range(20):
            buffers.append(weakref.ref(buffer := np.zeros(3)))
            accumulate(x, np.ones(3), x := ut.asarray(buffer))
        assert sum(each() is not None for each in buffers) < 8
        return ut.sum(x)

    assert_array_equal(ut.grad(f)(np.ones(3)), 1)


@pytest.mark.parametrize("n", [6, 9_000])
@pytest.mark.parametrize("transform", ["grad", "jvp"])
@pytest.mark.parametrize("changed", ["argument", "constant"])
def test_debug_finds_a_single_element_that_breaks_a_promise(n, transform, changed):
    memory = {"argument": np.ones(n), "constant": np.ones(n)}
    constant = ut.asarray(memory["constant"])

    def f(x):
        total = ut.sum(x[:3] + constant[:3]) if changed == "argument" else (x + constant)[0]
        memory[changed][n - 2] = 2
        return total

    with ut.config(debug=True), pytest.raises(ut.DifferentiationError, match="another route"):
        TRANSFORMS[transform](f, ut.asarray(memory["argument"]))


def test_debug_accepts_writes_through_the_promised_array():
    memory = np.ones((2, 3))
    weights = ut.asarray(memory)

    def f(x):
        total = ut.asarray(np.zeros((1, 3)).reshape(3))
        for k in range(3):
            accumulate(x, weights[0], total)
            weights[0, k] = 2
            accumulate(np.ones(3), np.ones(3), memory[1])
        return ut.sum(total)

    with ut.config(debug=True):
        assert_array_equal(ut.grad(f)(np.ones(3)), [5, 4, 3])


@pytest.mark.parametrize("part", [lambda a: a, lambda a: a[1:]], ids=["whole", "part"])
def test_debug_refuses_active_values_that_numpy_could_read(part):
    memory = np.zeros(4)
    total = ut.asarray(part(memory))

    def f(x):
        total[:3] = x
        return ut.sum(x) + memory.sum()

    with ut.config(debug=True), pytest.raises(ut.DifferentiationError, match=r"ut\.zeros"):
        ut.grad(f)(np.ones(3))


@pytest.mark.parametrize(
    "make",
    [np.array, torch.tensor, lambda w: array.array("d", w), lambda w: scipy.sparse.csr_array([w])],
    ids=["numpy", "torch", "array", "sparse"],
)
def test_a_rule_sees_its_arguments_as_the_call_did(make):
    weights = make([1.0, 1.0])
    is_sparse = scipy.sparse.issparse(weights)

    def dense(w):
        assert type(w) is type(weights)
        return w.toarray()[0] if is_sparse else np.asarray(w)

    scale = ut.custom(lambda x, w: x * dense(w))
    ut.vjp_of(scale)(lambda x, w, g: (g * dense(w), None))

    def f(x):
        first = scale(x, weights)
        (weights.data if is_sparse else weights)[0] = 5.0
        return ut.sum(first + scale(x, weights))

    assert_allclose(ut.grad(f)(np.ones(2)), [6, 2])


@SIZES
def test_a_custom_function_may_keep_its_argument(n):
    logged, state = [], ut.ones(n)
    log = ut.custom(lambda x: logged.append(x))
    log(ut.detach(state))
    state[:] = 2
    assert_array_equal(logged[0], 1)


def test_merging_storages_leaves_the_collector_alone():
    memory = np.zeros(6)
    part = ut.asarray(np.from_dlpack(memory[:3]))[1:]
    gc.freeze()
    try:
        middle, whole = ut.asarray(np.from_dlpack(memory[:5])), ut.asarray(memory)
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()

    def f(x):
        part[:] = x * x
        return ut.sum(whole) + ut.sum(middle)

    assert_array_equal(ut.grad(f)(np.array([1.0, 2.0])), [4, 8])


def assign(out, key, value):
    out[key] = value


@pytest.mark.parametrize(
    "write",
    [
        lambda out, x: assign(out, 0, x[0]),
        lambda out, x: assign(out, slice(None), x),
        lambda out, x: assign(out, [0, 1], x[0]),
        lambda out, x: out.__iadd__(x),
        lambda out, x: out.fill(x[0]),
        lambda out, x: np.copyto(out, x),
        lambda out, x: accumulate(x, x, out),
    ],
)
def test_writing_an_active_value_into_a_numpy_array_names_the_cure(write):
    with pytest.raises(ut.DifferentiationError, match=r"(?s)test_shared_memory\.py.*ut\.zeros"):
        ut.grad(lambda x: write(np.zeros(3), x))(np.ones(3))
