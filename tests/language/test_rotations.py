"""Quaternions and rigid motions, against SciPy's rotations and matrix exponentials."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.linalg import expm
from scipy.spatial.transform import Rotation, Slerp

import undertow as ut

Points = ut.Array[ut.vec3]


def spins(rng):
    """Returns rotation vectors with angles from 0 to nearly π, across every series' limit."""
    angles = np.r_[0, 1e-200, 1e-9, np.linspace(0.01, 3.14, 40)]
    axes = rng.normal(size=(len(angles), 3))
    return axes * (angles / np.linalg.norm(axes, axis=1))[:, None]


def test_quaternions_of_any_length_and_sign():
    @ut.kernel
    def use(a: ut.Array[ut.quat], w: Points, out):
        for i in ut.parallel(len(a)):
            b = ut.quat.from_axis_angle(3 * w[i], ut.norm(w[i])) * ut.quat.identity()
            out[i, 0] = (-2 * a[i]).log()
            out[i, 1] = (a[i] / 3).inverse().rotate(w[i])
            out[i, 2] = (a[i] + a[i]).normalized().matrix() @ ut.skew(w[i])[0]
            out[i, 3] = ut.normalize(ut.slerp(a[i], -b, 0.3)).log()
            out[i, 4] = ut.quat.from_matrix(b.matrix()).log()

    rng = np.random.default_rng(0)
    a, w = Rotation.from_rotvec(spins(rng)), spins(rng)
    use(a.as_quat(), w, out := np.zeros((len(w), 5, 3)))
    pairs = [Rotation.concatenate([a[i], Rotation.from_rotvec(w[i])]) for i in range(len(w))]
    between = [Slerp([0, 1], pair)(0.3).as_rotvec() for pair in pairs]
    right = a.as_rotvec(), a.inv().apply(w), a.apply(np.cross([1, 0, 0], w)), between, w
    assert_allclose(out, np.stack(right, axis=1), atol=1e-14)
    half_turn = ut.quat(0.0, -1.0, 0.0, 0.0)
    assert_allclose([half_turn.log(), (np.float64(-2) * half_turn).log()], [[0, np.pi, 0]] * 2)
    assert_allclose(half_turn, [0, -1, 0, 0])


def test_rigid_motions_are_matrix_exponentials():
    @ut.kernel
    def use(twists: ut.Array[ut.Vec[6]], motions: ut.Array[ut.transform], out):
        for i in ut.parallel(len(twists)):
            motions[i] = a = ut.transform.exp(twists[i])
            out[i, :6] = (a * ut.transform.identity()).log()
            out[i, 6:9] = (a * a).inverse().point(ut.vec(1.0, 2.0, 3.0))
            out[i, 9:] = a.vector(ut.vec(0.0, 0.0, 1.0))

    rng = np.random.default_rng(0)
    twists = np.c_[(w := spins(rng)), rng.normal(size=w.shape)]
    use(twists, motions := np.zeros((len(w), 7)), out := np.zeros((len(w), 12)))
    for twist, motion, row in zip(twists, motions, out, strict=True):
        m = expm(np.r_[np.c_[np.cross(np.eye(3), twist[:3]), twist[3:]], np.zeros((1, 4))])
        assert_allclose(motion, [*m[:3, 3], *Rotation.from_rotvec(twist[:3]).as_quat()], atol=1e-14)
        point = np.linalg.solve(m @ m, [1, 2, 3, 1])[:3]
        assert_allclose(row, [*twist, *point, *m[:3, 2]], atol=1e-13)


def test_third_derivatives_are_exact_at_rest():
    @ut.func
    def along(t):
        motion = ut.transform.exp(t * ut.vec(1.0, 2.0, -1.0, 0.5, 0.0, 3.0))
        return motion.point(ut.vec(1.0, 0.0, 0.0)).y + ut.sum(motion.log() ** 3)

    def slope(f):
        return lambda t: ut.jvp(f, (t,), (1.0,))[1]

    generator = np.array([[0, 1, 2, 0.5], [-1, 0, -1, 0], [-2, 1, 0, 3], [0, 0, 0, 0]])
    right = (np.linalg.matrix_power(generator, 3) @ [1, 0, 0, 1])[1] + 6 * (8 + 0.125 + 27)
    with ut.config(backend="python"):
        assert_allclose(slope(slope(slope(along)))(0.0), right)
