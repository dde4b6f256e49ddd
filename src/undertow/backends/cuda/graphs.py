"""CUDA graphs, which run a whole sequence of launches for one call of the driver.

A graph is built by running the host code of `Recorded` kernels. That code is linked to the methods
of `Builder` in place of the driver's functions, so its launches become nodes, and its scratch gets
fixed addresses. No stream is captured, so other threads may go on using the device meanwhile.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from undertow.backends.cuda.device import Device
from undertow.backends.cuda.driver import CLEAR_NODE, COPY_NODE, DEVICE_MEMORY, KERNEL_NODE

_MOST_NODES = 1 << 17


class NeedsHost(Exception):
    """The launches cannot be a graph, because the host has work to do between them."""


class Builder:
    """Appends nodes to a chain. Without a `graph`, it only finds out what they need."""

    def __init__(self, device: Device, graph: int | None, scratch: int) -> None:
        self._device, self._graph, self._scratch = device, graph, scratch
        self._last, self._count = ctypes.c_void_p(), 0
        self._blocks: dict[int, int] = {}  # This has the end of each live block of scratch.
        self.scratch_bytes = 0
        self.can_fail = self.can_run_out = False

    def run(self, add_nodes: Callable[["Builder"], None]) -> "Builder":
        with (device := self._device):
            try:
                device.graph_builder = self
                add_nodes(self)
            finally:
                device.graph_builder = None
        return self

    def copy(self, target: int, source: int, nbytes: int) -> None:
        node = COPY_NODE.pack(DEVICE_MEMORY, source, DEVICE_MEMORY, target, nbytes, 1, 1)
        self._append(self._device.api.cuGraphAddMemcpyNode, node, self._device.context.cuda)

    def clear(self, address: int, nbytes: int) -> None:
        node = CLEAR_NODE.pack(address, 1, nbytes, 1)
        self._append(self._device.api.cuGraphAddMemsetNode, node, self._device.context.cuda)

    def _append(self, add: Callable[..., int], *args: Any) -> None:
        if self._count == _MOST_NODES:
            raise NeedsHost
        if self._graph:
            node = ctypes.c_void_p()
            after = (ctypes.byref(self._last), 1) if self._count else (None, 0)
            self._device.require(add(ctypes.byref(node), self._graph, *after, *args))
            self._last = node
        self._count += 1

    # Compiled code calls the rest.

    def cuLaunchKernel(self, kernel: int, *rest: int) -> None:
        *geometry, _, _, params, _ = rest
        node = KERNEL_NODE.pack(kernel, *geometry, params or 0)
        self._append(self._device.api.cuGraphAddKernelNode, node)

    def cuMemcpyDtoDAsync(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self.copy(target, source, nbytes)

    def cuMemAllocFromPoolAsync(self, result: int, nbytes: int, pool: int, stream: int) -> None:
        start = max(self._blocks.values(), default=self._scratch)
        self._blocks[start] = start + nbytes
        self.scratch_bytes = max(self.scratch_bytes, start + nbytes - self._scratch)
        ctypes.c_uint64.from_address(result).value = start

    def cuMemFreeAsync(self, address: int, stream: int) -> None:
        del self._blocks[address]


def measure(device: Device, add_nodes: Callable[[Builder], None]) -> Builder:
    """Compiles the kernels, and returns a builder that knows what their graph needs."""
    return Builder(device, None, scratch=256).run(add_nodes)


class Graph:
    """An executable graph. The memory at `scratch` must be as large as `measure` found."""

    def __init__(self, device: Device, add_nodes: Callable[[Builder], None], scratch: int) -> None:
        self._device, self._handle, graph = device, ctypes.c_void_p(), ctypes.c_void_p()
        with device:
            device.require(device.api.cuGraphCreate(ctypes.byref(graph), 0))
            try:
                built = Builder(device, graph.value, scratch).run(add_nodes)
                result = ctypes.byref(self._handle)
                device.require(device.api.cuGraphInstantiateWithFlags(result, graph, 0))
            finally:
                device.api.cuGraphDestroy(graph)
        self._can_fail, self._can_run_out = built.can_fail, built.can_run_out

    def launch(self) -> bool:
        """Returns False if a tape ran out of room. A graph that is built afterwards has more."""
        with (device := self._device):
            device.has_run_out = False
            try:
                device.may_fail |= self._can_fail
                device.require(device.api.cuGraphLaunch(self._handle, device.context.stream))
            finally:
                if self._can_run_out:
                    device.wait()
            return not device.has_run_out

    def __del__(self) -> None:
        if self._handle:  # The driver lets a launch that is under way finish.
            self._device.call(self._device.api.cuGraphExecDestroy, self._handle)
