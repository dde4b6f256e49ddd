"""A kernel's compiled variants in the disk cache. Each suits the sizes that pass its guards."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from undertow.backends.guards import holds
from undertow.backends.interface import Argument
from undertow.backends.llvm import cache


class Variant(NamedTuple):
    metadata: dict[str, Any]  # It is JSON data, with at least "guards" and "specialised".
    code: bytes

    def suits(self, args: Sequence[Argument]) -> bool:
        return all(holds(guard, args) for guard in self.metadata["guards"])

    def as_pending(self) -> "Pending":
        return Pending(self.metadata, lambda: self.code)


class Pending(NamedTuple):
    """A variant whose code LLVM may still be making."""

    metadata: dict[str, Any]
    code: Callable[[], bytes]

    def finished(self) -> Variant:
        return Variant(self.metadata, self.code())


def find_or_start(key: str, args: Sequence[Argument], start: Callable[[], Pending]) -> Pending:
    """Returns a cached variant that is specialised for `args`, or else a new one, to be cached."""
    for variant in map(Variant._make, cache.variants(key)):
        if variant.metadata["specialised"] and variant.suits(args):
            return variant.as_pending()
    metadata, wait = start()

    def code() -> bytes:
        cache.add(key, metadata, result := wait())
        return result

    return Pending(metadata, code)
