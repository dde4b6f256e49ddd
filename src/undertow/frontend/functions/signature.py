"""Describes the arguments of a launch to the frontend, and the traced kernel to the launch.

A slot is one scalar or array that the launch passes, and an array that is passed twice has one
slot. The parameters of a traced kernel are its slots, in order, then one array for each
`Output`, and then its `ArrayOutputs`.
"""

import struct
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from undertow.frontend.functions.sizes import Sizes
from undertow.frontend.values.captures import Captures
from undertow.ir.nodes import Function
from undertow.ir.types import DType, Type


@dataclass(frozen=True)
class NumberArg:
    """A number. Its slot is a scalar, or an array of rank 0 that is read on entry."""

    slot: int
    weak: bool


@dataclass(frozen=True)
class ArrayArg:
    """An array. Trailing extents that an annotation fixes are static in the slot's type."""

    slot: int
    is_matrix: bool = False  # It is an `np.matrix`, whose `*` is not elementwise.


@dataclass(frozen=True)
class ValueArg:
    """A vector or matrix. Its slot is an array of static shape that is read on entry."""

    slot: int
    weak: bool


@dataclass(frozen=True, eq=False)
class ConstantArg:
    """An argument that is known when compiling: a func, a `Const`, a dtype, None or a string."""

    value: Hashable
    type: type  # this keeps 1, 1.0 and True apart

    def _key(self) -> Hashable:
        """Floats compare by their bits, so that -0.0 differs from 0.0 and NaN equals itself."""
        value = self.value
        return self.type, struct.pack("d", value) if isinstance(value, float) else value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConstantArg) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


@dataclass(frozen=True)
class GroupArg:
    """The items of a tuple or a list, or the fields of a struct. `kind` is its class."""

    kind: type
    items: tuple["Arg", ...]


@dataclass(frozen=True)
class NamedArg:
    """The entries of a dict, or the attributes of a dataclass or of any other object."""

    kind: type
    items: tuple[tuple[str | int, "Arg"], ...]
    unbound: frozenset[str] = frozenset()  # No trace has read these attributes so far.


Arg = NumberArg | ArrayArg | ValueArg | ConstantArg | GroupArg | NamedArg


class Output(NamedTuple):
    """A returned number, vector or matrix, which the kernel stores in an array of its own."""

    dtype: DType
    shape: tuple[int, ...]
    weak: bool


class Group(NamedTuple):
    """A returned tuple or struct. `kind` is its class."""

    kind: type
    items: tuple["Returned", ...]


class MaybeNone(NamedTuple):
    """The `kind` of a returned group that stands for its `value`, or else for None."""

    is_present: object
    value: object


class ReturnedView(NamedTuple):
    """A returned array, which is all or part of an argument or of a `NewArray`.

    `origin` and `axes` are those of a `Window`. Each integer is given by its position in the list
    of the evaluated sizes followed by the measured ones.
    """

    array: int  # The integer at this position counts the slots, and then the new arrays.
    vector_shape: tuple[int, ...] | None  # With this shape it is returned as a vector or matrix.
    origin: tuple[int, ...] | None = None  # None stands for the whole array.
    axes: tuple[tuple[int, int | None, int], ...] = ()  # Each is an extent, a source and a step.
    is_flat: bool = False
    part: int | None = None
    is_list: bool = False  # If so, Python gets a list of its rows.


class NewArray(NamedTuple):
    """An array that the kernel makes and returns. Its extents are positions among the sizes."""

    dtype: DType
    extents: tuple[int, ...]


class ArrayOutputs(NamedTuple):
    """What the launch needs in order to return arrays."""

    sizes: Sizes
    new_arrays: tuple[NewArray, ...]
    measured: int  # The kernel stores this many integers that depend on data in a last output.

    @property
    def needs_two_runs(self) -> bool:
        """Whether a first run must measure a new array, before that can be allocated."""
        return any(k < 0 for array in self.new_arrays for k in array.extents)


Returned = Output | ReturnedView | Group | None


# A path is the position of an argument, then an index or a field's name for each step into it.
Path = tuple[int | str, ...]
# An input is the integer in a slot, or with an axis, an extent of the array there.
Input = tuple[int, int | None]


class Signature(NamedTuple):
    """The description of a call's arguments, for which a kernel is compiled once."""

    args: tuple[Arg, ...]  # each parameter of the Python function has one, even if defaulted
    slots: tuple[Type, ...]
    unit_axes: tuple[tuple[int, int], ...] = ()  # Each is a slot and an axis whose extent is 1.
    strided: tuple[int, ...] = ()  # These slots are not dense and C-ordered.
    captured: tuple[tuple[str, Arg], ...] = ()  # These arrays are passed after the arguments.
    fixed: tuple[tuple[Input, int], ...] = ()  # The kernel is compiled for these values.
    any_extent_broadcasts: bool = False  # See `UnitExtents`.


class Traced(NamedTuple):
    """The result of tracing a kernel."""

    function: Function
    returned: Returned  # its outputs are in depth-first order
    captures: Captures  # they go out of date when a name is rebound or a rule is added
    # These are the fields of struct arguments that the kernel assigns. If there are any, `returned`
    # is a tuple of the result and then their new values.
    assigned: tuple[Path, ...] = ()
    arrays: ArrayOutputs | None = None  # It is None if no array is returned.
    broadcasts: bool = False  # If so, the trace holds only for the signature's `unit_axes`.
    reshapes: bool = False  # If so, it holds only for the signature's `strided` slots.
