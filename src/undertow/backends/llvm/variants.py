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


def find_or_compile(key: str, args: Sequence[Argument], compile: Callable[[], Variant]) -> Variant:
    """Returns a cached variant that is specialised for `args`, or else compiles and caches one."""
    for variant in map(Variant._make, cache.variants(key)):
        if variant.metadata["specialised"] and variant.suits(args):
            return variant
    variant = compile()
    cache.add(key, *variant)
    return variant
