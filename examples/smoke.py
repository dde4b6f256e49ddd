"""Smoke is steered into a shape. Run `python -m examples.smoke`; it writes smoke.gif and smoke.png.

A steady force stirs an incompressible fluid. Each step solves for the pressure by sweeps that
overwrite it in place, and the gradient passes back through every sweep to the force.
"""

import numpy as np

import undertow as ut
from examples.common import minimise, save_animation, save_figure

SIZE, STEPS, CONTROLS = 96, 40, 16
SWEEPS, RELAXATION = 30, 1.8

Vectors = ut.Array[ut.vec2]


@ut.func
def sample(field, p):
    """Interpolates a field of numbers or of vectors bilinearly."""
    p = ut.clamp(p, 0, field.shape[0] - 1.001)
    i, j = int(p.x), int(p.y)
    near = ut.lerp(field[i, j], field[i, j + 1], p.y - j)
    far = ut.lerp(field[i + 1, j], field[i + 1, j + 1], p.y - j)
    return ut.lerp(near, far, p.x - i)


@ut.kernel
def advect(smoke, velocity: Vectors, force: Vectors, new_smoke, new_velocity: Vectors):
    n = smoke.shape[0]
    for i, j in ut.parallel(n, n):
        source = ut.vec(i, j) - velocity[i, j]
        new_smoke[i, j] = sample(smoke, source)
        push = sample(force, ut.vec(i, j) * (force.shape[0] - 1) / n)
        new_velocity[i, j] = sample(velocity, source) + push


@ut.kernel
def project(v: Vectors, p):
    """Removes the divergence of `v`, by red-black over-relaxation of the pressure `p`."""
    n = p.shape[0]
    for _ in range(SWEEPS):
        for colour in range(2):
            for i, half in ut.parallel(range(1, n - 1), n // 2 - 1):
                j = 1 + 2 * half + (i + colour) % 2
                divergence = v[i, j].x - v[i - 1, j].x + v[i, j].y - v[i, j - 1].y
                around = p[i - 1, j] + p[i + 1, j] + p[i, j - 1] + p[i, j + 1]
                p[i, j] = ut.lerp(p[i, j], (around - divergence) / 4, RELAXATION)
    for i, j in ut.parallel(n - 1, n - 1):
        v[i, j] -= ut.vec(p[i + 1, j] - p[i, j], p[i, j + 1] - p[i, j])


def blob(size, lobes, dtype):
    """Returns a disc, or with `lobes` a flower of the same area."""
    x, y = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    wave = 0.45 * np.cos(lobes * np.arctan2(y, -x)) if lobes else 0 * x
    edge = 0.5 * (1 + wave) / np.sqrt(1 + np.mean(wave**2))
    return ut.smoothstep(-2, 2, (edge - np.hypot(x, y)) * size / 2).astype(dtype)


def simulate(force, size=SIZE, steps=STEPS):
    """Yields the smoke after each step."""
    smoke, pressure = blob(size, 0, force.dtype), ut.zeros((size, size), force.dtype)
    velocity = ut.zeros((size, size, 2), force.dtype)
    for _ in range(steps):
        moved = ut.empty_like(pressure), ut.empty_like(velocity)
        advect(smoke, velocity, force, *moved)
        smoke, velocity = moved
        project(velocity, pressure)
        yield smoke


def loss(force, size=SIZE, steps=STEPS):
    *_, smoke = simulate(force, size, steps)
    return ut.mean((smoke - blob(size, 5, force.dtype)) ** 2)


def main():
    still = np.zeros((CONTROLS, CONTROLS, 2), np.float32)
    found, losses = minimise(loss, {"force": still}, steps=50, rate=2e-3)
    frames = [np.asarray(smoke) for smoke in simulate(**found)]
    save_animation("smoke.gif", [np.kron(frame, np.ones((3, 3))) for frame in frames])
    pictures = {"start": frames[0], "result": frames[-1], "target": blob(SIZE, 5, float)}
    save_figure("smoke.png", pictures, losses)


if __name__ == "__main__":
    main()
