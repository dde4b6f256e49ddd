"""Kernels at the edge of what a backend can compile or count."""

import runpy

import numpy as np
import pytest

import undertow as ut

BACKENDS = ["cpu", "cuda-sim", "python"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("step", ["k * 3 % n", "min(k + 1, n - 1)"])
def test_a_long_chain_of_integers_works_or_says_why_not(backend, step, tmp_path):
    lines = ["k = i", *[f"k = {step}"] * 1100, "y[i] = x[k]"]
    header = "import undertow as ut\ndef chain(x, y, n):\n    for i in ut.parallel(n):\n"
    source = tmp_path / "chain.py"
    source.write_text(header + "".join(f"        {line}\n" for line in lines))
    chain = runpy.run_path(str(source))["chain"]
    x, y, expected = np.arange(8.0), np.zeros(8), np.zeros(8)
    chain(x, expected, 8)
    try:
        with ut.config(backend=backend):
            ut.kernel(chain)(x, y, 8)
    except ut.CompileError as error:
        assert "too long a chain" in str(error)
    else:
        assert y.tolist() == expected.tolist()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("extent", [2**32, 3 * 2**30, 2**40 + 1])
def test_a_grid_with_more_iterations_than_an_integer_holds(backend, extent):
    @ut.kernel
    def fill(x, n):
        for i, j in ut.parallel(n, n):
            x[i, j] = 1.0

    with ut.config(backend=backend), pytest.raises(IndexError):
        fill(np.zeros((4, 4)), extent)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_functions_outside_loops_share_their_code(dtype, tmp_path):
    def chain(count):
        step = "    v = ut.sin(v) * x[1] + ut.atan2(ut.exp(-v), x[1])\n"
        source = tmp_path / f"chain{count}.py"
        header = "import undertow as ut\ndef chain(x):\n    v = x[0]\n"
        source.write_text(f"{header}{step * count}    return v\n")
        return ut.kernel(runpy.run_path(str(source))["chain"])

    x, kernel = np.array([1e7, 0.9], dtype), chain(40)
    with ut.config(backend="cpu"):
        value, gradient = ut.value_and_grad(kernel)(x)
        assert len(kernel.inspect(x, stage="llvm")) < 2 * len(chain(10).inspect(x, stage="llvm"))
    with ut.config(backend="python"):
        expected = ut.value_and_grad(kernel)(x)
    np.testing.assert_allclose(value, expected[0], rtol=1e-5)
    np.testing.assert_allclose(gradient, expected[1], rtol=1e-4, atol=1e-12)
