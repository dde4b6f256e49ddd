"""Vectors, matrices, structs, rows and scratch arrays, and who sees a change to one."""

import dataclasses

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import M, X, agrees

V = ut.vec(1.0, -2.0, 0.5)
A = ut.mat(M[:3])


@agrees((V, A))
def test_products(v, a):
    w = ut.vec3(3, 1, 2)
    return a @ v, v @ a, a @ a.T, v @ w, ut.cross(v, w), ut.outer(v, w), ut.trace(a), a * v, -v / 2


@agrees((V, A))
def test_reductions(v, a):
    return ut.norm(v), ut.normalize(v), np.linalg.norm(a), a.sum(axis=0), v.max(), sum(a), min(v)


@agrees(*[(V, A, i) for i in (0, 2, -1)])
def test_indices_known_only_at_run_time(v, a, i):
    v[i] = 9.0
    a[i, 1] += v[i - 1]
    a[1][i] *= 2
    a[i] = a[i] + v
    a[:, i] -= 1
    return v[i], a[i].copy(), a[:2, i].copy(), v[::-1].copy(), v.z


@agrees((V,))
def test_update_in_place_reaches_the_caller(v):
    v *= 2
    v.x = 5.0
    v = v + 1
    v.y = 7.0
    return v


def test_vector_passed_twice():
    @ut.kernel
    def change(v, w):
        v[0] = 9.0
        return w[0]

    v = V.copy()
    with pytest.raises(ut.CompileError, match="`w` may share memory with `v`"):
        change(v, v)


@agrees((V,))
def test_shifted_slices(v):
    v[1:] = v[:2]
    v[0], v[2] = v[2], v[0]
    x, y, z = v
    return ut.vec(*v, x + y + z)


@ut.func
def push(v, amount):
    v[0] += amount
    if amount > 1:
        return
    v.y = amount


@ut.func
def rebind(v):
    v = v * 2
    v[0] = 100.0
    return v


@agrees((X,))
def test_inout_through_loops_and_branches(x):
    v = ut.vec(0.0, 0.0)
    for i in range(len(x)):
        if x[i] != 0:
            push(v, x[i])
        rebind(v)
    return v


@agrees((X, 0), (X, 3))
def test_old_value_kept_across_iterations(x, n):
    p = ut.vec(1.0, 2.0)
    before = p.copy()
    for i in range(n):
        before = p
        p = p + x[i]
    return p, before


@agrees((M,))
def test_rows_are_views(m):
    row = m[1]
    m[1, 0] = 5.0
    row[2] = row[0] + 1
    m[0], m[3] = m[3], m[0]
    m[2] = 0.5
    m[2] += ut.vec(1.0, 2.0, 3.0)
    m[1, :] *= 2
    x, y, z = m[2]
    return x + y + z, row.shape[0], m.ndim, m.size


@agrees((M, 1), (M, 3))
def test_row_chosen_by_a_branch(m, i):
    row = m[0] if i > 2 else m[i]
    for j in range(i):
        row[0] += 1
        row = m[j]


@agrees((M, X, 1))
def test_short_slices_of_arrays(m, x, i):
    head, middle = m[i, :2] * 1, x[3 * i : 3 * i + 3].copy()
    m[0, 1:3] = head
    x[i : i + 2] += m[i, 1:3]
    x[1:4] = x[0:3]
    return head, middle


def test_elements_are_copies():
    @ut.kernel
    def move(a: ut.Array[ut.vec3], f: ut.Array[ut.mat22]):
        for i in ut.parallel(a.shape[0]):
            p = a[i]
            a[i].x = 1.0
            a[i][1] += p.x
            p.z = 50.0
            f[i] = f[i].T
        return a.ndim, len(f.shape)

    a, f = M.copy(), np.arange(16.0).reshape(4, 2, 2)
    assert move(a, f) == (1, 1)
    np.testing.assert_array_equal(a.T, [np.ones(4), M[:, 0] + M[:, 1], M[:, 2]])
    np.testing.assert_array_equal(f, np.arange(16.0).reshape(4, 2, 2).swapaxes(1, 2))


@agrees((X, 0), (X, 4))
def test_scratch_arrays(x, n):
    total = 0.0
    for i in ut.parallel(len(x)):
        work = np.zeros((n, 2), x.dtype)
        alias = work
        for j in range(n):
            alias[j, j % 2] += x[i] + work[j - 1, 0]
        total += np.sum(work) + np.ones_like(x).sum() + np.full(2, n)[1]
    return total


@agrees((X,))
def test_small_scratch_array_as_a_vector(x):
    total = np.zeros(2)
    kept = x.copy()
    for i in range(len(x)):
        total = total + np.array([x[i], 1.0])
        x[i] = kept[-1 - i]
    return total


WIDE = np.cos(np.arange(27.0)).reshape(3, 9)


@agrees((WIDE, WIDE[::-1] > 0), (WIDE.astype(np.float32), WIDE > 0), dtypes=True)
def test_arithmetic_on_long_rows(m, mask):
    total = np.zeros(m.shape[1], m.dtype)
    for i in range(len(m)):
        total += np.where(mask[i], ut.sin(m[i]) * 2, -m[i]) / (1 + ut.norm(m[i]))
    m[0] = total + m[0] @ m[1]
    m -= m[0]
    m[1] *= m[1]
    return np.sum(m * m[2]), any(m[1] > 1), np.dot(mask[0], m[2]), ut.i32(m * 9).max()


def test_gradient_of_arithmetic_on_long_rows():
    @ut.kernel
    def run(m):
        total = 0.0
        for i in ut.parallel(len(m)):
            m[i] = ut.tanh(m[i] * m[i].sum())
            total += ut.norm(m[i] + 1)
        return total

    ut.check_grads(run, (WIDE,))


@pytest.mark.parametrize("scale", [0.0, 1e-200, 1.0, 1e200])
def test_length_and_direction_of_a_long_row(scale):
    @ut.kernel
    def run(row, direction):
        direction[:] = ut.normalize(row)
        return ut.norm(row)

    unit, direction = WIDE[0] / np.linalg.norm(WIDE[0]) * bool(scale), ut.zeros(9)
    size, gradient = ut.value_and_grad(run)(WIDE[0] * scale, direction)
    np.testing.assert_allclose(size, np.linalg.norm(WIDE[0]) * scale)
    np.testing.assert_allclose([gradient, np.asarray(direction)], [unit, unit])


@ut.struct
class Ray:
    origin: ut.vec3
    length: float = 1.0

    @ut.func
    def at(self, t):
        return self.origin * t * self.length

    @property
    @ut.func
    def is_long(self):
        return self.length > 2

    @staticmethod
    @ut.func
    def twice(x, y=0):
        return 2 * x + y


@ut.struct
class Scene:
    ray: Ray
    heights: ut.Array[float]
    hits: int


@ut.func
def stretch(ray, by):
    ray.length *= by
    ray.origin.x += by


@agrees((X, 0), (X, 3))
def test_structs_made_in_a_kernel(x, n):
    ray = Ray(ut.vec(1.0, 2.0, 3.0))
    first = ray.copy()
    for i in range(n):
        stretch(ray, x[i])
    best = ray if ray.length < 0 else Ray(length=4.0, origin=ray.at(2))
    return best, first, best.is_long, ray.twice(3), dataclasses.replace(first, length=x[0])


@agrees((Scene(Ray(V, 3.0), X, 2),))
def test_structs_from_python(scene):
    for i in ut.parallel(scene.heights.shape[0]):
        scene.heights[i] += scene.ray.at(i).z * scene.hits
    return scene.ray


@agrees((Scene(Ray(V, 3.0), X, 2), 0), (Scene(Ray(V, 3.0), X, 2), 2))
def test_struct_from_python_is_inout(scene, n):
    for _ in range(n):
        stretch(scene.ray, 2.0)
        scene.hits += 1
    return n


def test_assigned_field_stays_weak_and_is_differentiated():
    ray = Ray(V.copy(), 3.0)
    for _ in range(5):
        stretch(ray, 2.0)
    assert ray.length == 96 and type(ray.length) is float

    def length(by):
        ray = Ray(ut.zeros(3), 3.0)
        stretch(ray, by)
        stretch(ray, by)
        return ray.length

    assert ut.grad(length)(2.0) == 12


def test_assigned_struct_passed_twice():
    @ut.kernel
    def both(first, second):
        first.length += second.length

    ray = Ray(V, 3.0)
    with pytest.raises(ValueError, match="same Ray is passed twice"):
        both(ray, ray)


@agrees((X,))
def test_reduction_into_a_field(x):
    ray = Ray(ut.vec(0.0, 0.0, 0.0), 0.0)
    for i in ut.parallel(len(x)):
        ray.length += x[i]
        ray.origin[i % 3] += x[i]
    return ray


Points = ut.Array[ut.vec3]


def test_a_local_annotation_makes_an_array_of_vectors():
    @ut.kernel
    def rotate(x: Points):
        first: Points = ut.zeros((2, 3))
        second: "ut.Array[ut.Vec[3]]"  # noqa: UP037
        second = ut.zeros((2, 3))
        ignored: list[int] = 1
        first[0], first[1] = x[0], x[1]
        first[0], first[1] = first[1], first[0]
        second[0], second[1] = first[0], x[2]
        second[0], second[1] = second[1], second[0]
        x[0], x[1], x[2] = second[0], first[1], second[1]
        return len(first.shape) + ignored

    x = M[:3].copy()
    assert rotate(x) == 2
    np.testing.assert_array_equal(x, M[[2, 0, 1]])


def test_sum_of_a_generator_of_vectors_and_matrices():
    @ut.kernel
    def moments(x: Points, least):
        first = sum(p for p in x if p.x > least)
        return first, sum((ut.outer(x[i], x[j]) for i in range(len(x)) for j in range(i)), 1.0)

    for least in (-0.5, 9.0):
        first, second = moments(M, least)
        np.testing.assert_allclose(first, M[M[:, 0] > least].sum(0))
        np.testing.assert_allclose(second, 1 + M.T @ np.tri(4, k=-1) @ M)
    gradient = ut.grad(lambda x: ut.sum(moments(x, -0.5)[0]))(M)
    np.testing.assert_allclose(gradient, np.ones_like(M) * (M[:, :1] > -0.5))
