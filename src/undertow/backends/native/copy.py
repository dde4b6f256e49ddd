"""Copies bytes on the pool's threads."""

import struct
from functools import cache
from typing import Any

from undertow.backends.llvm.sites import Sites
from undertow.backends.native.entry import Entry
from undertow.backends.native.library import LEAST_COPY_SHARE, loaded

_pack = struct.Struct("5Q").pack


@cache
def _entry() -> Entry:
    library, sites = loaded(), Sites()
    return Entry(library["ut_copy"], library, sites.error, sites.print)


def entries() -> list[Any]:
    """As a shortcut takes them. `copy.ll` describes the block."""
    return [_entry().call.__self__]  # type: ignore[attr-defined]


def share(nbytes: int, threads: int) -> int:
    return max(LEAST_COPY_SHARE, -(-nbytes // (64 * threads)) * 64)


def copy(target: int, source: int, nbytes: int, threads: int, is_for_later: bool = False) -> None:
    """Between addresses whose ranges are apart, of at least one byte. A `source` of 0 has zeros.

    A copy that `is_for_later` stays out of the caches.
    """
    block = _pack(target, source, nbytes, share(nbytes, threads), is_for_later and not target % 64)
    _entry().call(block, threads)
