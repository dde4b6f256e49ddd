"""The workloads in Dr.Jit's LLVM backend: flat traced arrays and `dr.backward`.

Set DRJIT_LIBLLVM_PATH if Dr.Jit cannot find LLVM. Every call is traced afresh and hits
the kernel cache. (n, 3) arrays become `Array3f`; all others are flattened.
"""

import cases as c
import drjit as dr
import numpy as np
from cases import Built, Inputs
from drjit.llvm.ad import Array3f, Bool, Float, UInt32


def pointwise(a: Inputs) -> Float:
    x, y = a["x"], a["y"]
    t = dr.tanh(x * y)
    u = t + dr.exp(-x * x) * dr.sin(3 * y)
    return dr.select(x > 0, dr.sqrt(1 + u * u), 0.5 * u * t)


def softmax(a: Inputs) -> Float:
    x, cols = a["x"], a["shape"][1]
    e = dr.exp(x - dr.repeat(dr.block_reduce(dr.ReduceOp.Max, dr.detach(x), cols), cols))
    return e / dr.repeat(dr.block_sum(e, cols), cols)


def _scatter_add(a: Inputs, values: Float) -> Float:
    buckets, cols = a["shape"]
    i = dr.arange(UInt32, len(values))
    out = dr.zeros(Float, buckets * cols)
    dr.scatter_add(out, values, dr.gather(UInt32, a["index"], i // cols) * cols + i % cols)
    return out


def scatter_sum(a: Inputs) -> Float:
    return _scatter_add(a, a["src"])


def scatter_mul(a: Inputs) -> Float:
    """Dr.Jit has no scatter product; a sum of logarithms is valid for positive values."""
    return dr.exp(_scatter_add(a, dr.log(a["src"])))


def nbody(a: Inputs) -> Array3f:
    """A symbolic loop; `max_iterations=-1` declares it a plain sum for reverse mode."""
    pos, mass = a["pos"], a["mass"]
    n = len(mass)

    def body(j: UInt32, acc: Array3f) -> tuple[UInt32, Array3f]:
        d = dr.gather(Array3f, pos, j) - dr.gather(Array3f, pos, i)
        inv = dr.rsqrt(dr.squared_norm(d) + c.SOFTENING)
        return j + 1, acc + dr.gather(Float, mass, j) * inv * inv * inv * d

    i = dr.arange(UInt32, n)
    start = dr.zeros(UInt32, n), dr.zeros(Array3f, n)
    return dr.while_loop(start, lambda j, acc: j < n, body, max_iterations=-1)[1]


def wave(a: Inputs) -> Float:
    n = a["shape"][0]
    i = dr.arange(UInt32, n * n)
    inside = (i >= n) & (i < n * n - n) & (i % n > 0) & (i % n < n - 1)
    k = dr.square(c.WAVE_DT * a["speed"])
    dr.eval(inside, k)
    prev = u = a["u0"]
    for _ in range(a["steps"]):
        lap = sum(dr.gather(Float, u, j, inside) for j in (i - n, i + n, i - 1, i + 1)) - 4 * u
        prev, u = u, 2 * u - prev + k * lap
        dr.eval(u)
    return u


class EvaluateGradient(dr.CustomOp):
    """An identity that evaluates its gradient, so adjoint kernels do not grow with each step."""

    def eval(self, state: tuple[dr.ArrayBase, ...]) -> tuple[dr.ArrayBase, ...]:
        return state

    def backward(self) -> None:
        grad = self.grad_out()
        dr.eval(grad)
        self.set_grad_in("state", grad)


def springs(a: Inputs) -> Array3f:
    e = dr.arange(UInt32, len(a["rest"]))
    i, j = dr.gather(UInt32, a["edges"], 2 * e), dr.gather(UInt32, a["edges"], 2 * e + 1)
    dr.eval(i, j)
    x, v, k = a["x0"], a["v0"], a["stiffness"]
    for _ in range(a["steps"]):
        d = dr.gather(Array3f, x, j) - dr.gather(Array3f, x, i)
        pull = k * (1 - a["rest"] * dr.rsqrt(dr.squared_norm(d))) * d
        f = dr.zeros(Array3f, dr.width(x))
        dr.scatter_add(f, pull, i)
        dr.scatter_add(f, -pull, j)
        v = c.DAMPING * a["free"] * (v + c.SPRING_DT * (f + Array3f(c.GRAVITY)))
        x = x + c.SPRING_DT * v
        dr.eval(x, v)
        if dr.grad_enabled(k):
            x, v, k = dr.custom(EvaluateGradient, state=(x, v, k))
    return x


def raymarch(a: Inputs) -> Float:
    """A symbolic loop; `max_iterations` bounds the state kept for reverse mode."""
    spheres = [
        (dr.gather(Array3f, a["centres"], UInt32(s)), dr.gather(Float, a["radii"], UInt32(s)))
        for s in range(c.SPHERES)
    ]
    dr.make_opaque(spheres)

    def body(t: Float, k: UInt32, live: Bool) -> tuple[Float, UInt32, Bool]:
        p = Array3f(c.EYE) + t * a["dirs"]
        total = sum(dr.exp(-c.SHARPNESS * (dr.norm(p - o) - r)) for o, r in spheres)
        d = -dr.log(total) / c.SHARPNESS
        go = (d >= c.HIT) & (t <= c.FAR)
        return dr.select(go, t + d, t), k + 1, go & (k + 1 < c.MAX_STEPS)

    n = dr.width(a["dirs"])
    start = dr.zeros(Float, n), dr.zeros(UInt32, n), dr.full(Bool, True, n)
    t = dr.while_loop(start, lambda t, k, live: live, body, max_iterations=c.MAX_STEPS)[0]
    return dr.select(t < c.FAR, t, c.FAR)  # dr.minimum aborts the process under LLVM 15.


def _upload(array: c.Array) -> Float | UInt32 | Array3f:
    if array.dtype.kind == "i":
        return UInt32(array.ravel().astype(np.uint32))
    return Array3f(array.T.copy()) if array.shape[1:] == (3,) else Float(array.ravel())


def _download(array: Float | Array3f, like: c.Array) -> c.Array:
    return array.numpy().T.reshape(like.shape)


def build(case_name: str, inputs: Inputs) -> Built:
    model, wrt = globals()[case_name], c.CASES[case_name].wrt
    a = {k: _upload(v) if isinstance(v, np.ndarray) else v for k, v in inputs.items()}
    a["shape"] = inputs["weight"].shape

    def value_and_grad() -> tuple[float, dict[str, c.Array]]:
        params = {k: type(a[k])(a[k]) for k in wrt}
        dr.enable_grad(params)
        loss = dr.sum(model(a | params) * a["weight"], axis=None)
        dr.backward(loss)
        grads = dr.grad(params)
        dr.eval(loss, grads)
        return loss[0], {k: _download(g, inputs[k]) for k, g in grads.items()}

    return lambda: _download(model(a), inputs["weight"]), value_and_grad
