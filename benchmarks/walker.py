"""Times the walker's gradient beside the same simulation in Taichi: `python -m benchmarks.walker`.

Taichi's autodiff forbids overwriting, so its particles have a slot for every step. Its grids are
either kept for every step too, or recomputed on the way back; both ways are timed.
"""

import time

import numpy as np
import taichi as ti

import undertow as ut
from examples import walker
from examples.walker import CELLS, DT, DX, FLOOR, GRAVITY, LAMBDA, MU, MUSCLES, STEPS, STRENGTH


@ti.func
def stencil(position):
    base = ti.cast(position / DX - 0.5, ti.i32)
    f = position / DX - base
    return (
        base,
        f,
        ti.Matrix.rows([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2]),
    )


@ti.data_oriented
class TaichiWalker:
    def __init__(self, keep_grids):
        ti.init(arch=ti.cpu, offline_cache=False, log_level=ti.ERROR)
        position, muscle = walker.at_rest()
        self.count, self.keep_grids = len(muscle), keep_grids
        history, grids = (STEPS + 1, self.count), (STEPS if keep_grids else 1, *CELLS)
        self.x, self.v = (ti.Vector.field(2, ti.f32, history, needs_grad=True) for _ in range(2))
        self.C, self.F = (ti.Matrix.field(2, 2, ti.f32, history, needs_grad=True) for _ in range(2))
        self.momentum = ti.Vector.field(2, ti.f32, grids, needs_grad=True)
        self.velocity = ti.Vector.field(2, ti.f32, grids, needs_grad=True)
        self.mass = ti.field(ti.f32, grids, needs_grad=True)
        self.activation = ti.field(ti.f32, (STEPS, MUSCLES), needs_grad=True)
        self.loss, self.muscle = ti.field(ti.f32, (), needs_grad=True), ti.field(ti.i32, self.count)
        self.muscle.from_numpy(muscle)
        self.place(position.astype(np.float32))

    @ti.kernel
    def place(self, position: ti.types.ndarray()):
        for p in range(self.count):
            self.x[0, p] = [position[p, 0], position[p, 1]]
            self.F[0, p] = ti.Matrix.identity(ti.f32, 2)

    @ti.kernel
    def clear(self, g: ti.i32):
        for i, j in ti.ndrange(*CELLS):
            self.momentum[g, i, j], self.mass[g, i, j] = [0, 0], 0
            self.momentum.grad[g, i, j], self.mass.grad[g, i, j] = [0, 0], 0
            self.velocity.grad[g, i, j] = [0, 0]

    @ti.kernel
    def to_grid(self, t: ti.i32, g: ti.i32):
        for p in range(self.count):
            eye = ti.Matrix.identity(ti.f32, 2)
            F = (eye + DT * self.C[t, p]) @ self.F[t, p]
            self.F[t + 1, p] = F
            R, J = ti.polar_decompose(F)[0], F.determinant()
            stress = 2 * MU * (F - R) @ F.transpose() + LAMBDA * (J - 1) * J * eye
            if self.muscle[p] >= 0:
                fibre = ti.Vector([F[0, 1], F[1, 1]])
                stress += STRENGTH * self.activation[t, self.muscle[p]] * fibre.outer_product(fibre)
            affine = self.C[t, p] - 4 * DT / DX**2 * stress
            base, f, w = stencil(self.x[t, p])
            for a, b in ti.static(ti.ndrange(3, 3)):
                weight, arm = w[a, 0] * w[b, 1], (ti.Vector([a, b]) - f) * DX
                self.momentum[g, base.x + a, base.y + b] += weight * (self.v[t, p] + affine @ arm)
                self.mass[g, base.x + a, base.y + b] += weight

    @ti.kernel
    def on_grid(self, g: ti.i32):
        for i, j in ti.ndrange(*CELLS):
            v = self.momentum[g, i, j] / (self.mass[g, i, j] + 1e-10) - ti.Vector([0, DT * GRAVITY])
            at_wall = (i < FLOOR and v.x < 0) or (i >= CELLS[0] - FLOOR and v.x > 0)
            at_floor = (j < FLOOR and v.y < 0) or (j >= CELLS[1] - FLOOR and v.y > 0)
            self.velocity[g, i, j] = ti.select(at_wall or at_floor, 0.0, v)

    @ti.kernel
    def to_particles(self, t: ti.i32, g: ti.i32):
        for p in range(self.count):
            base, f, w = stencil(self.x[t, p])
            v, affine = ti.Vector.zero(ti.f32, 2), ti.Matrix.zero(ti.f32, 2, 2)
            for a, b in ti.static(ti.ndrange(3, 3)):
                share = w[a, 0] * w[b, 1] * self.velocity[g, base.x + a, base.y + b]
                v += share
                affine += 4 / DX * share.outer_product(ti.Vector([a, b]) - f)
            self.v[t + 1, p], self.C[t + 1, p] = v, affine
            self.x[t + 1, p] = self.x[t, p] + DT * v

    @ti.kernel
    def measure(self):
        for p in range(self.count):
            self.loss[None] += (1 - self.x[STEPS, p].x) / self.count

    def make_grid(self, t, g):
        self.clear(g)
        self.to_grid(t, g)
        self.on_grid(g)

    def __call__(self, weights):
        rhythms = walker.rhythms(STEPS).astype(np.float32)
        activation = np.tanh(rhythms @ weights)
        self.activation.from_numpy(activation)
        steps = [(t, t if self.keep_grids else 0) for t in range(STEPS)]
        for t, g in steps:
            self.make_grid(t, g)
            self.to_particles(t, g)
        self.loss[None], self.loss.grad[None] = 0, 1
        self.measure()
        for field in (self.x, self.v, self.C, self.F, self.activation):
            field.grad.fill(0)
        self.measure.grad()
        for t, g in reversed(steps):
            if not self.keep_grids:
                self.make_grid(t, g)
            self.to_particles.grad(t, g)
            self.on_grid.grad(g)
            self.to_grid.grad(t, g)
        return self.loss[None], rhythms.T @ (self.activation.grad.to_numpy() * (1 - activation**2))


def main():
    weights = np.random.default_rng(0).normal(0, 0.3, (5, MUSCLES)).astype(np.float32)
    makers = {
        "undertow": lambda: ut.jit(ut.value_and_grad(walker.loss)),
        "Taichi, grids kept": lambda: TaichiWalker(keep_grids=True),
        "Taichi, grids recomputed": lambda: TaichiWalker(keep_grids=False),
    }
    print(
        "| | first call (s) | value and gradient (s) | times undertow's | loss | gradient off by |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    results = []
    for name, make in makers.items():
        run, times = make(), []
        for _ in range(6):
            start = time.perf_counter()
            loss, gradient = run(weights)
            times.append(time.perf_counter() - start)
        results.append((min(times), gradient))
        ratio = min(times) / results[0][0]
        error = np.linalg.norm(gradient - results[0][1]) / np.linalg.norm(results[0][1])
        row = f"{times[0]:.1f} | {min(times):.3f} | {ratio:.1f} | {float(loss):.5f} | {error:.0e}"
        print(f"| {name} | {row} |")


if __name__ == "__main__":
    main()
