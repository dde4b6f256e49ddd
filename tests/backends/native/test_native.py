"""The native runtime, driven by small kernels written in LLVM IR."""

import ctypes
import gc
import re
import struct
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.backends.native.harness import Failure, library, meet, run, words
from undertow.backends import native
from undertow.backends.llvm import jit
from undertow.backends.native.library import source
from undertow.errors import InternalError


def test_a_kernel_runs_or_declines():
    assert run("give", 0) is True
    assert run("give", -1) is False
    with pytest.raises(InternalError, match="status 99"):
        run("give", 99)


@pytest.mark.parametrize("args", [(), (b"",), ("text", 1), (b"", "two"), (b"", 1, 1)])
def test_a_malformed_call_is_a_type_error(args):
    with pytest.raises(TypeError):
        native.Entry(library()["give"], library(), Failure, print).call(*args)


def test_call_keeps_its_code_loaded_and_leaks_nothing():
    code = jit.compile_object("define i32 @f(ptr %c, ptr %a) { ret i32 0 }", jit.host())
    loaded = jit.link(code, ["f"], {})
    watch = weakref.ref(loaded)
    call = native.Entry(loaded["f"], loaded, Failure, print).call
    del loaded
    gc.collect()
    block = struct.pack("q", 12345)
    references = sys.getrefcount(block)
    assert all(call(block, 1) for _ in range(100))
    assert sys.getrefcount(block) == references
    del call
    assert watch() is None


@pytest.mark.parametrize("threads", [0, 1, 2, 3, 16])
@pytest.mark.parametrize("count", [-1, 0, 1, 2, 5, 1000])
def test_each_task_runs_once(count, threads):
    counters = words(1001)
    for _ in range(50):
        assert run("parallel", "tally", count, counters, threads=threads)
    assert counters.tolist() == [50 * (task < count) for task in range(1001)]


def test_each_thread_gets_the_same_share_every_time():
    threads = meet(4)
    assert threads[0] == threading.get_ident() % 2**32
    assert len(set(threads)) == 4
    assert meet(4) == threads


def test_no_more_threads_work_than_were_asked_for():
    meet(4)
    threads = words(5000)
    run("parallel", "meet", len(threads), threads, words(1), 2, threads=2)
    assert len(set(threads)) == 2


def test_tasks_are_stolen_from_a_thread_that_is_stuck():
    threads, last_stolen = words(100), threading.Event()

    def hold_first(site, values):
        if values == (0,):
            assert last_stolen.wait(60)
        if values == (1,):
            last_stolen.set()

    run("parallel", "announce", 100, threads, words(1), 2, threads=2, on_print=hold_first)
    assert threads.all() and threads[0] not in threads[1:]


def test_a_task_may_run_tasks():
    counters = words(7)
    run("parallel", "nest", 5, "tally", 7, counters, threads=3)
    assert counters.tolist() == [5] * 7


def test_concurrent_callers_share_the_pool_and_the_memory():
    def caller(length):
        sums = words(9)
        for _ in range(100):
            run("parallel", "tape", 9, sums, length, threads=3)
            assert sums.tolist() == [sum(range(task, task + length)) for task in range(9)]
            sums[:] = 0

    library()
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(caller, [10, 600, 3000, 5000]))


def test_no_task_starts_after_a_failure():
    counters = words(10)
    with pytest.raises(Failure) as caught:
        run("parallel", "trip", 10, counters, 3, 2, -5, 1 << 40)
    assert caught.value.args == (3, (-5, 1 << 40))
    assert counters.tolist() == [1] * 4 + [0] * 6


def test_one_of_many_failures_is_reported_with_at_most_40_values():
    counters = words(1000)
    with pytest.raises(Failure) as caught:
        run("parallel", "trip", 1000, counters, 0, 50, *range(50), threads=4)
    site, values = caught.value.args
    assert counters[site] == 1 and counters.sum() <= 4
    assert values == tuple(range(40))
    assert len(set(meet(4))) == 4


def test_every_thread_prints_through_python(capsys):
    run("parallel", "announce", 3, words(3), words(1), 3, threads=3, on_print=_write_line)
    assert sorted(capsys.readouterr().out.splitlines()) == ["3 (0,)", "3 (1,)", "3 (2,)"]


def _write_line(site, values):
    sys.stdout.write(f"{site} {values}\n")


def test_an_exception_while_a_worker_prints_reaches_the_caller():
    def refuse(site, values):
        if values != (0,):
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        run("parallel", "announce", 3, words(3), words(1), 3, threads=3, on_print=refuse)


def test_a_slot_grows_geometrically_and_keeps_its_contents():
    slot, content = words(2), np.random.default_rng(0).bytes(1 << 23)
    capacities, kept = set(), 0
    for size in [0, *np.geomspace(1, len(content), 100).astype(int).tolist()]:
        run("grow", slot, size, kept)
        data, capacity = slot.tolist()
        assert data and data % 64 == 0 and capacity >= size
        assert ctypes.string_at(data, kept) == content[:kept]
        ctypes.memset(data + capacity, 0, 64)
        ctypes.memmove(data, content, kept := size)
        capacities.add(capacity)
    assert len(capacities) <= 12
    run("release", slot)
    assert slot.tolist() == [0, 0]
    assert run("release", slot) and run("release", 0)


def test_a_released_block_is_used_again():
    slot = words(2)
    run("grow", slot, 100_000, 0)
    first = slot.tolist()
    run("release", slot)
    run("grow", slot, 99_000, 0)
    assert slot.tolist() == first
    run("release", slot)


@pytest.mark.parametrize("size", [-1, -(1 << 63), 1 << 50, (1 << 63) - 1])
def test_an_impossible_size_is_a_memory_error(size):
    slot = words(2)
    run("grow", slot, 8, 0)
    before = slot.tolist()
    with pytest.raises(MemoryError, match="could not allocate"):
        run("grow", slot, size, 8)
    assert slot.tolist() == before
    run("release", slot)


@pytest.mark.parametrize(
    "triple",
    ["aarch64-linux-gnu", "arm64-apple-darwin", "x86_64-apple-darwin", "x86_64-pc-windows-msvc"],
)
def test_the_runtime_compiles_for_other_machines(triple):
    machine = jit.Machine(triple, "generic" if "x86" not in triple else "x86-64", "")
    assert "ut_run_tasks:" in jit.assembly(source(machine), machine)


def test_only_their_own_parts_call_the_system_and_the_interpreter():
    for path in Path(native.__file__).parent.glob("*/*.ll"):
        text = path.read_text()
        outside = re.findall(r"^declare .*?@(\w+)|^@(\w+) = external", text, re.MULTILINE)
        for name in map("".join, outside):
            is_python = name.lstrip("_").startswith("Py")
            assert path.parent.name in (["cpython"] if is_python else ["posix", "windows"])
