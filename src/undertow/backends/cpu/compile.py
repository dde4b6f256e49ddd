"""Turns a kernel into object code for the CPU, or finds that code in the disk cache."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from undertow.backends.calls import callee_target, lower_calls, separate_callees
from undertow.backends.interface import Argument, Remark, Target
from undertow.backends.llvm import cache, jit
from undertow.backends.llvm.concurrent import Start
from undertow.backends.llvm.variants import Pending, find_or_start
from undertow.ir.limits import depth_limit
from undertow.ir.nodes import Function
from undertow.ir.printer import show

if TYPE_CHECKING:
    from undertow.backends.cpu.pipeline import Lowered

_MOST_VARIANTS = 12  # The next one is compiled for all sizes.
_MOST_WITH_EXACT_EXTENTS = 4  # Later variants suit a range of values of every extent.


class Source(NamedTuple):
    """A kernel, with all that its code depends on apart from the sizes of a launch."""

    function: Function
    target: Target
    machine: jit.Machine

    @classmethod
    def of(cls, function: Function, target: Target, machine: jit.Machine) -> "Source":
        is_dense = all(kind in (None, "dense") for kind in target.contiguities)
        return cls(lower_calls(function, is_dense), target, machine)

    def variant(self, args: Sequence[Argument], loaded: int, start: Start) -> Pending:
        """Returns code for `args`, which end with the number of threads.

        The more variants are `loaded` already, the less a new one is specialised.
        """
        key = cache.key(show(self.function, exact=True), repr(self.target), repr(self.machine))
        return find_or_start(key, args, lambda: self._compile(args, loaded, start))

    def _lower(self, args: Sequence[Argument] | None, exact_extents: bool = True) -> "Lowered":
        from undertow.backends.cpu.pipeline import lower  # A warm start never imports the passes.

        with depth_limit(self.function):
            return lower(*self, args, exact_extents)

    def _compile(self, args: Sequence[Argument], loaded: int, start: Start) -> Pending:
        is_specialised = loaded < _MOST_VARIANTS
        lowered = self._lower(args if is_specialised else None, loaded < _MOST_WITH_EXACT_EXTENTS)
        metadata = {
            "specialised": is_specialised,
            "guards": lowered.guards,
            "sites": lowered.unit.sites.table,
            "calls": lowered.unit.calls,
            "externals": lowered.unit.externals,
            "routines": lowered.unit.routines,
        }
        return Pending(metadata, start(lowered.unit.text(), self.machine))

    def callees(self, calls: Sequence[Any]) -> list[tuple[Function, Target, jit.Machine]]:
        """Returns what to compile for each (callee's number, contiguities) in `calls`."""
        functions = separate_callees(self.function) if calls else []
        return [
            (functions[number], callee_target(self.target, contiguities), self.machine)
            for number, contiguities in calls
        ]

    def remarks(self, args: Sequence[Argument]) -> list[Remark]:
        return self._lower(args).remarks()

    def text(self, stage: str, args: Sequence[Argument] | None) -> str:
        """Returns the code at a stage. Callees are shown as compiled for all sizes."""
        lowered = self._lower(args)
        if stage == "asm":
            text = jit.assembly(lowered.unit.text(), self.machine)
        elif stage == "llvm":
            text = str(jit.optimise(lowered.unit.text(), self.machine))
        else:
            return show(lowered.scheduled)
        callees = (Source.of(*callee) for callee in self.callees(lowered.unit.calls))
        return "\n".join([text, *(callee.text(stage, None) for callee in callees)])
