"""The workloads as a user would write them: default options, no hand-written gradient."""

from collections.abc import Callable
from typing import Any

import cases
import numpy as np
from cases import CASES, Built, Inputs

import undertow as ut

Vectors = ut.Array[ut.vec3]


@ut.kernel
def pointwise_kernel(x, y, out):
    for i in ut.parallel(x.shape[0]):
        t = ut.tanh(x[i] * y[i])
        u = t + ut.exp(-x[i] * x[i]) * ut.sin(3.0 * y[i])
        if x[i] > 0.0:
            out[i] = ut.sqrt(1.0 + u * u)
        else:
            out[i] = 0.5 * u * t


@ut.kernel
def softmax_kernel(x, out):
    for i in ut.parallel(x.shape[0]):
        peak = -np.inf
        for j in range(x.shape[1]):
            peak = max(peak, x[i, j])
        total = 0.0
        for j in range(x.shape[1]):
            out[i, j] = ut.exp(x[i, j] - ut.detach(peak))
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total


@ut.kernel
def nbody_kernel(pos: Vectors, mass, out: Vectors):
    for i in ut.parallel(pos.shape[0]):
        pull = ut.vec(0.0, 0.0, 0.0)
        for j in range(pos.shape[0]):
            d = pos[j] - pos[i]
            r = ut.rsqrt(ut.dot(d, d) + cases.SOFTENING)
            pull += d * (mass[j] * r * r * r)
        out[i] = pull


@ut.kernel
def wave_step(u, older, speed):
    n, m = u.shape
    for i, j in ut.parallel(range(1, n - 1), range(1, m - 1)):
        laplacian = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4.0 * u[i, j]
        older[i, j] = 2.0 * u[i, j] - older[i, j] + (cases.WAVE_DT * speed[i, j]) ** 2 * laplacian


@ut.kernel
def springs_step(x: Vectors, v: Vectors, force: Vectors, edges, rest, stiffness, free):
    for e in ut.parallel(edges.shape[0]):
        i, j = edges[e, 0], edges[e, 1]
        d = x[j] - x[i]
        pull = d * (stiffness[e] * (1.0 - rest[e] / ut.norm(d)))
        force[i] += pull
        force[j] -= pull
    for i in ut.parallel(x.shape[0]):
        v[i] = (v[i] + (force[i] + ut.vec(*cases.GRAVITY)) * cases.SPRING_DT) * (
            cases.DAMPING * free[i]
        )
        x[i] += v[i] * cases.SPRING_DT
        force[i] = ut.vec(0.0, 0.0, 0.0)


@ut.func
def distance(p, centres, radii):
    total = 0.0
    for s in range(radii.shape[0]):
        total += ut.exp(-cases.SHARPNESS * (ut.norm(p - centres[s]) - radii[s]))
    return -ut.log(total) / cases.SHARPNESS


@ut.kernel
def raymarch_kernel(dirs: Vectors, centres: Vectors, radii, out):
    for r in ut.parallel(dirs.shape[0]):
        t = 0.0
        for _ in range(cases.MAX_STEPS):
            d = distance(ut.vec(*cases.EYE) + dirs[r] * t, centres, radii)
            if d < cases.HIT or t > cases.FAR:
                break
            t += d
        out[r] = min(t, cases.FAR)


@ut.kernel
def weighted_sum(out, weight):
    total = 0.0
    for i in ut.parallel(out.shape[0]):
        total += out[i] * weight[i]
    return total


def filled_by(kernel: Any, *names: str) -> Callable[[Inputs], Any]:
    def run(a: Inputs) -> Any:
        out = ut.empty_like(a["weight"])
        kernel(*(a[name] for name in names), out)
        return out

    return run


def scattered_by(name: str) -> Callable[[Inputs], Any]:
    return lambda a: getattr(ut.ops, name)(a["src"], a["index"], dim=0, dim_size=len(a["weight"]))


def wave(a: Inputs) -> Any:
    u, older = a["u0"].copy(), a["u0"].copy()
    for _ in range(a["steps"]):
        wave_step(u, older, a["speed"])
        u, older = older, u
    return u


def springs(a: Inputs) -> Any:
    x, v, force = a["x0"].copy(), a["v0"].copy(), ut.zeros_like(a["x0"])
    for _ in range(a["steps"]):
        springs_step(x, v, force, a["edges"], a["rest"], a["stiffness"], a["free"])
    return x


PROGRAMS = {
    "pointwise": filled_by(pointwise_kernel, "x", "y"),
    "softmax": filled_by(softmax_kernel, "x"),
    "scatter_sum": scattered_by("scatter_sum"),
    "scatter_mul": scattered_by("scatter_mul"),
    "nbody": filled_by(nbody_kernel, "pos", "mass"),
    "wave": wave,
    "springs": springs,
    "raymarch": filled_by(raymarch_kernel, "dirs", "centres", "radii"),
}


def build(case_name: str, inputs: Inputs) -> Built:
    program, wrt = PROGRAMS[case_name], CASES[case_name].wrt
    a = {k: ut.asarray(v) if isinstance(v, np.ndarray) else v for k, v in inputs.items()}

    @ut.jit
    @ut.value_and_grad
    def loss(varied: Inputs) -> Any:
        return weighted_sum(program(a | varied).reshape(-1), a["weight"].reshape(-1))

    def value_and_grad() -> tuple[float, dict[str, Any]]:
        value, grads = loss({k: a[k] for k in wrt})
        return float(value), {k: np.asarray(g) for k, g in grads.items()}

    forward = ut.jit(program)
    return lambda: np.asarray(forward(a)), value_and_grad
