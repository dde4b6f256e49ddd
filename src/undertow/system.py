"""What Python code needs of the operating system, where Windows and POSIX differ."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable

if sys.platform == "win32":
    import msvcrt

    c_library = ctypes.CDLL("ucrtbase")

    def physical_memory() -> int:
        """Returns the size of the machine's memory in bytes."""
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX starts with its own size.
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        return int(status[1])

    def is_touched(address: int, nbytes: int) -> bool:
        """Whether a page of a new anonymous `mmap` has been read or written."""
        starts = range(address, address + nbytes, mmap.PAGESIZE)
        pages = (ctypes.c_size_t * (2 * len(starts)))()  # Each has its address, and its flags.
        pages[::2] = starts
        this_process = ctypes.c_ssize_t(-1)
        ctypes.WinDLL("kernel32").K32QueryWorkingSetEx(this_process, pages, ctypes.sizeof(pages))
        return any(flags & 1 for flags in pages[1::2])

    def change_time(path: str) -> float:
        """Returns when a file or its attributes last changed. Here `st_ctime` is its creation."""
        times = (ctypes.c_int64 * 5)()  # A FILE_BASIC_INFO counts units of 100 ns since 1601.
        with open(path, "rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            ctypes.WinDLL("kernel32").GetFileInformationByHandleEx(handle, 0, times, 40)
        return int(times[3]) / 1e7 - 11_644_473_600

    def register_at_fork(**hooks: Callable[[], object]) -> None:
        """Does nothing, since Windows does not fork."""

else:
    c_library = ctypes.CDLL(None)
    register_at_fork: Callable[..., None] = os.register_at_fork
    change_time: Callable[[str], float] = os.path.getctime

    def physical_memory() -> int:
        """Returns the size of the machine's memory in bytes."""
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def is_touched(address: int, nbytes: int) -> bool:
        """Whether a page of a new anonymous `mmap` has been read or written."""
        flags = ctypes.create_string_buffer(-(-nbytes // mmap.PAGESIZE))
        c_library.mincore(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), flags)
        return any(byte & 1 for byte in set(flags.raw))
