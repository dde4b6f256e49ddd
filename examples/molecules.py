"""A potential is fitted to forces. Run `python -m examples.molecules`; it writes molecules.png.

Atoms in a periodic box find their neighbours through a hash grid. Forces are the gradient of
the energy in the positions, so the fit differentiates a derivative.
"""

import numpy as np
from matplotlib.figure import Figure

import undertow as ut
from examples.common import minimise

SIDE, SPACING, CUTOFF = 10, 1.1, 2.5  # `SIDE` counts atoms, and the others are lengths.
KNOTS = 32  # The spline has this many.
TRUTH = (1.0, 2.5, 1.15)  # These are the parameters of `morse`.

Points = ut.Array[ut.vec3]


@ut.func
def morse(r, parameters):
    """Returns the true pair energy: a well that fades out towards the cutoff."""
    depth, sharpness, bond = parameters
    decay = ut.exp(sharpness * (bond - r))
    return depth * decay * (decay - 2) * ut.smoothstep(CUTOFF, 0.7 * CUTOFF, r)


@ut.func
def spline(r, heights):
    """Returns the model's pair energy: quadratic B-splines that end at the cutoff."""
    place = r / CUTOFF * len(heights)
    k, t = int(place), place - int(place)
    weights = (1 - t) ** 2 / 2, 0.5 + t * (1 - t), t**2 / 2
    return sum(w * heights[k + d] if k + d < len(heights) else 0 for d, w in enumerate(weights))


@ut.kernel
def energy(x: Points, box, grid, potential, parameters):
    total = 0.0
    for i in ut.parallel(len(x)):
        for j in grid.near(x[i], CUTOFF):
            if i < j:
                gap = x[i] - x[j]
                total += potential(ut.norm(gap - box * ut.round(gap / box)), parameters)
    return total


def forces(x, box, potential, parameters):
    grid = ut.geometry.HashGrid(x, CUTOFF, period=box)
    return -ut.grad(energy)(x, box, grid, potential, parameters)


def experiment(side):
    """Returns the positions of a shaken lattice, the size of its box, and the true forces."""
    x = np.indices((side,) * 3).reshape(3, -1).T * SPACING
    x = x + np.random.default_rng(0).uniform(-0.17, 0.17, x.shape)
    return x, side * SPACING, forces(x, side * SPACING, morse, TRUTH)


def loss(heights, x, box, measured):
    return ut.mean((forces(x, box, spline, heights) - measured) ** 2)


def main():
    data = experiment(SIDE)
    start = {"heights": np.zeros(KNOTS)}
    found, losses = minimise(lambda heights: loss(heights, *data), start, steps=800, rate=0.15)
    figure = Figure(figsize=(9.2, 2.5), layout="constrained")
    curves, scatter, history = figure.subplots(1, 3)
    radii = np.linspace(0.85, CUTOFF, 100)
    curves.plot(radii, [morse(r, TRUTH) for r in radii], label="truth", linewidth=4, alpha=0.4)
    curves.plot(radii, [spline(r, found["heights"]) for r in radii], "k", label="fit", linewidth=1)
    curves.set(title="pair energy", xlabel="distance")
    curves.legend()
    scatter.plot(data[2].ravel(), forces(*data[:2], spline, found["heights"]).ravel(), "k.", ms=1)
    scatter.set(title="forces", xlabel="true", ylabel="fitted")
    history.semilogy(losses)
    history.set(title="loss", xlabel="step")
    figure.savefig("molecules.png", dpi=90)
    print(f"loss {losses[0]:.4g} -> {losses[-1]:.4g}; wrote molecules.png")


if __name__ == "__main__":
    main()
