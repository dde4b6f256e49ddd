"""What reaches the driver: streams, memory, modules and grids, as a stand-in sees them."""

import numpy as np
import pytest

import undertow as ut
from tests.gpu.stand_in import Illegal
from undertow.backends.cuda import allocator
from undertow.runtime.memory import dlpack, foreign


@ut.kernel
def fill(x):
    for i in ut.parallel(x.shape[0]):
        x[i] = 1.0


def filled(driver, size=1000):
    fill(x := ut.empty(size, ut.f32, driver.name))
    return x


def address(x):
    return x._span.view.address


def test_the_stand_in_rejects_what_is_illegal(driver):
    api, x, other = driver.device.api, filled(driver), driver.create_stream()
    with pytest.raises(Illegal, match="races"):
        driver.use(address(x), other)
    assert api.cuStreamSynchronize(0)
    with driver.device:
        assert api.cuMemsetD8Async(address(x), 0, 1 << 20, 0)
        assert api.cuMemFreeAsync(address(x) + 4, 0)
        assert api.cuLaunchKernel(1, 0, 1, 1, 128, 1, 1, 0, 0, None, None)
        driver.destroy_stream(other)
        assert api.cuEventRecord(driver.event, other)
    assert len(driver.faults) == 5
    driver.faults.clear()


@pytest.mark.parametrize(("architecture", "target"), [(75, 75), (86, 80), (90, 90), (120, 90)])
def test_each_device_gets_ptx_that_it_can_load(open_stand_in, assembler, architecture, target):
    @ut.kernel
    def spread(x, index, out):
        total = 0.0
        for i in ut.parallel(x.shape[0]):
            out[index[i]] += ut.bf16(max(x[i], ut.rsqrt(x[i])))
            total += x[i]
        return total

    driver = open_stand_in(architecture)
    spread(*(ut.zeros(999, dtype, driver.name) for dtype in (ut.f32, ut.i32, ut.bf16)))
    assert driver.launches
    for ptx in driver.modules:
        assert f".target sm_{target}" in ptx
        assembler.assemble(ptx, target)


def test_a_gradient_does_not_wait(driver):
    x = filled(driver)
    ut.grad(lambda x: ut.sum(ut.sin(x) * x))(x)
    assert len(driver.launches) > 1
    assert driver.syncs() == 0


def test_work_follows_the_caller_from_stream_to_stream(driver, libraries):
    x = filled(driver)
    for _ in range(3):
        libraries.torch_stream = driver.create_stream()
        fill(x)
        assert driver.launches[-1].stream == libraries.torch_stream
    assert driver.syncs() == 0


@pytest.mark.parametrize("is_default", [False, True])
@pytest.mark.parametrize("most_idle", [0, 1 << 30])
def test_lent_memory_is_reused_only_after_its_reader(
    driver, libraries, monkeypatch, is_default, most_idle
):
    monkeypatch.setattr(allocator, "_MOST_IDLE", most_idle)
    reader = libraries.torch_stream = 0 if is_default else driver.create_stream()
    x = filled(driver)
    capsule, block = x.__dlpack__(stream=reader or 1), address(x)
    libraries.torch_stream = driver.create_stream()
    kept = filled(driver)
    driver.use(block, reader)
    del x, capsule
    assert address(filled(driver)) == block or not most_idle
    assert address(kept) != block
    assert driver.syncs() == 0


@pytest.mark.parametrize("is_specified", [False, True])
def test_memory_lent_to_unknown_streams_shares_one_wait(driver, monkeypatch, is_specified):
    monkeypatch.setattr(allocator, "_MOST_SET_ASIDE", 10 * 4096)
    blocks = []
    for _ in range(24):
        x, reader = filled(driver, 1024), driver.create_stream()
        capsule = x.__dlpack__(stream=reader if is_specified else -1)
        if not is_specified:
            with driver.device:
                driver.device.order(first=0, then=reader)
        driver.use(address(x), reader)
        driver.destroy_stream(reader)
        blocks.append(address(x))
        del x, capsule
    assert len(set(blocks)) == 11
    assert driver.syncs() == 2


def test_pytorch_stays_in_order_while_cupy_has_its_own_stream(driver, libraries):
    x = filled(driver)
    libraries.cupy_stream = driver.create_stream()
    for _ in range(2):
        driver.use(address(x), 0)
        fill(x)
        assert driver.launches[-1].stream == libraries.cupy_stream
    driver.use(address(x), 0)
    assert driver.syncs() == 0


def test_another_librarys_capture_is_refused(driver, libraries):
    x, libraries.torch_stream = filled(driver), driver.create_stream()
    driver.capturing.add(libraries.torch_stream)
    with pytest.raises(RuntimeError, match="captures a CUDA graph"):
        fill(x)
    driver.capturing.clear()
    fill(x)


def test_a_graph_layer_in_pytorch_does_not_wait(driver, monkeypatch):
    """Tensors on PyTorch's "meta" device, which has no memory, stand for those on a GPU."""
    import torch

    def device_span(x, name):
        span = ut.empty(tuple(x.shape), str(x.dtype).removeprefix("torch."), driver.name)._span
        span.storage.is_foreign, span.source = True, x
        return span

    def from_device(array):
        array.__dlpack__(stream=1)
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="meta")

    monkeypatch.setattr(foreign.KINDS["torch", "Tensor"], "device_span", device_span)
    monkeypatch.setattr(foreign.KINDS["torch", "Tensor"], "from_device", from_device)
    monkeypatch.setattr("undertow.interop.torch.autograd.needs_graph_operator", lambda _: False)
    x = torch.empty(500, 16, device="meta", requires_grad=True)
    sources, targets = torch.empty(2, 4000, dtype=torch.int64, device="meta")
    messages, buckets = x[sources], {"index": targets, "dim": 0, "dim_size": 500}
    scores = ut.ops.scatter_softmax(messages.sum(1), **buckets)
    mean = ut.ops.scatter_mean(messages * scores[:, None], **buckets)
    greatest, _ = ut.ops.scatter_max(messages, **buckets)
    out = ut.ops.dropout(ut.ops.relu(mean + greatest))
    forward = len(driver.launches)
    out.sum().backward()
    assert len(driver.launches) > forward > 5
    assert driver.syncs() == driver.calls.count("cuMemcpyDtoHAsync") == 0


def test_an_immutable_array_is_given_back_after_the_next_wait(driver):
    x = filled(driver)
    storage = x._span.storage
    dlpack.take(x, driver.name, "x", is_immutable=True)
    assert (storage.exports, driver.syncs()) == (1, 0)
    driver.device.synchronize()
    assert storage.exports == 0


def test_a_module_that_does_not_compile_shows_the_log(driver):
    driver.compile_error = "ptxas application ptx input, line 7; fatal"
    with pytest.raises(RuntimeError, match=r"(?s)cuModuleLoadDataEx.*218.*line 7; fatal"):
        filled(driver)
    driver.compile_error = None
    filled(driver)


@pytest.mark.parametrize("is_lent", [False, True])
def test_scratch_takes_the_place_of_unused_blocks(driver, is_lent):
    @ut.kernel
    def reverse(x, n):
        scratch = ut.empty(n, ut.f32)
        for i in ut.parallel(n):
            scratch[i] = x[0]
        x[0] = scratch[n - 1]

    x, size = filled(driver), 12 << 20
    driver.capacity = driver.used() + 6 * size
    unused = ut.empty(size, ut.f32, driver.name)
    if is_lent:
        unused.__dlpack__(stream=driver.create_stream())
    del unused
    reverse(x, size)
    with pytest.raises(MemoryError, match=f"{8 * size:,} bytes"):
        reverse(x, 2 * size)


@pytest.mark.parametrize(
    ("shape", "function", "passes"),
    [
        ((10_000_000,), lambda x: ut.ops.softmax(x, axis=None), 3),
        ((2, 5_000_000), ut.ops.softmax, 3),
        ((312_500, 32), lambda x: ut.ops.softmax(x, axis=0), 3),
        ((312_500, 32), lambda x: ut.sum(x, axis=0), 1),
        ((10_000, 1000), lambda x: ut.amax(x, axis=0), 1),
        ((5, 2_000_000), lambda x: ut.sum(x, axis=1), 1),
        ((3000, 3000, 2), lambda x: ut.sum(x, axis=(0, 1)), 1),
        ((100, 100, 1000), lambda x: ut.sum(x, axis=(0, 2)), 1),
        ((300, 33_333), lambda x: ut.sum(x, axis=1), 1),
        ((1000, 10_000), lambda x: ut.sum(x, axis=0), 1),
        ((4, 625_000, 4), lambda x: ut.mean(x, axis=1), 1),
    ],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_long_reductions_fill_the_device(driver, shape, function, passes, deterministic):
    """Each of the `passes` over the array must be a launch with a block for each multiprocessor."""
    with ut.config(deterministic=deterministic):
        result, pullback = ut.vjp(function, ut.empty(shape, ut.f32, driver.name))
        forward = len(driver.launches)
        pullback(ut.empty_like(result))
    is_wide = [launch.blocks >= driver.multiprocessors for launch in driver.launches]
    assert sum(is_wide[:forward]) >= passes
    assert any(is_wide[forward:])


def test_numpys_argmax_and_scatter_fill_the_device(driver):
    @ut.kernel
    def scatter(out, index, x):
        np.add.at(out, index, x)

    x, index = (ut.empty(10**7, dtype, driver.name) for dtype in (ut.f32, ut.i32))
    scatter(x[:1000].copy(), index, x)
    assert driver.launches[-1].blocks >= driver.multiprocessors
    driver.launches.clear()
    ut.kernel(lambda x: np.argmax(x))(x)
    assert sum(launch.blocks >= driver.multiprocessors for launch in driver.launches) == 2


@pytest.mark.parametrize(
    ("operator", "shape", "buckets"),
    [
        (ut.ops.scatter_sum, (10_000_000,), 1000),
        (ut.ops.scatter_sum, (10_000_000,), 10),
        (ut.ops.scatter_mean, (312_500, 32), 100),
        (ut.ops.scatter_mul, (10_000_000,), 1000),
    ],
)
def test_deterministic_scatters_fill_the_device(driver, operator, shape, buckets):
    src, index = ut.empty(shape, ut.f32, driver.name), ut.empty(shape[0], ut.i32, driver.name)
    with ut.config(deterministic=True):
        operator(src, index, dim=0, dim_size=buckets)
    names = ("ut_scatter_add_rows", "ut_constant_product", "ut_scatter_mul_rows")
    grids = [launch.blocks for launch in driver.launches if launch.name.startswith(names)]
    assert max(grids) >= driver.multiprocessors


def test_threads_do_not_divide_to_find_their_indices():
    @ut.kernel
    def number(x):
        for i, j, k in ut.parallel(*x.shape):
            x[i, j, k] = i + j * k

    ptx = number.inspect(np.zeros((30, 50, 70), np.int32), stage="ptx")
    assert "div." not in ptx
    assert "rem." not in ptx
