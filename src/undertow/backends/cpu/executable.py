"""Links a kernel's variants into the process, and runs the one that accepts a launch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from undertow.backends import native
from undertow.backends.cpu.compile import Source
from undertow.backends.external import external_calls
from undertow.backends.interface import Argument, Executable, Remark, Target
from undertow.backends.llvm import cache, jit
from undertow.backends.llvm.arguments import block_size, packer, unpack
from undertow.backends.llvm.concurrent import Start, on_this_thread, on_threads
from undertow.backends.llvm.sites import Sites
from undertow.backends.llvm.variants import Pending, Variant, find_or_start
from undertow.backends.native.call import CallTable, failure
from undertow.errors import InternalError
from undertow.ir.nodes import Function, Value, per_function
from undertow.ir.types import I64


def load(function: Function, target: Target, machine: jit.Machine | None = None) -> Executable:
    """Returns an executable. If `machine` is not the host's, only its `text` may be used."""
    return _Compiled(function, target, machine or jit.host())


def compile_together(launches: Mapping[Any, Sequence[Argument]], threads: int) -> None:
    """Gives each executable that has no variant yet the one for its arguments."""
    fresh = [executable for executable in launches if not executable.entries]
    if min(len(fresh), threads) < 2:
        return
    fresh.sort(key=lambda executable: -executable.size)  # The longest must not start last.
    with on_threads(threads) as start:
        started = [each.start(launches[each], threads, start) for each in fresh]
    for finish in started:  # Linking may import SciPy, which must not hold up a fork.
        finish()


class _Compiled:
    def __init__(self, function: Function, target: Target, machine: jit.Machine) -> None:
        self._source = Source.of(function, target, machine)
        self._pack = packer(function.params)
        # These two lists have an item for each variant that is loaded.
        self._calls: list[Callable[[bytes, int], bool]] = []
        self.entries: list[Any] = []  # Direct launches read this one.
        self.call_table = CallTable(self._add_for_caller, block_size(function.params))

    def run(self, args: Sequence[Argument], threads: int) -> None:
        block = self._pack(args, threads)
        for call in self._calls:
            if call(block, threads):
                return
        if not self._add(args, threads).call(block, threads):
            raise InternalError(f"{self._source.function.name} declined what it was compiled for")

    def text(self, stage: str, args: Sequence[Argument], threads: int) -> str:
        return self._source.text(stage, [*args, threads])

    def remarks(self, args: Sequence[Argument], threads: int) -> list[Remark]:
        """Says what is slow in the code that `run` would use."""
        return self._source.remarks([*args, threads])

    @property
    def size(self) -> int:
        return sum(1 for _ in self._source.function.body.walk())

    def start(
        self, args: Sequence[Argument], threads: int, start: Start
    ) -> Callable[[], native.Entry]:
        """Starts on the variant for `args`, and returns a function that loads it."""
        variant = self._source.variant([*args, threads], len(self._calls), start)
        routines = {
            name: _start_routine(name, text, self._source.machine, start)
            for name, text in variant.metadata["routines"].items()
        }

        def finish() -> native.Entry:
            addresses = {name: load() for name, load in routines.items()}
            entry = self._link(variant.finished(), addresses)
            self._calls.append(entry.call)
            self.entries.append(entry.fields)
            self.call_table.append(entry, Sites(variant.metadata["sites"]))
            return entry

        return finish

    def _add(self, args: Sequence[Argument], threads: int) -> native.Entry:
        return self.start(args, threads, on_this_thread)()

    def _add_for_caller(self, block: int) -> None:
        """Adds a variant for a call from compiled code that all loaded variants have declined."""
        *args, threads = unpack([*self._source.function.params, Value(I64)], block)
        self._add(args, cast(int, threads))

    def _link(self, variant: Variant, routines: dict[str, int]) -> native.Entry:
        metadata, imports = variant.metadata, native.symbols() | routines
        callees = [_callee(*each) for each in self._source.callees(metadata["calls"])]
        for number, callee in enumerate(callees):
            imports[f"callee{number}"] = callee.call_table.address
        for number, symbol in enumerate(metadata["externals"]):
            imports[f"external{number}"] = external_calls(self._source.function)[symbol].attr.find()
        library, sites = jit.link(variant.code, ["kernel"], imports), Sites(metadata["sites"])
        on_failure = partial(failure, sites)
        return native.Entry(library["kernel"], (library, callees), on_failure, sites.print)


_routines: dict[str, jit.Library] = {}  # Kernels share these, and they are never unloaded.


def _start_routine(name: str, text: str, machine: jit.Machine, start: Start) -> Callable[[], int]:
    """Returns a function that loads the routine, and returns its address."""
    if (key := cache.key(text, repr(machine))) in _routines:
        return lambda: _routines[key][name]
    metadata = {"specialised": True, "guards": []}
    routine = find_or_start(key, (), lambda: Pending(metadata, start(text, machine)))

    def load() -> int:
        if key not in _routines:  # Another kernel may have loaded it by now.
            _routines.setdefault(key, jit.link(routine.code(), [name], {}))
        return _routines[key][name]

    return load


@per_function
def _callee(function: Function, target: Target, machine: jit.Machine) -> _Compiled:
    """Returns the executable that all callers of `function` share."""
    return _Compiled(function, target, machine)
