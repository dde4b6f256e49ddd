"""Vectors and matrices."""

import undertow as ut
from tests.programs.corpus import case, loss


@ut.kernel
def _products(v: ut.Array[ut.vec3], m: ut.Array[ut.mat33]):
    for i in ut.parallel(v.shape[0]):
        a = m[i] @ m[i].T + ut.outer(v[i], v[i])
        v[i] = v[i] @ a + m[i] @ ut.cross(v[i], ut.vec(1.0, 2.0, ut.trace(a)))


@case(("n", 3), ("n", 3, 3))
def three_products(v, m):
    _products(v, m)
    return loss(v)


@ut.kernel
def _components(v: ut.Array[ut.vec3]):
    for i in ut.parallel(v.shape[0]):
        p = v[i]
        p[0] = p[0] * p[1]
        p[i % 3] = ut.sin(p[0]) * p[2]
        v[i] = ut.normalize(p) * ut.dot(p, v[i])


@case(("n", 3))
def component_overwrite(v):
    _components(v)
    return loss(v)


@ut.func
def _bounce(position, velocity):
    if position[1] < 1.0:
        velocity[1] = -velocity[1] * position[1]
        position[1] = 1.0
    return ut.norm(velocity)


@ut.kernel
def _advance(x: ut.Array[ut.vec2], v: ut.Array[ut.vec2]):
    for i in ut.parallel(x.shape[0]):
        position, velocity = x[i], v[i]
        speed = _bounce(position, velocity)
        x[i] = position + velocity * speed


@case(("n", 2), ("n", 2))
def inout_parameters(x, v):
    _advance(x, v)
    return loss(x)


@ut.kernel
def _pull(x: ut.Array[ut.vec3], force: ut.Array[ut.vec3]):
    n = x.shape[0]
    for e in ut.parallel(2 * n):
        a, b = e % n, (e + 1 + e // n) % n
        d = x[b] - x[a]
        f = d * (1.0 - 0.3 / ut.norm(d))
        force[a] += f
        force[b] -= f


@case(("n", 3))
def spring_forces(x):
    force = ut.zeros_like(x)
    _pull(x, force)
    return loss(force)
