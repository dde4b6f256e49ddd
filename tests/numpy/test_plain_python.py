"""Undecorated helpers, Numba's functions, `import` and `raise`."""

import math
import statistics
import subprocess
import sys
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut

BACKENDS = ["cpu", "python", "cuda-sim"]


def cube(x: float, scale=1):
    return scale * x**3


def test_helpers_and_closures_need_no_decorator():
    def shifted(by):
        return lambda x: cube(x + by, scale=2)

    inner = shifted(0.5)
    f = ut.kernel(lambda x: inner(x) + cube(2))
    assert ut.value_and_grad(f)(1.5) == (24, 24)


def test_rebinding_a_helper_recompiles():
    step = cube
    f = ut.kernel(lambda x: step(x))
    assert f(2.0) == 8
    step = math.sqrt
    assert f(4.0) == 2


def test_a_library_function_is_refused_by_the_name_written():
    with pytest.raises(ut.CompileError, match=r"`statistics\.median` is not part"):
        ut.kernel(lambda x: statistics.median((x, x)))(1.0)


class Dispatcher:
    """This has what undertow uses of the object that `numba.njit` returns."""

    __module__ = "numba.core.registry"

    def __init__(self, function):
        self.py_func = function


numba = types.SimpleNamespace(prange=type("prange", (), {"__module__": "numba.misc.special"}))


def test_numba_functions_are_unwrapped_and_prange_is_parallel():
    term = Dispatcher(cube)

    @ut.kernel
    @Dispatcher
    def total(x):
        s = 0.0
        for i in numba.prange(1, len(x), 2):
            s += term(x[i])
        return s

    x = np.arange(9.0)
    assert "parallel" in total.inspect(x)
    assert_allclose(ut.grad(total)(x), 3 * x**2 * (x % 2))


def test_imports_in_a_kernel():
    @ut.kernel
    def f(x):
        import math as m
        from math import pi, sin

        import numpy.linalg

        return m.cos(x) + sin(pi * x) + numpy.linalg.norm(ut.vec(x, 0))

    assert_allclose(f(0.5), math.cos(0.5) + 1.5)

    @ut.kernel
    def missing():
        from math import nothing  # noqa: F401

    with pytest.raises(ImportError, match="`nothing` from `math`"):
        missing()


class Diverged(ArithmeticError):
    pass


def root(a, steps):
    if a < 0:
        shown = -a
        raise ValueError(f"minus {shown:.1f} has no root")
    elif a < 100:
        x = a
    else:
        raise OverflowError
    for _ in range(steps):
        x = (x + a / x) / 2
        if abs(x * x - a) < 1e-13:
            return x
    raise Diverged(f"{steps} steps were too few")


@pytest.mark.parametrize("backend", BACKENDS)
def test_raise_keeps_its_class_and_message(backend):
    f = ut.kernel(root)
    with ut.config(backend=backend):
        assert_allclose(ut.value_and_grad(f)(4.0, 50), (2, 0.25))
        with pytest.raises(ValueError, match=r"minus 2\.0 has no root"):
            f(-2.0, 50)
        with pytest.raises(OverflowError):
            f(200.0, 50)
        with pytest.raises(Diverged, match="2 steps were too few"):
            f(4.0, 2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_raise_in_loops(backend):
    @ut.kernel
    def f(x, limit):
        s = 0.0
        for i in ut.parallel(len(x)):
            if x[i] < 0:
                raise KeyError(f"item {i}")
            s += x[i]
        for _ in range(limit):
            s += 1
            raise RuntimeError("reached")
        return s

    with ut.config(backend=backend):
        assert f(np.arange(5.0), 0) == 10
        with pytest.raises(KeyError, match="item 1"):
            f(np.array([1.0, -1, 1]), 0)
        with pytest.raises(RuntimeError, match="reached"):
            f(np.ones(3), 2)


def test_messages_in_older_styles():
    @ut.kernel
    def f(x):
        if x > 5:
            raise ValueError("{} is over {limit:.1f}".format(x, limit=5))  # noqa: UP032
        raise ValueError("%.2f is near %d, %s" % (x, x, "sadly"))  # noqa: UP031

    with pytest.raises(ValueError, match=r"6\.5 is over 5\.0"):
        f(6.5)
    with pytest.raises(ValueError, match=r"1\.50 is near 1, sadly"):
        f(1.5)


def test_the_result_of_a_helper_that_always_raises():
    def transposed(a):
        if a.ndim != 2:
            raise ValueError("not a matrix")
        return a.T

    with pytest.raises(
        ut.CompileError, match="`transposed` does not exist, since it always raises"
    ):
        ut.kernel(lambda a: transposed(a) + 1)(np.ones(3))


def test_kernels_and_helpers_in_timed_cells():
    pytest.importorskip("IPython")
    cells = [
        "import undertow as ut; ut.config(backend='python')",
        "%%time\ndef double(x):\n    return 2 * x\n",
        "%%time\n@ut.kernel\ndef f(x):\n    return double(x) + 1\n",
        "print('result', f(3))",
    ]
    script = (
        "from IPython import InteractiveShell\n"
        "from traitlets.config import Config\n"
        "shell = InteractiveShell.instance(config=Config(HistoryManager={'enabled': False}))\n"
        f"for cell in {cells!r}: shell.run_cell(cell, store_history=True)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "result 7" in output, output
