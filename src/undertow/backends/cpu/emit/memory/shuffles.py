"""Converts between small rows that lie end to end and one vector for each component.

With AVX2, a shuffle is cheap only if it stays within blocks of 128 bits or moves whole blocks. So
the conversion takes two steps there, one of each kind, and LLVM is kept from joining them.
"""

from collections.abc import Sequence

from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.llvm.text import Operand

# These convert rows of three floats. Each step is a `shufps`: the numbers of its two sources, and
# then two lanes of the first and two of the second. Its result gets the next number.
_DEINTERLEAVE = (
    (1, 2, (2, 3, 1, 2)),
    (0, 1, (1, 2, 0, 1)),
    (0, 3, (0, 3, 0, 2)),
    (4, 3, (0, 2, 1, 3)),
    (4, 2, (1, 3, 0, 3)),
)
_INTERLEAVE = (
    (0, 1, (0, 2, 0, 2)),
    (1, 2, (1, 3, 1, 3)),
    (2, 0, (0, 2, 1, 3)),
    (3, 5, (0, 2, 0, 2)),
    (4, 3, (0, 2, 1, 3)),
    (5, 4, (1, 3, 1, 3)),
)


def permuted(out: Frame, sources: Sequence[Operand], order: Sequence[int]) -> list[Operand]:
    """Joins the sources, and returns the elements at `order` in vectors as long as a source."""
    whole, lanes = out.concatenate(sources), sources[0].lanes
    return [out.shuffle(whole, None, order[k : k + lanes]) for k in range(0, len(order), lanes)]


def _transposition(rows: int, columns: int, unit: int = 1) -> list[int]:
    """Returns the order that transposes a matrix whose entries are `unit` elements long."""
    return [
        (r * columns + c) * unit + k
        for c in range(columns)
        for r in range(rows)
        for k in range(unit)
    ]


def _is_by_blocks(out: Frame, vectors: Sequence[Operand]) -> bool:
    first = vectors[0]
    return (
        out.shuffles_by_blocks
        and len(vectors) == 3
        and first.element == "float"
        and first.lanes >= 8
    )


def from_blocks(out: Frame, first: Operand, second: Operand, picks: Sequence[int]) -> Operand:
    """Fills each block of four lanes with two `picks` from `first` and two from `second`."""
    lanes = first.lanes
    order = [k - k % 4 + picks[k % 4] + lanes * (k % 4 > 1) for k in range(lanes)]
    return out.shuffle(first, second, order)


def _in_blocks(
    out: Frame, vectors: Sequence[Operand], steps: Sequence[tuple[int, int, Sequence[int]]]
) -> list[Operand]:
    values = list(vectors)
    for first, second, picks in steps:
        values.append(out.opaque(from_blocks(out, values[first], values[second], picks)))
    return values[-3:]


def components(out: Frame, pieces: Sequence[Operand]) -> list[Operand]:
    """Returns a vector for each component of the rows in `pieces`."""
    lanes, width = pieces[0].lanes, len(pieces)
    if width == 1:
        return list(pieces)
    if not _is_by_blocks(out, pieces):
        return permuted(out, pieces, _transposition(lanes, width))
    blocks = permuted(out, pieces, _transposition(lanes // 4, width, 4))
    return _in_blocks(out, [out.opaque(v) for v in blocks], _DEINTERLEAVE)


def interleaved(out: Frame, parts: Sequence[Operand]) -> list[Operand]:
    """Returns the rows whose components are `parts`. It undoes `components`."""
    lanes, width = parts[0].lanes, len(parts)
    if width == 1:
        return list(parts)
    if not _is_by_blocks(out, parts):
        return permuted(out, parts, _transposition(width, lanes))
    return permuted(out, _in_blocks(out, parts, _INTERLEAVE), _transposition(width, lanes // 4, 4))
