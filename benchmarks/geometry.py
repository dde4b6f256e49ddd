"""Grids, meshes and sparse matrices, beside Warp and SciPy: `python -m benchmarks.geometry`.

Name `grains`, `mesh`, `sparse`, `scaling` or `memory` to run only those.
"""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

import undertow as ut
from benchmarks.timing import least, peak_mib, table

PARTICLES, TRIANGLES, QUERIES, CG_STEPS = 100_000, 30_000, 20_000, 100
Points = ut.Array[ut.vec3]
Rows = Iterator[list[Any]]


def particles(count: int, neighbours: int) -> np.ndarray:
    """Returns points in no order, with about so many others within a distance of 1."""
    side = (count * 4 / 3 * np.pi / neighbours) ** (1 / 3)
    return np.random.default_rng(0).uniform(0, side, (count, 3)).astype(np.float32)


def torus(triangles: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the vertices and faces of a bumpy torus."""
    m = round((triangles / 6) ** 0.5)
    n = triangles // (2 * m)
    i, j = np.indices((n, m)).reshape(2, -1)
    u, v = 2 * np.pi * i / n, 2 * np.pi * j / m
    tube = 0.35 + 0.05 * np.sin(7 * u) * np.cos(5 * v)
    ring = 1 + tube * np.cos(v)
    vertices = np.c_[ring * np.cos(u), ring * np.sin(u), tube * np.sin(v)]
    a, b, c, d = ((i + x) % n * m + (j + y) % m for x, y in ((0, 0), (1, 0), (1, 1), (0, 1)))
    return vertices.astype(np.float32), np.r_[np.c_[a, b, c], np.c_[a, c, d]].astype(np.int32)


def queries() -> tuple[np.ndarray, np.ndarray]:
    """Returns points in no order around the torus, and a unit direction for each."""
    rng = np.random.default_rng(1)
    points = rng.uniform(-1, 1, (QUERIES, 3)) * [1.5, 1.5, 0.6]
    directions = rng.normal(size=(QUERIES, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return points.astype(np.float32), directions.astype(np.float32)


@ut.kernel
def repel(grid, x: Points, forces: Points):
    for k in ut.parallel(len(x)):
        i, force = grid.order[k], ut.vec(0.0, 0.0, 0.0)
        for j in grid.near(x[i], 1.0):
            if j != i:
                gap = x[i] - x[j]
                distance = ut.sqrt(gap @ gap)
                force += gap * ((1 - distance) ** 2 / distance)
        forces[i] = force


def force_loss(x: Any, grid: Any) -> Any:
    grid.rebuild(x)
    repel(grid, x, forces := ut.empty_like(x))
    return ut.sum(forces * forces)


@ut.kernel
def closest(mesh, points: Points, directions: Points):
    total = 0.0
    for i in ut.parallel(len(points)):
        total += mesh.closest(points[i]).distance ** 2
    return total


@ut.kernel
def rays(mesh, points: Points, directions: Points):
    total = 0.0
    for i in ut.parallel(len(points)):
        hit = mesh.ray(points[i], directions[i])
        if hit.found:
            total += hit.distance
    return total


def beside(name: str, ours: Any, theirs: Any) -> list[Any]:
    times = least(ours, theirs, rounds=3)
    return [name, *times, times[1] / times[0]]


def grains() -> Rows:
    from benchmarks import geometry_in_warp as warp

    for neighbours in 6, 30:
        x = particles(PARTICLES, neighbours)
        grid, gradient = ut.geometry.HashGrid(x, 1.0), ut.value_and_grad(force_loss)
        forward, backward = warp.grains(x)
        np.testing.assert_allclose(float(force_loss(x, grid)), forward(), rtol=1e-3)
        np.testing.assert_allclose(gradient(x, grid)[1], backward(), rtol=1e-2, atol=1e-2)
        name = f"grid and forces, {neighbours} neighbours"
        yield beside(name, lambda: force_loss(x, grid), forward)  # noqa: B023
        yield beside("with the gradient", lambda: gradient(x, grid), backward)  # noqa: B023


def mesh() -> Rows:
    from benchmarks import geometry_in_warp as warp

    shape, asked = torus(TRIANGLES), queries()
    ours, (build, *theirs) = ut.geometry.Mesh(*shape), warp.mesh(*shape, *asked)
    yield beside("building the mesh", lambda: ut.geometry.Mesh(*shape), build)
    for name, query, other in zip(("closest points", "rays"), (closest, rays), theirs, strict=True):
        np.testing.assert_allclose(query(ours, *asked), other(), rtol=1e-3)
        yield beside(name, lambda: query(ours, *asked), other)  # noqa: B023


def laplacian(side: int) -> Any:
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(scipy.sparse.kronsum(line, line), line).tocsr()


def sparse() -> Rows:
    elastic = scipy.sparse.kron(laplacian(24) @ laplacian(24), np.eye(3) + 1).tocsr()
    scattered = scipy.sparse.random_array(
        (100_000,) * 2, density=5e-5, random_state=np.random.default_rng(0)
    )
    graph = scipy.sparse.csgraph.laplacian(scattered + scattered.T) + scipy.sparse.eye_array(
        100_000
    )
    yield from _beside_scipy("a grid of 48³", laplacian(48))
    yield from _beside_scipy("70 entries a row", elastic)
    yield from _beside_scipy("a random graph", graph.tocsr())


def _beside_scipy(name: str, theirs: Any) -> Rows:
    ours, b = ut.sparse.matrix(theirs), np.random.default_rng(0).normal(size=theirs.shape[0])
    np.testing.assert_allclose(ours @ b, theirs @ b, atol=1e-10)
    yield beside(f"product, {name}", lambda: ours @ b, lambda: theirs @ b)

    def steps() -> None:
        with contextlib.suppress(np.linalg.LinAlgError):
            ut.sparse.cg(ours, b, rtol=0, maxiter=CG_STEPS)

    yield beside(
        f"{CG_STEPS} steps of CG",
        steps,
        lambda: scipy.sparse.linalg.cg(theirs, b, rtol=0, maxiter=CG_STEPS),
    )


def scaling() -> Rows:
    x, shape, asked = particles(PARTICLES, 30), torus(TRIANGLES), queries()
    grid, surface = ut.geometry.HashGrid(x, 1.0), ut.geometry.Mesh(*shape)

    def on_mesh(query: Any) -> tuple[Any, Any]:
        def loss(vertices: Any, points: Any) -> Any:
            surface.vertices[...] = vertices  # They have not moved, so no refit is due.
            return query(surface, points, asked[1])

        return loss, (shape[0], asked[0])

    for name, (f, args) in {
        "grid and forces": (lambda x: force_loss(x, grid), (x,)),
        "closest points": on_mesh(closest),
        "rays": on_mesh(rays),
    }.items():
        yield [name, *_ratios(f, args)]


def _ratios(f: Any, args: tuple[Any, ...]) -> tuple[float, float]:
    def on_two_threads() -> None:
        with ut.config(threads=2):
            f(*args)

    gradient = ut.value_and_grad(f, tuple(range(len(args))))
    one, two, both = least(lambda: f(*args), on_two_threads, lambda: gradient(*args))
    return both / one, one / two


def peak_after(times: int) -> None:
    """Prints the memory that gradients through a grid and a mesh take at so many times the size."""

    def run(count: int, triangles: int) -> None:
        x, (vertices, faces) = particles(count, 6), torus(triangles)
        ut.grad(force_loss)(x, ut.geometry.HashGrid(x, 1.0))
        ut.grad(lambda v: closest(ut.geometry.Mesh(v, faces), *queries()))(vertices)

    run(PARTICLES // 10, TRIANGLES // 10)
    before = peak_mib()
    run(PARTICLES * times, TRIANGLES * times)
    print(peak_mib() - before)


def memory() -> None:
    peaks = []
    for times in 1, 10:
        code = f"import benchmarks.geometry as g; g.peak_after({times})"
        peaks.append(float(subprocess.check_output([sys.executable, "-c", code])))
    print(
        "Both gradients add {:.0f} MiB at these sizes, and {:.0f} MiB at ten times.".format(*peaks)
    )


def main(names: list[str]) -> None:
    ut.config(threads=1)
    if with_warp := [f for f in (grains, mesh) if f.__name__ in names]:
        headings = ["float32, ms", "undertow", "Warp", "Warp / undertow"]
        table(headings, (row for f in with_warp for row in f()))
    if "sparse" in names:
        print()
        table(["float64, ms", "undertow", "SciPy", "SciPy / undertow"], sparse())
    if "scaling" in names:
        print()
        table(["", "value and gradient / forward", "one thread / two"], scaling())
    if "memory" in names:
        print()
        memory()


if __name__ == "__main__":
    main(sys.argv[1:] or ["grains", "mesh", "sparse", "scaling", "memory"])
