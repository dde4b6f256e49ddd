"""What Python code needs of the operating system, where Windows and POSIX differ."""

import ctypes
import os
import sys
from collections.abc import Callable

if sys.platform == "win32":
    c_library = ctypes.CDLL("ucrtbase")

    def physical_memory() -> int:
        """Returns the size of the machine's memory in bytes."""
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX starts with its own size.
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        return int(status[1])

    def register_at_fork(**hooks: Callable[[], object]) -> None:
        """Does nothing, since Windows does not fork."""

else:
    c_library = ctypes.CDLL(None)
    register_at_fork: Callable[..., None] = os.register_at_fork

    def physical_memory() -> int:
        """Returns the size of the machine's memory in bytes."""
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
