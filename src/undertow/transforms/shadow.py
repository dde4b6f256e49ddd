"""The memory that holds a storage's tangent or adjoint, or its contents during a replay.

A shadow is a span that starts where its storage does, so the shadow of a view is
`shadow.at(view.offset, view.layout)`.
"""

from undertow.ir.types import F64, U8
from undertow.runtime.array import copying
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.storage import Span, Storage


class ShadowKey:
    """Stands for a storage without keeping it alive, and can make shadows of it."""

    __slots__ = ("device", "nbytes", "origin")

    def __init__(self, storage: Storage) -> None:
        self.origin = storage.start % 8
        self.nbytes = storage.end - storage.start
        self.device = storage.device

    def shadow(self, zeroed: bool) -> Span:
        """Makes a shadow that is aligned as the storage was."""
        words = dense(F64, (-(-(self.origin + self.nbytes) // 8),))
        span = (copying.zeros if zeroed else copying.empty)(words, self.device)
        return span.at(self.origin, dense(U8, (self.nbytes,)))

    def shadow_for(self, layout: Layout, is_filled: bool = False) -> Span:
        """Makes a shadow of zeros, except for a view with this layout if that `is_filled` next."""
        is_whole = covers(layout, self.nbytes)
        if self.origin or not is_whole:
            return self.shadow(zeroed=not (is_filled and is_whole))
        return (copying.empty if is_filled else copying.zeros)(layout, self.device)


def covers(layout: Layout, nbytes: int) -> bool:
    """Whether a view reaches every byte of a storage of this size."""
    return layout.dense and layout.nbytes == nbytes
