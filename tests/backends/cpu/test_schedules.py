"""What the CPU backend makes of regular loop nests. `tests/fuzz` checks many more of them."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut
from undertow.backends.llvm import jit

RNG = np.random.default_rng(0)


@ut.kernel
def stencil(u, c, out):
    n, m = u.shape
    for i, j in ut.parallel(range(1, n - 1), range(1, m - 1)):
        out[i, j] = c[i, j] * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) - u[i, j]


@ut.kernel
def pairs(p, mass, out):
    for i in ut.parallel(p.shape[0]):
        for j in range(p.shape[0]):
            out[i] += mass[j] * ut.rsqrt(0.1 + (p[i] - p[j]) ** 2)


@ut.kernel
def bodies(p: ut.Array[ut.vec3], mass, out: ut.Array[ut.vec3]):
    for i in ut.parallel(p.shape[0]):
        pull = ut.vec(0.0, 0.0, 0.0)
        for j in range(p.shape[0]):
            r = ut.rsqrt(0.1 + ut.dot(p[j] - p[i], p[j] - p[i]))
            pull += (p[j] - p[i]) * (mass[j] * r * r * r)
        out[i] = pull


@ut.kernel
def springs(x: ut.Array[ut.vec3], edges, force: ut.Array[ut.vec3]):
    for e in ut.parallel(edges.shape[0]):
        d = x[edges[e, 1]] - x[edges[e, 0]]
        force[edges[e, 0]] += d * ut.norm(d)
        force[edges[e, 1]] -= d * ut.norm(d)


@ut.kernel
def scatter(src, index, out):
    for e, f in ut.parallel(*src.shape):
        out[index[e], f] += src[e, f] * src[e, f]


def stencil_in_torch(u, c, out):
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    out[1:-1, 1:-1] = c[1:-1, 1:-1] * around - u[1:-1, 1:-1]


def pairs_in_torch(p, mass, out):
    out += (mass * (0.1 + (p[:, None] - p) ** 2).rsqrt()).sum(1)


def bodies_in_torch(p, mass, out):
    d = p - p[:, None]
    out += (d * (mass * (0.1 + d.square().sum(2)) ** -1.5)[..., None]).sum(1)


def springs_in_torch(x, edges, force):
    d = x[edges[:, 1]] - x[edges[:, 0]]
    pull = d * d.norm(dim=1, keepdim=True)
    force.index_add_(0, edges[:, 0], pull).index_add_(0, edges[:, 1], -pull)


def scatter_in_torch(src, index, out):
    out.index_add_(0, index, src * src)


# Each has its twin, its two inputs, and the shape of its output. All are large enough for threads.
CASES = {
    stencil: (stencil_in_torch, *RNG.random((2, 333, 401)), (333, 401)),
    pairs: (pairs_in_torch, *RNG.random((2, 1003)), 1003),
    bodies: (bodies_in_torch, RNG.random((403, 3)), RNG.random(403), (403, 3)),
    springs: (springs_in_torch, RNG.random((999, 3)), RNG.integers(0, 999, (10**5, 2)), (999, 3)),
    scatter: (scatter_in_torch, RNG.random((30011, 19)), RNG.integers(0, 500, 30011), (500, 19)),
}
each_kernel = pytest.mark.parametrize("kernel", CASES, ids=lambda kernel: kernel.__name__)


def value_and_gradient(kernel, dtype):
    _, a, b, shape = CASES[kernel]

    def loss(a):
        out = ut.zeros(shape, dtype)
        kernel(a, b.astype(dtype) if b.dtype.kind == "f" else b, out)
        return ut.sum(out * out)

    return ut.value_and_grad(loss)(a.astype(dtype))


@each_kernel
@pytest.mark.parametrize(
    "options", [{"_lanes": 8}, {"threads": 3}, {"deterministic": True}], ids=str
)
def test_against_pytorch(kernel, options):
    import torch

    twin, a, b, shape = CASES[kernel]
    leaf, out = torch.tensor(a, requires_grad=True), torch.tensor(np.zeros(shape))
    twin(leaf, torch.tensor(b), out)
    (expected := out.square().sum()).backward()
    with ut.config(**options):
        value, gradient = value_and_gradient(kernel, np.float32)
    assert_allclose(value, expected.item(), rtol=1e-5)
    assert_allclose(gradient, leaf.grad, atol=1e-4 * leaf.grad.abs().max().item())


@each_kernel
def test_deterministic_gives_the_same_bits_on_any_number_of_threads(kernel):
    found = set()
    for threads in (1, 2, 2, 5):
        with ut.config(deterministic=True, threads=threads):
            found.add(b"".join(x.tobytes() for x in value_and_gradient(kernel, np.float32)))
    assert len(found) == 1


def inspect(kernel, **options):
    _, a, b, shape = CASES[kernel]
    return kernel.inspect(a, b, np.zeros(shape), **options)


@pytest.mark.parametrize("kernel", [stencil, pairs], ids=["stencil", "pairs"])
def test_a_regular_adjoint_has_vectors_and_no_atomics(kernel):
    with ut.config(threads=4):
        text = inspect(kernel, stage="llvm", grad=True)
    assert re.search(r"<\d+ x double>", text)
    assert not re.search("atomicrmw|cmpxchg", text)


@each_kernel
@pytest.mark.parametrize("grad", [False, True])
def test_it_compiles_to_neon(kernel, grad, monkeypatch):
    monkeypatch.setattr(jit, "host", lambda: jit.Machine("aarch64-linux-gnu", "generic", "+neon"))
    assert re.search(r"v\d+\.2d", inspect(kernel, stage="asm", grad=grad))


@pytest.mark.parametrize(
    ("cpu", "features", "register"),
    [("skylake-avx512", "+avx2,+avx512f,+avx512vl", "zmm"), ("haswell", "+avx,+avx2", "ymm")],
)
def test_it_compiles_for_other_x86s(cpu, features, register, monkeypatch):
    machine = jit.Machine("x86_64-unknown-linux-gnu", cpu, features)
    monkeypatch.setattr(jit, "host", lambda: machine)
    assert register in inspect(springs, stage="asm", grad=True)


def test_segments_are_updated_in_place_unless_they_overlap():
    @ut.kernel
    def bump(starts, counts):
        for i in ut.parallel(len(starts) - 1):
            for k in range(starts[i], starts[i + 1]):
                counts[k] += 1

    rising = np.cumsum(RNG.integers(0, 9, 200_000), dtype=np.int32)
    for starts in (rising, np.tile(np.int32([0, 20]), 100_000)):
        counts, expected = np.zeros((2, rising[-1] + 1))
        runs = starts[1:] > starts[:-1]
        np.add.at(expected, starts[:-1][runs], 1)
        np.add.at(expected, starts[1:][runs], -1)
        with ut.config(threads=2):
            bump(starts, counts)
        assert_allclose(counts, expected.cumsum())
