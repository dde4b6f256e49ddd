"""`ut.jit` on a GPU: results on the simulator, and calls of the driver on its stand-in."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut
from undertow.transforms.tracing import graphs


@ut.kernel
def step(x, k):
    for i in ut.parallel(x.shape[0]):
        while x[i] > 1.0:
            x[i] *= 0.5
        x[i] = ut.sin(x[i]) * k


def simulate(x, k, steps=100):
    for _ in range(steps):
        step(x, k)
    return ut.sum(x * x)


@ut.kernel
def shrink(x, index):
    for i in ut.parallel(x.shape[0]):
        while x[index[i]] > 1.0:
            x[index[i]] = x[index[i]] * (0.99 + 0.001 * ut.sin(x[index[i]]))


@ut.kernel
def diffuse(u, out):
    for i in ut.parallel(range(1, u.shape[0] - 1)):
        out[i] = 0.5 * u[i] + 0.25 * (u[i - 1] + u[i + 1])


def smooth(u):
    other = ut.zeros_like(u)
    for _ in range(10):
        diffuse(u, other)
        diffuse(other, u)
    return u * 2


@pytest.fixture
def built(monkeypatch):
    """The graphs that a test builds."""
    built = []

    def build(*args, make=graphs.Graph):
        built.append(make(*args))
        return built[-1]

    monkeypatch.setattr(graphs, "Graph", build)
    return built


def test_the_readmes_gradient_waits_at_most_twice(driver):
    gradient = ut.jit(ut.value_and_grad(simulate, argnums=(0, 1)))
    for _ in range(3):
        x = ut.zeros(10**5, device=driver.name)
        driver.calls.clear()
        gradient(x, 0.9)
        assert driver.syncs() <= 2
        assert driver.calls.count("cuMemcpyHtoDAsync") <= 2
        assert (driver.calls.count("cuGraphLaunch"), driver.calls.count("cuLaunchKernel")) == (1, 0)


@pytest.mark.parametrize("size", [1000, 10**7])
def test_a_time_loop_is_one_launch(driver, libraries, size):
    jitted, u = ut.jit(smooth), ut.empty(size, ut.f32, driver.name)
    jitted(u)
    libraries.torch_stream = driver.create_stream()
    driver.calls.clear()
    driver.launches.clear()
    jitted(u)
    assert [name for name in driver.calls if "Launch" in name or "Graph" in name] == [
        "cuGraphLaunch"
    ]
    assert driver.calls.count("cuMemcpyDtoDAsync") == (3 if size == 1000 else 0)
    assert driver.syncs() == 0
    assert len(driver.launches) >= 20
    assert {launch.stream for launch in driver.launches} == {libraries.torch_stream}


@pytest.mark.parametrize("is_staged", [False, True])
def test_each_call_has_its_own_arguments_and_results(device, built, monkeypatch, is_staged):
    monkeypatch.setattr(graphs, "_STAGED_FOR_EACH_LAUNCH", is_staged << 20)
    rows = np.random.default_rng(0).normal(size=(3, 41))
    on_device, total = ut.asarray(rows, device=device), ut.zeros(50, device=device)

    @ut.jit
    def jitted(u, scale):
        result = smooth(u) * scale
        total[5:26] += result
        return result, ut.asarray(np.arange(3.0), device=device), ut.zeros(2, device=device)

    results = [jitted(on_device[k, ::2], k + 0.5) for k in range(3)]
    expected = [np.asarray(smooth(ut.asarray(rows[k, ::2]))) * (k + 0.5) for k in range(3)]
    assert len(built) == (1 if is_staged else 3)
    assert_allclose([np.asarray(result[0]) for result in results], expected)
    assert [x.tolist() for x in results[2][1:]] == [[0, 1, 2], [0, 0]]
    assert_allclose(np.asarray(on_device), rows)
    assert_allclose(np.asarray(total), np.pad(sum(expected), (5, 24)))


def test_a_tape_that_runs_out_repeats_the_graph(device, built, monkeypatch):
    monkeypatch.setattr(graphs, "_STAGED_FOR_EACH_LAUNCH", 0)

    def loss(x, k, index):
        shrink(x, index)
        return simulate(x, k, 2)

    def train(x, k, index):
        dx, dk = ut.grad(loss, argnums=(0, 1))(x, k, index)
        x += 1e-3 * dx
        return dk

    jitted, index = ut.jit(train), np.arange(70)[::-1].copy()
    for largest, least_built in [(5, 1), (1e6, 3)]:
        x = np.linspace(0.1, largest, 70)
        on_device = [ut.asarray(each, device=device) for each in (x, index)]
        assert_allclose(float(jitted(on_device[0], 0.9, on_device[1])), train(x, 0.9, index))
        assert_allclose(np.asarray(on_device[0]), x)
        assert len(built) >= least_built
    on_device[1][3] = 70
    with pytest.raises(IndexError, match="70"):
        jitted(on_device[0], 0.9, on_device[1])
    ut.synchronize()


def test_host_arrays_are_copied_once(built):
    x, gradient = np.linspace(0.1, 9, 50), ut.value_and_grad(simulate, argnums=(0, 1))
    with ut.config(backend="cuda-sim"):
        value, (dx, dk) = ut.jit(gradient)(x, 0.9, 3)
    expected, gradients = gradient(x, 0.9, 3)
    assert built
    assert_allclose([value, *dx, dk], [expected, *gradients[0], gradients[1]])


def test_a_kernel_that_needs_the_host_is_launched_as_usual(device, built, capsys):
    @ut.kernel
    def report(u):
        if u[1] > 0:
            for i in ut.parallel(u.shape[0]):
                u[i] = -u[i]
        print(u[1] < 0)

    @ut.jit
    def run(u):
        report(result := smooth(u))
        return result

    assert_allclose(np.asarray(run(ut.ones(9, device=device))), -np.asarray(smooth(ut.ones(9))))
    assert (capsys.readouterr().out, built) == ("True\n", [])


@pytest.mark.parametrize("size", [2, 500])
def test_arrays_move_between_devices(device, size):
    def loss(x, y):
        moved, scaled = x.to(device) * 2, x * 3
        return ut.sum((moved * y).to("cpu") * scaled)

    x, y = np.linspace(0, 1, size), ut.full(size, 0.5, device=device)
    assert_allclose(np.asarray(ut.jit(lambda x: x.to(device) * 2)(ut.asarray(x))), 2 * x)
    assert_allclose(np.asarray(ut.jit(ut.grad(loss))(x, y)), 6 * x)
