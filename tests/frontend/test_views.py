"""Slices, transposes, reshapes and broadcasting, with NumPy as the oracle."""

import itertools

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import K, M, X, agrees, fails

WIDE = np.sin(np.arange(42.0)).reshape(6, 7)
CUBE = np.sin(np.arange(210.0)).reshape(5, 6, 7)
BOUNDS = (-(2**63), -9, -7, -3, -1, 0, 2, 6, 7, 9, 2**63 - 1)


def test_slices_with_any_run_time_bounds():
    def mark(x, start, stop, step):
        x[0, start:stop:step] += 1
        x[1, start::step] += 1
        x[2, :stop:step] += 1
        x[3, start:stop] += 1
        x[4, start:stop:-2] += 1
        return len(x[0][start:stop:step]), (x[5, start:stop:step] * x[5, start:stop:step]).sum()

    kernel = ut.kernel(mark)
    for bounds in itertools.product(BOUNDS, BOUNDS, (-(2**63), -3, -1, 1, 2)):
        ours, right = WIDE.copy(), WIDE.copy()
        np.testing.assert_allclose(kernel(ours, *bounds), mark(right, *bounds))
        np.testing.assert_array_equal(ours, right)


@agrees((X,), (X[:2],), (X[:1],), (X[:0],))
def test_constant_bounds_are_cut_short(x):
    x[-3:] += 1
    x[5:100] = 2
    x[:4] = x[:4]
    return len(x[2:]), len(x[1:4]), len(x[::-3]), len(x[-2:1]), x[1:4].sum(), x[3::-2].sum()


@agrees((WIDE, np.zeros((6, 7))), (M, np.zeros((4, 3))), (WIDE[:1], np.zeros((1, 7))))
def test_stencil(u, out):
    out[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


@agrees((X, WIDE[:, :6].copy(), 1), (X, M[:3], 2))
def test_overlapping_assignments(x, m, k):
    x[k + 1 :] = x[k:-1]
    x[1:] += x[:-1]
    x[:] = x[::-1]
    x[1:4] = x[2:5]
    m += m.T
    m[:, 0] = m[::-1, 2]
    m[1:] *= m[1]
    m -= m[:, 1:2]


@ut.func
def double(part):
    part *= 2


@agrees((X, WIDE))
def test_views_in_variables_and_arguments_share_memory(x, m):
    middle, column = x[1:3], m[:, 2]
    x[1] = 9
    middle *= 2
    double(column[::2])
    double(m.T[3, 1:])
    return middle[0], column[-2]


@agrees((X, 0), (X, 1), dtypes=True)
def test_views_that_differ_between_paths(x, k):
    part = x[k + 1 :] if k else x[k + 3 :]
    for _ in range(2):
        part = part[1:]
        part += 1
    return part.sum(), x[:2] if k else (2 * x)[3:5]


@agrees((CUBE, np.zeros((7, 5, 6))))
def test_ellipsis_new_axes_and_transposes(a, out):
    out[...] = a.transpose(2, 0, 1) + a[..., 0][None] * a.T[:, 0, :, None]
    return a[..., None].shape, a[None, 1, ..., None, 2].shape, a.transpose((0, -1, 1))[1, 2, 3]


@agrees((CUBE, 6), (CUBE[:, :2, :3].copy(), 3))
def test_reshapes_are_views_where_numpy_makes_views(a, n):
    a.reshape(-1, n)[1] = 1
    a[1:].reshape(4, -1)[:, 2] += 2
    a[2].ravel()[::4] = 3
    a[:, :, 1].reshape(-1)[3] = 4
    a[:, 0, 0].reshape(5, 1, 1)[2] = 5
    (2 * a).T.reshape(-1)[:] = 6
    a.flatten()[:] = 8
    return a.T.ravel()[9], a[::2].reshape((3, -1))[2, 4]


@agrees(
    (WIDE, WIDE[0], np.zeros((6, 7))),
    (WIDE[:, :1], WIDE[0], np.zeros((6, 7))),
    (WIDE[:1], WIDE[0, :1], np.zeros((6, 7))),
    (M[:1], M[0, :1], np.zeros((4, 3))),
)
def test_extents_of_one_broadcast(m, row, out):
    out[:] = m * row + 1
    out[0] += row
    out[:2] -= m[0]


@agrees((M.astype(np.float32), X[:4]), dtypes=True)
def test_vectors_broadcast_against_arrays(m, x):
    m += ut.vec(1.0, 2.0, 3.0)
    m[:] = m * (1.0, 0.5, 2.0) + x[:, None] * ut.vec(1.0, 2.0, 4.0)[None, :]


@agrees((X, 2), (X, 9))
def test_run_time_slices_of_vectors(x, k):
    v = 2 * x[:5]
    v[:k] += 1
    v[k::-1] = v[: k + 1]
    return v[1:k].sum(), v


@fails("may share memory with `v`", X, 2)
def test_reading_a_slice_of_a_vector_that_has_changed(x, k):
    v = ut.vec(*x[:5])
    head = v[:k]
    v[0] = 1
    return head[0]  # here


@agrees((WIDE, 4))
def test_slice_objects_and_unpacking_rows(m, k):
    inner, (first, second) = slice(1, k), m[k:]
    first[inner] = second[inner]


@fails("cannot unpack 6 rows into 2 values", WIDE, error=ValueError)
def test_unpacking_too_many_rows(m):
    first, second = m  # here
    first += second


@fails(r"shapes \(7,\) \(6,\)", X, WIDE, error=ValueError)
def test_shapes_that_do_not_broadcast(x, m):
    x[0] = (x + m[:, 0]).sum()  # here


@fails(r"from shape \(6,\) into shape \(5,\)", X, error=ValueError)
def test_assignment_of_another_shape(x):
    x[2:] = x[1:]  # here


@fails("index with `None`", X, 1, error=ValueError)
def test_computed_extent_of_one(x, k):
    x += x[:k]  # here


@fails(r"cannot reshape an array of shape \(7,\) into shape \(2, -1\)", X, error=ValueError)
def test_reshape_to_another_size(x):
    return x.reshape(2, -1)[0, 0]  # here


@pytest.mark.parametrize("flatten", [lambda a: a.ravel(), lambda a: a.reshape(-1)])
def test_a_reshape_that_may_copy_can_be_read_but_not_written(flatten):
    def mark(a):
        flatten(a)[1] = 9

    read, write = ut.kernel(lambda a: flatten(a)[1]), ut.kernel(mark)
    for _ in range(4):
        write(dense := WIDE.copy())
        assert read(dense) == dense[0, 1] == 9
    for strided in (np.asfortranarray(WIDE), WIDE.copy()[:, :5]):
        assert read(strided) == WIDE[0, 1]
        with pytest.raises(ut.CompileError, match="may or may not be the argument `a`"):
            write(strided)


@fails("`flat` may be the same array as `m`", WIDE, 7)
def test_reading_a_reshape_that_may_be_a_view(m, n):
    flat = m[:, :n].reshape(-1)
    m[0, 0] = 1
    return flat[0]  # here


@fails("`k` holds i64, so a float result cannot be stored", np.arange(7))
def test_updating_integers_by_a_float(k):
    k[1:] /= 2  # here


@fails("`v` may share memory", X)
def test_asarray_does_not_copy_a_vector(x):
    v = ut.vec(*x[:3])
    np.asarray(v)[0] = 0
    return v  # here


@fails("`rows` may share memory with `v`", X)
def test_reading_a_broadcast_vector_that_has_changed(x):
    v = ut.vec(*x[:3])
    rows = np.broadcast_to(v, (2, 3))
    v[0] = 0
    return rows[0, 0]  # here


@fails("a broadcast view of `x` cannot be written", X)
def test_writing_part_of_a_broadcast_view(x):
    np.broadcast_to(x, (2, len(x)))[0, 0] = 1  # here


@fails("step of a slice must not be zero", X, 0, error=ValueError)
def test_step_of_zero(x, k):
    x[::k] = 0  # here


@fails(r"index 3 is out of bounds for axis 0 of a view of `x`", X, error=IndexError)
def test_index_past_a_slice(x):
    return x[4:][3]  # here


@fails("this is a race", X, X.copy())
def test_every_iteration_updating_one_array(y, x):
    for i in ut.parallel(len(x)):
        y[1:] = y[1:] / x[i]  # here


@agrees((WIDE, X[:6]), (WIDE, X[:1]))
def test_every_iteration_updating_its_own_part(m, x):
    for i in ut.parallel(len(x)):
        m[i, 1:] = m[i, 1:] * x[i]
    for i in ut.parallel(len(x[:1])):
        m[:] = m * x[i]


def test_a_stencil_is_one_loop_with_no_temporary():
    @ut.kernel
    def smooth(u, k, out):
        across = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        out[1:-1, 1:-1] = u[1:-1, 1:-1] + k[1:-1, 1:-1] * across

    code = smooth.inspect(WIDE, WIDE.copy(), WIDE.copy())
    assert code.count("parallel") == 1 and "alloc" not in code


@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_through_views(order):
    @ut.kernel
    def energy(m, x):
        u = m.copy()
        u[1:] *= ut.sin(u[:-1]) + x
        u[:, ::2] += u[::-1, :1] * u.reshape(-1)[3::7][:, None]
        return (u.T[1:] * u.T[:-1]).sum() + x[5:9].sum()

    ut.check_grads(energy, (WIDE, X), order=order)


@agrees((X, WIDE), (X[:2], WIDE[:1]), (X[:0], WIDE[:3]))
def test_arithmetic_on_slices_that_are_cut_short(x, m):
    total, head = 0.0, np.sin(x[:3]) * x[:3] + 1
    for k in range(0, len(x), 5):
        block = x[k : k + 5].copy()
        total += (block * 2) @ x[k : k + 5] + np.sum(np.outer(block, block - 1)) + ut.norm(block)
    return head, total, m[:5, :3] @ m[0, :3], m[:6, :2].sum(axis=0)


@agrees((X, 3))
def test_a_copy_of_a_short_slice_still_serves_as_a_vector(x, steps):
    v = x[:3].copy()
    for _ in range(steps):
        v[0] += 1
        v = ut.cross(v, ut.vec(0.0, 1.0, 1.0))
    return v, ut.norm(2 * x[:6])


@agrees((M,))
def test_assigning_a_shape(m):
    a = m * 2
    same, rows = a, a[1:]
    a.shape = rows.shape = -1
    same[4] = 0
    return a, rows


@fails("cannot assign `m.shape`.*reshape", M)
def test_the_shape_of_an_argument_stays(m):
    m.shape = 12  # here


@fails("`k` holds i64, so a float result", K, error=TypeError)
def test_an_update_never_truncates_an_array(k):
    k *= 0.5  # here


@agrees((X,), (M,))
def test_an_ellipsis_gives_a_view_of_one_element(x):
    first, second = x[..., 0], x[..., 1]
    last = x[..., -1]
    x[..., -1] = first + second
    last *= 2
    return np.sin(last) + 1, max(np.max(last), 0)


@agrees((X,))
def test_elements_that_are_taken_with_an_ellipsis(x):
    first, second = x[..., 0], x[..., 1]
    total = x[..., 2]
    x[0] = 4
    for v in x:
        total = 0.5 * total + v
    return first + second + total
