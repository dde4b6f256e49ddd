"""The workloads in Taichi: fields, kernels and `ti.ad.Tape`.

Taichi's autodiff forbids overwriting a field element, so simulations keep every time
step when differentiated. Forward-only runs reuse a ring of two or three states.
Kernels and `ti.func`s are unannotated where Taichi would read a hint as one of its types.
"""

from collections.abc import Callable
from typing import Any

import cases as c
import numpy as np
import taichi as ti
from cases import Built, Inputs

Field = Any
Fields = dict[str, Field]
# A model takes "will this run be differentiated?" and fills the field `out`.
Model = Callable[[bool], None]


@ti.ad.no_grad
def fill(field: Field, value: float) -> None:
    field.fill(value)


def pointwise(a: Fields, out: Field) -> Model:
    xs, ys = a["x"], a["y"]

    @ti.kernel
    def chain():
        for i in out:
            x, y = xs[i], ys[i]
            t = ti.tanh(x * y)
            u = t + ti.exp(-x * x) * ti.sin(3 * y)
            if x > 0:
                out[i] = ti.sqrt(1 + u * u)
            else:
                out[i] = 0.5 * u * t

    return lambda taped: chain()


def softmax(a: Fields, out: Field) -> Model:
    """The taped sum accumulates in a field: a local accumulator gets a wrong gradient.

    The row maximum is kept off the tape; the result does not depend on it.
    """
    x = a["x"]
    rows, cols = x.shape
    top = ti.field(ti.f32, rows)
    total = ti.field(ti.f32, rows, needs_grad=True)

    @ti.kernel
    def row_max():
        for i in range(rows):
            m = x[i, 0]
            for j in range(cols):
                m = ti.max(m, x[i, j])
            top[i] = m
            total[i] = 0.0

    @ti.kernel
    def row_sum():
        for i in range(rows):
            s = 0.0
            for j in range(cols):
                s += ti.exp(x[i, j] - top[i])
            total[i] = s

    @ti.kernel
    def row_sum_in_field():
        for i in range(rows):
            for j in range(cols):
                total[i] += ti.exp(x[i, j] - top[i])

    @ti.kernel
    def normalise():
        for i, j in out:
            out[i, j] = ti.exp(x[i, j] - top[i]) / total[i]

    @ti.ad.no_grad
    def prepare() -> None:
        row_max()

    def model(taped: bool) -> None:
        prepare()
        (row_sum_in_field if taped else row_sum)()
        normalise()

    return model


def scatter_sum(a: Fields, out: Field) -> Model:
    src, index = a["src"], a["index"]

    @ti.kernel
    def scatter():
        for i, j in src:
            out[index[i], j] += src[i, j]

    def model(taped: bool) -> None:
        fill(out, 0)
        scatter()

    return model


def scatter_mul(a: Fields, out: Field) -> Model:
    """`ti.atomic_mul` with a hand-written adjoint, valid for non-zero values."""
    src, index = a["src"], a["index"]

    @ti.kernel
    def scatter():
        for i, j in src:
            ti.atomic_mul(out[index[i], j], src[i, j])

    @ti.kernel
    def scatter_adjoint():
        for i, j in src:
            src.grad[i, j] = out.grad[index[i], j] * out[index[i], j] / src[i, j]

    @ti.ad.grad_replaced
    def product() -> None:
        out.fill(1)
        scatter()

    @ti.ad.grad_for(product)
    def product_adjoint() -> None:
        scatter_adjoint()

    return lambda taped: product()


def nbody(a: Fields, out: Field) -> Model:
    """The taped sum accumulates in a field: a local accumulator gets a wrong gradient."""
    pos, mass = a["pos"], a["mass"]
    n = mass.shape[0]

    @ti.func
    def pull(i, j):
        d = pos[j] - pos[i]
        inv = ti.rsqrt(d.norm_sqr() + c.SOFTENING)
        return mass[j] * inv * inv * inv * d

    @ti.kernel
    def accelerate():
        for i in range(n):
            acc = ti.Vector([0.0, 0.0, 0.0])
            for j in range(n):
                acc += pull(i, j)
            out[i] = acc

    @ti.kernel
    def accelerate_in_field():
        for i in range(n):
            for j in range(n):
                out[i] += pull(i, j)

    def model(taped: bool) -> None:
        if taped:
            fill(out, 0)
            accelerate_in_field()
        else:
            accelerate()

    return model


def wave(a: Fields, out: Field) -> Model:
    u0, speed, steps = a["u0"], a["speed"], a["steps"]
    n = u0.shape[0]
    u = ti.field(ti.f32, (steps + 2, n, n), needs_grad=True)

    @ti.kernel
    def start():
        for i, j in u0:
            u[0, i, j] = u0[i, j]
            u[1, i, j] = u0[i, j]

    @ti.kernel
    def step(p: ti.i32, t: ti.i32, q: ti.i32):
        for i, j in ti.ndrange((1, n - 1), (1, n - 1)):
            mid = u[t, i, j]
            lap = u[t, i - 1, j] + u[t, i + 1, j] + u[t, i, j - 1] + u[t, i, j + 1] - 4 * mid
            u[q, i, j] = 2 * mid - u[p, i, j] + (c.WAVE_DT * speed[i, j]) ** 2 * lap

    @ti.kernel
    def finish(t: ti.i32):
        for i, j in out:
            out[i, j] = u[t, i, j]

    def model(taped: bool) -> None:
        slots = steps + 2 if taped else 3
        start()
        for t in range(steps):
            step(t % slots, (t + 1) % slots, (t + 2) % slots)
        finish((steps + 1) % slots)

    return model


def springs(a: Fields, out: Field) -> Model:
    x0, v0, edges, rest = a["x0"], a["v0"], a["edges"], a["rest"]
    stiffness, free, steps = a["stiffness"], a["free"], a["steps"]
    n = x0.shape[0]
    x, v, f = (ti.Vector.field(3, ti.f32, (steps + 1, n), needs_grad=True) for _ in range(3))

    @ti.kernel
    def start():
        for i in x0:
            x[0, i] = x0[i]
            v[0, i] = v0[i]
            f[0, i] = [0.0, 0.0, 0.0]

    @ti.kernel
    def forces(t: ti.i32):
        for e in rest:
            i, j = edges[e, 0], edges[e, 1]
            d = x[t, j] - x[t, i]
            pull = stiffness[e] * (1 - rest[e] / d.norm()) * d
            f[t, i] += pull
            f[t, j] -= pull

    @ti.kernel
    def advance(t: ti.i32, q: ti.i32):
        for i in x0:
            w = c.DAMPING * free[i] * (v[t, i] + c.SPRING_DT * (f[t, i] + ti.Vector(c.GRAVITY)))
            v[q, i] = w
            x[q, i] = x[t, i] + c.SPRING_DT * w
            f[q, i] = [0.0, 0.0, 0.0]

    @ti.kernel
    def finish(t: ti.i32):
        for i in out:
            out[i] = x[t, i]

    def model(taped: bool) -> None:
        slots = steps + 1 if taped else 2
        start()
        for t in range(steps):
            forces(t % slots)
            advance(t % slots, (t + 1) % slots)
        finish(steps % slots)

    return model


def raymarch(a: Fields, out: Field) -> Model:
    """Autodiff rejects `while` and `break`, so the taped version is a launch per step."""
    dirs, centres, radii = a["dirs"], a["centres"], a["radii"]
    ts = ti.field(ti.f32, (c.MAX_STEPS + 1, *out.shape), needs_grad=True)
    stop = ti.field(ti.i32, out.shape)

    @ti.func
    def sdf(p):
        total = 0.0
        for s in ti.static(range(c.SPHERES)):
            total += ti.exp(-c.SHARPNESS * ((p - centres[s]).norm() - radii[s]))
        return -ti.log(total) / c.SHARPNESS

    @ti.kernel
    def march():
        for r in out:
            t = 0.0
            for _ in range(c.MAX_STEPS):
                d = sdf(ti.Vector(c.EYE) + t * dirs[r])
                if d < c.HIT or t > c.FAR:
                    break
                t += d
            out[r] = ti.min(t, c.FAR)

    @ti.kernel
    def step(k: ti.i32):
        for r in out:
            if k < stop[r]:
                t = ts[k, r]
                d = sdf(ti.Vector(c.EYE) + t * dirs[r])
                if d < c.HIT or t > c.FAR:
                    stop[r] = k
                else:
                    ts[k + 1, r] = t + d

    @ti.kernel
    def finish():
        for r in out:
            out[r] = ti.min(ts[stop[r], r], c.FAR)

    def model(taped: bool) -> None:
        if taped:
            fill(stop, c.MAX_STEPS)
            for k in range(c.MAX_STEPS):
                step(k)
            finish()
        else:
            march()

    return model


def field_like(array: c.Array, needs_grad: bool) -> Field:
    """A field holding a copy of `array`; (n, 3) arrays become vector fields."""
    dtype = ti.i32 if array.dtype.kind == "i" else ti.f32
    if array.shape[1:] == (3,):
        field = ti.Vector.field(3, dtype, len(array), needs_grad=needs_grad)
    else:
        field = ti.field(dtype, array.shape, needs_grad=needs_grad)
    field.from_numpy(array)
    return field


def load(
    case_name: str, inputs: Inputs
) -> tuple[Fields, Callable[[], c.Array], Callable[[], Field]]:
    """Returns the inputs as fields, the forward run, and a taped run that returns the loss."""
    wrt = c.CASES[case_name].wrt
    a = {k: field_like(v, k in wrt) if isinstance(v, np.ndarray) else v for k, v in inputs.items()}
    weight = a["weight"]
    out = field_like(np.zeros_like(inputs["weight"]), needs_grad=True)
    loss = ti.field(ti.f32, (), needs_grad=True)
    model = globals()[case_name](a, out)
    vector = isinstance(out, ti.MatrixField)

    @ti.kernel
    def weigh():
        for i in ti.grouped(out):
            if ti.static(vector):
                loss[None] += out[i].dot(weight[i])
            else:
                loss[None] += out[i] * weight[i]

    def forward() -> c.Array:
        model(False)
        return out.to_numpy()

    def differentiate() -> Field:
        with ti.ad.Tape(loss):
            model(True)
            weigh()
        return loss

    return a, forward, differentiate


def build(case_name: str, inputs: Inputs) -> Built:
    """Results are copied out with `to_numpy`: fields offer no zero-copy view."""
    ti.init(arch=ti.cpu, offline_cache=False)
    a, forward, differentiate = load(case_name, inputs)

    def value_and_grad() -> tuple[float, dict[str, c.Array]]:
        return differentiate()[None], {k: a[k].grad.to_numpy() for k in c.CASES[case_name].wrt}

    return forward, value_and_grad
