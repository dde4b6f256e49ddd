"""What the runtime hands a backend, and what it gets back."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from undertow.ir.nodes import Function, Value

# "dense" is C-contiguous; "rows" has unit stride along its last axis; "strided" is anything.
Contiguity = Literal["dense", "rows", "strided"]


class View(NamedTuple):
    """An aligned array in native byte order. Only a shape is read if `address` is 0."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


Argument = View | bool | int | float


class Target(NamedTuple):
    """All that compiled code is specialised on, apart from the function."""

    contiguities: tuple[Contiguity | None, ...]  # for each parameter; None for a scalar
    deterministic: bool = False
    debug: bool = False
    lanes: int | None = None  # SIMD lanes; None for the host's full width
    saves: tuple[int, ...] = ()  # inputs that the CPU kernel also copies, for a tape

    def array_contiguities(self, function: Function) -> dict[Value, Contiguity]:
        pairs = zip(function.params, self.contiguities, strict=True)
        return {param: contiguity for param, contiguity in pairs if contiguity}


class Executable(Protocol):
    def run(self, args: Sequence[Argument], threads: int) -> None:
        """Runs the kernel on one argument per parameter, and raises what it raises."""

    def text(self, stage: str, args: Sequence[Argument], threads: int) -> str:
        """The code that `run` would use, at a stage such as "llvm" or "asm"."""


class Backend(Protocol):
    def __call__(self, function: Function, target: Target) -> Executable:
        """`function` has been through `autodiff.prepare`, or was made by `autodiff`."""
