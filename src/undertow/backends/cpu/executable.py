"""Links a kernel's variants into the process, and runs the one that accepts a launch."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from undertow.backends import native
from undertow.backends.cpu.compile import Source
from undertow.backends.external import external_calls
from undertow.backends.interface import Argument, Executable, Remark, Target
from undertow.backends.llvm import cache, jit
from undertow.backends.llvm.arguments import block_size, packer, unpack
from undertow.backends.llvm.sites import Sites
from undertow.backends.llvm.variants import Variant, find_or_compile
from undertow.backends.native.call import CallTable, failure
from undertow.errors import InternalError
from undertow.ir.nodes import Function, Value, per_function
from undertow.ir.types import I64


def load(function: Function, target: Target, machine: jit.Machine | None = None) -> Executable:
    """Returns an executable. If `machine` is not the host's, only its `text` may be used."""
    return _Compiled(function, target, machine or jit.host())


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

    def _find(self, args: Sequence[Argument], threads: int) -> Variant:
        return self._source.variant([*args, threads], len(self._calls))

    def _add(self, args: Sequence[Argument], threads: int) -> native.Entry:
        variant = self._find(args, threads)
        entry = self._link(variant)
        self._calls.append(entry.call)
        self.entries.append(entry.fields)
        self.call_table.append(entry, Sites(variant.metadata["sites"]))
        return entry

    def _add_for_caller(self, block: int) -> None:
        """Adds a variant for a call from compiled code that all loaded variants have declined."""
        *args, threads = unpack([*self._source.function.params, Value(I64)], block)
        self._add(args, cast(int, threads))

    def _link(self, variant: Variant) -> native.Entry:
        metadata, imports = variant.metadata, native.symbols()
        callees = [_callee(*each) for each in self._source.callees(metadata["calls"])]
        for number, callee in enumerate(callees):
            imports[f"callee{number}"] = callee.call_table.address
        for number, symbol in enumerate(metadata["externals"]):
            imports[f"external{number}"] = external_calls(self._source.function)[symbol].attr.find()
        for name, text in metadata["routines"].items():
            imports[name] = _routine(name, text, self._source.machine)[name]
        library, sites = jit.link(variant.code, ["kernel"], imports), Sites(metadata["sites"])
        on_failure = partial(failure, sites)
        return native.Entry(library["kernel"], (library, callees), on_failure, sites.print)


@functools.cache
def _routine(name: str, text: str, machine: jit.Machine) -> jit.Library:
    """Returns a function that kernels share. It is never unloaded."""

    def compile() -> Variant:
        return Variant({"specialised": True, "guards": []}, jit.compile_object(text, machine))

    return jit.link(find_or_compile(cache.key(text, repr(machine)), (), compile).code, [name], {})


@per_function
def _callee(function: Function, target: Target, machine: jit.Machine) -> _Compiled:
    """Returns the executable that all callers of `function` share."""
    return _Compiled(function, target, machine)
