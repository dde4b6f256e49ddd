"""`ut.jit`, judged by the same function run eagerly, or by NumPy."""

import dataclasses
import pickle
import sys
import time
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut
from undertow.runtime.memory.pool import pool
from undertow.transforms.tracing import fusing

X = np.linspace(0.2, 7.0, 9)


@ut.kernel
def fold(x, k):
    for i in ut.parallel(len(x)):
        while x[i] > 1.0:
            x[i] *= 0.5
        x[i] = ut.cos(x[i]) * k


@ut.kernel
def add_into(x, out):
    for i in ut.parallel(len(x)):
        out[i] += x[i]


@ut.kernel
def pick(x, index):
    return x[index]


def simulate(x, k, steps=4):
    for _ in range(steps):
        fold(x, k)
        x = x + 0.3 * x * x
    return ut.sum(ut.sin(x))


def counted(f):
    def run(*args, **kwargs):
        run.count += 1
        return f(*args, **kwargs)

    run.count = 0
    return run


def launches(f, *args):
    with ut.profile() as profile:
        f(*args)
    return {row.kernel: row.launches for row in profile.rows}


@pytest.mark.parametrize("backend", ["cpu", "python", "cuda-sim"])
def test_a_gradient_follows_its_arguments(backend):
    with ut.config(backend=backend):
        fast = ut.jit(ut.value_and_grad(f := counted(simulate), argnums=(0, 1)))
        found = [fast(X * scale, scale) for scale in (0.7, 1.3)]
    assert f.count == 1
    for scale, (value, (dx, dk)) in zip((0.7, 1.3), found, strict=True):
        right, (right_dx, right_dk) = ut.value_and_grad(simulate, (0, 1))(X * scale, scale)
        assert_allclose([value, dk, *dx], [right, right_dk, *right_dx])
        assert type(dx) is np.ndarray


def test_arrays_on_a_device_stay_there():
    x = ut.asarray(X, device="cuda-sim")
    fast = ut.jit(ut.grad(simulate))
    for k in 0.5, 0.8:
        found = fast(x, k)
        assert found.device == x.device
        assert_allclose(np.asarray(found), ut.grad(simulate)(X, k))


TRANSFORMS = {
    "grad": lambda f: ut.grad(f),
    "jvp": lambda f: lambda x, k: ut.jvp(f, (x, k), (x * x, 2.0))[1],
    "vjp": lambda f: lambda x, k: ut.vjp(f, x, k)[1](k)[0],
    "hvp": lambda f: lambda x, k: ut.hvp(f, (x, k), (x * x, 2.0))[0],
    "hessian": lambda f: ut.hessian(f),
    "budget": lambda f: ut.grad(lambda x, k: f(x, k, 30), memory=12_000),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_nests_with_a_transform_in_either_order(name):
    transform = TRANSFORMS[name]
    inside = transform(ut.jit(simulate))
    for fast in ut.jit(transform(simulate)), inside, ut.jit(inside):
        for x, k in (X, 0.9), (X[::-1].copy(), 0.6):
            assert_allclose(fast(x, k), transform(simulate)(x, k), atol=1e-13)


def test_a_jitted_gradient_can_be_differentiated():
    def second(first):
        return ut.grad(lambda x: ut.sum(first(x, 0.8) ** 2))(X)

    assert_allclose(second(ut.jit(ut.grad(simulate))), second(ut.grad(simulate)))


def test_a_captured_value_passes_on_its_derivative():
    def f(x):
        square = x * x
        return ut.sum(ut.jit(lambda y: y * square)(x))

    assert_allclose(ut.grad(f)(X), 3 * X**2)
    fast = ut.jit(ut.grad(f))
    assert_allclose([fast(X), fast(2 * X)], [3 * X**2, 12 * X**2])


def test_each_kind_of_call_is_recorded_once():
    fast = ut.jit(f := counted(lambda a, b, n=1: a["x"] * n + b))
    wide = np.arange(8.0)
    calls = [
        (wide[:4], wide[4:]),
        (wide[:4], wide[:4]),
        (wide[:4], wide[1:5]),
        (wide[::2], wide[4:].copy()),
        (wide[:4].astype(np.float32), wide[4:]),
        (wide[:3], 2.0),
        (wide[:3], 2.0, 3),
        (wide[:3], 2.0, True),
    ]
    for _ in range(2):
        wide += 1
        for x, *rest in calls:
            assert_array_equal(fast({"x": x}, *rest), x * [*rest, 1][1] + rest[0])
    assert f.count == len(calls)
    with ut.config(deterministic=True):
        fast({"x": wide[:3]}, 2.0)
    assert f.count == len(calls) + 1


def test_dataclasses_are_flattened_and_floats_stay_weak():
    @dataclasses.dataclass
    class State:
        x: object
        rate: float
        name: str = "a"

    fast = ut.jit(f := counted(lambda s: State(s.x * s.rate, s.rate + 1, s.name)))
    for rate in 2.0, 3.0:
        found = fast(State(np.ones(2, np.float32), rate))
        assert (found.x.dtype, list(found.x), found.rate) == (np.float32, [rate] * 2, rate + 1)
    assert f.count == 1


def test_an_unhashable_argument_is_named():
    with pytest.raises(TypeError, match=r"`options\['skip'\]`.*set.*hashable"):
        ut.jit(lambda x, options: x)(X, {"skip": set()})


def test_overlapping_arguments_see_each_others_writes():
    @ut.jit
    def f(a, b):
        a += 1
        return b * 1

    for _ in range(2):
        x = np.zeros(4)
        assert_array_equal(f(x[:3], x[1:]), [1, 1, 0])
        assert_array_equal(f(x[:3], np.zeros(3)), [0, 0, 0])
        assert_array_equal(x, [2, 2, 2, 0])


@pytest.mark.parametrize("make", [np.zeros, ut.zeros, lambda n: ut.asarray(np.zeros(n))])
def test_a_captured_array_is_used_in_place_even_as_an_argument(make):
    state = make(3)

    @ut.jit
    def advance(x):
        before = x.copy()
        add_into(np.ones(3), state)
        return 10 * before + x

    assert_array_equal(advance(state), [1] * 3)
    assert_array_equal(advance(np.ones(3)), [11] * 3)
    state[:] = 5
    assert_array_equal(advance(state), [56] * 3)
    assert_array_equal(state, [6] * 3)


def test_a_gradient_reads_captured_arrays_at_each_call():
    weight, bias = np.ones(9), ut.ones(9)
    fast = ut.jit(lambda x: ut.grad(lambda x: ut.sum(x * weight * x * bias + x * weight))(x))
    fast(X)
    weight[:], bias[:] = 2, 3
    assert_allclose(fast(X), 12 * X + 2)


def test_results_share_no_memory():
    captured = np.ones(3)
    fast = ut.jit(lambda x: (x, x[1:], captured, np.ones(3), ut.zeros(3), x * 2, x.copy()))
    x = np.ones(3)
    for _ in range(3):
        results = fast(x)
        assert [r.sum() for r in results] == [3, 2, 3, 3, 0, 6, 3]
        for result in results:
            result += 7


@pytest.mark.parametrize("backend", ["cpu", "python"])
def test_a_plain_array_starts_each_call_afresh(backend):
    @ut.jit
    def f(x):
        total = np.arange(9.0)
        cycle = [total]
        cycle.append(cycle)
        add_into(x, total)
        add_into(x[:2], total[3:5])
        return total

    right = np.arange(9.0) + X
    right[3:5] += X[:2]
    with ut.config(backend=backend):
        assert_allclose([f(X), f(X)], [right, right])


def test_an_array_over_new_bytes_starts_each_call_afresh():
    fast = ut.jit(lambda x: add_into(x, total := np.frombuffer(bytearray(72))) or total)
    assert_array_equal([fast(X), fast(X)], [X, X])


def test_tensors_are_written_in_place_or_made_afresh():
    torch = pytest.importorskip("torch")
    state = torch.zeros(2, dtype=torch.float64)

    @ut.jit
    def f(x):
        add_into(x, state)
        add_into(x, made := torch.zeros(2, dtype=torch.float64))
        x *= 2
        return made

    x = torch.ones(2, dtype=torch.float64)
    f(x)
    versions = x._version, state._version
    assert (f(x).tolist(), state.tolist(), x.tolist()) == ([2, 2], [3, 3], [4, 4])
    assert x._version > versions[0] and state._version > versions[1]


@pytest.mark.parametrize("change", [lambda a: a.fill(0), lambda a: np.minimum(a, 2, out=a)])
def test_numpy_may_not_change_an_array_between_launches(change):
    captured = np.zeros(9)

    def f(x, total):
        add_into(x, total)
        change(total)
        add_into(x, total)

    for g in lambda x: f(x, np.zeros(9)), lambda x: f(x, captured):
        with pytest.raises(TypeError, match="plain array"):
            ut.jit(g)(X)
    assert not captured.any() and captured.flags.writeable


def test_numpy_may_not_change_an_array_that_a_launch_has_read():
    def f(x):
        add_into(weight := np.ones(9), x)
        weight[:] = 2
        add_into(weight, x)

    with pytest.raises(ValueError, match="NumPy changed"):
        ut.jit(f)(X.copy())


@ut.kernel
def tail(x):
    return x[1:]


USES = {
    "branch": lambda a, older: 1.0 if a[0] > 0.5 else 2.0,
    "truth": lambda a, older: 1.0 if a[2] else 2.0,
    "count": lambda a, older: len(range(int(a[1]) + 1)),
    "error": lambda a, older: 1 // int(a[1]),
    "copy": lambda a, older: np.zeros(9).__setitem__(slice(None), a),
    "list": lambda a, older: a.tolist()[0],
    "later view": lambda a, older: a[::2].T.argmax(),
    "older view": lambda a, older: older["views"][0].any(),
    "returned view": lambda a, older: tail(a).any(),
    "same contents": lambda a, older: older["views"][0].fill(0),
}


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("name", USES)
def test_python_may_not_use_a_plain_array_that_a_launch_has_written(name, dtype):
    captured = np.zeros(9, dtype)

    def f(x, total=None):
        total = np.zeros(9, dtype) if total is None else total
        older = {"views": [total[3:]]}
        add_into(x, total)
        USES[name](total, older)
        return x

    x, message = np.arange(9).astype(dtype), r"(?s)`out` of `add_into`.*add_into\(x, total\)"
    for g in f, lambda x: f(x, captured):
        with pytest.raises(TypeError, match=message):
            ut.jit(g)(x)
    with pytest.raises(ValueError, match=message):
        ut.vmap(f)(x[None])
    add_into(x, captured)
    assert_array_equal(captured, x)


TOTAL = np.zeros(9)
TAIL, KEPT = TOTAL[1:], []


class Gauge:
    @property
    def level(self):
        return TAIL[0]

    def keep(self):
        KEPT.append(TOTAL[2:])

    def fail(self):
        raise KeyError(TOTAL[2:])


def test_views_are_found_through_methods_modules_and_inner_functions():
    gauge, module = Gauge(), sys.modules[__name__]
    gradient = ut.grad(lambda x: ut.sum(x) * TAIL[0])
    for read in (
        lambda x: gauge.level,
        lambda x: module.TAIL[0],
        lambda x: sum(TAIL[k] for k in range(2)),
        gradient,
    ):
        with pytest.raises(TypeError, match="plain array"):
            ut.jit(lambda x, read: add_into(x, TOTAL) or read(x))(X, read)
    ut.jit(lambda x: add_into(x, TOTAL) or gauge.keep())(X)
    with pytest.raises(KeyError) as caught:
        ut.jit(lambda x: add_into(x, TOTAL) or gauge.fail())(X)
    assert_array_equal([KEPT[0], caught.value.args[0]], [X[2:], X[2:]])


def test_a_loop_on_a_plain_flag_or_a_tensor_is_refused():
    torch = pytest.importorskip("torch")

    def f(x, make):
        total, first = make(np.zeros(9))
        while first[0] < 1:
            add_into(x, total)

    for make in (
        lambda a: (a, a[:1]),
        lambda a: (a, memoryview(a)),
        lambda a: (a, torch.from_numpy(a)[:1]),
        lambda a: (torch.from_numpy(a), a),
        lambda a: (t := torch.tensor(a), t[:1]),
    ):
        with pytest.raises(TypeError, match="plain array"):
            ut.jit(f)(X, make)


def test_a_written_plain_array_can_be_described_sliced_and_kept():
    kept, seen = [], np.zeros(9)
    peek = ut.custom(lambda x: x + seen)

    @ut.jit
    def f(x):
        add_into(x, total := np.ones(9))
        add_into(total[::-1], other := np.zeros_like(total))
        add_into(x, seen)
        kept.append(other[1:])
        return other[: len(total) - 1], peek(x)

    for count, x in enumerate([X, X], 2):
        part, found = f(x)
        assert_allclose([part, kept[0]], [(x[::-1] + 1)[:-1], (x[::-1] + 1)[1:]])
        assert_allclose(found, count * x)


def test_a_number_from_a_kernel_is_as_strong_as_in_eager_code():
    half = ut.kernel(lambda k: k / 2)

    def f(x, k):
        return x * half(k)

    assert ut.jit(f)(np.ones(2, np.float32), 0.1).dtype == f(np.ones(2, np.float32), 0.1).dtype


def through_numpy(x):
    add_into(x, total := np.zeros(9))
    return x * total.sum()


NEEDS_A_VALUE = {
    "branch": lambda x: x if ut.sum(x) > 0 else -x,
    "float": lambda x: float(x[0]),
    "numpy": lambda x: np.asarray(x),
    "element": lambda x: np.zeros(2).__setitem__(0, x[0]),
    "mask": lambda x: x[x > 1],
    "plain": through_numpy,
}


@pytest.mark.parametrize("name", NEEDS_A_VALUE)
def test_host_code_cannot_have_a_computed_value(name):
    with pytest.raises(TypeError, match=r"(?s)test_jit\.py.*ut\.kernel"):
        ut.jit(NEEDS_A_VALUE[name])(X)


def test_an_array_that_is_kept_has_no_value():
    kept = []
    ut.jit(lambda x: kept.extend([x, x * 2]))(X)
    for array in kept:
        for use in np.asarray, ut.sum, ut.jit(ut.sum):
            with pytest.raises(Exception, match=r"ut\.jit"):
                use(array)


def test_random_numbers_are_those_of_eager_calls():
    def f(x):
        return ut.grad(lambda x: ut.sum(ut.ops.dropout(x) + 3 * ut.ops.dropout(x)))(x)

    results = []
    for g in f, ut.jit(f), ut.jit(lambda x: ut.jit(f)(x)):
        np.random.seed(3)
        results.append([g(np.ones(64)), g(np.ones(64))])
    assert_array_equal(results[1:], results[:1] * 2)
    assert not np.array_equal(*results[0])


def test_dead_launches_are_dropped_unless_they_may_raise():
    @ut.jit
    def f(x, index):
        add_into(x, ut.zeros(9))
        pick(x, index[0])
        return -x

    assert set(launches(f, X, np.array([1]))) <= {"pick", "negative", "copy"}
    with pytest.raises(IndexError, match=r"(?s)12.*x\[index\]"):
        f(X, np.array([12]))
    assert_array_equal(f(X, np.array([0])), -X)


def test_python_does_not_grow_with_the_launches():
    def count_calls(steps):
        fast, events = ut.jit(ut.grad(simulate)), []
        fast(X, 0.5, steps)
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            fast(X, 0.5, steps)
        finally:
            sys.setprofile(None)
        return len(events)

    assert count_calls(300) < count_calls(3) + 100


@ut.custom
def solve(a, b):
    return np.linalg.solve(a, b)


@ut.vjp_of(solve, output=True)
def _(a, b, x, g):
    db = solve(a.T, g)
    return -db[:, None] * x, db


@pytest.mark.parametrize("backend", ["cpu", "python"])
def test_custom_functions_and_their_rules_are_called_back(backend):
    shift = np.eye(3) * 9

    def f(a, b):
        return ut.sum(solve(shift, solve(a + shift, b * b)) ** 2)

    def g(a, b):
        return ut.grad(f)(a, b)

    def second(f):
        return lambda a, b: ut.hvp(f, (a, b), (a, b))[0]

    pairs = [(ut.jit(h), h) for h in (f, g, ut.grad(f), second(f))]
    pairs += [(ut.grad(ut.jit(f)), g), (second(ut.jit(f)), second(f))]
    with ut.config(backend=backend):
        for scale in 1.0, 0.5:
            shift[0, 1] += 1
            for fast, plain in pairs:
                a, b = X.reshape(3, 3) * scale, X[:3] + scale
                assert_allclose(fast(a, b), plain(a, b))


def test_a_callback_must_keep_its_shapes():
    fast = ut.jit(ut.custom(np.unique))
    assert_array_equal(fast(np.array([2.0, 1.0])), [1, 2])
    with pytest.raises(ValueError, match=r"shape \(1,\).*shape \(2,\)"):
        fast(np.ones(2))


class Scaler:
    def __init__(self, factor):
        self.factor = np.array(factor)

    @ut.jit
    def apply(self, x):
        return x * self.factor


def test_methods_and_pickles():
    assert [Scaler(k).apply(2.0) for k in (2.0, 3.0)] == [4, 6]
    fast = pickle.loads(pickle.dumps(ut.jit(ut.grad(ut.sum))))
    assert_array_equal(fast(X), np.ones(9))


KEYS = {
    "first": lambda i, j: i,
    "pair": lambda i, j: (i[:, None], j),
    "apart": lambda i, j: (i, slice(1, 3), j),
    "last": lambda i, j: (..., None, j),
    "mask": lambda i, j: (np.eye(3, 4, dtype=bool), j),
}


@pytest.mark.parametrize("name", KEYS)
def test_index_arrays_are_read_at_each_call(name):
    key, captured = KEYS[name], np.array([0, 1, 2], np.int32)

    def f(x, i):
        x[key(i, captured)] *= 2
        return x[key(i, captured)]

    fast = ut.jit(f)
    for i in np.array([2, 0, 1]), np.array([-1, 1, 0]):
        x, y = np.arange(120.0).reshape(2, 3, 4, 5) % 60
        assert_array_equal(fast(x, i), f(y, i))
        assert_array_equal(x, y)
        captured[:] = 3, -3, 0
    i[0] = captured[0] = 5
    with pytest.raises(IndexError):
        fast(x, i)


def test_a_float_argument_can_be_compared():
    fast = ut.jit(lambda x, k: ut.where(k > 0, x, -x))
    assert_array_equal([fast(X, 1.0), fast(X, -1.0)], [X, -X])


def relax(v, steps):
    for _ in range(steps):
        v = v + 0.1 * (ut.tanh(v * 2.0) - v) / 3.0
    return ut.sum(v)


def test_a_long_loop_of_arithmetic_shares_a_few_kernels():
    fusing._program.cache_clear()
    fast = ut.jit(ut.grad(relax))
    assert_allclose(fast(X, 300), ut.grad(relax)(X, 300), atol=1e-14)
    assert sum(launches(fast, X, 300).values()) < 200
    assert fusing._program.cache_info().currsize < 8


def test_fusion_keeps_the_order_of_shifted_views():
    def f(x):
        y = x * 2
        y[1:] += x[:-1]
        z = y[:-1] * 3
        x[1:] = z + x[:-1]
        return z * x[:-1] + y[:-1]

    assert_allclose(ut.jit(f)(X.copy()), f(X.copy()))


def test_temporaries_reuse_memory():
    def f(x):
        for _ in range(200):
            x = x[::-1] * 0.5 + 1
        return x

    fast, x = ut.jit(f), np.ones(1 << 16)
    fast(x)
    tracemalloc.start()
    pool._shrink_to(0)
    fast(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * x.nbytes


@ut.kernel
def masked_roots(x, out):
    for i in ut.parallel(len(x)):
        total = 0.0
        for k in range(24):
            total += ut.where(x[i] > 0, ut.log(x[i] * (k + 1)) * ut.sqrt(x[i]), 0.0)
        out[i] = total


@pytest.mark.parametrize(
    "last", [ut.sum, ut.amax, lambda y: ut.sum(y) * 3, lambda y: ut.sum(y) ** 2]
)
def test_unusual_values_are_right_after_usual_ones(last):
    def loss(x):
        masked_roots(x, out := ut.empty_like(x))
        return last(out)

    fast = ut.jit(ut.value_and_grad(f := counted(loss)))
    usual = np.linspace(1, 2, 40_000)
    inputs = [usual, usual - 1.5, -usual, usual]
    found = [fast(x) for x in inputs]
    assert f.count == 1
    for x, (value, gradient) in zip(inputs, found, strict=True):
        with ut.config(deterministic=True):
            right, pullback = ut.vjp(loss, x)
            assert_allclose([value, *gradient], [right, *pullback(1.0)[0]])


def test_products_with_a_zero_factor_after_ones_without():
    index = np.array([0, 0, 1])
    fast = ut.jit(ut.grad(lambda x: ut.sum(ut.ops.scatter_mul(x, index, dim_size=2))))
    for x in [2.0, 3.0, 4.0], [0.0, 5.0, 0.0]:
        assert_allclose(fast(np.array(x)), [x[1], x[0], 1])


@ut.kernel
def many_steps(x, steps):
    for _ in range(steps):
        for i in ut.parallel(len(x)):
            x[i] = ut.sin(x[i]) + 0.01


def test_a_budget_splits_a_time_loop_inside_a_kernel():
    def loss(x):
        many_steps(x, 100)
        return ut.sum(x)

    fast, x = ut.jit(ut.grad(loss, memory=100_000)), np.linspace(0, 1, 500)
    assert_allclose(fast(x), ut.grad(loss)(x))
    assert sum(launches(fast, x).values()) > 100
    with pytest.raises(MemoryError, match="least budget"):
        ut.jit(ut.grad(loss, memory=100))(x)


def test_a_wrapped_function_gives_a_captured_parameter_its_gradient():
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))
    x = torch.arange(3.0, dtype=torch.float64)
    for is_recorded_outside in False, True:
        fast = ut.jit(lambda x: ut.sum(x * weight))
        with torch.no_grad():
            assert not is_recorded_outside or fast(ut.asarray(x).copy()) == 3
        for scale in 1, 2:
            (gradient,) = torch.autograd.grad(ut.torch.wrap(fast)(scale * x), weight)
            assert gradient.tolist() == (scale * x).tolist()


def test_a_profile_shows_the_time_outside_kernels():
    with ut.profile() as profile:
        time.sleep(0.01)
    assert profile.python_seconds >= 0.01
    assert str(profile).splitlines()[-1].startswith("Python")


def test_a_plain_array_that_is_made_and_kept_still_starts_afresh():
    kept = []

    @ut.jit
    def f(x):
        kept.append(total := np.ones(9))
        add_into(x, total)
        return x * total

    for x in X, 2 * X:
        assert_allclose([f(x), kept[0]], [x * (x + 1), x + 1])
    assert len(kept) == 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32, np.int64])
def test_an_element_of_a_written_plain_array_is_no_constant(dtype):
    def f(x):
        add_into(x, total := np.zeros(9, dtype))
        return x * total[0]

    with pytest.raises(TypeError, match=r"ut\.kernel"):
        ut.jit(f)(X.astype(dtype))


def test_attributes_that_a_dataclass_derives_are_arguments_too():
    @dataclasses.dataclass
    class Body:
        mass: float

        def __post_init__(self):
            self.inverse = 1 / self.mass

    fast = ut.jit(lambda body: body.inverse * 2)
    assert [fast(Body(1.0)), fast(Body(4.0))] == [2, 0.5]


def test_a_swap_inside_an_argument_must_be_returned():
    with pytest.raises(TypeError, match="swaps"):
        ut.jit(lambda pair: pair.reverse())([X, X + 1])
    assert_array_equal(ut.jit(lambda pair: pair.reverse() or pair)([X, X + 1]), [X + 1, X])


def test_a_value_of_an_earlier_transform_is_not_captured_for_good():
    model = {}
    scale = ut.jit(lambda x: x * model["weight"])

    def loss(weight):
        model["weight"] = weight
        return ut.sum(scale(X) * weight)

    for weight in X, 3 * X:
        assert_allclose(ut.grad(loss)(weight), 2 * X * weight)


@pytest.mark.parametrize("make", [np.array, ut.asarray])
def test_captured_arrays_stay_live_in_functions_and_indices(make):
    data, step = np.ones(9), make(np.array(1))
    fast = ut.jit(lambda x: x[step] * ut.sin(data) + ut.detach(data))
    fast(X)
    data[:], step[...] = 2, 4
    assert_allclose(fast(X), X[4] * np.sin(data) + 2)


def test_numpy_functions_and_lists_read_a_captured_array_at_each_call():
    state, expected = ut.ones(2), np.ones(2)

    def step(s):
        s[:] = np.sin(s) + ut.sum([s, s], axis=0)

    fast = ut.jit(lambda: step(state))
    for _ in range(3):
        fast()
        step(expected)
    assert_allclose(state, expected)


@pytest.mark.parametrize("read", [float, bool, lambda t: t > 1, np.argmax, ut.Array.tolist])
def test_python_may_not_read_a_captured_array_that_is_then_written(read):
    clock = ut.zeros(())

    def step(x):
        y = x * read(clock)
        clock[...] = clock + 1
        return y

    with pytest.raises(TypeError, match="goes on to write"):
        ut.jit(step)(X)
    assert float(clock) == 0


@dataclasses.dataclass
class Clock:
    time: float


@ut.kernel
def tick(clock):
    clock.time += 1.0


def test_a_kernel_may_assign_attributes_only_of_the_functions_own_objects():
    clock = Clock(0.0)
    with pytest.raises(TypeError, match="attribute `time`"):
        ut.jit(lambda: tick(clock))()
    assert clock.time == 0
    later = ut.jit(lambda clock: tick(clock) or clock)
    assert later(later(clock)).time == 2


def test_numpy_writes_a_captured_integer_array_at_each_call():
    counts = ut.zeros(2, int)
    count = ut.jit(lambda: np.add.at(counts, [0, 0], 1))
    count(), count()
    assert_array_equal(counts, [4, 0])


def test_a_recording_may_write_parts_that_an_outer_tape_has_kept():
    state = ut.ones(4)

    @ut.jit
    def bump():
        state[:2] += 1
        state[2:] += 1

    def loss(x):
        y = state[:2] * x + state[2:] * x
        bump()
        return ut.sum(y + state[2:] * x)

    assert_array_equal(ut.grad(loss)(np.ones(2)), [4, 4])


def test_an_inner_recording_may_write_an_argument_of_the_outermost():
    def outer(x):
        def middle():
            before = x * 2
            ut.jit(lambda: add_into(before, x))()
            return before + x

        return ut.jit(middle)()

    assert_allclose(ut.jit(outer)(X.copy()), 5 * X)


def test_a_captured_tensor_may_move():
    torch = pytest.importorskip("torch")
    weight = torch.ones(9, dtype=torch.float64)
    for fast in ut.jit(lambda x: x * weight), ut.jit(ut.grad(lambda x: ut.sum(x * x * weight) / 2)):
        weight.data = torch.ones(9, dtype=torch.float64)
        assert_allclose(fast(X), X)
        weight.share_memory_().add_(1)
        assert_allclose(fast(X), 2 * X)
        weight.data = weight.data * 2
        assert_allclose(fast(X), 4 * X)


def test_options_may_not_change_inside():
    def f(x):
        with ut.config(deterministic=True):
            return ut.sum(x)

    with pytest.raises(ValueError, match=r"ut\.config"):
        ut.jit(f)(X)


def test_a_captured_seed_is_read_at_each_call():
    seed, x = np.array(1), np.ones(64)
    fast = ut.jit(lambda x: ut.ops.dropout(x, seed=seed))
    for seed[...] in 1, 2:
        assert_array_equal(fast(x), ut.ops.dropout(x, seed=int(seed)))


def test_a_captured_mask_may_change():
    mask = X > 3
    fast = ut.jit(ut.grad(lambda x: ut.sum(x[mask])))
    for mask[:] in X > 3, X < 1:
        assert_array_equal(fast(X), mask)


def test_a_captured_array_may_become_read_only():
    total = np.zeros(9)
    fast = ut.jit(lambda x: add_into(x, total))
    fast(X)
    total.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        fast(X)


def test_a_launch_that_only_carries_a_derivative_is_recorded():
    def first(x):
        return ut.ops.softmax(x)[0]

    p = np.exp(X) / np.exp(X).sum()
    mapped = ut.grad(lambda x: ut.vmap(first)(x[None])[0])
    for gradient in ut.jit(ut.grad(first)), ut.grad(ut.jit(first)), mapped:
        assert_allclose(gradient(X), p[0] * (np.eye(9)[0] - p))
