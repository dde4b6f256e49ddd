"""Hand tracking: how far points lie from a skinned hand in the pose `theta`."""

from typing import Any, NamedTuple

import numpy as np

import undertow as ut
from benchmarks.gradbench.common import reals, rotate

Transforms: Any = ut.Array[ut.mat44]
Homogeneous: Any = ut.Array[ut.vec4]
Points: Any = ut.Array[ut.vec3]


class Hand(NamedTuple):
    parents: Any
    relatives: Any
    inverse_absolutes: Any
    positions: Any
    weights: Any
    triangles: Any
    mirrored: bool


@ut.func
def _joint(theta: Any, bone: int) -> Any:
    """From bone 2 on, each finger has a knuckle that turns two ways, two hinges and a tip."""
    finger, joint = (bone - 2) // 4, (bone - 2) % 4
    bend, spread = 0.0, 0.0
    if 0 <= finger < 5:
        if joint == 0:
            bend, spread = theta[6 + 4 * finger], theta[7 + 4 * finger]
        elif joint < 3:
            bend = theta[7 + 4 * finger + joint]
    c, s = ut.cos(bend), ut.sin(bend)
    about_x = ut.mat([[1, 0, 0, 0], [0, c, -s, 0], [0, s, c, 0], [0, 0, 0, 1]])
    c, s = ut.cos(spread), ut.sin(spread)
    about_z = ut.mat([[c, -s, 0, 0], [s, c, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    return about_z @ about_x


@ut.kernel
def _pose(
    theta: Any, parents: Any, relatives: Transforms, inverses: Transforms, bones: Transforms
) -> None:
    for b in range(len(bones)):  # parents come first
        local = relatives[b] @ _joint(theta, b)
        bones[b] = bones[parents[b]] @ local if parents[b] >= 0 else local
    for b in range(len(bones)):
        bones[b] = bones[b] @ inverses[b]


@ut.kernel
def _skin(
    theta: Any, bones: Transforms, rest: Homogeneous, weights: Any, mirrored: bool, out: Points
) -> None:
    axis, shift = ut.vec(theta[0], theta[1], theta[2]), ut.vec(theta[3], theta[4], theta[5])
    turn = ut.eye(3)
    if ut.norm(axis) >= 1e-4:
        turn = ut.mat([rotate(axis, turn[0]), rotate(axis, turn[1]), rotate(axis, turn[2])]).T
    side = -1.0 if mirrored else 1.0
    for v in ut.parallel(len(rest)):
        blend = ut.vec(0.0, 0.0, 0.0, 0.0)
        for b in range(len(bones)):
            if weights[v, b] != 0:  # a vertex follows at most four bones
                blend += weights[v, b] * (bones[b] @ rest[v])
        out[v] = turn @ ut.vec(side * blend.x, blend.y, blend.z) + shift


@ut.kernel
def _compare(
    vertices: Points, triangles: Any, us: Any, matches: Any, points: Points, errors: Points
) -> None:
    """A point matches a vertex or, if there are `us`, a place on a triangle."""
    for i in ut.parallel(len(points)):
        if len(us) == 0:
            errors[i] = points[i] - vertices[matches[i]]
        else:
            corners = triangles[matches[i]]
            a, b, c = vertices[corners[0]], vertices[corners[1]], vertices[corners[2]]
            errors[i] = points[i] - (c + us[i, 0] * (a - c) + us[i, 1] * (b - c))


def objective(theta: Any, us: Any, hand: Hand, matches: Any, points: Any) -> Any:
    bones, vertices = ut.empty_like(hand.relatives), ut.empty((len(hand.positions), 3), ut.f64)
    errors = ut.empty_like(points)
    _pose(theta, hand.parents, hand.relatives, hand.inverse_absolutes, bones)
    _skin(theta, bones, hand.positions, hand.weights, hand.mirrored, vertices)
    _compare(vertices, hand.triangles, us, matches, points, errors)
    return errors.reshape(-1)


def _moved(moves: Any, us: Any, *data: Any) -> Any:
    """An error depends on no `us` but its own, so one shift of them all gives those derivatives."""
    return objective(moves[2:], us + moves[:2], *data) if len(us) else objective(moves, us, *data)


@ut.jit
def jacobian(theta: Any, us: Any, *data: Any) -> Any:
    moves = np.concatenate([np.zeros(2), theta]) if len(us) else theta
    return ut.jacobian(_moved, mode="forward")(moves, us, *data)


def arguments(given: Any) -> tuple[Any, ...]:
    data, model = given["data"], given["data"]["model"]
    hand = Hand(
        np.array(model["parents"], np.int32),
        reals(model["base_relatives"]),
        reals(model["inverse_base_absolutes"]),
        reals(model["base_positions"]),
        reals(model["weights"]),
        np.array(model["triangles"], np.int32).reshape(-1, 3),
        model["is_mirrored"],
    )
    us, matches = reals(np.reshape(given["us"], (-1, 2))), np.array(data["correspondences"])
    return reals(given["theta"]), us, hand, matches, reals(data["points"])


FUNCTIONS = {"objective": objective, "jacobian": jacobian}
