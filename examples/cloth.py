"""Cloth falls on a ball. Run `python -m examples.cloth`; it writes cloth.gif and cloth.png.

A backward Euler step is the minimum of one energy. SciPy's Newton-CG finds it, with the forces from
`ut.grad` and the products with the stiffness matrix from `ut.hvp`; the matrix is never formed.
"""

import numpy as np
from scipy.ndimage import zoom
from scipy.optimize import minimize
from tqdm import trange

import undertow as ut
from examples.common import save_animation, save_figure

SIZE, STEPS, DT = 32, 40, 0.025
WIDTH, RADIUS, GRAVITY, CONTACT = 2.0, 0.5, 9.8, 1e6
# Each spring is (row offset, column offset, stiffness). They resist stretch, shear and bending.
SPRINGS = ((0, 1, 100.0), (1, 0, 100.0), (1, 1, 3.0), (1, -1, 3.0), (0, 2, 0.5), (2, 0, 0.5))

Points = ut.Array[ut.vec3]


@ut.kernel
def energy(x: Points, coasting: Points):
    """Returns the energy of inertia, gravity, contact and springs.

    `coasting` is where the points would be if no force acted.
    """
    n, total = len(x), 0.0
    for i, j in ut.parallel(n, n):
        p = x[i, j]
        lag, depth = p - coasting[i, j], max(RADIUS - ut.norm(p), 0)
        total += (lag @ lag / (2 * DT**2) + GRAVITY * p.z + CONTACT * depth**3) / n**2
        for di, dj, stiffness in SPRINGS:
            if i + di < n and 0 <= j + dj < n:
                rest = ut.hypot(di, dj) * WIDTH / (n - 1)
                total += stiffness / 2 * (ut.norm(x[i + di, j + dj] - p) - rest) ** 2
    return total


def objective(coordinates, coasting):
    return energy(coordinates.reshape(coasting.shape), coasting)


objective_and_gradient = ut.jit(ut.value_and_grad(objective))


@ut.jit
def hessian_times(coordinates, direction, coasting):
    return ut.hvp(lambda moved: objective(moved, coasting), (coordinates,), (direction,))[0]


def step(x, previous):
    """Returns the next positions, and the energy before and after each Newton iteration."""
    coasting = 2 * x - previous
    energies = [objective(x, coasting)]
    found = minimize(
        objective_and_gradient,
        x.ravel(),
        args=(coasting,),
        method="Newton-CG",
        jac=True,
        hessp=hessian_times,
        callback=lambda coordinates: energies.append(objective(coordinates, coasting)),
    )
    return found.x.reshape(x.shape), energies


def sheet(size):
    """Returns a flat sheet of cloth just above the ball."""
    u, v = np.mgrid[-0.5 : 0.5 : size * 1j, -0.5 : 0.5 : size * 1j] * WIDTH
    return np.stack([u, v, np.full_like(u, RADIUS + 0.05)], axis=-1)


def draw(x, pixels=200):
    """Paints many points of the cloth, from the farthest to the nearest."""
    blend = zoom(np.eye(len(x)), (400 / len(x), 1), order=2)
    dense = np.einsum("ai,bj,ijk->abk", blend, blend, x, optimize=True)
    # The rows are the directions down, right and out of the picture.
    camera = np.array([[0.41, 0.28, -0.87], [-0.57, 0.82, 0], [0.71, 0.5, 0.5]])
    normal = np.cross(*np.gradient(dense, axis=(0, 1)))
    shade = 0.25 + 0.75 * abs(normal @ [0.2, 0.7, 0.68]) / np.linalg.norm(normal, axis=-1)
    checks = (np.indices(shade.shape) // 50).sum(0) % 2
    colours = shade[..., None] * np.array([[0.9, 0.25, 0.2], [1, 0.95, 0.85]])[checks]
    seen = dense.reshape(-1, 3) @ camera.T
    order = np.argsort(seen[:, 2])
    rows, columns = np.clip((seen[order, :2].T / 2.9 + 0.5) * pixels, 0, pixels - 1).astype(int)
    picture = np.full((pixels, pixels, 3), 0.12)
    picture[rows, columns] = colours.reshape(-1, 3)[order]
    return picture


def main():
    x = previous = sheet(SIZE)
    frames, histories = [], []
    for _ in trange(STEPS):
        previous, (x, energies) = x, step(x, previous)
        frames.append(draw(x))
        histories.append(energies)
    save_animation("cloth.gif", frames)
    pictures = {f"{DT * (k + 1):.2f} s": frames[k] for k in (STEPS // 8, STEPS // 3, STEPS - 1)}
    hardest = np.array(max(histories, key=len))  # The plot shows this step's convergence.
    save_figure("cloth.png", pictures, hardest[:-1] - hardest[-1])


if __name__ == "__main__":
    main()
