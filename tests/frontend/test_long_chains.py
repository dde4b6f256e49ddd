"""Generated code, whose chains are too long to be traced or compiled by recursion."""

import runpy

import pytest

import undertow as ut

N = 200
BODIES = {
    "elif": ["if v < 0: v = 1.0"] + [f"elif v < {k / N}: v = v * v + {k}" for k in range(N)],
    "elif_with_constants": ["if v < 0: w = v"]
    + [f"elif v < {k / N} and {k % 3}: w = v * {k}" for k in range(N)]
    + ["elif True: w = -v", "else: w = missing", "v = w"],
    "returns": [f"if v < {k / N}: return v * {k}" for k in range(N)],
    "continues": ["for _ in range(int(v) + 2):"]
    + [f"    if v < {k / N}: v *= 1.01; continue" for k in range(N)],
    "conditional": ["v = " + "".join(f"v * {k} if v < {k / N} else " for k in range(N)) + "v"],
    "or": ["if " + " or ".join(f"v == {k / 64}" for k in range(N)) + ": v *= 2"],
    "sum": ["v = " + " + ".join(f"{k} * v" for k in range(2 * N))],
    "horner": ["v = " + "1 + 0.5 * v * (" * 190 + "1" + ")" * 190],
    "index": ["k = int(abs(v))"]
    + ["k = min(k + int(v * v), 3)"] * 2 * N
    + ["v *= (1.0, 2.0, 3.0, 4.0)[k]"],
    "tuple": ["v *= (" + "(1.0, 2.0), (3.0, 4.0), " * N + ")[int(v * 99)][0]"],
}


@pytest.mark.parametrize("name", BODIES)
def test_value_and_slope(name, tmp_path):
    path = tmp_path / "generated.py"
    path.write_text("\n    ".join(["def f(v):", *BODIES[name], "return v\n"]))
    f = runpy.run_path(str(path))["f"]
    kernel = ut.kernel(f)
    with ut.config(backend="cpu"):
        for v in (-1.01, 0.2017, 0.9512, 1.513):
            value, slope = ut.value_and_grad(kernel)(v)
            assert value == pytest.approx(f(v))
            assert slope == pytest.approx((f(v + 1e-7) - f(v - 1e-7)) / 2e-7, rel=1e-5)
