"""Small matrices: the neo-Hookean energy of a mesh of 196,608 tetrahedra."""

from itertools import permutations
from typing import Any

import jax.numpy as jnp
import numpy as np

import undertow as ut

WRT = (0, 1)
CUBES, LAME = 32, 4.0


def inputs(rng: np.random.Generator) -> Any:
    n = CUBES + 1
    rest = np.indices((n, n, n)).reshape(3, -1).T + rng.uniform(-0.1, 0.1, (n**3, 3))
    corners = np.arange(n**3).reshape(n, n, n)[:-1, :-1, :-1].reshape(-1, 1, 1)
    paths = [np.cumsum([0, *steps]) for steps in permutations([1, n, n * n])]
    tets = np.int32(corners + paths).reshape(-1, 4)
    edges = (rest[tets[:, 1:]] - rest[tets[:, :1]]).transpose(0, 2, 1)
    x, shear = rest + rng.uniform(-0.05, 0.05, rest.shape), rng.uniform(1, 2, len(tets))
    return x, shear, tets, np.linalg.inv(edges), abs(np.linalg.det(edges)) / 6


@ut.kernel
def in_undertow(
    x: ut.Array[ut.vec3], shear: Any, tets: Any, inverse: ut.Array[ut.mat33], volume: Any
) -> Any:
    energy = 0.0
    for t in ut.parallel(len(tets)):
        origin = x[tets[t, 0]]
        edges = ut.mat([x[tets[t, 1]] - origin, x[tets[t, 2]] - origin, x[tets[t, 3]] - origin])
        f = edges.T @ inverse[t]
        swell = ut.log(ut.det(f))
        energy += volume[t] * (shear[t] * ((ut.sum(f * f) - 3) / 2 - swell) + LAME / 2 * swell**2)
    return energy


def in_jax(x: Any, shear: Any, tets: Any, inverse: Any, volume: Any) -> Any:
    corners = x[tets]
    f = jnp.einsum("tki,tkj->tij", corners[:, 1:] - corners[:, :1], inverse)
    swell = jnp.log(jnp.linalg.det(f))
    return volume @ (shear * (((f * f).sum((1, 2)) - 3) / 2 - swell) + LAME / 2 * swell**2)
