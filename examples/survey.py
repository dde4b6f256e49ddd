"""Stations are located by `least_squares`. Run `python -m examples.survey`; it writes survey.png.

Each station measures its distance to its nearest neighbours, with an instrument whose scale is off
by an unknown factor. A measurement involves five of the 6,001 unknowns, so the Jacobian is sparse,
with one dense column. `ut.jacobian` finds that out by itself.
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import least_squares
from scipy.spatial import KDTree

import undertow as ut

STATIONS, NEIGHBOURS, NOISE = 3000, 8, 1e-4
KNOWN = 40  # The first stations have their positions measured too.
SCALE = 1.03

Points = ut.Array[ut.vec2]


@ut.kernel
def distances(x: Points, pairs):
    lengths = np.empty(len(pairs))
    for k in ut.parallel(len(pairs)):
        lengths[k] = ut.norm(x[pairs[k, 0]] - x[pairs[k, 1]])
    return lengths


def residuals(unknowns, pairs, measured, known):
    scale, x = unknowns[0], unknowns[1:].reshape(-1, 2)
    return np.concatenate([scale * distances(x, pairs) - measured, (x[:KNOWN] - known).ravel()])


def experiment(count):
    """Returns the true positions, a rough first guess at the unknowns, and the measurements."""
    random = np.random.default_rng(0)
    x = random.random((count, 2))
    x[KNOWN:] = x[KNOWN + x[KNOWN:, 1].argsort()]
    nearest = KDTree(x).query(x, NEIGHBOURS + 1)[1][:, 1:]
    pairs = np.column_stack([np.arange(count).repeat(NEIGHBOURS), nearest.ravel()])
    measured = SCALE * distances(x, pairs) + random.normal(0, NOISE, len(pairs))
    rough = x + 0.03 * np.sin(7 * x[:, ::-1])
    return x, np.append(1.0, rough), (pairs, measured, x[:KNOWN])


def fit(start, data):
    return least_squares(residuals, start, ut.jacobian(residuals, sparse=True), args=data)


def main():
    truth, start, data = experiment(STATIONS)
    found = fit(start, data)
    figure = Figure(figsize=(9.2, 2.8), layout="constrained")
    *maps, pattern = figure.subplots(1, 3)
    for panel, title, unknowns in zip(maps, ("first guess", "fit"), (start, found.x), strict=True):
        x = unknowns[1:].reshape(-1, 2)
        errors = np.linalg.norm(x - truth, axis=1)
        dots = panel.scatter(*x.T, s=4, c=errors, norm="log", vmin=1e-4, vmax=0.05, cmap="viridis")
        panel.set(title=title, xticks=[], yticks=[], aspect="equal")
    figure.colorbar(dots, ax=maps, label="error")
    pattern.spy(found.jac, markersize=0.1, color="k", aspect="auto")
    pattern.set(title=f"Jacobian, {found.jac.nnz:,} entries", xticks=[], yticks=[])
    figure.savefig("survey.png", dpi=90)
    print(f"scale {found.x[0]:.4f}, median error {np.median(errors):.2g}; wrote survey.png")


if __name__ == "__main__":
    main()
