"""Finds or compiles a kernel's variants for a device, and runs the one that accepts a launch."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from undertow.backends.calls import callee_target, lower_calls, separate_callees
from undertow.backends.cuda.device import Device, Status
from undertow.backends.cuda.graphs import NeedsHost
from undertow.backends.cuda.guesses import FIRST_GUESS
from undertow.backends.cuda.through_host import call_through_host, warn_of_host
from undertow.backends.external import external_calls
from undertow.backends.interface import Argument, Target
from undertow.backends.llvm import cache, jit
from undertow.backends.llvm.arguments import block_size, packer, unpack
from undertow.backends.llvm.sites import Sites
from undertow.backends.llvm.variants import Variant, find_or_start
from undertow.errors import InternalError
from undertow.ir.limits import depth_limit
from undertow.ir.nodes import Function, is_separate_call, per_function
from undertow.ir.printer import show
from undertow.passes.inline import inline

if TYPE_CHECKING:
    from undertow.backends.cuda.pipeline import Lowered

_MOST_VARIANTS = 16  # The next one is compiled for all sizes.
_ARCHITECTURES = (75, 80, 90)  # The driver also compiles PTX for any later architecture.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
_ON_HOST = frozenset({"fetch", "print", "external"})  # A graph cannot hold these operations.
_DECLINED = Status.DECLINED.value


def inspect_ptx(
    function: Function, target: Target, args: Sequence[Argument], architecture: int = 80
) -> str:
    """Returns the PTX that a launch with `args` would run. It needs no device.

    Callees are inlined, so that the result is one module.
    """
    from undertow.backends.cuda.emit.ptx import to_ptx

    lowered = _lower(inline(function, is_separate_call), target, architecture, [*args, 1])
    return to_ptx(lowered.emitted.device, architecture)


def _lower(
    function: Function,
    target: Target,
    architecture: int | None,
    args: Sequence[Argument] | None,
    is_in_graph: bool = False,
) -> "Lowered":
    from undertow.backends.cuda.emit.ptx import Ptx
    from undertow.backends.cuda.pipeline import lower  # A warm start never imports the passes.
    from undertow.backends.cuda.simulator.thread import Simulated

    thread = partial(Ptx, architecture=architecture) if architecture else Simulated
    with depth_limit(function):
        return lower(function, target, thread, args, is_in_graph)


class _LoadedVariant:
    def __init__(self, device: Device, metadata: Any, code: bytes, is_in_graph: bool) -> None:
        host, image = code[: metadata["host"]], code[metadata["host"] :]
        handles = device.driver.load(image, metadata["launches"]) if metadata["launches"] else []
        self.library = jit.link(
            host, ["kernel"], device.graph_imports if is_in_graph else device.imports
        )
        self.module = (ctypes.c_uint64 * (2 + len(handles)))(0, FIRST_GUESS, *handles)
        capacity = ctypes.c_int64.from_buffer(self.module, 8)
        self.first_site = self.module[0] = device.register(Sites(metadata["sites"]), capacity)
        self.can_fail: bool = metadata["can_fail"]
        self.can_run_out: bool = metadata["can_run_out"]
        entry = _ENTRY(self.library["kernel"])
        self.call = partial(entry, ctypes.addressof(device.context), ctypes.addressof(self.module))


class Compiled:
    _is_in_graph = False

    def __init__(self, function: Function, target: Target, device: Device) -> None:
        self._function, self._target, self._device = lower_calls(function), target, device
        native = device.driver.architecture
        self._architecture = native and max(a for a in _ARCHITECTURES if a <= native)
        self._multiprocessors = device.driver.multiprocessors
        self._pack = packer(function.params)
        self._variants: list[_LoadedVariant] = []

    def run(self, args: Sequence[Argument], threads: int) -> None:
        """Launches the kernel, and waits only if the host needs a value from the device."""
        self._run(self._pack(args, self._multiprocessors), lambda: args)

    def _run_for_caller(self, address: int) -> None:
        """Runs on a block that another kernel's host code has filled, except for the last word."""
        params = self._function.params
        words = ctypes.string_at(address, 8 * (block_size(params) - 1))
        self._run(
            words + struct.pack("=q", self._multiprocessors), partial(unpack, params, address)
        )
        if not self._is_in_graph:
            self._device.settle()  # The caller does not check whether its callee failed.

    def _handler_for(self, callee: Any) -> Callable[[int], None]:
        if isinstance(callee, str):
            return partial(call_through_host, self._device, external_calls(self._function)[callee])
        number, contiguities = callee
        function = separate_callees(self._function)[number]
        target = callee_target(self._target, contiguities)
        return _callee(function, target, self._device, type(self))._run_for_caller

    def _run(self, block: bytes, arguments: Callable[[], Sequence[Argument]]) -> None:
        if self._run_first_accepting(self._variants, block):
            return
        metadata, code = self._find([*arguments(), self._multiprocessors])
        if self._is_in_graph and metadata["needs_host"]:
            raise NeedsHost
        if any(isinstance(callee, str) for _, callee in metadata["calls"]):
            warn_of_host()
        with self._device.lock:
            variant = _LoadedVariant(self._device, metadata, code, self._is_in_graph)
            for site, callee in metadata["calls"]:
                self._device.calls[variant.first_site + site] = self._handler_for(callee)
            self._variants.append(variant)
        if not self._run_first_accepting([variant], block):
            raise InternalError(f"{self._function.name} declined what it was compiled for")

    def _run_first_accepting(self, variants: list[_LoadedVariant], block: bytes) -> bool:
        device = self._device
        with device.lock:
            device.begin()
            for variant in variants:
                status = variant.call(block)
                if status != _DECLINED:
                    device.may_fail |= variant.can_fail
                    device.end()
                    if status:
                        device.require(status)
                    return True
        return False

    def text(self, stage: str, args: Sequence[Argument], threads: int) -> str:
        lowered = _lower(
            self._function, self._target, self._architecture, [*args, self._multiprocessors]
        )
        return lowered.emitted.device if stage == "llvm" else show(lowered.scheduled)

    def _find(self, args: Sequence[Argument]) -> Variant:
        machines = repr(jit.host()), str(self._architecture), str(self._is_in_graph)
        key = cache.key("cuda", show(self._function, exact=True), repr(self._target), *machines)
        return find_or_start(key, args, lambda: self._compile(args).as_pending()).finished()

    def _compile(self, args: Sequence[Argument]) -> Variant:
        from undertow.backends.cuda.emit.ptx import to_ptx

        architecture, host = self._architecture, jit.host()
        specialised = len(self._variants) < _MOST_VARIANTS
        sizes = args if specialised else None
        lowered = _lower(self._function, self._target, architecture, sizes, self._is_in_graph)
        emitted, codes = lowered.emitted, {op.code for op in lowered.scheduled.body.walk()}
        code = jit.compile_object(emitted.host, host)
        metadata = {
            "specialised": specialised,
            "guards": lowered.guards,
            "sites": emitted.sites.table,
            "launches": emitted.launches,
            "calls": emitted.calls,
            "can_fail": emitted.can_fail,
            "can_run_out": "recall" in codes,
            "needs_host": not codes.isdisjoint(_ON_HOST),
            "host": len(code),
        }
        if architecture:
            code += to_ptx(emitted.device, architecture).encode()
        else:
            code += jit.compile_object(emitted.device, host)
        return Variant(metadata, code)


class Recorded(Compiled):
    """A kernel that adds its launches to the graph that the device is building."""

    _is_in_graph = True

    def _run_first_accepting(self, variants: list[_LoadedVariant], block: bytes) -> bool:
        builder = self._device.graph_builder
        for variant in variants:
            status = variant.call(block)
            if status != _DECLINED:
                builder.can_fail |= variant.can_fail
                builder.can_run_out |= variant.can_run_out
                self._device.require(status)
                return True
        return False


@per_function
def _callee(function: Function, target: Target, device: Device, kind: type[Compiled]) -> Compiled:
    """Returns the executable that all callers of `function` share."""
    return kind(function, target, device)
