"""Grains are thrown into a ring. Run `python -m examples.grains`; it writes grains.png.

Two heaps fly at each other and collide. A hash grid, rebuilt at every step, finds the contacts, and
the gradient passes back through all of them to the velocity with which each grain starts.
"""

import numpy as np

import undertow as ut
from examples.common import minimise, save_figure

SIDE, STEPS, DT = 20, 60, 0.005  # Each heap is `SIDE` grains square.
DIAMETER, STIFFNESS, VISCOSITY, GRAVITY = 0.012, 500.0, 10.0, 2.0

Points = ut.Array[ut.vec2]


@ut.kernel
def collide(grid, x: Points, v: Points, acceleration: Points):
    for i in ut.parallel(len(x)):
        total = ut.vec(0, -GRAVITY)
        for j in grid.near(x[i], DIAMETER):
            gap = x[i] - x[j]
            overlap = 1 - ut.norm(gap) / DIAMETER
            total += overlap**2 * (STIFFNESS * DIAMETER * ut.normalize(gap))
            total += overlap * VISCOSITY * (v[j] - v[i])
        acceleration[i] = total


def heaps(side):
    """Returns the positions and velocities with which the grains start."""
    heap = np.indices((side, side)).reshape(2, -1).T * DIAMETER + [0.15, 0.3]
    heap += np.random.default_rng(0).uniform(-0.1, 0.1, heap.shape) * DIAMETER
    x = np.r_[heap, [1, 0] + [-1, 1] * heap]
    return np.float32(x), np.float32(np.repeat([[1, 0.5], [-1, 0.5]], len(heap), axis=0))


def simulate(velocity, start, steps=STEPS):
    """Yields the positions after each step."""
    x, v, grid = start, velocity, ut.geometry.HashGrid(start, DIAMETER)
    for _ in range(steps):
        grid.rebuild(x)
        collide(grid, x, v, acceleration := ut.empty_like(x))
        v = v + DT * acceleration
        yield (x := x + DT * v)


def loss(velocity, start, steps=STEPS):
    """Returns the mean squared distance from a ring, at the end."""
    *_, x = simulate(velocity, start, steps)
    return ut.mean((ut.hypot(x[:, 0] - 0.5, x[:, 1] - 0.5) - 0.3) ** 2)


def picture(x, pixels=200):
    image = np.zeros((pixels, pixels))
    for corner in np.ndindex(2, 2):
        column, row = np.clip(np.asarray(x) * pixels + corner, 0, pixels - 1).astype(int).T
        image[row, column] = np.repeat([0.6, 0.9], len(x) // 2)
    return image[::-1]


def main():
    start, thrown = heaps(SIDE)
    found, losses = minimise(lambda v: loss(v, start), {"v": thrown}, steps=150, rate=0.04)
    before, after = (list(simulate(v, start)) for v in (thrown, found["v"]))
    shown = {"start": start, "end, at first": before[-1], "end, optimised": after[-1]}
    save_figure("grains.png", {title: picture(x) for title, x in shown.items()}, losses)


if __name__ == "__main__":
    main()
