"""Finding a kernel's source: in notebooks, in edited files, and where there is none."""

import os
import runpy
import subprocess
import sys
import time

import pytest

import undertow as ut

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
