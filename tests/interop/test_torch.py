import gc
import sys
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import undertow as ut
import undertow.torch
from tests.interop import subjects
from undertow.runtime.memory.pool import pool

ours = ut.torch.wrap(subjects.swirled)


def theirs(x, k):
    return subjects.twin(torch, x, k)


def inputs(n=5, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(n, generator=generator).to(dtype).requires_grad_() for _ in range(2)]


def test_every_mode_and_order():
    assert torch.autograd.gradcheck(ours, inputs(), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(ours, inputs(), check_fwd_over_rev=True)


def test_backward_twice_changes_neither_inputs_nor_cotangent():
    (x, k), cotangent = inputs(), torch.arange(5.0, dtype=torch.float64)
    y, expected = ours(x, k), torch.autograd.grad(theirs(x, k), (x, k), cotangent)
    for _ in range(2):
        assert_close(torch.autograd.grad(y, (x, k), cotangent, retain_graph=True), expected)
    assert_close([x, k, cotangent], [*inputs(), torch.arange(5.0, dtype=torch.float64)])


def test_strided_and_expanded_tensors():
    x, k = inputs(10)
    found = [torch.autograd.grad(f(x[::2], k[0].expand(5)).sum(), (x, k)) for f in (ours, theirs)]
    assert_close(*found)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves(dtype):
    x, k = inputs(dtype=dtype)
    found = [torch.autograd.grad(f(x, k).sum(), (x, k)) for f in (ours, theirs)]
    assert_close(*found, rtol=0.05, atol=1e-3)


def test_several_outputs():
    f = ut.torch.wrap(lambda x, k: {"sum": ut.sum(x * k), "rest": (x > 0.5, x - k)})
    x, k = inputs()
    result = f(x, k)
    assert_close(result, {"sum": x @ k, "rest": (x > 0.5, x - k)})
    assert_close(torch.autograd.grad(result["sum"], x)[0], k)


def test_func_transforms():
    x, k = (t.detach() for t in inputs(6))
    for transform in (
        lambda f: torch.func.vmap(torch.func.grad(lambda *a: f(*a).sum()))(
            x.view(2, 3), k.view(2, 3)
        ),
        lambda f: torch.func.hessian(lambda x: f(x, k).sum())(x),
    ):
        assert_close(transform(ours), transform(theirs))


def test_compiled_whole():
    compiled = torch.compile(lambda x, k: ours(2 * x, k).sum(), backend="aot_eager", fullgraph=True)
    for n in (5, 9):
        x, k = inputs(n)
        expected = torch.autograd.grad(theirs(2 * x, k).sum(), (x, k))
        assert_close(torch.autograd.grad(compiled(x, k), (x, k)), expected)


def test_compiling_host_code_that_needs_a_value():
    def compiled(**options):
        f = ut.torch.wrap(subjects.swirled_until_small, **options)
        return torch.compile(f, backend="aot_eager", fullgraph=True)

    with pytest.raises(Exception, match="out="):
        compiled()(*inputs())
    assert compiled(out=lambda x, k: x)(*inputs()).abs().max() <= 0.3


def test_a_tensor_that_requires_grad_is_refused_outside_wrap():
    with pytest.raises(ut.DifferentiationError):
        subjects.swirl(*inputs())


def test_saved_state_goes_with_the_graph(request):
    x, k = inputs(1 << 18)
    gc.collect()
    gc.disable()  # it must go at once, and not at the next collection
    request.addfinalizer(gc.enable)
    before = pool.total - pool.idle
    y = ours(x, k)
    alive = weakref.ref(y)
    assert pool.total - pool.idle > before
    del y
    assert alive() is None
    assert pool.total - pool.idle == before


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_training_leaves_memory_flat():
    x, k = inputs(1000)
    assert subjects.leak(lambda: ours(x, k).sum().backward()) < 100


INDEX, INDPTR = torch.tensor([0, 0, 1, 3, 3]), torch.tensor([0, 2, 2, 5])
SCATTERS = "sum mul mean min max softmax log_softmax logsumexp std".split()
OPERATORS = {
    **{f"scatter_{name}": (INDEX,) for name in SCATTERS},
    **{f"segment_{name}_coo": (INDEX,) for name in ("sum", "mean", "min", "max")},
    **{f"segment_{name}_csr": (INDPTR,) for name in ("sum", "mean", "min", "max")},
    **dict.fromkeys(["softmax", "log_softmax", "relu", "angle"], ()),
    "gather_coo": (INDEX,),
    "gather_csr": (torch.tensor([0, 2, 2, 5, 6, 6]),),
    "dropout": (0.5, None, True, "upscale_in_train", 7),
}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "undertow":
            self.seen.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name):
    x, _ = inputs()
    with Calls() as calls:
        getattr(ut.ops, name)(x, *OPERATORS[name])
    ((operator, args),) = calls.seen
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_in_every_mode(name):
    def f(x):
        result = getattr(ut.ops, name)(x, *OPERATORS[name])
        return (result[0] if isinstance(result, tuple) else result).nan_to_num(0, 0, 0)

    x, _ = inputs()
    assert torch.autograd.gradcheck(f, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(f, x)


def test_a_memory_budget():
    def long_run(x, k):
        for _ in range(100):
            subjects.swirl(x, k)
        return x

    x, k = inputs(4096)
    frugal, plain = (ut.torch.wrap(long_run, memory=memory) for memory in (1 << 19, None))
    assert_close(*(torch.autograd.grad(f(x, k + 1).sum(), (x, k)) for f in (frugal, plain)))
    with pytest.raises(MemoryError, match="least"):
        ut.torch.wrap(long_run, memory=1000)(x, k)


@pytest.mark.parametrize("size", [4, 1 << 17])
def test_an_argument_that_the_function_keeps_does_not_change_with_the_tensor(size):
    history, x = [], torch.ones(size, requires_grad=True)
    f = ut.torch.wrap(lambda x: history.append(x[1:]) or ut.sum(x))
    for _ in range(3):
        f(x).backward()
        with torch.no_grad():
            x *= 2
    assert [float(kept[0]) for kept in history] == [1, 2, 4]
