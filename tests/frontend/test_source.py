"""What gets compiled: source in notebooks, in edited files or nowhere, and equal constants."""

import importlib.util
import math
import os
import runpy
import subprocess
import sys
import time

import numpy as np
import pytest

import undertow as ut
from undertow.frontend.functions.signature import ConstantArg

MODULE = """
import undertow as ut

def make():
    @ut.kernel
    def answer():
        return {}
    return answer
"""
NOTEBOOK = r"""
from IPython.core.interactiveshell import InteractiveShell

run = InteractiveShell.instance().run_cell
run("%precision 3\nimport undertow as ut\n@ut.func\ndef f(x):\n    return 2 * x")
run("@ut.kernel\ndef k(x):\n    return f(x) + 1\nprint(k(1))")
run("@ut.func\ndef f(x):\n    return 5 * x\nprint(k(1))")
run("@ut.kernel\ndef bad(x):\n    return {x}\n")
run("try:\n    bad(1)\nexcept ut.CompileError as error:\n    print(error)")
"""


def save(path, text):
    path.write_text(text)
    os.utime(path, (time.time() + 1,) * 2)


def test_notebook_cells(tmp_path):
    environment = os.environ | {"UNDERTOW_BACKEND": "python", "IPYTHONDIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", NOTEBOOK], env=environment, text=True)
    assert output.startswith("3\n6\n")
    assert "line 3\n    return {x}" in output


def test_file_edited_after_the_kernel_was_defined(tmp_path):
    path = tmp_path / "module.py"
    save(path, MODULE.format(1))
    kernel = runpy.run_path(str(path))["make"]()
    save(path, MODULE.format(22))
    assert kernel() == 1


@pytest.mark.parametrize("edit", ["22", "1 +"])
def test_file_edited_before_the_kernel_was_defined(tmp_path, edit):
    path = tmp_path / "module.py"
    save(path, MODULE.format(1))
    make = runpy.run_path(str(path))["make"]
    save(path, MODULE.format(edit))
    with pytest.raises(ut.CompileError, match="has changed since Python loaded it"):
        make()()


def test_encoding_line_ends_and_tabs(tmp_path):
    path = tmp_path / "module.py"
    text = "# coding: latin-1" + MODULE.format("sum(é for é in (1, 2))").replace("    ", "\t")
    path.write_bytes(text.replace("\n", "\r\n").encode("latin-1"))
    assert runpy.run_path(str(path))["make"]()() == 3


def test_no_source():
    namespace = {}
    exec(MODULE.format(1), namespace)
    with pytest.raises(ut.CompileError, match="source of `answer` is not available"):
        namespace["make"]()()


def load(path):
    spec = importlib.util.spec_from_file_location("model", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


EDITS = {
    "generator": ("def f(a, b): return sum(a for _ in (1, 2))", "a for", "b for"),
    "nested def": ("def f(a, b):\n def g(): return a + 1\n return g()", "+ 1", "+ 2"),
    "parameters": ("def f(a, b): return a - b", "(a, b): return a - b", "(b, a): return b - a"),
    "local names": ("def f(a, b):\n c = a - b\n return c", "c", "a"),
    "sign of zero": ("import math\ndef f(a, b): return math.copysign(a, +0.0)", "+0", "-0"),
    "lambdas": (
        "f, g = lambda a, b: a, lambda a, b: b",
        ": a, lambda a, b: b",
        ": b, lambda a, b: a",
    ),
}


@pytest.mark.parametrize(("text", "old", "new"), EDITS.values(), ids=EDITS)
def test_an_edit_that_keeps_the_size_and_an_old_time_is_noticed(tmp_path, text, old, new):
    path = tmp_path / "model.py"
    path.write_text(text)
    module = load(path)
    path.write_text(text.replace(old, new))
    os.utime(path, (1e9, 1e9))
    with pytest.raises(ut.CompileError, match="has changed since Python loaded it"):
        ut.kernel(module.f)(5.0, 1.0)


def test_an_edit_elsewhere_in_the_file_does_no_harm(tmp_path):
    path = tmp_path / "model.py"
    path.write_text("def f(a): return sum(a for _ in (1, 2))\n")
    module = load(path)
    path.write_text(path.read_text() + "def g(): pass\n")
    assert ut.kernel(module.f)(2.0) == 4


EDITED_EARLY = """
import pathlib, time, model
time.sleep(0.05)
pathlib.Path("model.py").write_text("def f(): return 22")
time.sleep(0.2)
import undertow as ut
print(ut.kernel(model.f)())
"""


def test_an_edit_before_undertow_was_imported_is_noticed(tmp_path):
    (tmp_path / "model.py").write_text("def f(): return 1")
    done = subprocess.run([sys.executable, "-c", EDITED_EARLY], cwd=tmp_path, capture_output=True)
    assert b"has changed since Python loaded it" in done.stderr


def test_constants_that_compare_equal_are_compiled_apart():
    @ut.kernel
    def sign(x: ut.Const[float], nested: ut.Const[tuple] = ((1.0,),)):
        return math.copysign(1.0, x) * math.copysign(2.0, nested[0][0])

    for _ in range(5):  # later calls take faster routes
        assert [sign(0.0), sign(-0.0), sign(np.float32(-0.0)), sign(0)] == [2, -2, -2, 2]
        assert [sign(1.0, ((0.0,),)), sign(1.0, ((-0.0,),))] == [2, -2]


def test_a_captured_zero_keeps_its_sign():
    @ut.kernel
    def sign():
        return math.copysign(1.0, zero) * math.copysign(2.0, vector[0])

    for zero, other in [(0.0, 0.0), (-0.0, 0.0), (-0.0, -0.0), (0.0, -0.0)]:
        vector = ut.vec(other, 1.0)
        assert sign() == math.copysign(1, zero) * math.copysign(2, other)


def test_a_constant_nan_is_compiled_once():
    first, second = (ConstantArg(float("nan"), float) for _ in range(2))
    assert first == second and hash(first) == hash(second)
