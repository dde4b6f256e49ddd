"""Copies bytes on the pool's threads."""

import struct
from functools import cache

from undertow.backends.llvm.sites import Sites
from undertow.backends.native.entry import Entry
from undertow.backends.native.library import LEAST_COPY_SHARE, loaded

_pack = struct.Struct("5Q").pack


@cache
def _entry() -> Entry:
    library, sites = loaded(), Sites()
    return Entry(library["ut_copy"], library, sites.error, sites.print)


def share(nbytes: int, threads: int) -> int:
    """Returns the number of bytes that each thread copies."""
    return max(LEAST_COPY_SHARE, -(-nbytes // (64 * threads)) * 64)


def copy(target: int, source: int, nbytes: int, threads: int, is_for_later: bool = False) -> None:
    """Copies at least one byte between ranges that do not overlap. A `source` of 0 gives zeros.

    A copy that `is_for_later` bypasses the caches.
    """
    block = _pack(target, source, nbytes, share(nbytes, threads), is_for_later and not target % 64)
    _entry().call(block, threads)
