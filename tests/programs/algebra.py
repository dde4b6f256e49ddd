"""Decompositions, structs, and derivatives taken inside kernels."""

import numpy as np

import undertow as ut
from tests.programs.corpus import case, loss


@ut.kernel
def _stress(strain: ut.Array[ut.mat33]):
    for i in ut.parallel(strain.shape[0]):
        f = ut.eye(3) + strain[i]
        r, _ = ut.polar(f)
        j = ut.det(f)
        strain[i] = 2.0 * (f - r) + (j - 1.0) * j * ut.inverse(f).T


@case(("n", 3, 3), low=-0.2, high=0.2)
def corotated_stress(strain):
    _stress(strain)
    return loss(strain)


@case((2, 3, 3), low=0.0, high=0.0, scales=False)
def corotated_stress_at_rest(strain):
    _stress(strain)
    return loss(strain)


@ut.kernel
def _spectrum(m: ut.Array[ut.mat22], y):
    for i in ut.parallel(m.shape[0]):
        a = m[i] + ut.mat([[2.0, 0.0], [0.0, 0.5]])
        u, s, vt = ut.svd(a)
        w, _ = ut.eigh(a + a.T)
        y[i] = ut.log(s[0]) + s[1] * (u @ vt)[0, 1] + w[0] + ut.solve(a, s)[1]


@case(("n", 2, 2), low=-0.2, high=0.2)
def decompositions(m):
    y = ut.zeros(m.shape[0], m.dtype)
    _spectrum(m, y)
    return loss(y)


@ut.struct
class Body:
    position: ut.vec2
    mass: float


@ut.func
def _fall(body, dt):
    body.position[1] -= dt * body.mass
    body.mass *= body.position[0]


@ut.kernel
def _bodies(x, y):
    for i in ut.parallel(y.shape[0]):
        body = Body(ut.vec(x[i, 0], x[i, 1]), x[i, 2])
        for _ in range(i % 4):
            _fall(body, 0.1)
        y[i] = body.mass * ut.norm(body.position)


@case(("n", 3))
def structs(x):
    y = ut.zeros(x.shape[0], x.dtype)
    _bodies(x, y)
    return loss(y)


@ut.func
def _energy(p, k):
    e = 0.0
    for n in range(1, 4):
        e += ut.cos(ut.dot(p, p) * k / n) * p[0]
    return e


_slope = ut.grad(_energy)


@ut.kernel
def _descend(x: ut.Array[ut.vec2], k):
    for i in ut.parallel(x.shape[0]):
        x[i] = x[i] - 0.05 * _slope(x[i], k[0])


@case(("n", 2), (1,), scales=False)
def force_from_an_energy(x, k):
    _descend(x, k)
    _descend(x, k)
    return loss(x)


@ut.func
def _integrate(f, upper):
    total = 0.0
    for k in range(8):
        total += f((k + 0.5) * upper / 8) * upper / 8
    return total


@ut.func
def _bell(t):
    return np.exp(-t * t)


@ut.kernel
def _areas(x):
    for i in ut.parallel(x.shape[0]):
        x[i] = _integrate(_bell, x[i])


@case(("n",))
def func_as_an_argument(x):
    _areas(x)
    return loss(x)
