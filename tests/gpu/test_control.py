"""What the host and the device settle between them: serial code, growth, prints and failures."""

import threading

import numpy as np
import pytest

import undertow as ut
from undertow.runtime import devices


@ut.kernel
def decay(x, steps, total):
    for i in ut.parallel(x.shape[0]):
        total[0] += x[i]  # a launch that is repeated must not count this twice
        k = 0
        while k < steps[i]:
            x[i] = x[i] * (1 - 1e-4 * x[i])
            k += 1


def test_tapes_grow_to_any_length(device):
    steps = np.array([3, 0, 40000, 700] * 40)
    start = np.linspace(0.5, 1.5, steps.size)

    def f(x):
        total = ut.zeros(1, device=x.device)
        decay(x, ut.asarray(steps, device=x.device), total)
        return ut.sum(x * x) + total[0]

    for _ in range(2):  # the second call starts from the room that the first one found
        actual = ut.grad(f)(ut.asarray(start, device=device))
        np.testing.assert_allclose(np.asarray(actual), ut.grad(f)(start), rtol=1e-10)


def test_scratch_of_any_size_in_each_iteration(device):
    @ut.kernel
    def triangles(sizes, out):
        for i in ut.parallel(sizes.shape[0]):
            out[i] += 1
            table = ut.zeros((sizes[i], 3), ut.i64)
            for j in range(1, sizes[i]):
                table[j, j % 3] = table[j - 1, (j - 1) % 3] + j
            out[i] += table[sizes[i] - 1, (sizes[i] - 1) % 3]

    sizes = np.array([1, 2, 900, 17, 5000])
    out = ut.zeros(5, ut.i64, device)
    triangles(ut.asarray(sizes, device=device), out)
    assert out.tolist() == (1 + sizes * (sizes - 1) // 2).tolist()


@ut.kernel
def relax(x):
    rounds, largest = 0, np.inf
    while largest > 1.0:
        largest = 0.0
        for i in ut.parallel(x.shape[0]):
            x[i] = ut.sqrt(x[i]) * 0.9
            largest = max(largest, x[i])
        while x[0] > 0.7:
            x[0] *= x[1] / (1 + x[1])
        rounds += 1
    return rounds


def test_the_host_loops_on_values_from_the_device(device):
    def f(x):
        return relax(x) * ut.sum(x * x)

    start = np.linspace(1e3, 1e9, 300)
    value, gradient = ut.value_and_grad(f)(ut.asarray(start, device=device))
    expected = ut.value_and_grad(f)(start)
    np.testing.assert_allclose(float(value), expected[0], rtol=1e-12)
    np.testing.assert_allclose(np.asarray(gradient), expected[1], rtol=1e-10)


def test_every_print_appears_once_and_in_its_turn(device, capsys):
    @ut.kernel
    def talk(x, n):
        print("first", n)
        for i in ut.parallel(x.shape[0]):
            x[i] += 1
            print(i, x[i], x[i] > 1)
        print("last", x[2])

    talk(ut.asarray(np.arange(500, dtype=np.float32), device=device), 7)
    first, *middle, last = capsys.readouterr().out.splitlines()
    assert (first, last) == ("first 7", "last 3.0")
    assert sorted(middle) == sorted(f"{i} {i + 1.0} {i > 0}" for i in range(500))


@ut.kernel
def gather_rows(table, index, out):
    for i in ut.parallel(index.shape[0]):
        total = 0.0
        for j in range(index.shape[1]):
            total += table[index[i, j]]
        out[i] = total


def bad_launch(device, shape):
    index = np.zeros(shape, np.int64)
    index[-1, -2] = 77
    out = ut.zeros(shape[0], device=device)
    gather_rows(ut.ones(9, device=device), ut.asarray(index, device=device), out)
    return out


# One thread to a row, then a warp, then a block: the others must not wait for the one that failed.
@pytest.mark.parametrize("shape", [(200, 2), (5000, 64), (2, 6000)])
def test_an_index_error_names_its_place_and_is_raised_once(device, shape):
    with pytest.raises(IndexError, match=r"(?s)77.*table.*total \+= table\[index\[i, j\]\]"):
        np.asarray(bad_launch(device, shape))
    out = ut.zeros(shape[0], device=device)
    gather_rows(ut.ones(9, device=device), ut.zeros(shape, ut.i64, device), out)
    assert out.tolist() == [shape[1]] * shape[0]


def test_a_launch_returns_before_its_error_and_synchronize_raises_it(device):
    bad_launch(device, (200, 2))
    with pytest.raises(IndexError):
        ut.synchronize()
    ut.synchronize()


def test_an_error_goes_to_the_thread_that_caused_it(device):
    bad_launch(device, (200, 2))
    found = []
    other = threading.Thread(target=lambda: found.append(ut.ones(2, device=device).tolist()))
    other.start()
    other.join()
    assert found == [[1, 1]]
    with pytest.raises(IndexError):
        ut.synchronize()


def test_nothing_runs_after_a_failure(device):
    @ut.kernel
    def two_steps(x, where, n):
        assert n > 0, f"n is {n}"
        k = where[where[0]]
        for i in ut.parallel(x.shape[0]):
            x[i] = k // (n - 1)

    x, where = ut.ones(9, ut.i64, device), ut.asarray([5, 0], device=device)
    with pytest.raises(IndexError):
        two_steps(x, where, 2)
        ut.synchronize()
    assert x.tolist() == [1] * 9
    with pytest.raises(AssertionError, match="n is -3"):
        two_steps(x, where, -3)
    with pytest.raises(ZeroDivisionError):
        two_steps(x, ut.zeros(1, ut.i64, device), 1)
        ut.synchronize()


def test_running_out_of_memory_leaves_the_device_usable(device):
    @ut.kernel
    def greedy(x, n):
        for i in ut.parallel(x.shape[0]):
            room = ut.zeros((n, n), x.dtype)
            room[i, int(x[i])] = 1.0
            x[i] = room[int(x[i]), i]

    x = ut.zeros(2, device=device)
    with pytest.raises(MemoryError, match=f"{device}:0 is out of memory"):
        ut.empty(1 << 40, device=device)
    for n in (1 << 20, 1 << 32):
        with pytest.raises(MemoryError, match="out of memory"):
            greedy(x, n)
    greedy(x, 3)
    assert x.tolist() == [1, 0]


def test_a_failure_does_not_spoil_the_guess_of_a_later_loop(device):
    @ut.kernel
    def count(x, index):
        for i in ut.parallel(len(x)):
            x[i] = index[index[i]]
        for i in ut.parallel(len(x)):
            x[i] = len(ones := ut.zeros(int(x[i]) + 1)) + ones[int(x[i])]

    x, opened = ut.zeros(3, device=device), devices.gpu(ut.empty(1, device=device).device)
    with opened:  # Scratch holds whatever the last kernel left there.
        opened.api.cuMemsetD8Async(opened.context.workspace, 0x3F, 4096, opened.context.stream)
    with pytest.raises(IndexError):
        count(x, ut.asarray(np.array([0, 1, 9]), device=device))
        ut.synchronize()
    count(x, ut.asarray(np.array([0, 1, 2]), device=device))
    assert x.tolist() == [1, 2, 3]


def test_an_unchecked_kernel_does_not_run_before_a_failure_is_known(device, monkeypatch):
    @ut.kernel
    def require_short(index):
        for i in ut.parallel(len(index)):
            assert index[i] < 2

    @ut.kernel(checked=False)
    def mark(x, index):
        for i in ut.parallel(len(index)):
            x[index[i]] = 1

    x, index = ut.zeros(9, device=device), ut.asarray(np.array([0, 5]), device=device)
    with monkeypatch.context() as patch:  # This hides the failure, as a busy GPU would.
        patch.setattr(devices.gpu(x.device), "_record", [0])
        require_short(index)
        mark(x[:2], index)
    with pytest.raises(AssertionError):
        ut.synchronize()
    assert not np.asarray(x).any()
