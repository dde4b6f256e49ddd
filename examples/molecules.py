"""A potential is fitted to forces. Run `python -m examples.molecules`; it writes molecules.png.

Atoms in a periodic box find their neighbours through a list of cells. Forces are the gradient of
the energy in the positions, so the fit differentiates a derivative.
"""

import numpy as np
from matplotlib.figure import Figure

import undertow as ut
from examples.common import minimise

SIDE, SPACING, CUTOFF = 10, 1.1, 2.5  # `SIDE` counts atoms, and the others are lengths.
KNOTS, CAPACITY = 32, 48  # The spline has `KNOTS` knots, and a cell holds `CAPACITY` atoms.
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
def fill_cells(x: Points, box, counts, members):
    for i in ut.parallel(len(x)):
        cell = ut.i32(ut.floor(x[i] / box * len(counts))) % len(counts)
        slot = ut.atomic_add(counts, (*cell,), 1)
        members[*cell, slot] = i


@ut.kernel
def energy(x: Points, box, counts, members, potential, parameters):
    n, total = len(counts), 0.0
    for a, b, c in ut.parallel(n, n, n):
        for around in range(27):
            near = (ut.vec(a, b, c) + ut.vec(around // 9, around // 3 % 3, around % 3) - 1) % n
            for own in range(counts[a, b, c]):
                for other in range(counts[*near]):
                    i, j = members[a, b, c, own], members[*near, other]
                    gap = x[i] - x[j]
                    r = ut.norm(gap - box * ut.round(gap / box))
                    if i < j and r < CUTOFF:
                        total += potential(r, parameters)
    return total


def forces(x, box, potential, parameters):
    cells = (int(box / CUTOFF),) * 3
    assert cells[0] >= 3, "in a smaller box, a cell would meet a neighbour twice"
    counts, members = ut.zeros(cells, ut.i32), ut.empty((*cells, CAPACITY), ut.i32)
    fill_cells(x, box, counts, members)
    return -ut.grad(energy)(x, box, counts, members, potential, parameters)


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
