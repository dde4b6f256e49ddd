"""Conversions between tensors and spans, which share memory."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from undertow.interop.captures import intercept
from undertow.interop.specs import ArraySpec
from undertow.ir.types import ALL_DTYPES, FROM_NUMPY
from undertow.runtime.array.host_array import asarray, deliver
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.layout import Layout, strided
from undertow.runtime.memory.storage import Span, Storage

TORCH_DTYPES = {dtype.numpy: getattr(torch, dtype.numpy.name) for dtype in ALL_DTYPES}
NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

_KIND = foreign.KINDS["torch", "Tensor"]


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def spec_of(tensor: Tensor) -> ArraySpec:
    if tensor.dtype not in NUMPY_DTYPES:
        raise TypeError(f"an argument has dtype {tensor.dtype}, which kernels do not have")
    return ArraySpec(tuple(tensor.shape), NUMPY_DTYPES[tensor.dtype])


@functools.lru_cache(4096)
def _layout(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Layout | None:
    known = NUMPY_DTYPES.get(dtype)
    return None if known is None else strided(FROM_NUMPY[known], tuple(shape), strides)


def span_of(tensor: Tensor) -> Span:
    """Returns a view in a storage of its own.

    A launch tape need not copy it, because autograd's version counter catches a later change.
    """
    if (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_neg() or tensor.is_conj())
    ):
        layout, address = _layout(tensor.dtype, tensor.shape, tensor.stride()), tensor.data_ptr()
        if layout and address and not address % layout.dtype.size:
            storage = Storage(address, address + layout.high, tensor.untyped_storage())
            storage.is_foreign = True
            return Span(storage, address, layout)
    spec_of(tensor)
    tensor = (
        torch.autograd.forward_ad.unpack_dual(tensor).primal.detach().resolve_neg().resolve_conj()
    )
    with intercept(None):
        return asarray(tensor.clone() if tensor._is_zerotensor() else tensor)._span


def tensor_of(span: Span) -> Tensor:
    on_host = span.storage.device == "cpu"
    found: Tensor = _KIND.from_numpy(host_memory.export(span)) if on_host else deliver(span, _KIND)
    return found


def as_tensor(x: Any) -> Tensor:
    """Converts a NumPy array or nested lists that were passed beside tensors."""
    if isinstance(x, Tensor):
        return x
    array = np.asarray(x)
    found: Tensor = _KIND.from_numpy(np.require(array, array.dtype.newbyteorder("="), "A"))
    return found
