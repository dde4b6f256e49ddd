"""The interface between the runtime and a backend."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from undertow.errors import Location
from undertow.ir.nodes import Function, Value

# A "dense" array is C-contiguous, a "rows" array has unit stride along its last axis, and a
# "strided" array may have any strides.
Contiguity = Literal["dense", "rows", "strided"]


class View(NamedTuple):
    """An aligned array in native byte order. If `address` is 0, only the shape may be read."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # They count elements, not bytes.


Argument = View | bool | int | float
Remark = tuple[Location | None, str]  # It says what is slow about a line.


class Target(NamedTuple):
    """Everything that compiled code is specialised on, apart from the function and its sizes."""

    # There is one for each parameter; a scalar has None.
    contiguities: tuple[Contiguity | None, ...]
    deterministic: bool = False
    debug: bool = False
    lanes: int | None = None  # With None, SIMD code uses the host's full width.

    def array_contiguities(self, function: Function) -> dict[Value, Contiguity]:
        pairs = zip(function.params, self.contiguities, strict=True)
        return {param: contiguity for param, contiguity in pairs if contiguity}


class Executable(Protocol):
    def run(self, args: Sequence[Argument], threads: int) -> None:
        """Runs the kernel on one argument per parameter, and raises what it raises."""

    def text(self, stage: str, args: Sequence[Argument], threads: int) -> str:
        """Returns the code that `run` would use, at a stage such as "llvm" or "asm"."""


class Backend(Protocol):
    def __call__(self, function: Function, target: Target) -> Executable:
        """Loads a function that `autodiff` has prepared or made."""
