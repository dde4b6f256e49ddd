"""Object code kept on disk between runs.

Each variant of a key is one file, `ab/ab…key-variant`, which holds a checksum, a line of JSON and
the code. Files appear by renaming and never change, so processes can share a folder without locks.
Keys spread evenly over 256 shards, and each shard gets an equal part of the size limit, so no
operation lists more than one. The cache only saves time, so a disk error counts as a miss.
"""

import json
import os
import re
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite

from undertow.version import __version__

LIMIT = 1 << 30  # The cache holds at most this many bytes.
_SHARDS = [f"{number:02x}" for number in range(256)]
_DIGEST_SIZE = 16
# The folder may hold the user's files too. A suffix marks a write that has not finished.
_CACHE_FILE = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}(\.[0-9a-f]+)?")


class Usage(NamedTuple):
    """Where the cache is, and how many bytes it holds."""

    place: Path
    size: int


def key(*parts: str) -> str:
    """Returns a name for what this exact version of the compiler makes of `parts`."""
    framed = "".join(f"{len(part)}:{part}" for part in (_COMPILER, *parts))
    return _digest(framed.encode(errors="surrogatepass")).hex()


def variants(key: str) -> list[tuple[Any, bytes]]:
    """Returns the metadata and code of each intact entry under `key`."""
    shard = _folder() / key[:2]
    names = (name for name in _names(shard) if name.startswith(key) and "." not in name)
    return [entry for name in sorted(names) if (entry := _read(shard / name))]


def add(key: str, metadata: Any, code: bytes) -> None:
    """Stores a variant, and replaces any with equal `metadata`, which must be JSON data."""
    line = json.dumps(metadata).encode()
    path = _folder() / key[:2] / f"{key}-{_digest(line).hex()}"
    partial = path.with_suffix(f".{os.urandom(8).hex()}")
    body = line + b"\n" + code
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _evict(path.parent, room=_DIGEST_SIZE + len(body))
        try:
            partial.write_bytes(_checksum(path, body) + body)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def usage() -> Usage:
    """Returns the cache's folder and size."""
    folder = _folder()
    return Usage(folder, sum(size for shard in _SHARDS for _, size, _ in _files(folder / shard)))


def _folder() -> Path:
    if chosen := os.environ.get("UNDERTOW_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_path("undertow")


def _read(path: Path) -> tuple[Any, bytes] | None:
    with suppress(OSError):
        content = path.read_bytes()
        body = content[_DIGEST_SIZE:]
        if content[:_DIGEST_SIZE] == _checksum(path, body):
            with suppress(OSError):
                os.utime(path)  # Eviction goes by the time of last use.
            line, _, code = body.partition(b"\n")
            return json.loads(line), code
        path.unlink()
    return None


def _evict(shard: Path, room: int) -> None:
    """Removes the least recently used files until `room` more bytes fit, or none is left."""
    for _, size, path in sorted(_files(shard), reverse=True):
        room += size
        if room > LIMIT // len(_SHARDS):
            with suppress(OSError):
                path.unlink()


def _files(shard: Path) -> list[tuple[int, int, Path]]:
    """Returns the time of last use, the size and the path of each cache file in a shard."""
    files = []
    for name in filter(_CACHE_FILE.fullmatch, _names(shard)):
        with suppress(OSError):
            status = (path := shard / name).stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    return files


def _names(shard: Path) -> list[str]:
    try:
        return os.listdir(shard)
    except OSError:
        return []


def _checksum(path: Path, body: bytes) -> bytes:
    """Returns a digest that covers the name too, so that a misplaced file is rejected."""
    return _digest(os.fsencode(path.name) + body)


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=_DIGEST_SIZE).digest()


def _fingerprint() -> str:
    """Returns a digest of undertow's sources, which change between releases in a checkout."""
    sources = []
    for folder, subfolders, names in os.walk(Path(__file__).parents[2]):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        for name in names:
            if name.endswith((".py", ".ll")):
                with suppress(OSError):  # An editor's lock file may be a dangling link.
                    status = os.stat(os.path.join(folder, name))
                    sources.append((name, status.st_size, status.st_mtime_ns))
    return _digest(repr(sorted(sources)).encode()).hex()


_COMPILER = f"{__version__} {llvmlite.__version__} {_fingerprint()}"
