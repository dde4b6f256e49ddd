"""Devices by name, and leases on their memory. The GPU backend is imported on first use."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from undertow.backends.cuda import Device

# The devices that have been used, by canonical name. While it is empty, every array is the host's.
opened: dict[str, "Device"] = {}

# Where each of these backends copies host arrays to run a launch.
GPU_BACKENDS = {"cuda": "cuda:0", "cuda-sim": "cuda-sim:0"}


def require_device(device: Any) -> str:
    """The canonical name, such as "cuda:0" for "cuda" or for `torch.device("cuda")`."""
    kind, colon, index = str(device).strip().lower().partition(":")
    if kind == "cpu" and index in ("", "0"):
        return "cpu"  # that very object, which native shortcuts look for
    if kind not in GPU_BACKENDS or (colon and not index.isdecimal()):
        raise ValueError(f'`device` must be "cpu", "cuda" or "cuda:N", not {device!r}')
    return gpu(f"{kind}:{int(index or 0)}").name


def gpu(name: str) -> "Device":
    """By its canonical name."""
    if name not in opened:
        from undertow.backends.cuda import open_device

        opened[name] = open_device(name)
    return opened[name]


def device_among(slots: Iterable[Any]) -> str:
    """Where a result of these spans and numbers belongs."""
    for slot in slots if opened else ():
        storage = getattr(slot, "storage", None)
        if storage and storage.device != "cpu":
            name: str = storage.device
            return name
    return "cpu"


def synchronize() -> None:
    """Waits for all that was launched on GPUs, and raises the error of a kernel that failed."""
    for device in list(opened.values()):
        device.synchronize()


class DeviceLease:
    """At least `nbytes` of uninitialised device memory, which return to the pool with this."""

    __slots__ = ("address", "device", "lent", "size")

    def __init__(self, nbytes: int, device: str) -> None:
        step = 1 << max(8, nbytes.bit_length() - 4)  # eight sizes to each power of two
        self.address, self.size = 0, nbytes + -nbytes % step or step
        self.lent = False  # to a library that works on a stream of its own
        self.device = gpu(device)
        self.address = self.device.allocate(self.size)

    def __del__(self) -> None:
        if self.address:
            self.device.free(self.address, self.size, self.lent)
