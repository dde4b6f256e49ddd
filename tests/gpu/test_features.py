"""Complex numbers, geometry, solvers and batches, on arrays of the device, against the CPU."""

import numpy as np
import pytest

import undertow as ut
from undertow.backends.cuda import inspect_ptx

POINTS = np.random.default_rng(0).random((12, 3))
FACES = np.array([[0, 1, 2], [0, 2, 3], [0, 3, 1], [1, 3, 2]])


@ut.kernel
def waves(x):
    z = np.exp(1j * x[:, 0]) * (x[:, 1] + 2j)
    return np.sum(np.abs(z / (z + 3)))


@ut.kernel
def turned(x: ut.Array[ut.vec3]):
    total = 0.0
    for i in ut.parallel(len(x)):
        total += ut.quat.exp(x[i]).rotate(x[0])[2]
    return total


@ut.kernel
def overlap(grid, x: ut.Array[ut.vec3]):
    total = 0.0
    for i in ut.parallel(len(x)):
        for j in grid.near(x[i], 0.5):
            total += ut.dot(x[i], x[j])
    return total


@ut.kernel
def misfit(mesh, x: ut.Array[ut.vec3]):
    total = 0.0
    for i in ut.parallel(len(x)):
        total += mesh.closest(x[i] + 1).distance
    return total


def solved(x):
    a = ut.sparse.matrix(x[:3, 0] + 1, np.arange(3), np.arange(3), (3, 3))
    return ut.sum(ut.sparse.cg(a, x[0]))


FUNCTIONS = {
    "complex": ut.grad(waves),
    "rotations": ut.grad(turned),
    "grid": ut.grad(lambda x: overlap(ut.geometry.HashGrid(x, 0.5), x)),
    "mesh": lambda x: misfit(ut.geometry.Mesh(x, FACES), x),
    "sparse": ut.grad(solved),
    "vmap": ut.vmap(ut.grad(lambda row: ut.sum(row * row[0]))),
    "jacobian": lambda x: ut.jacobian(lambda row: row * row[0])(x[0]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_simulated_and_assembled(device, assembler, name):
    result = FUNCTIONS[name](ut.asarray(POINTS, device=device))
    assert assembler.kernels
    np.testing.assert_allclose(np.asarray(result), FUNCTIONS[name](POINTS), rtol=1e-7)
    for ptx in (inspect_ptx(*kernel, 90) for kernel in assembler.kernels):
        if ".entry" in ptx:
            assembler.assemble(ptx, 90)
