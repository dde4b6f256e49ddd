"""Between tensors and spans, without copying."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from undertow.interop.forms import Form
from undertow.ir.types import DTYPES, FROM_NUMPY
from undertow.runtime.array.host_array import asarray, deliver
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.layout import Layout, strided
from undertow.runtime.memory.storage import Span, Storage

TORCH_DTYPES = {dtype.numpy: getattr(torch, dtype.numpy.name) for dtype in DTYPES}
NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

_KIND = foreign.KINDS["torch", "Tensor"]


def form_of(tensor: Tensor) -> Form:
    if tensor.dtype not in NUMPY_DTYPES:
        raise TypeError(f"an argument has dtype {tensor.dtype}, which kernels do not have")
    return Form(tuple(tensor.shape), NUMPY_DTYPES[tensor.dtype])


@functools.lru_cache(4096)
def _geometry(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Layout | None:
    known = NUMPY_DTYPES.get(dtype)
    return None if known is None else strided(FROM_NUMPY[known], tuple(shape), strides)


def span_of(tensor: Tensor) -> Span:
    """A view in a storage of its own. Autograd's version counters stand in for copies of it."""
    if tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_neg():
        form, address = _geometry(tensor.dtype, tensor.shape, tensor.stride()), tensor.data_ptr()
        if form and address and not address % form.dtype.size:
            storage = Storage(address, address + form.high, tensor.untyped_storage())
            storage.is_exclusive = True
            return Span(storage, address, form)
    form_of(tensor)
    tensor = torch.autograd.forward_ad.unpack_dual(tensor).primal.detach().resolve_neg()
    return asarray(tensor.clone() if tensor._is_zerotensor() else tensor)._span


def tensor_of(span: Span) -> Tensor:
    on_host = span.storage.device == "cpu"
    found: Tensor = _KIND.from_numpy(host_memory.export(span)) if on_host else deliver(span, _KIND)
    return found


def as_tensor(x: Any) -> Tensor:
    """A NumPy array, or nested lists, beside tensors."""
    if isinstance(x, Tensor):
        return x
    array = np.asarray(x)
    found: Tensor = _KIND.from_numpy(np.require(array, array.dtype.newbyteorder("="), "A"))
    return found
