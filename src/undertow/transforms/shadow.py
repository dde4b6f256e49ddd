"""The memory that holds a storage's tangent or adjoint, or its contents during a replay."""

from typing import Self

from undertow.ir.types import F64
from undertow.runtime.array import copying
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.storage import Span, Storage


class Shadow:
    """Memory with the layout of a storage, so a view's shadow is the same view of this memory."""

    __slots__ = ("_origin", "_spans", "_storage")

    def __init__(self, storage: Storage, origin: int = 0) -> None:
        self._storage, self._origin = storage, origin
        self._spans: dict[tuple[int, Layout], Span] = {}

    @classmethod
    def allocate(cls, start: int, nbytes: int, device: str, zeroed: bool = True) -> Self:
        """Makes the shadow of a storage of `nbytes` at `start`, with the same alignment."""
        origin = start % 8
        words = dense(F64, (-(-(origin + nbytes) // 8),))
        return cls((copying.zeros if zeroed else copying.empty)(words, device).storage, origin)

    @classmethod
    def of(cls, span: Span) -> Self:
        """Makes a shadow of the storage that `span` fills."""
        shadow = cls(span.storage)
        shadow._spans[0, span.layout] = span
        return shadow

    def span(self, offset: int, layout: Layout) -> Span:
        span = self._spans.get((offset, layout))
        if span is None:
            address = self._storage.start + self._origin + offset
            span = self._spans[offset, layout] = Span(self._storage, address, layout)
        return span


def covers(layout: Layout, nbytes: int) -> bool:
    """Whether a view reaches every byte of a storage of this size."""
    return layout.dense and layout.nbytes == nbytes
