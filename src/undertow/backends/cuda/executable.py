"""A kernel's compiled variants for a device: in memory, else in the disk cache, else compiled."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from undertow.backends.cuda.device import Device, Status
from undertow.backends.guards import holds
from undertow.backends.interface import Argument, Target
from undertow.backends.llvm import cache, jit
from undertow.backends.llvm.arguments import packer
from undertow.backends.llvm.sites import Sites
from undertow.errors import InternalError
from undertow.ir.nodes import Function
from undertow.ir.printer import show

if TYPE_CHECKING:
    from undertow.backends.cuda.pipeline import Lowered

_MOST_VARIANTS = 16  # after which one is compiled that suits any sizes
_ARCHITECTURES = (75, 80, 90)  # the driver compiles the PTX of one for any later device too
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
_DECLINED = Status.DECLINED.value


def inspect_ptx(
    function: Function, target: Target, args: Sequence[Argument], architecture: int = 80
) -> str:
    """The code that a launch with `args` would run. It takes no device."""
    from undertow.backends.cuda.emit.ptx import to_ptx

    lowered = _lower(function, target, architecture, [*args, 1])
    return to_ptx(lowered.emitted.device, architecture)


def _lower(
    function: Function, target: Target, architecture: int | None, args: Sequence[Argument] | None
) -> "Lowered":
    from undertow.backends.cuda.emit.ptx import Ptx
    from undertow.backends.cuda.pipeline import lower  # a warm start never needs the passes
    from undertow.backends.cuda.simulator.thread import Simulated

    thread = partial(Ptx, architecture=architecture) if architecture else Simulated
    return lower(function, target, thread, args)


class _Variant:
    def __init__(self, device: Device, meta: Any, code: bytes) -> None:
        host, image = code[: meta["host"]], code[meta["host"] :]
        handles = device.driver.load(image, meta["launches"]) if meta["launches"] else []
        self.library = jit.link(host, ["kernel"], device.imports)
        first_site = device.register(Sites(meta["sites"]))
        self.module = (ctypes.c_uint64 * (1 + len(handles)))(first_site, *handles)
        self.can_fail: bool = meta["can_fail"]
        entry = _ENTRY(self.library["kernel"])
        self.call = partial(entry, ctypes.addressof(device.context), ctypes.addressof(self.module))


class Compiled:
    def __init__(self, function: Function, target: Target, device: Device) -> None:
        self._function, self._target, self._device = function, target, device
        native = device.driver.architecture
        self._architecture = native and max(a for a in _ARCHITECTURES if a <= native)
        self._size = device.driver.multiprocessors
        self._pack = packer(function.params)
        self._variants: list[_Variant] = []

    def run(self, args: Sequence[Argument], threads: int) -> None:
        """Returns once the work is on the stream, unless the kernel has to wait for a value."""
        block = self._pack(args, self._size)
        if self._try(self._variants, block):
            return
        meta, code = self._find([*args, self._size])
        with self._device.lock:
            self._variants.append(variant := _Variant(self._device, meta, code))
        if not self._try([variant], block):
            raise InternalError(f"{self._function.name} declined what it was compiled for")

    def _try(self, variants: list[_Variant], block: bytes) -> bool:
        device = self._device
        with device.lock:
            device.begin()
            for variant in variants:
                status = variant.call(block)
                if status != _DECLINED:
                    device.may_fail |= variant.can_fail
                    if status:
                        device.require(status)
                    return True
        return False

    def text(self, stage: str, args: Sequence[Argument], threads: int) -> str:
        lowered = _lower(self._function, self._target, self._architecture, [*args, self._size])
        return lowered.emitted.device if stage == "llvm" else show(lowered.scheduled)

    def _find(self, args: Sequence[Argument]) -> tuple[Any, bytes]:
        architecture, host = self._architecture, jit.host()
        parts = show(self._function, exact=True), repr(self._target), repr(host), str(architecture)
        key = cache.key("cuda", *parts)
        for meta, code in cache.variants(key):
            if meta["specialised"] and all(holds(guard, args) for guard in meta["guards"]):
                return meta, code
        from undertow.backends.cuda.emit.ptx import to_ptx

        specialised = len(self._variants) < _MOST_VARIANTS
        lowered = _lower(self._function, self._target, architecture, args if specialised else None)
        emitted = lowered.emitted
        code = jit.compile_object(emitted.host, host)
        meta = {
            "specialised": specialised,
            "guards": lowered.guards,
            "sites": emitted.sites.table,
            "launches": emitted.launches,
            "can_fail": emitted.can_fail,
            "host": len(code),
        }
        if architecture:
            code += to_ptx(emitted.device, architecture).encode()
        else:
            code += jit.compile_object(emitted.device, host)
        cache.add(key, meta, code)
        return meta, code
