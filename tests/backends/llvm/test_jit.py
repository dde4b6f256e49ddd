"""Compiling and linking LLVM's text."""

import ctypes
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from undertow.backends.llvm import jit
from undertow.backends.llvm.concurrent import on_threads
from undertow.errors import InternalError

UNARY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
CALLER = """
declare i64 @other(i64)
declare i64 @llabs(i64) nobuiltin
define i64 @f(i64 %x) {
  %y = call i64 @other(i64 %x)
  %z = call i64 @llabs(i64 %y)
  ret i64 %z
}
"""


def add_by_llvm(x, constant):
    text = f"define i64 @f(i64 %x) {{ %y = add i64 %x, {constant} ret i64 %y }}"
    library = jit.link(jit.compile_object(text, jit.host()), ["f"], {})
    return UNARY(library["f"])(x)


def test_symbols_come_from_imports_and_from_the_process():
    other = UNARY(lambda x: x - 10)
    imports = {"other": ctypes.cast(other, ctypes.c_void_p).value}
    library = jit.link(jit.compile_object(CALLER, jit.host()), ["f"], imports)
    assert UNARY(library["f"])(3) == 7


@pytest.mark.parametrize("text", ["nonsense", "define i64 @f() { %x = add i64 %x, 1 ret i64 %x }"])
def test_bad_text_is_an_internal_error(text):
    with pytest.raises(InternalError, match="LLVM rejected"):
        jit.optimise(text, jit.host())


def test_code_that_cannot_be_linked_is_an_internal_error():
    code = jit.compile_object(CALLER, jit.host())
    for bad in (code, code[:40]):
        with pytest.raises(InternalError, match="could not link"):
            jit.link(bad, ["f"], {})


@pytest.mark.parametrize(
    ("machine", "bits", "instruction"),
    [
        (jit.Machine("x86_64-unknown-linux-gnu", "x86-64", "+avx,+avx512f"), 512, "zmm"),
        (jit.Machine("x86_64-unknown-linux-gnu", "x86-64", "+avx,+avx2,-avx512f"), 256, "ymm"),
        (jit.Machine("aarch64-unknown-linux-gnu", "generic", "+neon"), 128, ".4s"),
        (jit.Machine("nvptx64-nvidia-cuda", "sm_80", "+ptx80"), 128, "mul.rn.f32"),
    ],
)
def test_assembly_for_other_machines(machine, bits, instruction):
    text = """define void @f(ptr %p) {
      %x = load <16 x float>, ptr %p
      %y = fmul <16 x float> %x, %x
      store <16 x float> %y, ptr %p
      ret void
    }"""
    assert machine.vector_bits == bits
    assert instruction in jit.assembly(text, machine)


def test_threads_compile_at_once():
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(add_by_llvm, range(16), range(16))) == list(range(0, 32, 2))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_compiles_though_forked_while_another_thread_did():
    stop = threading.Event()

    def keep_compiling():
        while not stop.is_set():
            add_by_llvm(1, 1)

    thread = threading.Thread(target=keep_compiling)
    thread.start()
    try:
        for _ in range(3):
            if (child := os.fork()) == 0:
                try:
                    os._exit(add_by_llvm(3, 4))
                finally:
                    os._exit(1)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    finally:
        stop.set()
        thread.join()


def test_modules_that_are_compiled_at_once():
    texts = [f"define i64 @f(i64 %x) {{ %y = mul i64 %x, {k} ret i64 %y }}" for k in range(20)]
    with on_threads(4) as start:
        bad = start("define i64 @f() { %x = add i64 %x, 1 ret i64 %x }", jit.host())
        codes = [wait() for wait in [start(text, jit.host()) for text in texts]]
        with pytest.raises(InternalError, match="LLVM rejected"):
            bad()
    assert codes == [jit.compile_object(text, jit.host()) for text in texts]


def test_no_finaliser_runs_on_a_thread_that_the_caller_waits_for():
    with on_threads(2) as start:
        assert not gc.isenabled()
        wait = start(CALLER, jit.host())
    assert gc.isenabled()
    assert wait() == jit.compile_object(CALLER, jit.host())


def test_no_thread_outlasts_an_interrupt():
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), on_threads(1) as start:
        for k in range(5):
            start(f"define i64 @f() {{ ret i64 {k} }}", jit.host())
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= before


def test_compiling_when_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with on_threads(2) as start:
        assert start(CALLER, jit.host())() == jit.compile_object(CALLER, jit.host())
