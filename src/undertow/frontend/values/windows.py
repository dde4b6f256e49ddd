"""Where the elements of a sliced, transposed, reshaped or broadcast view lie in its array."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from undertow.ir.nodes import ONE, Chosen, Const, Value


@dataclass(frozen=True)
class Axis:
    """An axis of a view. One step along it moves `step` places along the array's axis `source`."""

    extent: Value
    source: int | None = None  # A new or broadcast axis has none.
    step: Value = ONE
    # A slice such as `k : k + 3` has this constant extent unless the array cuts it short.
    full_extent: int | None = None

    @property
    def static_extent(self) -> int | None:
        return self.extent.value if isinstance(self.extent, Const) else None


@dataclass(frozen=True)
class Window:
    """The axes of a view, and the index in the array of its first element.

    The origin of an empty view may be out of bounds. If `is_flat`, the array counts as having one
    axis, in row-major order.
    """

    origin: tuple[Value, ...]
    axes: tuple[Axis, ...]
    is_flat: bool = False
    is_read_only: bool = False  # The result of `np.broadcast_to` is, and so is any part of it.
    part: int | None = None  # It shows only the real (0) or imaginary (1) parts of a complex array.

    @property
    def values(self) -> tuple[Value, ...]:
        """The origin, and then the extents and steps that are not constants."""
        sizes = (v for axis in self.axes for v in (axis.extent, axis.step))
        return (*self.origin, *(v for v in sizes if not isinstance(v, Const)))

    @property
    def layout(self) -> Hashable:
        """A key that is equal for windows that differ only in their `values`."""
        return (
            self.is_flat,
            self.is_read_only,
            self.part,
            tuple(
                (
                    axis.source,
                    axis.full_extent,
                    axis.static_extent,
                    getattr(axis.step, "value", None),
                )
                for axis in self.axes
            ),
        )

    def with_values(self, values: Iterator[Value]) -> "Window":
        def new(old: Value) -> Value:
            return old if isinstance(old, Const) else next(values)

        origin = tuple(next(values) for _ in self.origin)
        axes = tuple(replace(x, extent=new(x.extent), step=new(x.step)) for x in self.axes)
        return replace(self, origin=origin, axes=axes)


@dataclass
class UnitExtents:
    """The run-time extents that broadcast, because they are known to be 1.

    `axes` are those of the arguments in this call. A kernel is first traced with none. Only if that
    trace consults them is it traced again for a call that has some.

    With `may_be_any`, every other extent is tested at run time, which is slower.
    """

    axes: frozenset[tuple[Value, int]] = frozenset()  # Each is a parameter and an axis.
    may_be_any: bool = False
    # These are the extents of slices such as `k : k + 1`, which are 0 if they are cut short.
    of_slices: set[Value] = field(default_factory=set)
    was_consulted: bool = False

    def __contains__(self, extent: Value) -> bool:
        if isinstance(extent, Const):
            return bool(extent.value == 1)
        self.was_consulted = True
        op = extent.op
        if extent in self.of_slices:
            return True
        return op is not None and op.code == "dim" and (op.args[0], op.attr) in self.axes


@dataclass
class StridedArrays:
    """The arguments that are not dense and C-ordered in this call.

    As with `UnitExtents`, a kernel is traced for them only if its first trace consults them.
    """

    params: frozenset[Value] = frozenset()
    was_consulted: bool = False

    def __contains__(self, array: Value) -> bool:
        if isinstance(array, Chosen):
            return any(option in self for option in array.options)
        self.was_consulted |= array.op is None
        return array in self.params
