"""Finds the stream on which the caller's other libraries are working."""

import sys
from typing import NamedTuple

DEFAULT = 0
# DLPack calls the default stream 1, and so may the driver. Each thread has a stream called 2.
_LEGACY, _PER_THREAD = 1, 2


class Stream(NamedTuple):
    handle: int = DEFAULT
    owner: object = None  # The stream lives at least as long as this object.
    # PyTorch is working on the default stream meanwhile, so the two must be kept in order.
    follows_default: bool = False


def canonical(handle: int | None) -> int:
    return DEFAULT if handle in (None, _LEGACY) else handle or DEFAULT


def current_stream(index: int) -> Stream:
    """Returns PyTorch's current stream unless that is the default stream, and else CuPy's."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    uses_torch = bool(torch and torch.cuda.is_initialized())
    if torch and uses_torch and (handle := torch._C._cuda_getCurrentRawStream(index)):
        return Stream(handle)
    stream = cupy and cupy.cuda.get_current_stream(index)
    if stream and canonical(stream.ptr) != DEFAULT:
        return Stream(stream.ptr, stream, uses_torch)
    return _DEFAULT_STREAM


def lasting(handle: int, current: Stream) -> Stream | None:
    """Returns the stream with this handle, or None if nothing keeps the handle valid for later."""
    if handle == DEFAULT:
        return _DEFAULT_STREAM
    return current if handle == current.handle != _PER_THREAD else None


_DEFAULT_STREAM = Stream()
