"""Overwrites a result on the device if a kernel has failed, which spares the host a wait."""

from functools import cache

from undertow.backends.cuda.device import Device
from undertow.backends.cuda.executable import Compiled
from undertow.backends.interface import Target, View
from undertow.ir.builder import Builder
from undertow.ir.nodes import Function, Value, const
from undertow.ir.types import BOOL, U8, ArrayType, DType

_THREADS = 1024


def poison_byte(dtype: DType) -> int | None:
    """Returns a byte that makes a NaN or an impossible index, or None if the dtype has neither."""
    return 0xFF if dtype.is_float else 0x80 if dtype.kind == "i" and dtype.size >= 4 else None


def poison_if_failed(device: Device, address: int, nbytes: int, byte: int) -> None:
    _kernel(device).run(
        [View(device.context.claim, (), ()), View(address, (nbytes,), (1,)), byte], 1
    )


@cache
def _kernel(device: Device) -> Compiled:
    claim, target, byte = Value(ArrayType(BOOL, ())), Value(ArrayType(U8, (None,))), Value(U8)
    b = Builder([claim, target, byte])

    def fill(thread: Value) -> None:
        count = b("floordiv", b("add", b("sub", b.dim(target, 0), thread), _THREADS - 1), _THREADS)
        b.loop(
            count, (), lambda k: b.store(target, byte, [b("add", b("mul", k, _THREADS), thread)])
        )

    b.parallel([const(_THREADS)], lambda i: b.branch(b.load(claim), lambda: fill(*i)))
    return Compiled(Function("poison", b.root), Target(("dense", "dense", None)), device)
