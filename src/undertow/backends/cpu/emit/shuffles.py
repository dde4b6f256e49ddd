"""Between small rows that lie end to end, and one vector for each of their components.

With AVX2, a shuffle is cheap only within blocks of 128 bits, or of whole blocks. So there it is
done in two steps, one of each kind, and LLVM is kept from joining them.
"""

from collections.abc import Sequence

from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.llvm.text import V

# For three floats, as steps of `shufps`: two sources, and the two lanes that each gives.
_APART = (
    (1, 2, (2, 3, 1, 2)),
    (0, 1, (1, 2, 0, 1)),
    (0, 3, (0, 3, 0, 2)),
    (4, 3, (0, 2, 1, 3)),
    (4, 2, (1, 3, 0, 3)),
)
_TOGETHER = (
    (0, 1, (0, 2, 0, 2)),
    (1, 2, (1, 3, 1, 3)),
    (2, 0, (0, 2, 1, 3)),
    (3, 5, (0, 2, 0, 2)),
    (4, 3, (0, 2, 1, 3)),
    (5, 4, (1, 3, 1, 3)),
)


def picked(out: Frame, sources: Sequence[V], order: Sequence[int]) -> list[V]:
    """The elements at `order` of the sources end to end, in vectors as long as those."""
    whole, lanes = out.concatenate(sources), sources[0].lanes
    return [out.shuffle(whole, None, order[k : k + lanes]) for k in range(0, len(order), lanes)]


def _transposition(rows: int, columns: int, unit: int = 1) -> list[int]:
    """The order that transposes a matrix whose entries are `unit` elements long."""
    return [
        (r * columns + c) * unit + k
        for c in range(columns)
        for r in range(rows)
        for k in range(unit)
    ]


def _is_by_blocks(out: Frame, vectors: Sequence[V]) -> bool:
    first = vectors[0]
    return out.has_blocks and len(vectors) == 3 and first.element == "float" and first.lanes >= 8


def from_blocks(out: Frame, first: V, second: V, picks: Sequence[int]) -> V:
    """In each block of four lanes, two `picks` from `first` and then two from `second`."""
    lanes = first.lanes
    order = [k - k % 4 + picks[k % 4] + lanes * (k % 4 > 1) for k in range(lanes)]
    return out.shuffle(first, second, order)


def _in_blocks(
    out: Frame, vectors: Sequence[V], steps: Sequence[tuple[int, int, Sequence[int]]]
) -> list[V]:
    values = list(vectors)
    for first, second, picks in steps:
        values.append(out.opaque(from_blocks(out, values[first], values[second], picks)))
    return values[-3:]


def components(out: Frame, pieces: Sequence[V]) -> list[V]:
    lanes, width = pieces[0].lanes, len(pieces)
    if width == 1:
        return list(pieces)
    if not _is_by_blocks(out, pieces):
        return picked(out, pieces, _transposition(lanes, width))
    blocks = picked(out, pieces, _transposition(lanes // 4, width, 4))
    return _in_blocks(out, [out.opaque(v) for v in blocks], _APART)


def interleaved(out: Frame, parts: Sequence[V]) -> list[V]:
    lanes, width = parts[0].lanes, len(parts)
    if width == 1:
        return list(parts)
    if not _is_by_blocks(out, parts):
        return picked(out, parts, _transposition(width, lanes))
    return picked(out, _in_blocks(out, parts, _TOGETHER), _transposition(width, lanes // 4, 4))
