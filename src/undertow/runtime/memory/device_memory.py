"""Direct access to the bytes of a span on a GPU. No transform sees these operations."""

import numpy as np

from undertow.ir.types import U8
from undertow.runtime.devices import gpu
from undertow.runtime.memory.layout import dense, numpy_at
from undertow.runtime.memory.storage import Span, allocate


def move_bytes(target: Span, source: Span) -> None:
    """Copies between disjoint dense views of one size, of which at least one is on a GPU."""
    target_address, source_address, nbytes = (
        target.known().address,
        source.known().address,
        target.layout.nbytes,
    )
    source_device, target_device = source.storage.device, target.storage.device
    if not nbytes:
        return
    if source_device == target_device:
        (device := gpu(source_device)).copy(target_address, source_address, nbytes)
        if device.may_fail and nbytes == target.storage.nbytes:
            device.suspects.add(target.storage)
    elif source_device == "cpu":
        gpu(target_device).upload(target_address, source_address, nbytes)
    elif target_device == "cpu":
        with (device := gpu(source_device)):
            device.download(target_address, source_address, nbytes)
    else:
        on_host = allocate(dense(U8, (nbytes,)))
        move_bytes(on_host, source)
        move_bytes(target, on_host)


def mirror(span: Span, device: str) -> Span:
    """Returns a copy on another device, with the same strides and the same alignment to 8 bytes.

    A saved array may have rows outside its storage, which are never read and are left out.
    """
    layout, storage, address = span.layout, span.storage, span.known().address
    low, high = max(address + layout.low, storage.start), min(address + layout.high, storage.end)
    row, skew = dense(U8, (max(high - low, 0),)), low % 8
    copy = allocate(dense(U8, (skew + row.size,)), device).seen_as(row, skew)
    move_bytes(copy, Span(storage, low, row))
    return Span(copy.storage, copy.address + address - low, layout)


def peek(span: Span) -> np.ndarray:
    """Waits for the device, and returns a read-only copy of the contents."""
    copy = mirror(span, "cpu")
    array = numpy_at(copy.address, copy.layout, copy)
    array.flags.writeable = False
    return array


def clear(span: Span) -> None:
    """Zeroes a dense view."""
    if span.layout.nbytes:
        gpu(span.storage.device).clear(span.address, span.layout.nbytes)
