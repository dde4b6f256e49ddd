"""The GPU's paths of `undertow.jax`, which XLA's CPU runtime calls and the simulator runs."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut
import undertow.jax
from tests.interop import subjects
from undertow.backends.cuda.simulator.thread import DEVICE_OFFSET
from undertow.interop.jax import ffi, gpu

X, K = np.random.default_rng(0).random((2, 6), np.float32)
SCALES = np.arange(6, dtype=np.float32)


@ut.kernel
def pick(x, index, out):
    for i in ut.parallel(out.shape[0]):
        out[i] = x[index[i]]


@ut.jax.wrap
def ours(x, k, index):
    pick(subjects.swirled(x, k), index, out := ut.zeros(6, ut.f32))
    return ut.sum(out * SCALES)


def theirs(x, k, index):
    return (subjects.twin(jnp, x, k)[index] * SCALES).sum()


@pytest.fixture(scope="module")
def target():
    """The name under which XLA's CPU runtime has the GPU's handler."""
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(ffi._register()["handle_on_gpu"]))
    jax.ffi.register_ffi_target("undertow_simulated", capsule, platform="cpu")
    return "undertow_simulated"


@pytest.fixture(autouse=True)
def on_the_cpu(target, monkeypatch):
    monkeypatch.setattr(ffi, "_TARGET", target)
    monkeypatch.setattr(ffi, "call", ffi.call_on_gpu)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def check(transform):
    index = np.array([5, 0, 0, 1, 2, 2])
    results = (
        jax.tree.leaves(transform(jax.value_and_grad(f, (0, 1)))(X, K, index))
        for f in (ours, theirs)
    )
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, rtol=1e-5)
    with pytest.raises(Exception, match="index 6 is out of"):
        jax.block_until_ready(transform(ours)(X, K, index + 1))


def test_under_jit(monkeypatch):
    def place(frame):
        assert gpu._ask(frame, gpu._GET_DEVICE, 28) == 0
        with pytest.raises(RuntimeError, match="stream"):  # A CPU has none.
            gpu._ask(frame, gpu._GET_STREAM, 32)
        return "cuda-sim:0", 7

    buffers = gpu._buffers
    monkeypatch.setattr(gpu, "_place", place)
    monkeypatch.setattr(gpu, "_buffers", lambda *args: [a + DEVICE_OFFSET for a in buffers(*args)])
    check(jax.jit)


def test_without_jit(monkeypatch):
    devices = set()

    def from_dlpack(array):
        devices.add(array.device)
        return jnp.asarray(np.asarray(array))

    monkeypatch.setattr(gpu, "device_of", lambda arrays: "cuda-sim:0")
    monkeypatch.setattr(jnp, "from_dlpack", from_dlpack)
    check(lambda f: f)
    assert devices == {"cuda-sim:0"}
    assert ut.jax.wrap(subjects.swirled_until_small)(X, K).max() <= 0.3


def test_the_lowering_for_cuda_has_no_callback():
    traced = jax.jit(jax.grad(ours)).trace(X, K, np.arange(6))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "program = " in text
    assert "callback" not in text
