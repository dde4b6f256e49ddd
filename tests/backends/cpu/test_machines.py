"""Code for processors other than the host's."""

import re

import numpy as np
import pytest

import undertow as ut
from undertow.backends import native
from undertow.backends.llvm import jit
from undertow.backends.native.library import source

APPLE = jit.Machine("arm64-apple-darwin", "apple-m1", "")


def mixed(x, points: ut.Array[ut.vec3], small, index, out):
    total = 0.0
    for i in ut.parallel(x.shape[0]):
        if x[i] > 0:
            points[i] *= x[i]
            small[i] += 1
            while x[i] > 0.2:
                x[i] *= 0.5
        elif x[i] < -0.5:
            out[index[i]] += ut.sin(x[i]) + ut.f16(x[i])
        total += x[i] + points[i][1]
    return total


def arguments(dtype):
    rng = np.random.default_rng(0)
    x, points = rng.normal(size=301).astype(dtype), rng.normal(size=(301, 3)).astype(dtype)
    x[40:90] = 1  # These vectors have every lane enabled.
    return x, points, np.zeros(301, np.int8), rng.integers(9, size=301), np.zeros(9, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_without_masked_loads_and_stores(monkeypatch, dtype):
    """SSE lacks them as NEON does, so x86 can run that code too."""
    if not jit.host().is_arm:
        sse = jit.host()._replace(cpu="x86-64-v2", features="+sse4.2")
        monkeypatch.setattr(jit, "host", lambda: sse)
    kernel, actual, expected = ut.kernel(mixed), arguments(dtype), arguments(dtype)
    with ut.config(backend="python"):
        total = kernel(*expected)
    assert "=r,0" in kernel.inspect(*actual, stage="llvm")
    np.testing.assert_allclose(kernel(*actual), total, rtol=1e-5)
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_apple_silicon_needs_only_the_runtime_and_the_c_library(monkeypatch):
    assert jit.compile_object(source(APPLE), APPLE, is_handwritten=True)[:4] == b"\xcf\xfa\xed\xfe"
    available = {*native.symbols(), "bzero", "memcpy", "memset"}
    monkeypatch.setattr(jit, "host", lambda: APPLE)
    kernel = ut.kernel(mixed)
    for grad in (False, True):
        text = kernel.inspect(*arguments(np.float32), stage="asm", grad=grad)
        assert re.search(r"fm(ul|la)\.4s", text)
        called, defined = (set(re.findall(x, text, re.M)) for x in (r"\bbl?\s+_(\w+)", r"^_(\w+):"))
        assert called - defined <= available
