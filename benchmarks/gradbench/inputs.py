"""Random inputs of any size, in the form that GradBench's messages have."""

from typing import Any

import numpy as np

Random = np.random.Generator


def lse(random: Random, n: int) -> Any:
    return {"x": random.random(n)}


def llsq(random: Random, n: int, m: int) -> Any:
    return {"x": random.uniform(-1, 1, m), "n": n}


def det(random: Random, ell: int) -> Any:
    return {"A": random.uniform(-1, 1, ell * ell), "ell": ell}


def ode(random: Random, n: int, s: int) -> Any:
    return {"x": random.random(n), "s": s}


def gmm(random: Random, d: int, k: int, n: int) -> Any:
    shapes = {"x": (n, d), "alpha": (k,), "mu": (k, d), "q": (k, d), "l": (k, d * (d - 1) // 2)}
    arrays = {name: random.normal(size=shape) for name, shape in shapes.items()}
    return {"d": d, "k": k, "n": n, "m": 0, "gamma": 1.0, **arrays}


def kmeans(random: Random, k: int, n: int, d: int) -> Any:
    points = random.random((n, d))
    return {"points": points, "centroids": points[:k] + 1e-3}  # so that no cluster is empty


def lstm(random: Random, layers: int, c: int, b: int) -> Any:
    return {
        "main_params": random.random((2 * layers, 4 * b)),
        "extra_params": random.random((3, b)),
        "state": random.random((2 * layers, b)),
        "sequence": random.integers(2, size=(c, b)),
    }


def ba(random: Random, n: int, m: int, p: int) -> Any:
    camera, point, feature = random.random(11), random.random(3) + 5, random.random(2)
    return {"n": n, "m": m, "p": p, "cam": camera, "x": point, "w": 0.4, "feat": feature}


def ht(random: Random, vertices: int, points: int) -> Any:
    """The "complicated" kind, with as many bones as GradBench's hands."""
    bones = 22
    transforms = np.eye(4) + 0.1 * random.normal(size=(2, bones, 4, 4))
    model = {
        "parents": [-1, *(0 if bone % 4 == 1 else bone - 1 for bone in range(1, bones))],
        "base_relatives": transforms[0],
        "inverse_base_absolutes": transforms[1],
        "base_positions": random.random((vertices, 4)),
        "weights": random.dirichlet(np.ones(bones), vertices),
        "triangles": random.integers(vertices, size=(2 * vertices, 3)),
        "is_mirrored": False,
    }
    matches = random.integers(vertices, size=points)
    data = {"model": model, "correspondences": matches, "points": random.random((points, 3))}
    return {"theta": random.random(26), "us": random.random((points, 2)) / 2, "data": data}
