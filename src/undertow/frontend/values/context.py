"""The state of a trace: the builder, the stack of inlined funcs, and every assignment so far."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from undertow.errors import Location
from undertow.frontend.definitions.annotations import ArrayOf
from undertow.frontend.definitions.func import Func
from undertow.frontend.definitions.source import Definition
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values.captures import Captures
from undertow.frontend.values.traced import (
    DEAD,
    Cell,
    Memory,
    Mutable,
    Unusable,
    View,
    mutables,
    quoted,
    timestamp,
)
from undertow.frontend.values.windows import StridedArrays, UnitExtents
from undertow.ir.builder import Builder
from undertow.ir.nodes import Value

Changes = dict[Cell, Any]

LANGUAGE_SOURCES = ("undertow.language", "undertow.frontend.syntax.standard_library")


@dataclass(eq=False)
class OpenLoop:
    """A loop whose body is being traced."""

    continues: Cell = field(default_factory=lambda: Cell(True))  # false after `break` or `return`
    # A variable that the loop does not carry holds this at the top of the body.
    unset: Unusable | None = None
    # An iteration may jump out before it assigns these variables.
    not_always_assigned: set[Cell] = field(default_factory=set)


@dataclass
class Lessons:
    """What earlier traces of a kernel have found that its loops and arguments need."""

    peeled: set[ast.AST] = field(default_factory=set)  # Their first iteration is traced apart.
    unrolled: set[ast.AST] = field(default_factory=set)  # Their counter must be a constant.
    resized: set[ast.AST] = field(default_factory=set)  # They change the length of a vector.
    # A variable that may be the argument in one of these slots is changed in place.
    uncopied: set[int] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class Request:
    """Among the unknowns of a refusal, it asks that `loop` join one of the sets of `Lessons`."""

    loop: ast.AST
    loops: set[ast.AST]


@dataclass(eq=False)
class Frame:
    """A func, or a function defined inside one, whose body is being traced."""

    func: Func
    node: Definition
    variables: dict[str, Cell]
    call_site: Location | None
    enclosing: "Frame | None"  # where a nested function finds its free variables
    identity: Hashable  # Two frames with the same identity are a recursion.
    running: Cell = field(default_factory=lambda: Cell(True))  # false after any jump
    returned: Cell = field(default_factory=lambda: Cell(False))
    result: Cell = field(default_factory=lambda: Cell(DEAD))
    loop: OpenLoop | None = None
    no_break: Cell | None = None  # false after `break`, if the innermost loop has an `else`
    declared: dict[str, ArrayOf] = field(default_factory=dict)  # annotations of local arrays
    passed_names: frozenset[str | None] = frozenset()  # names passed to the call in progress
    consumer: "tuple[Frame, ast.For] | None" = None  # the loop that runs over this generator

    def find(self, name: str) -> Cell | None:
        """Returns the variable that `name` means here, or None if it is captured from Python."""
        return self.variables.get(name) or (self.enclosing.find(name) if self.enclosing else None)

    @property
    def is_library(self) -> bool:
        """Whether the func is undertow's own, whose lines and variables messages never show."""
        return (self.func.py_func.__module__ or "").startswith(LANGUAGE_SOURCES)


@dataclass(eq=False)
class Region:
    """A branch arm or a loop body that opened at the timestamp `start`."""

    start: int
    changes: Changes = field(default_factory=dict)


class Context(ABC):
    """The state of a trace. `Tracer` supplies the methods that walk the syntax tree."""

    def __init__(self, builder: Builder, captures: Captures) -> None:
        self.b = builder
        self.captures = captures
        self.checked = True
        self.site: Location | None = None  # the call site of the outermost frame
        self.frames: list[Frame] = []
        self.in_parallel = False
        self.path: tuple[Hashable, ...] = ()  # the calls and unrolled iterations that led here
        # The outer loop of a large nest is not unrolled, unless the kernel was refused that way.
        self.may_keep_nests = self.has_kept_nest = False
        self.unrolled = 1  # how many copies of the current code unrolling makes
        self.mutations = 0  # how many changes in place have been traced
        self.maybe_unassigned: set[Cell] = set()  # variables read where they may have no value
        self.loop_types: dict[Hashable, Any] = {}  # what each loop carried when it was last traced
        self.lessons = Lessons()
        self.counters: dict[Value, tuple[ast.AST, Value]] = {}  # Each has its loop, and the count.
        self.callees: dict[Hashable, Any] = {}
        self.memories: dict[Value, Memory] = {}
        self.is_matrix: dict[Memory, bool] = {}  # whether each array argument is an `np.matrix`
        self.mask_positions: dict[Hashable, list[View]] = {}
        self.unit_extents = UnitExtents()
        self.strided_arrays = StridedArrays()
        self._regions: list[Region] = []

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    def spawn(self, builder: Builder, site: Location | None, checked: bool) -> "Context":
        """Returns a context for another IR function of the same kernel."""
        other = type(self)(builder, self.captures)
        other.site, other.checked, other.callees = site, checked, self.callees
        other.unit_extents, other.strided_arrays = self.unit_extents, self.strided_arrays
        other.is_matrix, other.lessons = self.is_matrix, self.lessons
        return other

    @abstractmethod
    def evaluate(self, node: ast.expr) -> Any: ...

    @abstractmethod
    def run(self, body: Sequence[ast.stmt]) -> None: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Any) -> None: ...

    @abstractmethod
    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def move_to(self, line: int) -> None:
        """Attributes what follows to `line` of the current func, unless the func is undertow's."""
        frame = self.frame
        if not (frame.call_site and frame.is_library):
            self.b.loc = Location(frame.func.py_func.__code__.co_filename, line, frame.call_site)

    def usable(self, value: Any, subject: str) -> Any:
        """Returns `value` unless it is `Unusable`. The error never names a part of undertow."""
        if not isinstance(value, Unusable):
            return value
        if self.frame.call_site and self.frame.is_library:
            raise mistyped(
                "this function needs vectors or matrices whose shapes are known when compiling",
                "annotate the arrays that they come from, as in `ut.Array[ut.mat33]`",
            )
        raise value.error(subject)

    def view(self, array: Value, name: str, element: int = 0) -> View:
        if array not in self.memories:
            self.memories[array] = Memory(array, name)
        return View(self.memories[array], name, element)

    @contextmanager
    def within(self, step: Hashable) -> Iterator[None]:
        """Extends `path` by a call or an unrolled iteration."""
        outer, self.path = self.path, (*self.path, step)
        yield
        self.path = outer

    @contextmanager
    def region(self) -> Iterator[Region]:
        """Opens a region, whose writes to older cells are undone on exit.

        Its `changes` then holds the last value that each of those cells had inside it.
        """
        region = Region(timestamp())
        self._regions.append(region)
        yield region
        self._regions.pop()
        for cell, before in region.changes.items():
            region.changes[cell], cell.value = cell.value, before

    def is_in_a_region_since(self, time: int) -> bool:
        return bool(self._regions) and time < self._regions[-1].start

    def write(self, cell: Cell, value: Any) -> None:
        """Sets a cell, and lets the innermost region remember its old value."""
        if value is cell.value:
            return
        if self.is_in_a_region_since(cell.created):
            self._regions[-1].changes.setdefault(cell, cell.value)
        cell.value = value

    def before_mutation(self, target: Mutable, through: str | None) -> None:
        """Prepares for a change in place by way of the name `through`. See Note [Identity]."""
        if target.frozen:
            raise Unsupported(
                f"cannot change {quoted(through)} in place: it {target.frozen.reason}",
                target.frozen.hint,
            )
        self.mutations += 1
        stale = self.invalidate_aliases(target, quoted(through, "a value"))
        own = self.frame.find(through or "")
        for frame in self.frames:
            passed = () if frame is self.frame else frame.passed_names
            for name, cell in frame.variables.items():
                if cell is not own and name not in passed and target in mutables(cell.value):
                    self.write(cell, stale)

    def invalidate_aliases(self, target: Mutable, name: str) -> Unusable:
        """Makes all that may share memory with `target` unusable, and returns the reason."""
        line = self.b.loc.line if self.b.loc else 0
        hint = "use one name for it, or make one a `.copy()` if the two are meant to be independent"
        if isinstance(target, Memory):
            hint = "index the array again after that line"
        stale = Unusable(f"may share memory with {name}, which line {line} changes in place", hint)
        for root in target.roots:
            for other in root.aliases:
                for cell in other.cells if other is not target else ():
                    if not isinstance(cell.value, Unusable):
                        self.write(cell, stale)
        return stale
