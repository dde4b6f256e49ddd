"""Runs an external function, which has no GPU form, on host copies of its arrays."""

import ctypes
import warnings
from typing import Any

import numpy as np

from undertow.backends.cuda.device import Device
from undertow.backends.external import call_from_python
from undertow.backends.interface import View
from undertow.backends.llvm.arguments import block_size, unpack
from undertow.ir.nodes import Op


def warn_of_host() -> None:
    """Python shows the warning once, since its text and line are always the same."""
    message = "LAPACK and Fourier transforms have no GPU form, so their arrays go through the host"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def call_through_host(device: Device, op: Op, block: int) -> None:
    """Runs `op` on the operands in the block at that address. A result goes in its last word."""
    given = unpack(op.args, block)
    args: list[Any] = list(given)
    views = {k: view for k, view in enumerate(given) if isinstance(view, View)}
    for k, view in views.items():
        args[k] = np.empty(view.shape, op.args[k].dtype.numpy)
        device.download(args[k].ctypes.data, view.address, args[k].nbytes)
    for result in call_from_python(op, args):
        ctypes.memmove(block + 8 * (block_size(op.args) - 1), result.tobytes(), result.nbytes)
    for k in op.attr.writes:
        if args[k].nbytes:
            device.upload(views[k].address, args[k].ctypes.data, args[k].nbytes)
