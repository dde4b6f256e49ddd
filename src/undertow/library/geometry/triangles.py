"""Distances, rays and normals for one triangle, with no branches, so that SIMD lanes take 16."""

import math
from typing import Any

import numpy as np

import undertow as ut
from undertow.language.intrinsics import fma, rounded_product


@ut.func
def rounding(x: Any) -> Any:
    """Returns a bound on the relative error of a few operations in the dtype of `x`."""
    return 8 * float(np.finfo(x.dtype).eps)


@ut.func
def _area_vector(ab: Any, ac: Any) -> Any:
    """Returns `cross(ab, ac) * scale`, that `scale`, and whether it is more than rounding error.

    The scale brings it near 1, so that its square is in range for a triangle of any usual size.
    """
    scale = ut.detach(1 / (ab @ ab + ac @ ac))
    normal = ut.cross(ab, ac) * scale
    error = rounding(normal) ** 2 * (ab @ ab * scale) * (ac @ ac * scale)
    return normal, scale, normal @ normal > error


@ut.func
def unit_normal(a: Any, b: Any, c: Any) -> Any:
    """Returns zeros if the triangle is degenerate."""
    normal, _, has_area = _area_vector(b - a, c - a)
    return ut.where(has_area, normal * ut.rsqrt(normal @ normal), 0)


@ut.func
def _closest_on_edge(edge: Any, offset: Any) -> Any:
    along, length = edge @ offset, edge @ edge
    t = ut.where(along <= 0, 0, ut.where(along >= length, 1, along / length))
    gap = offset - t * edge
    return t, gap @ gap


@ut.func
def closest(p: Any, a: Any, b: Any, c: Any) -> Any:
    """Returns the closest point's `uv` and squared distance, and whether it is right below `p`."""
    ab, ac, ap = b - a, c - a, p - a
    s, square = _closest_on_edge(ab, ap)
    t, other = _closest_on_edge(ac, ap)
    uv = ut.where(other < square, ut.vec(0, t), ut.vec(s, 0))
    square = ut.where(other < square, other, square)
    t, other = _closest_on_edge(c - b, p - b)
    uv = ut.where(other < square, ut.vec(1 - t, t), uv)
    square = ut.where(other < square, other, square)
    normal, scale, has_area = _area_vector(ab, ac)
    turned = ut.cross(normal, ap) * (scale / (normal @ normal))
    u, v = turned @ ac, -(turned @ ab)
    gap = ap - u * ab - v * ac
    # In a sliver, rounding can put `u` and `v` far off, and an edge is then nearer.
    is_nearest = gap @ gap <= square + rounding(gap) * (square + rounding(gap) * (ap @ ap))
    is_below = has_area & (u >= 0) & (v >= 0) & (u + v <= 1) & is_nearest
    return ut.where(is_below, ut.vec(u, v), uv), ut.where(is_below, gap @ gap, square), is_below


@ut.func
def angle_around(p: Any, a: Any, b: Any, c: Any, tolerance: Any) -> Any:
    """Returns the angle that the triangle fills around `p`, which is on an edge or is apart."""
    normal, scale, has_area = _area_vector(b - a, c - a)
    along, across = -1.0, 0.0
    for corner, second, third in (a, b, c), (b, c, a), (c, a, b):
        is_here = (p - corner) @ (p - corner) <= tolerance**2
        along = ut.where(is_here, (second - corner) @ (third - corner) * scale, along)
        across = ut.where(is_here, ut.sqrt(normal @ normal), across)
    touches = has_area & (closest(p, a, b, c)[1] <= tolerance**2)
    return ut.where(touches, ut.atan2(across, along), 0)


@ut.func
def _side(p: Any, q: Any) -> Any:
    """Returns the cross product of `p` and `q` in x and y. Swapping them changes only its sign."""
    first, second = rounded_product(p.x, q.y), rounded_product(p.y, q.x)
    return (first - second) + ut.detach(fma(p.x, q.y, -first) - fma(p.y, q.x, -second))


@ut.func
def intersect(direction: Any, a: Any, b: Any, c: Any) -> Any:
    """Returns `uv` and the distance of a ray from the origin, or infinity if it misses.

    `direction` has length 1, and its greatest component is z. The corners are sheared so that the
    ray becomes the z axis. Triangles that share an edge then agree exactly on which side of it the
    ray passes, so none slips between them. The method is that of Woop, Benthin and Wald.
    """
    shear = -direction / direction.z
    a, b, c = [ut.vec(fma(shear.x, p.z, p.x), fma(shear.y, p.z, p.y), p.z) for p in (a, b, c)]
    w, u, v = _side(b, c), _side(c, a), _side(a, b)
    is_inside = (w >= 0) & (u >= 0) & (v >= 0) | (w <= 0) & (u <= 0) & (v <= 0)
    scale = 1 / (w + u + v)
    distance = (w * a.z + u * b.z + v * c.z) * scale * (1 / direction.z)
    return ut.vec(u, v) * scale, ut.where(is_inside & (distance >= 0), distance, math.inf)
