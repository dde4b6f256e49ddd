"""A mesh is fitted to a point cloud. Run `python -m examples.surface`; it writes surface.png.

The loss is the distance from each point to the mesh, whose gradient reaches the vertices. Those are
the solution of a sparse system, which keeps each step smooth. Rays draw the pictures.
"""

import numpy as np
from scipy.spatial import ConvexHull

import undertow as ut
from examples.common import minimise, save_figure

VERTICES, POINTS, SMOOTHING = 1500, 6000, 4.0

Points = ut.Array[ut.vec3]


def directions(n):
    """Returns points that are spread evenly over a sphere, along a spiral."""
    z, turn = 1 - (2 * np.arange(n) + 1) / n, np.arange(n) * np.pi * (3 - 5**0.5)
    return np.c_[np.sqrt(1 - z**2) * np.cos(turn), np.sqrt(1 - z**2) * np.sin(turn), z]


def scan(n):
    """Returns noisy points on a gourd with five lobes."""
    p = directions(n)
    lobes = np.cos(5 * np.arctan2(p[:, 1], p[:, 0]) + 2 * p[:, 2]) * (1 - p[:, 2] ** 2)
    radius = 0.9 + 0.2 * lobes + np.random.default_rng(0).normal(0, 0.003, n)
    return p * radius[:, None] * [1, 1, 0.8]


@ut.kernel
def misfit(mesh, cloud: Points):
    total = 0.0
    for i in ut.parallel(len(cloud)):
        total += mesh.closest(cloud[i]).distance ** 2
    return total / len(cloud)


class Surface:
    """A sphere whose vertices move by `d`, where `(identity + SMOOTHING * laplacian) d = pull`."""

    def __init__(self, n):
        self.sphere = 0.7 * directions(n)
        faces = ConvexHull(self.sphere).simplices
        self.mesh = ut.geometry.Mesh(self.sphere, faces)
        a, b, own = faces.ravel(), np.roll(faces, 1, axis=1).ravel(), np.arange(n)
        weights = np.r_[np.repeat([0.5, 0.5, -0.5, -0.5], len(a)) * SMOOTHING, np.ones(n)]
        blocks = weights[:, None, None] * np.eye(3)
        self.system = ut.sparse.matrix(
            blocks, np.r_[a, b, a, b, own], np.r_[a, b, b, a, own], (n, n)
        )

    def pulled(self, pull):
        self.mesh.refit(self.sphere + ut.sparse.cg(self.system, pull))
        return self.mesh


@ut.kernel
def draw(mesh, view: ut.quat, image):
    forwards, light = view.rotate(ut.vec(0, 0, -1)), view.rotate(ut.vec(-0.4, 0.5, 0.77))
    for row, column in ut.parallel(*image.shape):
        pixel = ut.vec(column / len(image) - 0.5, 0.5 - row / len(image), 1)
        hit = mesh.ray(view.rotate(2.4 * pixel), forwards)
        image[row, column] = 0.25 + 0.7 * abs(hit.normal @ light) if hit.found else 0


def main():
    surface, cloud = Surface(VERTICES), scan(POINTS)
    view, start = ut.quat.exp(ut.vec(0.7, 0.0, 0.0)), np.zeros((VERTICES, 3))
    found, losses = minimise(
        lambda pull: misfit(surface.pulled(pull), cloud), {"pull": start}, steps=120, rate=0.03
    )
    dots, before, after = np.zeros((3, 200, 200))
    x, y, z = (cloud @ view.matrix()).T / 2.4
    dots[np.int32((0.5 - y[z > 0]) * 200), np.int32((x[z > 0] + 0.5) * 200)] = 0.5 + z[z > 0]
    draw(surface.pulled(start), view, before)
    draw(surface.pulled(found["pull"]), view, after)
    save_figure("surface.png", {"points": dots, "start": before, "fit": after}, losses)


if __name__ == "__main__":
    main()
