"""The workloads in eager PyTorch. `wrap` marks the units that torch.compile is given."""

from collections.abc import Callable
from typing import Any

import cases as c
import numpy as np
import torch
import torch.nn.functional as F
from cases import Built, Inputs
from torch import Tensor

Model = Callable[[], Tensor]
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def pointwise(a: Inputs, wrap: Wrap) -> Model:
    @wrap
    def chain(x: Tensor, y: Tensor) -> Tensor:
        t = torch.tanh(x * y)
        u = t + torch.exp(-x * x) * torch.sin(3 * y)
        return torch.where(x > 0, torch.sqrt(1 + u * u), 0.5 * u * t)

    return lambda: chain(a["x"], a["y"])


def softmax(a: Inputs, wrap: Wrap) -> Model:
    return wrap(lambda: torch.softmax(a["x"], dim=1))


def scatter_sum(a: Inputs, wrap: Wrap) -> Model:
    index = a["index"][:, None].expand_as(a["src"])
    return wrap(lambda: torch.zeros_like(a["weight"]).scatter_add_(0, index, a["src"]))


def scatter_mul(a: Inputs, wrap: Wrap) -> Model:
    index = a["index"][:, None].expand_as(a["src"])
    return wrap(lambda: torch.ones_like(a["weight"]).scatter_reduce(0, index, a["src"], "prod"))


def nbody(a: Inputs, wrap: Wrap) -> Model:
    """Blocks of 256 rows in eager mode, which keeps the temporaries in cache."""

    def block(rows: Tensor, pos: Tensor, mass: Tensor) -> Tensor:
        d = pos[:, None, :] - rows[:, :, None]
        inv = torch.rsqrt(d[0] * d[0] + d[1] * d[1] + d[2] * d[2] + c.SOFTENING)
        return (d * (mass * inv**3)).sum(dim=2)

    @wrap
    def model() -> Tensor:
        pos = a["pos"].T.contiguous()
        blocks = [pos] if torch.compiler.is_compiling() else pos.split(256, dim=1)
        return torch.cat([block(rows, pos, a["mass"]) for rows in blocks], dim=1).T

    return model


def wave(a: Inputs, wrap: Wrap) -> Model:
    @wrap
    def step(prev: Tensor, u: Tensor, k: Tensor) -> Tensor:
        p = F.pad(u, (1, 1, 1, 1))
        lap = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u
        return 2 * u - prev + k * lap

    def model() -> Tensor:
        k = (c.WAVE_DT * a["speed"][1:-1, 1:-1]) ** 2
        # Tracking both from the start spares torch.compile two recompilations.
        prev, u = (a["u0"][1:-1, 1:-1].clone().requires_grad_(k.requires_grad) for _ in range(2))
        for _ in range(a["steps"]):
            prev, u = u, step(prev, u, k)
        return F.pad(u, (1, 1, 1, 1))

    return model


def springs(a: Inputs, wrap: Wrap) -> Model:
    """State is stored as (3, n), so that the long axis is the one vectorised."""
    i, j = (e.expand(3, -1) for e in a["edges"].T.contiguous())
    gravity = torch.tensor(c.GRAVITY)[:, None]

    @wrap
    def step(x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        d = x.gather(1, j) - x.gather(1, i)
        pull = a["stiffness"] * (1 - a["rest"] * torch.rsqrt((d * d).sum(dim=0))) * d
        f = torch.zeros_like(x).scatter_add_(1, i, pull).scatter_add_(1, j, -pull)
        v = c.DAMPING * a["free"] * (v + c.SPRING_DT * (f + gravity))
        return x + c.SPRING_DT * v, v

    def model() -> Tensor:
        x, v = a["x0"].T.contiguous(), a["v0"].T.contiguous()
        x.requires_grad_(v.requires_grad)
        for _ in range(a["steps"]):
            x, v = step(x, v)
        return x.T

    return model


def raymarch(a: Inputs, wrap: Wrap) -> Model:
    """Finished rays are dropped from the batch after every step."""
    dirs = a["dirs"].T.contiguous()
    eye = torch.tensor(c.EYE)[:, None]

    @wrap
    def sdf(t: Tensor, rays: Tensor) -> Tensor:
        d = (eye + t * rays)[:, None, :] - a["centres"].T[:, :, None]
        gap = torch.sqrt((d * d).sum(dim=0)) - a["radii"][:, None]
        return -torch.log(torch.exp(-c.SHARPNESS * gap).sum(dim=0)) / c.SHARPNESS

    def model() -> Tensor:
        t = torch.zeros(dirs.shape[1], requires_grad=torch.is_grad_enabled())
        live = torch.arange(len(t))
        for _ in range(c.MAX_STEPS):
            now, rays = t.index_select(0, live), dirs.index_select(1, live)
            if wrap is not eager:
                torch._dynamo.maybe_mark_dynamic(now, 0)
                torch._dynamo.maybe_mark_dynamic(rays, 1)
            d = sdf(now, rays)
            go = ((d >= c.HIT) & (now <= c.FAR)).nonzero()[:, 0]
            if len(go) == 0:
                break
            live = live[go]
            t = t.index_add(0, live, d.index_select(0, go))
        return t.clamp(max=c.FAR)

    return model


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def build(case_name: str, inputs: Inputs, wrap: Wrap = eager) -> Built:
    """Indices become int64, which PyTorch's fast scatter paths expect."""
    a = dict(inputs)
    for k, v in inputs.items():
        if isinstance(v, np.ndarray):
            a[k] = torch.tensor(v, dtype=torch.int64 if v.dtype.kind == "i" else None)
    params = {k: a[k].requires_grad_() for k in c.CASES[case_name].wrt}
    model = globals()[case_name](a, wrap)

    def forward() -> c.Array:
        with torch.no_grad():
            return model().numpy()

    def value_and_grad() -> tuple[float, dict[str, c.Array]]:
        loss = torch.dot(model().flatten(), a["weight"].flatten())
        grads = torch.autograd.grad(loss, list(params.values()))
        return loss.item(), {k: g.numpy() for k, g in zip(params, grads, strict=True)}

    return forward, value_and_grad
