"""The cases of `benchmarks.geometry` in Warp, on its single-threaded CPU device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import warp as wp

wp.config.log_level = wp.LOG_WARNING
wp.init()
Points = wp.array[wp.vec3]
Floats = wp.array[float]


@wp.kernel
def repel(grid: wp.uint64, x: Points, forces: Points):
    i = wp.hash_grid_point_id(grid, wp.tid())  # Warp's examples visit points in this order too.
    p, force = x[i], wp.vec3()
    for j in wp.hash_grid_query(grid, p, 1.0):
        gap = p - x[j]
        if j != i and wp.dot(gap, gap) <= 1.0:
            distance = wp.length(gap)
            force += gap * ((1.0 - distance) * (1.0 - distance) / distance)
    forces[i] = force


@wp.kernel
def sum_of_squares(forces: Points, total: Floats):
    force = forces[wp.tid()]
    wp.atomic_add(total, 0, wp.dot(force, force))


def grains(points: np.ndarray) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Returns functions for the loss and for its gradient."""
    cells = int(points.max()) + 2
    grid = wp.HashGrid(cells, cells, cells, device="cpu")
    x = wp.array(points, dtype=wp.vec3, device="cpu", requires_grad=True)
    forces, total = wp.zeros_like(x), wp.zeros(1, device="cpu", requires_grad=True)

    def launch() -> None:
        wp.launch(repel, len(points), [grid.id, x, forces], device="cpu")
        wp.launch(sum_of_squares, len(points), [forces, total], device="cpu")

    def forward() -> Any:
        grid.build(x, 1.0)
        total.zero_()
        launch()
        return total.numpy()[0]

    def backward() -> Any:
        grid.build(x, 1.0)
        x.grad.zero_()
        with wp.Tape() as tape:
            launch()
        tape.backward(total)
        return x.grad.numpy()

    return forward, backward


@wp.kernel(enable_backward=False)
def closest(mesh: wp.uint64, points: Points, directions: Points, total: Floats):
    p = points[wp.tid()]
    hit = wp.mesh_query_point_no_sign(mesh, p, 1.0e6)
    wp.atomic_add(total, 0, wp.length_sq(p - wp.mesh_eval_position(mesh, hit.face, hit.u, hit.v)))


@wp.kernel(enable_backward=False)
def rays(mesh: wp.uint64, points: Points, directions: Points, total: Floats):
    hit = wp.mesh_query_ray(mesh, points[wp.tid()], directions[wp.tid()], 1.0e6)
    if hit.result:
        wp.atomic_add(total, 0, hit.t)


def mesh(vertices: np.ndarray, faces: np.ndarray, *queries: np.ndarray) -> list[Callable[[], Any]]:
    """Returns functions that build the mesh, find closest points, and cast rays."""
    points, *asked = (wp.array(x, dtype=wp.vec3, device="cpu") for x in (vertices, *queries))
    indices = wp.array(faces.ravel(), dtype=int, device="cpu")
    built = wp.Mesh(points, indices)

    def run(kernel: Any) -> Any:
        total = wp.zeros(1, device="cpu")
        wp.launch(kernel, len(queries[0]), [built.id, *asked, total], device="cpu")
        return total.numpy()[0]

    return [lambda: wp.Mesh(points, indices), lambda: run(closest), lambda: run(rays)]
