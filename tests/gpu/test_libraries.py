"""Exchange with PyTorch, CuPy and JAX on a real GPU."""

import os

import numpy as np
import pytest

import undertow as ut

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
COUNT = 1 << 22


@ut.kernel
def slowly_add(x, rounds):
    for i in ut.parallel(x.shape[0]):
        for _ in range(rounds):
            x[i] = ut.sqrt(x[i] * x[i]) + 1


@ut.kernel
def pick(x, index, out):
    for i in ut.parallel(out.shape[0]):
        out[i] = x[index[i]]


def energy(x):
    return ut.sum(x * x)


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


@pytest.fixture
def jax(gpu):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    return jax


def test_tensors_are_used_in_place(torch):
    x = torch.zeros(6, 5, device="cuda")
    slowly_add(x[:, 1], 2)
    assert x.sum(0).tolist() == [0, 12, 0, 0, 0]
    assert x._version > 0
    gradient = ut.grad(energy)(x)
    assert gradient.is_cuda
    assert torch.equal(gradient, 2 * x)
    ours = ut.ones(3, ut.bf16, torch.device("cuda"))
    torch.from_dlpack(ours).mul_(3)
    assert ours.tolist() == [3, 3, 3]


def test_launches_go_on_the_current_stream_and_do_not_wait(torch):
    x, stream = torch.zeros(COUNT, device="cuda"), torch.cuda.Stream()
    slowly_add(x, 5000)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        x.zero_()
        slowly_add(x, 5000)
        assert not stream.query()
        assert x.min().item() == 5000


def test_work_follows_the_caller_from_stream_to_stream(torch):
    x = ut.zeros(COUNT, ut.f32, "cuda")
    for _ in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            slowly_add(x, 1000)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(x).min().item() == 4000


def test_an_error_is_raised_before_pytorch_can_read_the_result(torch):
    x, index = torch.zeros(4, device="cuda"), torch.tensor([0, 9], device="cuda")
    with pytest.raises(IndexError):
        pick(x, index, torch.zeros(2, device="cuda"))


def test_autograd_and_operators(torch):
    x = torch.randn(50, 33, device="cuda", dtype=torch.float64, requires_grad=True)
    weights = torch.randn_like(x)
    ours = ut.torch.wrap(energy)(ut.ops.softmax(x) * weights)
    theirs = (torch.softmax(x, -1) * weights).square().sum()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, x)[0] for loss in (ours, theirs)))


def test_cupy(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(COUNT, np.float32)
        slowly_add(x[::2], 1000)
        assert (x[-2:].tolist(), float(x.max())) == ([1000, 0], 1000)
        gradient = ut.grad(energy)(x)
        assert isinstance(gradient, cupy.ndarray)
        assert bool((gradient == 2 * x).all())


def test_jax(jax):
    x = jax.numpy.arange(COUNT, dtype=np.float32) % 7
    gradient = ut.grad(energy)(x)
    assert isinstance(gradient, jax.Array)
    assert bool((gradient == 2 * x).all())
    with pytest.raises(ValueError, match="read-only"):
        slowly_add(x, 1)
    ours = ut.zeros(COUNT, ut.f32, "cuda")
    slowly_add(ours, 5000)
    assert float(jax.numpy.from_dlpack(ours).min()) == 5000


def test_wrapped_functions_in_jax(jax):
    import undertow.jax

    x, wrapped = jax.numpy.arange(COUNT, dtype=np.float32) % 7, undertow.jax.wrap(energy)
    for gradient in (jax.grad(wrapped), jax.jit(jax.grad(wrapped))):
        assert bool((gradient(x + 1) == 2 * x + 2).all())


def test_pytorchs_cuda_graphs_leave_wrapped_functions_out(torch):
    wrapped = ut.torch.wrap(energy)
    compiled = torch.compile(lambda x: wrapped(x + 1) * 2, mode="reduce-overhead")
    for k in range(4):
        assert compiled(torch.full((9,), float(k), device="cuda")).item() == 18 * (k + 1) ** 2
