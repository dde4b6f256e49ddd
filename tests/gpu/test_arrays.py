"""Arrays on a device, under transforms, and through DLPack."""

import copy
import pickle

import numpy as np
import pytest

import undertow as ut
from undertow.runtime import devices

HOST = np.arange(1.0, 25.0).reshape(4, 6)


@ut.kernel
def scale(x, k):
    for i in ut.parallel(x.shape[0]):
        x[i] = x[i] * k


@pytest.mark.parametrize(
    "f",
    [
        lambda a: a.T[::-2, 1:].copy(),
        lambda a: a[:, ::2] * 2 + a[0, :3],
        lambda a: a @ a.T,
        lambda a: a.sum(axis=0) / a.max(),
        lambda a: a[[3, 0, 3], 1:][a[[3, 0, 3], 1:] > 4],
        lambda a: a.astype(ut.i16).T.reshape(-1),
        lambda a: a[:0],
        lambda a: pickle.loads(pickle.dumps(copy.copy(a))),
    ],
)
def test_operations_stay_on_the_device(device, f):
    result = f(ut.asarray(HOST, device=device))
    assert result.device == f"{device}:0"
    np.testing.assert_array_equal(np.asarray(result), f(HOST))


def test_assignment_moves_data_both_ways(device):
    a, back, expected = ut.zeros((4, 6), device=device), ut.zeros((6, 4)), np.zeros((4, 6))
    for target in (a, expected):
        target[1:, ::2] = HOST[:3, 3:]
        target[0] = 7
        target[2] = HOST[0]
    back.T[...] = a
    np.testing.assert_array_equal(np.asarray(back).T, expected)


def test_numpy_gets_a_copy_that_cannot_be_mistaken_for_a_view(device):
    a = ut.asarray(HOST, device=device)
    assert a.to(device) is a
    assert not np.asarray(a).flags.writeable
    assert np.array(a).flags.writeable
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(a, copy=False)


def test_gradients_cross_devices_and_reach_python_floats(device):
    def f(x, k):
        y = x.to(device)
        scale(y, k)
        return ut.sum(y.to("cpu") ** 2)

    x = HOST[0]
    dx, dk = ut.grad(f, argnums=(0, 1))(x, 3.0)
    np.testing.assert_allclose(dx, 18 * x)
    assert dk == pytest.approx(6 * x @ x)
    np.testing.assert_allclose(ut.hvp(f, (x, 3.0), (x, 0.0))[0], 18 * x)


def test_a_time_loop_within_a_memory_budget(device):
    @ut.kernel
    def step(x):
        for i in ut.parallel(x.shape[0]):
            x[i] = ut.sin(x[i]) + 0.1

    def f(x):
        for _ in range(40):
            step(x)
        return ut.sum(x)

    x = np.linspace(-1, 0, 9000)
    actual = ut.grad(f, memory=12 * x.nbytes)(ut.asarray(x, device=device))
    np.testing.assert_allclose(np.asarray(actual), ut.grad(f)(x), rtol=1e-12)


def test_jacobians_and_custom_rules(device):
    @ut.custom
    def cube(x, unused):
        return ut.asarray(np.asarray(x) ** 3, device=device)

    @ut.jvp_of(cube)
    def _(x, unused, dx, dunused):
        return cube(x, unused), 3 * x * x * dx + dunused

    x = ut.asarray(HOST[0], device=device)
    jacobian = ut.jacobian(lambda x: cube(x, ut.ones_like(x)))(x)
    np.testing.assert_allclose(np.asarray(jacobian), np.diag(3 * HOST[0] ** 2))


def test_debug_mode_takes_device_arrays(device):
    @ut.kernel
    def race(x):
        for i in ut.parallel(x.shape[0]):
            x[0] = i

    x = ut.asarray(HOST[0], device=device)
    with ut.config(debug=True):
        scale(x[::2], 2.0)
        assert x.tolist() == [2, 2, 6, 4, 10, 6]
        with pytest.raises(ut.RaceError):
            race(x)


def test_arrays_on_different_devices_are_refused(device):
    here, there = ut.ones(3, device=device), ut.ones(3, device="cuda-sim:1")
    for other, name in ((np.ones(3), "cpu"), (there, "cuda-sim:1")):
        with pytest.raises(ValueError, match=f"different devices.*{device}:0 and .* on {name}"):
            here + other
    assert (here + there.to(device)).tolist() == [2, 2, 2]


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cuda:-1", 0, None])
def test_unknown_devices_are_refused(name):
    with pytest.raises(ValueError, match="`device` must be"):
        ut.zeros(1, device=name)


def test_without_a_driver(no_gpu):
    with pytest.raises(RuntimeError, match=r"driver.*cuda-sim"):
        ut.zeros(3, device="cuda")
    assert ut.ones(2).tolist() == [1, 1]


def test_a_gpu_that_is_not_there(gpu):
    with pytest.raises(ValueError, match="no device 'cuda:99'"):
        ut.zeros(3, device="cuda:99")


class Producer:
    """Hides an array behind DLPack alone."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", [ut.f32, ut.bf16, ut.i8])
def test_dlpack_shares_memory_and_keeps_it_alive(device, dtype):
    original = ut.asarray(HOST, dtype, device)
    scale(Producer(original[1:, 2]), 2)
    view = ut.asarray(Producer(original.T))
    del original
    ut.zeros((4, 6), dtype, device)  # would take the memory, had it been given back
    assert view.device == f"{device}:0"
    assert np.asarray(view[2]).astype(int).tolist() == [3, 18, 30, 42]


def test_dlpack_to_the_host_copies(device):
    array = ut.asarray(HOST, device=device)
    np.testing.assert_array_equal(np.from_dlpack(array, device="cpu"), HOST)


def test_an_exported_result_of_a_failed_kernel_is_nan(device, monkeypatch):
    # The simulator finishes each launch at once, so its failure is hidden until the next wait.
    src, untouched = ut.ones(3000, device=device), ut.ones(3, device=device)
    index = ut.asarray(np.arange(3000), device=device)
    good = ut.ops.scatter_sum(src, index, dim_size=3000)
    good.__dlpack__()
    ut.synchronize()
    opened = devices.gpu(good.device)
    with monkeypatch.context() as patch:
        patch.setattr(opened, "_record", [0])
        bad = ut.ops.scatter_sum(src, index, dim_size=2999)
        bad.__dlpack__()
    with pytest.raises(IndexError, match="2999"):
        untouched.__dlpack__()
    assert np.isnan(np.asarray(bad)).all()
    assert (np.asarray(good) == 1).all()
    assert untouched.tolist() == [1, 1, 1]
