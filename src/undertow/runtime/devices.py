"""Devices by name, and leases on their memory. The GPU backend is imported on first use."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from undertow.backends.cuda import Device

# These are the devices in use, by canonical name. While there is none, all arrays are on the host.
opened: dict[str, "Device"] = {}

# Each of these backends runs a launch by copying its host arrays to this device.
GPU_BACKENDS = {"cuda": "cuda:0", "cuda-sim": "cuda-sim:0"}


def require_device(device: Any) -> str:
    """Returns a device's canonical name, such as "cuda:0" for "cuda" or `torch.device("cuda")`."""
    kind, colon, index = str(device).strip().lower().partition(":")
    if kind == "cpu" and index in ("", "0"):
        return "cpu"  # Direct launches know this very object by its address.
    if kind not in GPU_BACKENDS or (colon and not index.isdecimal()):
        raise ValueError(f'`device` must be "cpu", "cuda" or "cuda:N", not {device!r}')
    return gpu(f"{kind}:{int(index or 0)}").name


def gpu(name: str) -> "Device":
    """Returns the device with this canonical name, and opens it on first use."""
    if name not in opened:
        from undertow.backends.cuda import open_device

        opened[name] = open_device(name)
    return opened[name]


def device_among(slots: Iterable[Any]) -> str:
    """Returns the device on which a result of these spans and numbers belongs."""
    for slot in slots if opened else ():
        storage = getattr(slot, "storage", None)
        if storage and storage.device != "cpu":
            name: str = storage.device
            return name
    return "cpu"


def synchronize() -> None:
    """Waits for every launch on a GPU, and raises the error of any kernel that failed."""
    for device in list(opened.values()):
        device.synchronize()


class DeviceLease:
    """At least `nbytes` of uninitialised device memory, which is freed with this object."""

    __slots__ = ("address", "device", "size")

    def __init__(self, nbytes: int, device: str) -> None:
        step = 1 << max(8, nbytes.bit_length() - 4)  # Each power of two has eight sizes.
        self.address, self.size = 0, nbytes + -nbytes % step or step
        self.device = gpu(device)
        self.address = self.device.allocate(self.size)

    def __del__(self) -> None:
        if self.address:
            self.device.free(self.address, self.size)
