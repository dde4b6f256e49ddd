"""A soft beam is shaped so that it sags straight: `python -m examples.beam` writes beam.png.

The beam is finite elements with a logarithmic strain. Newton's method and SciPy find its
equilibrium, and `ut.implicit` differentiates that without following their steps.
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.sparse.linalg import spsolve

import undertow as ut
from examples.common import minimise

COLUMNS, ROWS, THICKNESS, MU, LAMBDA = 25, 4, 0.1, 100.0, 200.0  # Its length and weight are 1.

Points = ut.Array[ut.vec2]


@ut.kernel
def energy(moves: Points, rest: Points):
    """Returns the energy of strain and of gravity. The first column of points is held still."""

    def place(i, j):
        return rest[i, j] + moves[i - 1, j] if i > 0 else rest[i, j]

    total = 0.0
    for i, j, upper in ut.parallel(rest.shape[0] - 1, rest.shape[1] - 1, 2):
        corners = (i + upper, j + upper), (i + 1 - upper, j + upper), (i + upper, j + 1 - upper)
        a, b, c = [place(*corner) for corner in corners]
        edges = ut.mat([rest[corner] - rest[corners[0]] for corner in corners[1:]])
        f = ut.solve(edges, ut.mat([b - a, c - a]))
        strain = ut.spectral_map(f @ f.T, ut.log, symmetric=True) / 2
        density = MU * ut.sum(strain**2) + LAMBDA / 2 * ut.trace(strain) ** 2 + (a + b + c).y / 3
        total += density * ut.det(edges) / 2
    return total / THICKNESS


def newton(moves, rest):
    for _ in range(50):
        stiffness = ut.hessian(energy, sparse=True)(moves, rest)
        step = spsolve(stiffness, ut.grad(energy)(moves, rest).ravel()).reshape(moves.shape)
        moves -= step * min(1, 0.1 / abs(step).max())
        if abs(step).max() < 1e-8:
            return moves
    raise RuntimeError("Newton's method did not converge")


equilibrium = ut.implicit(ut.grad(energy), newton)


def shape(angles):
    """Returns the points of a beam whose pieces have these slopes."""
    angles = np.concatenate([[0.0], angles])
    along = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    across = np.stack([-np.sin(angles), np.cos(angles)], axis=1)
    spine = np.cumsum(along, axis=0) / (len(angles) - 1)
    return spine[:, None] + across[:, None] * np.linspace(0, THICKNESS, ROWS)[:, None]


def sagged(rest):
    return np.concatenate([rest[:1], rest[1:] + equilibrium(np.zeros(rest[1:].shape), rest)])


def loss(bends):
    """Returns the mean squared height and curvature of the loaded beam's lower edge."""
    heights = sagged(shape(np.cumsum(bends)))[:, 0, 1]
    return ut.mean(heights**2) + ut.mean((np.diff(heights, 2) * len(bends) ** 2) ** 2)


def main():
    start = np.zeros(COLUMNS - 1)
    found, losses = minimise(loss, {"bends": start}, steps=60, rate=0.006)
    figure = Figure(figsize=(9.2, 2.5), layout="constrained")
    *panels, curve = figure.subplots(1, 3)
    for panel, title, bends in zip(
        panels, ("at first", "optimised"), (start, found["bends"]), strict=True
    ):
        rest = shape(np.cumsum(bends))
        for points, colour in (rest, "silver"), (sagged(rest), "tab:blue"):
            for lines in points.T, points.transpose(2, 0, 1):
                panel.plot(*lines, color=colour, linewidth=0.8)
        panel.set(
            title=f"{title}, unloaded and loaded",
            aspect="equal",
            ylim=(-0.45, 0.5),
            xticks=[],
            yticks=[],
        )
    curve.semilogy(losses)
    curve.set(title="loss", xlabel="step")
    figure.savefig("beam.png", dpi=90)
    print(f"loss {losses[0]:.4g} -> {losses[-1]:.4g}; wrote beam.png")


if __name__ == "__main__":
    main()
