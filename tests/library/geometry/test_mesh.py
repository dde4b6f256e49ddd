"""Mesh queries, against solids whose answers are known and against brute force."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import nnls
from scipy.spatial import ConvexHull

import undertow as ut
from benchmarks.geometry import torus
from undertow.geometry import Mesh

Points = ut.Array[ut.vec3]


@ut.kernel
def probe(mesh, p: Points, direction: Points, reach, out):
    for i in ut.parallel(len(p)):
        out[i, 0] = mesh.signed_distance(p[i])
        for k, hit in enumerate((mesh.closest(p[i], reach), mesh.ray(p[i], direction[i], reach))):
            row = ut.vec(hit.distance, hit.found, hit.face, *hit.uv, *hit.point, *hit.normal)
            out[i, 1 + 11 * k : 12 + 11 * k] = row


def ask(mesh, p, direction=None, reach=np.inf):
    """Returns the signed distances, and a row of fields for each closest point and each ray."""
    out = np.zeros((len(p), 23))
    probe(
        mesh,
        np.ascontiguousarray(p),
        np.ones_like(p) if direction is None else direction,
        reach,
        out,
    )
    return out[:, 0], out[:, 1:12], out[:, 12:]


def hull(vertices):
    faces = ConvexHull(vertices).simplices
    inward = np.linalg.det(vertices[faces] - vertices.mean(axis=0)) < 0
    return vertices, np.where(inward[:, None], faces[:, ::-1], faces)


def repeated(vertices, faces):
    """Returns the same surface many times over, since each small size is compiled apart."""
    return Mesh(np.tile(vertices, (99, 1)), np.tile(faces, (99, 1)).astype(int))


CUBE = hull(np.indices((2, 2, 2)).reshape(3, -1).T * 2.0 - 1)


def test_closest_points_and_rays_agree_with_brute_force_on_a_soup_with_degenerate_faces():
    rng = np.random.default_rng(0)
    corners = rng.normal(size=(300, 1, 3)) + 0.3 * rng.normal(size=(300, 3, 3))
    corners[:30, 1] = corners[:30, 0]
    corners[20:60, 2] = 0.3 * corners[20:60, 0] + 0.7 * corners[20:60, 1]
    mesh = Mesh(rng.normal(size=(900, 3)), np.arange(900).reshape(-1, 3))
    mesh.refit(corners.reshape(-1, 3))
    p, directions = rng.normal(size=(2, 25, 3))
    _, closest, rays = ask(mesh, p, directions)
    for point, direction, near, ray in zip(p, directions, closest, rays, strict=True):
        weights = [nnls(np.r_[(face - point).T, [[1, 1, 1]]], [0, 0, 0, 1])[0] for face in corners]
        gaps = [w @ face / w.sum() - point for w, face in zip(weights, corners, strict=True)]
        assert_allclose(near[0], np.linalg.norm(gaps, axis=1).min())
        a, b, c = corners[60:].transpose(1, 0, 2)
        unit = np.broadcast_to(direction / np.linalg.norm(direction), a.shape)
        u, v, t = np.linalg.solve(np.stack([b - a, c - a, -unit], 2), (point - a)[..., None]).T[0]
        assert_allclose(
            ray[0], t[(u >= 0) & (v >= 0) & (u + v <= 1) & (t >= 0)].min(initial=np.inf)
        )
        for distance, found, face, u, v, *rest in near, ray:
            assert found == (face >= 0) == (distance < np.inf)
            if found:
                assert_allclose(np.array([1 - u - v, u, v]) @ corners[int(face)], rest[:3])
                assert_allclose(np.linalg.norm(rest[:3] - point), distance)
    for limited, free in zip(ask(mesh, p, directions, 0.2)[1:], (closest, rays), strict=True):
        assert_allclose(limited[:, 0], np.where(free[:, 0] <= 0.2, free[:, 0], np.inf))


def test_no_ray_slips_through_an_edge_or_a_vertex():
    vertices, faces = torus(3000)
    vertices, faces = vertices.astype(float), faces.astype(int)
    targets = np.r_[vertices, vertices[faces[:, :2]].mean(axis=1)]
    origins = targets * [1, 1, 0] / np.linalg.norm(targets[:, :2], axis=1, keepdims=True)
    depth, _, rays = ask(Mesh(vertices, faces), origins, targets - origins)
    assert_allclose(rays[:, 5:8], targets, atol=1e-5)
    assert (depth < 0).all()


def test_signs_are_right_at_edges_and_corners_of_unwelded_and_sharp_solids():
    vertices, faces = CUBE
    a, b, _ = vertices[faces[0]]
    soup = np.r_[vertices[faces].reshape(-1, 3), [a, (a + b) / 2, b]]  # The last face has no area.
    p = np.indices((9, 9, 9)).reshape(3, -1).T / 2 - 2
    excess = np.abs(p) - 1
    box = np.linalg.norm(np.maximum(excess, 0), axis=1) + np.minimum(excess.max(axis=1), 0)
    numbers = np.arange(len(soup)).reshape(-1, 3)
    depth, _, rays = ask(repeated(soup, numbers), p, np.tile([0.0, -0.0, 2.0], (len(p), 1)))
    assert_allclose(depth, box, atol=1e-15)
    assert_allclose(rays[:, 1], (excess[:, :2] <= 0).all(axis=1) & (p[:, 2] <= 1))
    assert_allclose(ask(repeated(soup, numbers[:, ::-1]), p)[0], -box, atol=1e-15)
    spike, p = (
        hull(np.r_[np.eye(3) * 0.05, [[1, 1, 1]]]),
        np.random.default_rng(0).normal(size=(999, 3)),
    )
    planes = ConvexHull(spike[0]).equations
    assert_allclose(
        np.sign(ask(repeated(*spike), p)[0]), np.sign((p @ planes[:, :3].T + planes[:, 3]).max(1))
    )


def test_derivatives_reach_vertices_and_queries_and_are_exact_on_the_surface():
    @ut.kernel
    def total(mesh, p: Points):
        result = 0.0
        for i in ut.parallel(len(p)):
            hit = mesh.ray(0.1 * p[i], p[i] + 0.2)
            result += ut.sin(mesh.signed_distance(p[i])) + hit.distance * hit.normal.x + hit.uv.y
        return result

    rng = np.random.default_rng(0)
    vertices, faces = CUBE
    args = vertices + 0.05 * rng.normal(size=(8, 3)), 1.2 * rng.normal(size=(10, 3))
    with ut.config(backend="python"):
        slopes = ut.grad(lambda v, p: total(Mesh(v, faces), p), (0, 1))(*args)

    def by_probing(v, p):
        mesh, p = repeated(v, faces), np.tile(p, (9, 1))
        rays = ask(mesh, 0.1 * p, p + 0.2)[2]
        return np.sum(np.sin(ask(mesh, p)[0]) + rays[:, 0] * rays[:, 8] + rays[:, 4]) / 9

    for k, slope in enumerate(slopes):
        step = 1e-6 * rng.normal(size=slope.shape)
        ends = [[x + s * step if n == k else x for n, x in enumerate(args)] for s in (1, -1)]
        above, below = (by_probing(*end) for end in ends)
        assert_allclose(np.vdot(slope, step), (above - below) / 2, rtol=1e-6)

    @ut.func
    def square(p: ut.vec3, mesh):
        return mesh.closest(p).distance ** 2

    with ut.config(backend="python"):
        hessian = ut.hessian(square)(np.array([0.5, 0.5, 1]), Mesh(*CUBE))
    assert_allclose(hessian, np.diag([0, 0, 2]))


def test_empty_meshes_and_bad_input(interpreted):
    depth, closest, rays = ask(Mesh(np.zeros((0, 3)), np.zeros((0, 3), int)), np.eye(3))
    assert np.isinf([depth, closest[:, 0], rays[:, 0]]).all() and (rays[:, 2] == -1).all()
    mesh = Mesh(*CUBE)
    for call, error, message in [
        (lambda: Mesh(np.eye(3), [[0, 1, -1]]), IndexError, "face 0 names vertex -1"),
        (lambda: Mesh(np.eye(3), np.eye(3)), TypeError, "must hold integers"),
        (lambda: Mesh(np.eye(3), [0, 1, 2]), ValueError, r"shape \(n, 3\)"),
        (lambda: mesh.refit(np.eye(3)), ValueError, r"keep the shape \(8, 3\)"),
        (lambda: mesh.refit(CUBE[0] * np.nan), ValueError, r"vertices\[0\]` holds NaN"),
        (lambda: ask(mesh, np.eye(3) * np.nan), ValueError, "`p` holds NaN"),
        (lambda: ask(mesh, np.eye(3), np.zeros((3, 3))), ValueError, "`direction` is zero"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_allclose(ask(mesh, np.zeros((3, 3)))[0], -1)  # A refused refit changes nothing.
