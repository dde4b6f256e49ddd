"""A kernel's compiled variants: found in memory, else in the disk cache, else compiled."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from undertow.backends import native
from undertow.backends.calls import callee_target, lower_calls, separate_callees
from undertow.backends.external import external_calls
from undertow.backends.guards import holds
from undertow.backends.interface import Argument, Executable, Target
from undertow.backends.llvm import cache, jit
from undertow.backends.llvm.arguments import block_size, packer, patcher, unpack
from undertow.backends.llvm.sites import Sites
from undertow.backends.native.call import CallTable, failure
from undertow.errors import InternalError
from undertow.ir.nodes import Function, Value, per_function
from undertow.ir.printer import show
from undertow.ir.types import I64

_MOST_VARIANTS = 12  # after which one is compiled that suits any sizes
_for_native_callers: dict[tuple[bytes, str], Any] = {}
_MOST_PINNED = 4  # after which none is specialised on an exact extent


def load(function: Function, target: Target, machine: jit.Machine | None = None) -> Executable:
    """Another `machine` than the host's is good for `text`, and for nothing else."""
    return _Compiled(function, target, machine or jit.host())


class _Compiled:
    def __init__(self, function: Function, target: Target, machine: jit.Machine) -> None:
        is_dense = all(kind in (None, "dense") for kind in target.contiguities)
        self._function = lower_calls(function, is_dense)
        self._target, self._machine = target, machine
        self._pack = packer(function.params)
        self._variants: list[Callable[[bytes, int], bool]] = []
        self.entries: list[Any] = []  # the same, as a native shortcut takes them
        self._saving: dict[tuple[int, ...], _Compiled] = {}
        self._guards: list[Any] = []  # of each variant
        self._table = CallTable(self._add_for_caller, block_size(function.params))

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
        self.entries.append(entry := variant.__self__)  # type: ignore[attr-defined]
        self._table.append(entry, Sites(meta["sites"]))
        return variant

    def _add_for_caller(self, block: int) -> None:
        """Adds a variant for a call from compiled code, which every other one has declined."""
        *args, threads = unpack([*self._function.params, Value(I64)], block)
        self._add(args, cast(int, threads))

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
        return self._text(stage, [*args, threads])

    def _text(self, stage: str, args: Sequence[Argument] | None) -> str:
        """The sizes that a callee will get are not known here, so its code is that for any."""
        from undertow.backends.cpu.pipeline import lower

        lowered = lower(self._function, self._target, self._machine, args)
        if stage == "asm":
            text = jit.assembly(lowered.unit.text(), self._machine)
        elif stage == "llvm":
            text = str(jit.optimise(lowered.unit.text(), self._machine))
        else:
            return show(lowered.scheduled)
        return "\n".join([text, *(c._text(stage, None) for c in self._callees(lowered.unit.calls))])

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
            "calls": lowered.unit.calls,
            "externals": lowered.unit.externals,
        }
        cache.add(key, meta, code)
        return meta, code

    def _link(self, meta: Any, code: bytes) -> Callable[[bytes, int], bool]:
        sites, callees = Sites(meta["sites"]), self._callees(meta["calls"])
        imports = native.symbols() | {f"callee{k}": c._table.address for k, c in enumerate(callees)}
        if meta["externals"]:
            calls = external_calls(self._function)
            imports |= {
                f"external{k}": calls[s].attr.find() for k, s in enumerate(meta["externals"])
            }
        library = jit.link(code, ["kernel"], imports)
        on_failure = partial(failure, sites)
        return native.Entry(library["kernel"], (library, callees), on_failure, sites.print).call

    def _callees(self, calls: Sequence[Any]) -> list["_Compiled"]:
        functions = separate_callees(self._function) if calls else []
        return [
            _callee(functions[number], callee_target(self._target, contiguities), self._machine)
            for number, contiguities in calls
        ]


@per_function
def _callee(function: Function, target: Target, machine: jit.Machine) -> _Compiled:
    """All callers share the variants of a callee."""
    return _Compiled(function, target, machine)
