"""A tree over any boxes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import undertow as ut
from undertow.frontend.definitions.builtin import define
from undertow.language.intrinsics import require
from undertow.language.numpy import primitives
from undertow.library.geometry.points import as_vector, require_finite_rows
from undertow.library.geometry.tree import Tree, empty_tree, spatial_order
from undertow.library.inputs import as_floats, refuse_construction, require_rows


@ut.struct
class Bvh:
    """A bounding volume hierarchy. Row `k` of `lower` and of `upper` holds a corner of box `k`."""

    _order: ut.Array  # This is the box at each leaf.
    _tree: Tree
    _axes: tuple[None, ...]  # Its length is known when compiling.

    def __init__(self, lower: Any, upper: Any) -> None:
        lower, upper = _corners(lower, upper)
        self._order = ut.empty(len(lower), ut.i32, lower.device)
        self._tree = empty_tree(len(lower), centres := lower + upper)
        self._axes = (None,) * lower.shape[1]
        spatial_order(centres.T.copy(), self._order)
        _refit(self, lower, upper)

    def refit(self, lower: Any, upper: Any) -> None:
        """Moves the boxes, in place. Results stay right however far they move."""
        _refit(self, *[x.to(self._order.device) for x in _corners(lower, upper)])

    @ut.func(checked=False)
    def overlapping(self, lower: Any, upper: Any) -> Iterator[Any]:
        """Yields once the number of each box that overlaps or touches this one."""
        low = as_vector(lower, "lower", len(self._axes))
        high = as_vector(upper, "upper", len(self._axes))
        require(not np.any(ut.isnan(low) | ut.isnan(high)), ValueError, "the box holds NaN")
        for leaf in self._tree.overlapping(ut.detach(low), ut.detach(high)):
            yield int(self._order[leaf])


def _corners(lower: Any, upper: Any) -> tuple[ut.Array, ut.Array]:
    lower, upper = as_floats(lower, "lower"), as_floats(upper, "upper")
    require_rows(lower, "lower", (1, 2, 3))
    if lower.shape != upper.shape:
        raise ValueError(f"`lower` has shape {lower.shape}, but `upper` has {upper.shape}")
    return ut.detach(lower), ut.detach(upper.to(lower.device))


@ut.kernel(checked=False)
def _refit(bvh: Bvh, lower: Any, upper: Any) -> None:
    lower, upper = primitives.as_array(lower), primitives.as_array(upper)
    shape = len(bvh._order), len(bvh._axes)
    for corners in lower, upper:
        message = f"the boxes must keep the shape {shape}, not {corners.shape}"
        require(corners.shape == shape, ValueError, message)
    require_finite_rows(lower, "lower")
    require_finite_rows(upper, "upper")
    for k, axis in ut.parallel(*shape):
        require(lower[k, axis] <= upper[k, axis], ValueError, f"`lower[{k}]` exceeds `upper[{k}]`")
    bvh._tree.fit(lambda leaf, axis: (lower[bvh._order[leaf], axis], upper[bvh._order[leaf], axis]))


define(Bvh.__init__, refuse_construction)
define(Bvh.refit, _refit)
