"""What `host_memory` does, for spans on a GPU. No transform sees any of it."""

import numpy as np

from undertow.ir.types import U8
from undertow.runtime.devices import gpu
from undertow.runtime.memory.layout import dense, numpy_at
from undertow.runtime.memory.storage import Span, allocate


def move_bytes(target: Span, source: Span) -> None:
    """Between dense views of one size that do not overlap, of which at least one is on a GPU."""
    to, start, nbytes = target.known().view[0], source.known().view[0], target.layout.nbytes
    here, there = source.storage.device, target.storage.device
    if not nbytes:
        return
    if here == there:
        gpu(here).copy(to, start, nbytes)
    elif here == "cpu":
        gpu(there).upload(to, start, nbytes)
    elif there == "cpu":
        with (device := gpu(here)):
            device.download(to, start, nbytes)
    else:
        between = allocate(dense(U8, (nbytes,)))
        move_bytes(between, source)
        move_bytes(target, between)


def mirror(span: Span, device: str) -> Span:
    """A copy on another device, with the same strides and the same place in a word.

    Rows that a derivative was never going to read may lie outside the storage, and are left out.
    """
    layout, storage, address = span.layout, span.storage, span.known().view[0]
    low, high = max(address + layout.low, storage.start), min(address + layout.high, storage.end)
    row, skew = dense(U8, (max(high - low, 0),)), low % 8
    copy = allocate(dense(U8, (skew + row.size,)), device).seen_as(row, skew)
    move_bytes(copy, Span(storage, low, row))
    return Span(copy.storage, copy.view[0] + address - low, layout)


def peek(span: Span) -> np.ndarray:
    """A read-only copy of the contents. It waits for the device."""
    copy = mirror(span, "cpu")
    array = numpy_at(copy.view[0], copy.layout, copy)
    array.flags.writeable = False
    return array


def clear(span: Span) -> None:
    """Zeroes a dense view."""
    if span.layout.nbytes:
        gpu(span.storage.device).clear(span.view[0], span.layout.nbytes)
