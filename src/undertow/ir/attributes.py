"""The attributes of operations. Those that hold a function are in `nodes`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from undertow.errors import Location, located


class Loop(NamedTuple):
    """How a `for` runs."""

    reverse: bool = False  # The counter falls from n - 1 to 0.
    independent: bool = False  # It was parallel, so iterations meet only in accumulates.
    lanes: int = 0  # It runs as SIMD vectors of this many iterations.


class While(NamedTuple):
    """What is known of a `while`. A loop that may never end is kept even if nothing uses it."""

    terminates: bool = False


class Atomic(str):
    """The kind of an accumulate whose element other threads may update at the same time."""


class Blocked(str):
    """The kind of an accumulate that adds up f32 terms in an f64 cell, and may do so by blocks."""

    def __repr__(self) -> str:
        return f"blocked {self}"


class Failure(NamedTuple):
    """An error that running code may raise. `template` is formatted with the values it reports."""

    error: type[Exception]
    template: str

    def at(self, loc: Location | None, values: Sequence[Any]) -> Exception:
        return self.error(located(self.template.format(*values), loc))


class Bounds(NamedTuple):
    """The test in an `index`, whose failure reports (i, n, *shape)."""

    failure: Failure | None  # With None, the index is wrapped but not tested.
    required: bool = True  # The test is made even if the result is unused.


class Access(NamedTuple):
    """What a scheduled `access` does."""

    action: str  # "load", "store" or "accumulate"
    kind: str | None = None  # Only an accumulate has a kind.
    width: int = 1  # It moves this many neighbouring elements, the components of a small row.
    streaming: bool = False  # The store bypasses the caches.


class Window(NamedTuple):
    """Where an `accumulate_window` adds its values."""

    shifts: tuple[int, ...]  # Each value goes this many elements past the index.


class TeamReduction(NamedTuple):
    """How a `combine` reduces over a team of GPU threads."""

    kind: str  # It is "add", "mul", "min" or "max".
    team_size: int


class DeclaresEffects:
    """An attribute that says which array operands its operation reads and writes, by position."""

    reads: frozenset[int]
    writes: frozenset[int]


@dataclass(frozen=True)
class SliceCopy(DeclaresEffects):
    """What a `copy_slice` does to the slice: "load", "store" or "accumulate"."""

    action: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "reads", frozenset({0, 1}))
        object.__setattr__(self, "writes", frozenset({0} if self.action == "load" else {0, 1}))


class Gaps(Enum):
    """Which elements of a factor leave their products out of a sum, even against an infinity."""

    NONE = "none"
    POSITIVE_ZEROS = "those that are +0.0"
    ZEROS = "those that are zeros of either sign"


@dataclass(frozen=True)
class Tiling(DeclaresEffects):
    """How a `matrix_product` runs. It keeps `rows * vectors` vectors of sums in registers."""

    rows: int
    vectors: int
    lanes: int
    broadcast_gaps: Gaps
    vector_gaps: Gaps
    overwrites: bool  # The sums replace what the target held.
    cycles: int  # This is an estimate.
    reads: frozenset[int] = field(default=frozenset(range(6)), repr=False)
    writes: frozenset[int] = field(default=frozenset({0}), repr=False)


@dataclass(frozen=True)
class External(DeclaresEffects):
    """A C function. It takes a pointer for each array, and numbers by value.

    It sees every array as dense and in row-major order. It may return one number.
    """

    symbol: str  # The name is unique to the function, since compiled code is cached under it.
    find: Callable[[], int] = field(repr=False)  # It returns the address in this process.
    reads: frozenset[int]
    writes: frozenset[int]
