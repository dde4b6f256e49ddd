"""A kernel's compiled variants: found in memory, else in the disk cache, else compiled."""

from collections.abc import Callable, Sequence
from typing import Any

from undertow.backends import native
from undertow.backends.guards import holds
from undertow.backends.interface import Argument, Executable, Target
from undertow.backends.llvm import cache, jit
from undertow.backends.llvm.arguments import packer, patcher
from undertow.backends.llvm.sites import Sites
from undertow.errors import InternalError
from undertow.ir.nodes import Function
from undertow.ir.printer import show

_MOST_VARIANTS = 12  # after which one is compiled that suits any sizes
_for_native_callers: dict[tuple[bytes, str], Any] = {}
_MOST_PINNED = 4  # after which none is specialised on an exact extent


def load(function: Function, target: Target, machine: jit.Machine | None = None) -> Executable:
    """Another `machine` than the host's is good for `text`, and for nothing else."""
    return _Compiled(function, target, machine or jit.host())


class _Compiled:
    def __init__(self, function: Function, target: Target, machine: jit.Machine) -> None:
        self._function, self._target, self._machine = function, target, machine
        self._pack = packer(function.params)
        self._variants: list[Callable[[bytes, int], bool]] = []
        self.entries: list[Any] = []  # the same, as a native shortcut takes them
        self._saving: dict[tuple[int, ...], _Compiled] = {}
        self._guards: list[Any] = []  # of each variant

    def saving(
        self, args: Sequence[Argument], threads: int, positions: tuple[int, ...]
    ) -> list[Any]:
        """Entries, one of which suits `args`, that also copy the dense inputs at `positions`.

        Their blocks end with an address for each copy.
        """
        if positions not in self._saving:
            target = self._target._replace(saves=positions)
            self._saving[positions] = _Compiled(self._function, target, self._machine)
        other = self._saving[positions]
        if not any(all(holds(guard, [*args, threads]) for guard in each) for each in other._guards):
            other._add(args, threads)
        return other.entries

    def _add(self, args: Sequence[Argument], threads: int) -> Callable[[bytes, int], bool]:
        meta, code = self._find([*args, threads])
        self._variants.append(variant := self._link(meta, code))
        self._guards.append(meta["guards"])
        self.entries.append(variant.__self__)  # type: ignore[attr-defined]
        return variant

    def run(self, args: Sequence[Argument], threads: int) -> None:
        block = self._pack(args, threads)
        for variant in self._variants:
            if variant(block, threads):
                return
        if not self._add(args, threads)(block, threads):
            raise InternalError(f"{self._function.name} declined what it was compiled for")

    def rerunner(
        self, args: Sequence[Argument], threads: int, positions: Sequence[int]
    ) -> Callable[[Sequence[Any]], bool]:
        """See `patcher`. It gives False if no variant that is loaded will do."""
        patched, variants = patcher(self._function.params, args, threads, positions), self._variants

        def run(values: Sequence[Any]) -> bool:
            block = patched(values)
            for variant in variants:
                if variant(block, threads):
                    return True
            return False

        return run

    def prepare(self, args: Sequence[Argument], threads: int) -> tuple[Any, bytes]:
        """What `ut_launch_natively` needs: an entry, which stays loaded, and the block."""
        meta, code = self._find([*args, threads])
        if (code, repr(meta)) not in _for_native_callers:
            _for_native_callers[code, repr(meta)] = self._link(meta, code)
        return _for_native_callers[code, repr(meta)].__self__, self._pack(args, threads)

    def text(self, stage: str, args: Sequence[Argument], threads: int) -> str:
        from undertow.backends.cpu.pipeline import lower

        lowered = lower(self._function, self._target, self._machine, [*args, threads])
        if stage == "asm":
            return jit.assembly(lowered.unit.text(), self._machine)
        if stage == "llvm":
            return str(jit.optimise(lowered.unit.text(), self._machine))
        return show(lowered.scheduled)

    def _find(self, args: Sequence[Argument]) -> tuple[Any, bytes]:
        key = cache.key(show(self._function, exact=True), repr(self._target), repr(self._machine))
        for meta, code in cache.variants(key):
            if meta["specialised"] and all(holds(guard, args) for guard in meta["guards"]):
                return meta, code
        from undertow.backends.cpu.pipeline import lower  # a warm start never needs the passes

        specialised = len(self._variants) < _MOST_VARIANTS
        lowered = lower(
            self._function,
            self._target,
            self._machine,
            args if specialised else None,
            len(self._variants) < _MOST_PINNED,
        )
        code = jit.compile_object(lowered.unit.text(), self._machine)
        meta = {
            "specialised": specialised,
            "guards": lowered.guards,
            "sites": lowered.unit.sites.table,
        }
        cache.add(key, meta, code)
        return meta, code

    def _link(self, meta: Any, code: bytes) -> Callable[[bytes, int], bool]:
        library, sites = jit.link(code, ["kernel"], native.symbols()), Sites(meta["sites"])
        return native.Entry(library["kernel"], library, sites.error, sites.print).call
