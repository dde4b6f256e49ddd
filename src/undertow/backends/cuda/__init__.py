"""The GPU backend: one SIMT lowering, for NVIDIA's driver and for a simulator of it.

`pipeline` lists the passes. The host's part of a kernel becomes native code that launches the
device's part. That part is PTX for a GPU, and a coroutine for each thread in the simulator.
"""

from undertow.backends.cuda.device import Device, open_device
from undertow.backends.cuda.executable import Compiled, Recorded, inspect_ptx

__all__ = ["Compiled", "Device", "Recorded", "inspect_ptx", "open_device"]
