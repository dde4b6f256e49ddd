"""Triangle meshes, and their closest points, rays and signed distances.

Each query has two parts. A search on detached values finds the number of a face. The result is
then computed again from that face's vertices, and only this part has a derivative.
"""

import math
from typing import Any

import numpy as np

import undertow as ut
from undertow.frontend.definitions.builtin import define
from undertow.language.intrinsics import require, uninitialised
from undertow.language.numpy import primitives
from undertow.library.geometry import triangles
from undertow.library.geometry.points import as_point, require_finite_rows
from undertow.library.geometry.tree import WIDTH, Tree, empty_tree, spatial_order
from undertow.library.geometry.triangles import rounding
from undertow.library.inputs import as_floats, as_integers, refuse_construction, require_rows

_NO_FACE = 2**31 - 1


@ut.struct
class Hit:
    """What a query found. If nothing, `face` is -1, `distance` is infinite and the rest are 0.

    With the face's corners `a, b, c`, `point` is `(1 - u - v) * a + u * b + v * c`. `normal` is the
    face's unit normal, on the side from which the corners run anticlockwise.
    """

    found: bool
    face: int
    uv: ut.vec2  # type: ignore[valid-type]
    point: ut.vec3  # type: ignore[valid-type]
    normal: ut.vec3  # type: ignore[valid-type]
    distance: float


@ut.struct
class Mesh:
    """A triangle mesh with a tree of bounding boxes. It keeps copies of both arrays.

    `vertices` has shape (n, 3), and each row of `faces` holds the numbers of three vertices.
    """

    vertices: ut.Array
    faces: ut.Array
    _order: ut.Array  # Leaf `k` holds the 16 faces from `_order[16 * k]` on.
    _corners: ut.Array  # Its axes are the leaf, the corner, the axis and the place in the leaf.
    _tree: Tree

    def __init__(self, vertices: Any, faces: Any) -> None:
        vertices = as_floats(vertices, "vertices")
        faces = as_integers(faces, "faces", device := vertices.device)
        require_rows(vertices, "vertices", (3,))
        require_rows(faces, "faces", (3,))
        leaves = -(-len(faces) // WIDTH)
        self.vertices, self.faces = ut.empty_like(vertices), ut.empty_like(faces, ut.i32)
        self._order = ut.empty(leaves * WIDTH, ut.i32, device)
        self._corners = ut.empty((leaves, 3, 3, WIDTH), vertices.dtype, device)
        self._tree = empty_tree(leaves, vertices)
        centres = ut.empty((3, len(faces)), vertices.dtype, device)
        _take_faces(ut.detach(vertices), faces, self.faces, centres)
        spatial_order(centres, self._order)
        self._order[len(faces) :] = self._order[len(faces) - 1 : len(faces)]
        self.refit(vertices)

    def refit(self, vertices: Any) -> None:
        """Moves the vertices, in place. Results stay right however far they move."""
        vertices = as_floats(vertices, "vertices").to(self.vertices.device)
        require_rows(vertices, "vertices", (3,))
        _fit(self, ut.detach(vertices))
        self.vertices[...] = vertices

    @ut.func
    def closest(self, p: Any, max_distance: Any = math.inf) -> Any:
        """Returns the point of the mesh that is closest to `p`, if it is within `max_distance`."""
        p = self._point(p, "p")
        face = self._closest_face(ut.detach(p), _limit(max_distance))
        if face == _NO_FACE:
            return _miss()
        hit, height, _ = self._closest_on(face, p)
        hit.distance = ut.where(height < 0, -height, height)
        return hit

    @ut.func
    def signed_distance(self, p: Any) -> Any:
        """Returns the distance to the mesh, negated behind its faces: inside a closed mesh."""
        p = self._point(p, "p")
        face = self._closest_face(ut.detach(p), math.inf)
        if face == _NO_FACE:
            return math.inf
        hit, height, has_sign = self._closest_on(face, p)
        is_behind = not has_sign and self._is_behind(ut.detach(p), ut.detach(hit.point), face)
        return ut.where(is_behind, -height, height)

    @ut.func
    def ray(self, origin: Any, direction: Any, max_distance: Any = math.inf) -> Any:
        """Returns the first hit, from either side. `direction` may have any length but 0."""
        origin, direction = self._point(origin, "origin"), self._point(direction, "direction")
        require(np.any(direction != 0), ValueError, "`direction` is zero")
        direction, size = ut.normalize(direction), abs(direction)
        z = ut.where(size.x > max(size.y, size.z), 0, ut.where(size.y > size.z, 1, 2))
        axes = ut.where(z == 0, 1, 0), ut.where(z == 2, 1, 2), z
        start, heading = _permuted(origin, axes), _permuted(direction, axes)
        face = self._first_face(ut.detach(start), ut.detach(heading), axes, _limit(max_distance))
        if face == _NO_FACE:
            return _miss()
        a, b, c = self._face(face)
        uv, distance = triangles.intersect(
            heading, *[_permuted(p - origin, axes) for p in (a, b, c)]
        )
        point = a + uv.x * (b - a) + uv.y * (c - a)
        return Hit(True, int(face), uv, point, triangles.unit_normal(a, b, c), distance)

    @ut.func
    def _point(self, p: Any, name: str) -> Any:
        return as_point(p, name, 3, self.vertices.dtype)

    @ut.func
    def _face(self, face: Any) -> Any:
        rows = [self.vertices[self.faces[face, corner]] for corner in range(3)]
        return [ut.vec(row[0], row[1], row[2]) for row in rows]

    @ut.func(checked=False)
    def _triangle(self, leaf: Any, place: Any, axes: Any = (0, 1, 2)) -> Any:
        return [
            ut.detach(ut.vec(*[self._corners[leaf, corner, axis, place] for axis in axes]))
            for corner in range(3)
        ]

    @ut.func
    def _tolerance(self, face: Any) -> Any:
        """Returns a bound on the rounding error of a point on this face."""
        a, b, c = self._face(face)
        return ut.detach(ut.amax(abs(a) + abs(b) + abs(c)) * rounding(a))

    @ut.func
    def _closest_on(self, face: Any, p: Any) -> Any:
        """Returns the hit, its distance, and whether that has a sign.

        It has one where `p` is over the face or on it. It is then a height above the face's plane,
        which is smooth where it is 0.
        """
        a, b, c = self._face(face)
        uv, _, is_below = triangles.closest(p, a, b, c)
        normal, offset = triangles.unit_normal(a, b, c), uv.x * (b - a) + uv.y * (c - a)
        gap, tolerance = p - a - offset, self._tolerance(face)
        height, distance = normal @ gap, ut.norm(gap)
        is_upright = distance * (1 - rounding(gap)) - abs(height) <= tolerance
        has_sign = (is_below | (distance <= tolerance)) & is_upright
        hit = Hit(True, int(face), uv, a + offset, normal, distance)
        return hit, ut.where(has_sign, height, distance), has_sign

    @ut.func(checked=False)
    def _search(self, to_box: Any, to_triangle: Any, limit: Any) -> Any:
        """Returns the nearest face within `limit`, and of equals the one with the least number."""
        distances = uninitialised(WIDTH, limit.dtype)
        best, face = limit, np.int32(_NO_FACE)
        for leaf in self._tree.nearest_first(to_box, lambda: best):  # noqa: B023
            least = limit.dtype.type(math.inf)
            for place in range(WIDTH):
                distances[place] = to_triangle(leaf, place)
                least = min(least, distances[place])
            if least <= best and least < math.inf:
                best, face = least, ut.where(least < best, _NO_FACE, face)
                for place in range(WIDTH):
                    found = self._order[leaf * WIDTH + place]
                    face = min(face, ut.where(distances[place] == least, found, _NO_FACE))
        return face

    @ut.func
    def _closest_face(self, p: Any, limit: Any) -> Any:
        def to_box(bound: Any) -> Any:
            below = ut.vec(*[bound(0, axis) for axis in range(3)]) - p
            above = p - ut.vec(*[bound(1, axis) for axis in range(3)])
            gap = _greater(_greater(below, above), 0)
            return bound(0, 0) <= bound(1, 0), gap @ gap

        def to_triangle(leaf: Any, place: Any) -> Any:
            return triangles.closest(p, *self._triangle(leaf, place))[1]

        return self._search(to_box, to_triangle, p.dtype.type(limit) ** 2)

    @ut.func
    def _first_face(self, origin: Any, direction: Any, axes: Any, limit: Any) -> Any:
        """The vectors have the order of `axes`, so that z is the greatest of `direction`."""
        inverse = 1 / direction
        first_end = [int(inverse[k] < 0) for k in range(3)]

        def to_box(bound: Any) -> Any:
            enter = [(bound(first_end[k], axes[k]) - origin[k]) * inverse[k] for k in range(3)]
            leave = [(bound(1 - first_end[k], axes[k]) - origin[k]) * inverse[k] for k in range(3)]
            # This covers the rounding of `intersect` too, so that no box hides one of its hits.
            slack = (abs(enter[2]) + abs(leave[2])) * rounding(origin)
            # A ray in the plane of a box's side gives NaN in x or y, which these leave out.
            near = _greater(enter[0], _greater(enter[1], enter[2])) - slack
            far = -_greater(-leave[0], _greater(-leave[1], -leave[2])) + slack
            return _greater(near, 0) <= far, _greater(near, 0)

        def to_triangle(leaf: Any, place: Any) -> Any:
            corners = [p - origin for p in self._triangle(leaf, place, axes)]
            return triangles.intersect(direction, *corners)[1]

        return self._search(to_box, to_triangle, origin.dtype.type(limit))

    @ut.func(checked=False)
    def _is_behind(self, p: Any, point: Any, face: Any) -> Any:
        """Whether `p` is behind its closest `point`, which is on an edge or at a vertex.

        The normals of the faces that meet there are weighted by their angles, as Bærentzen and
        Aanæs proposed. The faces are found by position, so they need not share vertices.
        """
        tolerance, side = self._tolerance(face), p.dtype.type(0)
        for leaf in self._tree.overlapping(point - tolerance, point + tolerance):
            for place in range(min(WIDTH, len(self.faces) - leaf * WIDTH)):
                a, b, c = self._triangle(leaf, place)
                angle = triangles.angle_around(point, a, b, c, tolerance)
                side += angle * (triangles.unit_normal(a, b, c) @ (p - point))
        return side < 0


@ut.func
def _miss() -> Hit:
    zero = ut.vec(0.0, 0.0, 0.0)
    return Hit(False, -1, ut.vec(0.0, 0.0), zero, zero.copy(), math.inf)


@ut.func
def _limit(max_distance: Any) -> Any:
    require(max_distance >= 0, ValueError, f"`max_distance` cannot be {max_distance}")
    return ut.detach(max_distance * 1.0)


@ut.func
def _greater(a: Any, b: Any) -> Any:
    """Returns the greater, or `b` if `a` is NaN."""
    return ut.where(a > b, a, b)


@ut.func
def _permuted(v: Any, axes: Any) -> Any:
    return ut.vec(*[ut.where(k == 0, v.x, ut.where(k == 1, v.y, v.z)) for k in axes])


@ut.kernel(checked=False)
def _take_faces(vertices: Any, given: Any, faces: Any, centres: Any) -> None:
    n = len(vertices)
    for face in ut.parallel(len(faces)):
        for corner in range(3):
            vertex = given[face, corner]
            message = f"face {face} names vertex {vertex}, but there are {n} vertices"
            require((int(vertex) >= 0) & (int(vertex) < n), IndexError, message)
            faces[face, corner] = vertex
        for axis in range(3):
            centres[axis, face] = sum(vertices[faces[face, k], axis] for k in range(3))


@ut.kernel
def _fit(mesh: Mesh, vertices: Any) -> None:
    """Brings all that the searches read up to date with `vertices`."""
    corners, shape = mesh._corners, mesh.vertices.shape
    message = f"`vertices` must keep the shape {shape}, not {vertices.shape}"
    require(vertices.shape == shape, ValueError, message)
    require_finite_rows(vertices, "vertices")
    for leaf, corner, place in ut.parallel(len(corners), 3, WIDTH):
        vertex = mesh.faces[mesh._order[leaf * WIDTH + place], corner]
        for axis in range(3):
            corners[leaf, corner, axis, place] = ut.detach(vertices[vertex, axis])

    def box_of(leaf: Any, axis: Any) -> Any:
        low, high = math.inf, -math.inf
        for corner in range(3):
            for place in range(WIDTH):
                x = corners[leaf, corner, axis, place]
                low, high = ut.min(low, x), ut.max(high, x)
        return low, high

    mesh._tree.fit(box_of)


@ut.func
def _refit_in_kernel(mesh: Mesh, vertices: Any) -> None:
    _fit(mesh, primitives.as_array(vertices))
    mesh.vertices[...] = primitives.as_array(vertices)


define(Mesh.__init__, refuse_construction)
define(Mesh.refit, _refit_in_kernel)
