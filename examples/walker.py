"""A soft body learns to walk. Run `python -m examples.walker`; it writes walker.gif and walker.png.

The body is simulated by the moving least squares material point method (Hu and others, 2018), with
fixed corotated elasticity. Each step overwrites the state, and the gradient passes through all
1,024 of them to the rhythm of four muscles.
"""

import numpy as np

import undertow as ut
from examples.common import minimise, save_animation, save_figure

CELLS, DX, DT, STEPS = (128, 48), 1 / 128, 1e-3, 1024
MU, LAMBDA, STRENGTH, GRAVITY = 10.0, 10.0, 4.0, 3.8  # These are per unit of density.
FLOOR, MUSCLES, FREQUENCY = 3, 4, 20.0


@ut.struct
class Particles:
    position: ut.Array[ut.vec2]
    velocity: ut.Array[ut.vec2]
    affine: ut.Array[ut.mat22]  # This is the gradient of the velocity.
    deformation: ut.Array[ut.mat22]
    muscle: ut.Array  # This is the index of each particle's muscle, or -1.


@ut.func
def stencil(position):
    """Returns the first of a particle's 3 x 3 nodes, its offset from that, and spline weights."""
    i, j = int(position.x / DX - 0.5), int(position.y / DX - 0.5)
    f = position / DX - ut.vec(i, j)
    return i, j, f, (0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2)


@ut.kernel
def to_grid(body: Particles, activation, momentum: ut.Array[ut.vec2], mass):
    for p in ut.parallel(body.muscle.shape[0]):
        F = (ut.eye(2) + DT * body.affine[p]) @ body.deformation[p]
        body.deformation[p] = F
        R, J = ut.polar(F)[0], ut.det(F)
        stress = 2 * MU * (F - R) @ F.T + LAMBDA * (J - 1) * J * ut.eye(2)
        if body.muscle[p] >= 0:
            stress += STRENGTH * activation[body.muscle[p]] * ut.outer(F[:, 1], F[:, 1])
        affine = body.affine[p] - 4 * DT / DX**2 * stress
        i, j, f, w = stencil(body.position[p])
        for a in (0, 1, 2):
            for b in (0, 1, 2):
                weight, arm = w[a].x * w[b].y, (ut.vec(a, b) - f) * DX
                momentum[i + a, j + b] += weight * (body.velocity[p] + affine @ arm)
                mass[i + a, j + b] += weight


@ut.kernel
def on_grid(momentum: ut.Array[ut.vec2], mass, velocity: ut.Array[ut.vec2]):
    for i, j in ut.parallel(*mass.shape):
        v = momentum[i, j] / (mass[i, j] + 1e-10) - ut.vec(0, DT * GRAVITY)
        at_wall = (i < FLOOR and v.x < 0) or (i >= mass.shape[0] - FLOOR and v.x > 0)
        at_floor = (j < FLOOR and v.y < 0) or (j >= mass.shape[1] - FLOOR and v.y > 0)
        velocity[i, j] = ut.where(at_wall or at_floor, 0, v)
        momentum[i, j], mass[i, j] = ut.vec(0, 0), 0


@ut.kernel
def to_particles(body: Particles, velocity: ut.Array[ut.vec2]):
    for p in ut.parallel(body.muscle.shape[0]):
        i, j, f, w = stencil(body.position[p])
        v, affine = ut.vec(0, 0), 0 * ut.eye(2)
        for a in (0, 1, 2):
            for b in (0, 1, 2):
                share = w[a].x * w[b].y * velocity[i + a, j + b]
                v += share
                affine += 4 / DX * ut.outer(share, ut.vec(a, b) - f)
        body.velocity[p], body.affine[p] = v, affine
        body.position[p] += DT * v


def at_rest():
    """Returns the positions and muscles of a torso on two legs. Each leg has two muscles."""
    x, y = np.mgrid[:72, :48].reshape(2, -1)
    muscle = np.where(y < 24, np.array([0, 1, -2, -2, 2, 3])[x // 12], -1)
    position = (np.stack([x, y], axis=1) + 0.5) * DX / 2 + [0.08, FLOOR * DX]
    return position[muscle > -2], muscle[muscle > -2].astype(np.int32)


def rhythms(steps):
    """Returns the controller's inputs at each step: four phases of one beat, and a constant."""
    phases = FREQUENCY * DT * np.arange(steps)[:, None] + np.arange(4) * np.pi / 2
    return np.column_stack([np.sin(phases), np.ones(steps)])


def simulate(weights, steps=STEPS):
    """Yields the positions after each step."""
    dtype, (position, muscle) = weights.dtype, at_rest()
    n, identity = len(muscle), np.tile(np.eye(2), (len(muscle), 1, 1))
    state = position, np.zeros((n, 2)), 0 * identity, identity
    body = Particles(*(ut.asarray(x.astype(dtype)) for x in state), ut.asarray(muscle))
    momentum, velocity = ut.zeros((*CELLS, 2), dtype), ut.zeros((*CELLS, 2), dtype)
    mass = ut.zeros(CELLS, dtype)
    for activation in ut.tanh(rhythms(steps).astype(dtype) @ weights):
        to_grid(body, activation, momentum, mass)
        on_grid(momentum, mass, velocity)
        to_particles(body, velocity)
        yield body.position


def loss(weights, steps=STEPS):
    """Returns how far from the right wall the body ends."""
    *_, position = simulate(weights, steps)
    return 1 - ut.mean(position[:, 0])


def picture(position):
    image = np.ones((CELLS[1] * 2, CELLS[0] * 2, 3))
    colours = np.array([[0.9, 0.3, 0.2], [1, 0.7, 0.2]] * 2 + [[0.2, 0.4, 0.7]])
    image[: 2 * FLOOR - 1] = 0.6
    for corner in np.ndindex(2, 2):
        x, y = (np.asarray(position) * 2 / DX + corner).astype(int).T
        image[y, x] = colours[at_rest()[1]]
    return image[::-1]


def main():
    start = np.random.default_rng(0).normal(0, 0.01, (5, MUSCLES)).astype(np.float32)
    found, losses = minimise(loss, {"weights": start}, steps=30, rate=0.1)
    frames = [picture(x) for k, x in enumerate(simulate(**found)) if k % 32 == 0]
    save_animation("walker.gif", frames)
    save_figure("walker.png", {"start": frames[0], "after a second": frames[-1]}, losses)


if __name__ == "__main__":
    main()
