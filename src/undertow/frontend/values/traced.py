"""What a Python expression evaluates to while a kernel is traced.

A number is a `Number`, or a Python number if it is weak and constant. A tuple is a
tuple, and a list is a `List`. Funcs, dtypes, modules, strings and None stand for themselves.

Note [Identity]
Vectors, matrices and structs are mutable, as in Python: every name for one holds the same object,
whose contents are in `Cell`s. So a func that changes its parameter changes the caller's value with
nothing copied back. Where identity is not known (after a branch that chose between two objects, or
for a row of a matrix) the new object is an alias of those that it may share memory with. Changing
an object makes its aliases, and its other names, `Unusable`. A program is refused only if it then
reads one of them.
"""

import ast
import itertools
import math
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from undertow.frontend.unsupported import Unsupported
from undertow.frontend.values.windows import Window
from undertow.ir.nodes import FALSE, Block, Const, Op, Value
from undertow.ir.types import BOOL, C128, F64, I64, DType

# Timestamps tell whether an object was created before or after a branch or a loop was entered.
timestamp = itertools.count().__next__

MOST_ITEMS = 64  # A view of a constant size up to this can stand for a vector or matrix.

# `sum` adds up a generator in this variable.
PARTIAL_SUM = "sum(...)"


class Kind(NamedTuple):
    """The type of a number. A weak one is a Python number, which takes the dtype that it meets."""

    dtype: DType
    weak: bool = False


@dataclass(frozen=True, slots=True)
class Number:
    """A number that is held in an IR value."""

    value: Value
    weak: bool = False


@dataclass(frozen=True, slots=True)
class MixedInt(Number):
    """An integer that is a Python int on some paths, and has a `narrow` dtype on the others.

    It is held in an i64, and its arithmetic wraps to `narrow` only where `is_python` is false.
    """

    is_python: Value = FALSE
    narrow: DType = I64
    python_ints: frozenset[int | Value] = frozenset()  # the Python ints that it may be


Scalar = Number | bool | int | float | complex
PYTHON_NUMBERS: dict[type, DType] = {bool: BOOL, int: I64, float: F64, complex: C128}
_PYTHON_KINDS = {python: Kind(dtype, weak=True) for python, dtype in PYTHON_NUMBERS.items()}


def number(value: Value, weak: bool = False) -> Scalar:
    """Returns `value` as the tracer holds it, which for a weak constant is a Python number."""
    return value.value if weak and isinstance(value, Const) else Number(value, weak)


def kind_of(x: Scalar) -> Kind:
    return Kind(x.value.dtype, x.weak) if isinstance(x, Number) else _PYTHON_KINDS[type(x)]


def known(x: object) -> Any:
    """Returns the value of a constant number, and None for anything else."""
    if isinstance(x, Number):
        return x.value.value if isinstance(x.value, Const) else None
    return x if isinstance(x, int | float | complex) else None


class List(tuple[Any, ...]):
    """A list. It never changes: `append` gives its variables a new one."""

    @classmethod
    def _make(cls, items: Iterable[Any]) -> "List":
        return cls(items)


class LocalList(List):
    """A list that the kernel has just made, so that all its holders are known and it may grow."""

    frozen: str | None = None  # why it may not be changed; this continues the sentence "it ..."
    was_changed = False  # If so, its variables hold a newer list on some path.

    @classmethod
    def _make(cls, items: Iterable[Any]) -> List:
        return List(items)


class Unusable:
    """A stand-in for a value that may not be read. `reason` continues the sentence "`x` ..."."""

    def __init__(
        self, reason: str, hint: str | None = None, unknowns: tuple[Any, ...] = ()
    ) -> None:
        self.reason, self.hint, self.unknowns = reason, hint, unknowns

    def error(self, subject: str) -> Unsupported:
        return Unsupported(f"{subject} {self.reason}", self.hint, unknowns=self.unknowns)


class Unassigned(Unusable):
    """The state of a variable with no value. Merged with a value, it gives a `MaybeAssigned`."""


UNASSIGNED = Unassigned("is read before it is assigned")
# This is the value on a path that has jumped away. No run reads it, so it merges with anything.
DEAD = Unusable("is read on a path that has exited")


@dataclass(frozen=True)
class MaybeAssigned:
    """A variable that only some paths have assigned."""

    assigned: Scalar
    value: Any


class Optional(Unusable):
    """The result of a function that returns `value` if `is_present`, and otherwise None."""

    def __init__(self, is_present: Scalar, value: Any) -> None:
        super().__init__("may be None", "assign it to a variable, and test that with `is None`")
        self.is_present, self.value = is_present, value


class Cell:
    """A variable, or the contents of a mutable value. Only `Context.write` changes one."""

    __slots__ = ("created", "is_sum", "may_be_none", "name", "needs_an_iteration", "value")

    def __init__(self, value: Any, name: str = "") -> None:
        self.value, self.name, self.created = value, name, timestamp()
        self.is_sum = False  # If so, it may turn from the number 0 into a vector or an array.
        self.may_be_none = False  # If so, a `MaybeAssigned` in it is None where it has no value.
        self.needs_an_iteration = False  # If so, it has no value where a loop ran no times.

    def read(self) -> Any:
        if isinstance(self.value, Unusable):
            raise self.value.error(quoted(self.name))
        return self.value


class Mutable:
    """An object that can change in place, and may share memory with any of its `sources`.

    See Note [Identity].
    """

    def __init__(self, cells: Iterable[Cell] = (), sources: Iterable["Mutable"] = ()) -> None:
        self.cells = tuple(cells)
        self.created = timestamp()
        self.frozen: Unusable | None = None  # why it may not be changed
        self.is_element = False  # True if `a[i]` has just loaded it, and no variable holds it.
        self.roots: dict[Mutable, None] = {}  # the original objects whose memory this may share
        self.aliases: list[Mutable] = []  # the objects that have this one among their roots
        for source in sources:
            self.roots |= source.roots
            self.frozen = self.frozen or source.frozen
        self.roots = self.roots or {self: None}
        for root in self.roots:
            root.aliases.append(self)


class Tensor(Mutable):
    """A vector or matrix. Its items are in row-major order, and all of one kind."""

    def __init__(self, shape: tuple[int, ...], items: Any, sources: Iterable[Mutable] = ()) -> None:
        super().__init__([Cell(items)], sources)
        self.shape = shape

    @property
    def items(self) -> tuple[Scalar, ...]:
        items: tuple[Scalar, ...] = self.cells[0].read()
        return items


class Struct(Mutable):
    """An instance of `kind`, which is a struct class, a dataclass or the class of an argument."""

    def __init__(self, kind: type, fields: dict[str, Any], sources: Iterable[Mutable] = ()) -> None:
        self.fields = {name: Cell(value, name) for name, value in fields.items()}
        super().__init__(self.fields.values(), sources)
        self.kind = kind
        if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
            self.frozen = Unusable("is a frozen dataclass", "make a new one")
        self.is_being_made = False  # If so, its initialiser is running, and may add fields.

    def declare(self, name: str) -> None:
        """Adds a field with no value, unless it is there or is a property."""
        if name not in self.fields and not isinstance(getattr(self.kind, name, None), property):
            self.fields[name] = cell = Cell(UNASSIGNED, name)
            cell.created, self.cells = self.created, (*self.cells, cell)


class Memory(Mutable):
    """An IR array. Its aliases are vectors that were copied from it but in Python are views.

    Its `partners` have other storage but may be the same object in Python. They come from
    `rebinding.py`, and from a `reshape` that has to copy.
    """

    def __init__(self, array: Value, name: str) -> None:
        self.staleness = Cell(None, name)  # It is `Unusable` once a partner has been changed.
        super().__init__([self.staleness])
        self.array, self.name = array, name
        self.holds_a_list = False
        self.must_not_be_copied = False  # If so, a variable that may hold it is `Chosen`.
        # If this is a copy of one of several parameters, `chosen_param` is that one's position.
        self.chosen_param: Value | None = None
        self.partners: dict[Mutable, None] = {}
        # Where its condition holds, one of these partners is certain to be another array.
        self.apart_if: dict[Mutable, Value] = {}
        self.chosen_by: tuple[Number, ...] = ()  # This is the test of the branch that fills it.
        self.loop: ast.AST | None = None  # This loop is being traced, and carries the array.
        self.writes = 0
        # If the array is `Chosen`, these are the others that it may be. Each has it in `choices`.
        self.originals: list[Memory] = [self]
        self.choices: list[Memory] = []
        # A buffer has these optional tests of its shape, which count once a variable is read.
        self.shape_tests: list[Op] = []
        self.is_read = False
        self.frozen = Unusable(
            "may be a view of an array", "index the array itself, as in `a[1:3] *= 2`"
        )

    @property
    def label(self) -> str:
        return quoted(self.name, "a temporary array")

    def note_read(self) -> None:
        self.is_read = True
        for test in self.shape_tests:
            test.attr = test.attr._replace(required=True)

    def and_partners(self) -> list[Mutable]:
        return [x for same in self.overlapping() for x in (same, *same.partners)]

    def overlapping(self) -> list["Memory"]:
        """Returns each memory that may be this one at run time, including itself."""
        return [*{x: None for original in self.originals for x in (original, *original.choices)}]

    def overlaps(self, other: "Memory") -> bool:
        return other in self.overlapping()

    def may_stand_for(self, other: Mutable) -> bool:
        """Makes `other` a partner, and returns whether it was not one before."""
        if other in self.partners:
            return False
        self.partners[other] = None
        if isinstance(other, Memory):
            other.partners[self] = None
        else:
            other.aliases.append(self)
        return True


@dataclass(frozen=True, eq=False)
class View:
    """A part of an array. Its last `element` axes make a vector or matrix.

    A plain view only fixes the leading indices, which are its `prefix`. Any other has a `window`.
    """

    memory: Memory
    name: str
    element: int = 0
    prefix: tuple[Value, ...] = ()
    window: Window | None = None

    @property
    def array(self) -> Value:
        """The IR array, for reading or writing."""
        for memory in self.memory.originals:
            if isinstance(stale := memory.staleness.value, Unusable):
                raise stale.error(self.label)
        return self.memory.array

    @property
    def dtype(self) -> DType:
        whole = self.memory.array.dtype
        return whole if self.part is None else whole.part

    @property
    def part(self) -> int | None:
        """0 for the real parts of a complex array, 1 for the imaginary ones, and otherwise None."""
        return self.window.part if self.window else None

    @property
    def label(self) -> str:
        """The array as a message names it."""
        return quoted(self.name, self.memory.label)

    @property
    def extents(self) -> tuple[int | None, ...]:
        """The extents of the axes that are not fixed, including those of the element."""
        if self.window:
            return tuple(axis.static_extent for axis in self.window.axes)
        return self.memory.array.shape[len(self.prefix) :]

    @property
    def is_whole(self) -> bool:
        """Whether it is its IR array, with the same indices."""
        return not self.prefix and self.window is None

    @property
    def may_be_cut_short(self) -> bool:
        """Whether it is a short slice, which has its `small_shape` only if it is in bounds."""
        return self.small_shape is not None and None in self.extents

    @property
    def rank(self) -> int:
        """The number of axes outside the element, which is negative for part of an element."""
        return len(self.extents) - self.element

    @property
    def small_shape(self) -> tuple[int, ...] | None:
        """The view's shape if it can stand for a number, a vector or a matrix, and else None."""
        shape = tuple(n or 0 for n in self.extents)
        if self.window and len(shape) <= 2:
            shape = tuple(x.static_extent or x.full_extent or 0 for x in self.window.axes)
        fits = 0 < math.prod(shape) <= MOST_ITEMS or (self.element and self.rank <= 0)
        return shape if fits and not (self.element and self.rank > 0) else None


class Scoped:
    """An object that holds IR values in a way that cannot flow out of a branch or a loop."""

    description = "a value"


@dataclass(eq=False)
class Callback(Scoped):
    """A function of the tracer's own, which generated syntax calls."""

    function: Callable[..., Any]


@dataclass(eq=False)
class Dict(Scoped):
    """A dict that was passed to the kernel, which cannot change it."""

    entries: dict[str | int, Any]
    description = "a dict"


@dataclass(eq=False)
class GrowingList(Scoped):
    """A list of run-time length. Its items are the first `count` rows of `array`."""

    name: str
    first: List  # the items that it had before it was given an array
    count: Cell
    block: Block  # Its array is allocated here.
    loop_depth: int  # This many loops are around that block.
    capacity: Value | None  # With None, its array is a tape, which has room for any number.
    form: Any = None  # See `list_items.py`.
    dtype: DType | None = None
    extents: list[Value] | None = None  # of an item
    array: View | None = None
    spare: int = 0  # The capacity allows for this many more appends outside loops.
    frozen: str | None = None  # It means what it does for a `LocalList`.
    appenders: set[object] = field(default_factory=set)  # the functions that have appended to it
    loop: ast.AST | None = None  # This is being traced only to find the type of its items.
    holds_a_variable: bool = False  # If so, a variable still held a vector that was appended.
    description = "a list that grows in a loop"

    @property
    def needs_array(self) -> bool:
        """Whether `array` is missing, or too narrow for the items that have been seen."""
        return self.dtype is not (self.array and self.array.dtype)


def leaves(value: Any) -> Iterator[Scalar | View]:
    """Yields the numbers and arrays in a value, depth first."""
    if isinstance(value, Scalar | View):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, Mutable):
        for cell in value.cells:
            yield from leaves(cell.read())


def map_parts(value: Any, f: Callable[[Any], Any]) -> Any:
    """Returns a copy of the tuples and structs in `value`, with `f` applied to what they hold."""
    if isinstance(value, tuple):
        items = [map_parts(item, f) for item in value]
        return getattr(type(value), "_make", tuple)(items)
    if isinstance(value, Struct):
        return Struct(value.kind, {k: map_parts(c.read(), f) for k, c in value.fields.items()})
    return f(value)


def map_leaves(value: Any, f: Callable[[Any], Any]) -> Any:
    """Returns a copy of `value`, with `f` applied to each of its `leaves`."""

    def part(x: Any) -> Any:
        if isinstance(x, Tensor):
            return Tensor(x.shape, tuple(map(f, x.items)))
        return f(x) if isinstance(x, Scalar | View) else x

    return map_parts(value, part)


def mutables(value: Any) -> Iterator[Mutable]:
    """Yields the vectors, matrices and structs that can be reached from `value`."""
    if isinstance(value, tuple):
        for item in value:
            yield from mutables(item)
    elif isinstance(value, MaybeAssigned):
        yield from mutables(value.value)
    elif isinstance(value, Mutable):
        yield value
        for cell in value.cells if isinstance(value, Struct) else ():
            yield from mutables(cell.value)


def freeze(value: Any, reason: str, hint: str | None = None) -> Any:
    """Makes any change to `value` in place an error, and returns it."""
    for part in mutables(value):
        part.frozen = Unusable(reason, hint)
    return value


def quoted(name: str | None, unnamed: str = "this value") -> str:
    return f"`{name}`" if name else unnamed


def describe_shape(shape: tuple[int, ...]) -> str:
    if len(shape) < 2:
        return f"a vector of {shape[0]}" if shape else "a number"
    return f"a {'x'.join(map(str, shape))} matrix"


def describe(value: Any) -> str:
    """Returns the type of `value` as a message names it."""
    if isinstance(value, Scalar):
        dtype, weak = kind_of(value)
        names = {"b": "a bool", "f": "a float", "c": "a complex number"}
        return names.get(dtype.kind, "an int") if weak else f"a {dtype}"
    if isinstance(value, Tensor):
        return describe_shape(value.shape)
    if isinstance(value, View):
        return f"an array of {value.dtype} and rank {len(value.extents)}"
    if isinstance(value, Struct):
        return f"a {value.kind.__name__}"
    if isinstance(value, tuple):
        return f"a {'list' if isinstance(value, List) else 'tuple'} of {len(value)}"
    if isinstance(value, types.ModuleType):
        return "a module"
    return value.description if isinstance(value, Scoped) else repr(value)
