"""Decides where to put checkpoints, with generators that know nothing of arrays.

Memory is counted in slots, each the size of one checkpoint, and a run is measured by the slots that
its launch tape would fill. This is Griewank and Walther's binomial checkpointing, with two changes.
Free slots hold launch tape, which spares most steps one recomputation, and a stretch that is taped
needs no checkpoint before it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Keep(NamedTuple):
    """An order to run on to `position`, and take a checkpoint there."""

    position: float


class Drop(NamedTuple):
    """An order to give up the checkpoint at this index among those that are held."""

    index_: int


def reach(slots: int, repeats: int) -> int:
    """Returns the longest run that can be reversed with at most `repeats` recomputations a step."""
    bonus = math.comb(slots + repeats - 2, repeats - 2) if repeats > 1 else 0
    return math.comb(slots + repeats - 1, repeats) + bonus


def _repeats(length: float, slots: int) -> int:
    repeats = 1
    while reach(slots, repeats) < length:
        repeats += 1
    return repeats


def offline(length: float, slots: float) -> Iterator[float]:
    """Yields rising positions for one pass over a run from a checkpoint, with `slots` free.

    Taping starts at the last position, and each of the others gets a checkpoint. There are none if
    the whole run can be taped. After the taped part is swept, the same applies to the run from the
    last checkpoint to where taping began.
    """
    position = 0.0
    while (left := length - position) > slots:
        whole = int(slots)
        step = left - slots
        if whole > 1:
            r = _repeats(left, whole)
            # Both parts must need r recomputations at most, and both should use nearly all.
            least = max(reach(whole, r - 2) if r > 2 else 1, left - reach(whole - 1, r))
            step = min(step, max(least, min(reach(whole, r - 1), left - reach(whole - 1, r - 1))))
        position += step
        yield position
        if step == left - slots:
            return
        slots -= 1


def online(held: Sequence[float], slots: int) -> Iterator[Keep | Drop]:
    """Yields the endless schedule for a run of unknown length, from checkpoints at `held`.

    A quarter of the slots stay free, which spares taking a checkpoint at every step. That costs
    little, because late checkpoints have few slots left to work with and so cover short stretches.
    """
    held = list(held)
    most = max(2, slots - max(1, slots // 4))
    repeats = max(1, _repeats(held[-1] - held[0], max(2, slots)) - 1)

    def room(index: int, repeats: int) -> int:
        return reach(max(2, slots - index - 1), repeats)

    while True:
        while len(held) >= most + 1:
            pairs = range(len(held) - 2)
            k = next((k for k in pairs if held[k + 2] - held[k] <= room(k, repeats)), None)
            if k is None:
                repeats += 1
            else:
                del held[k + 1]
                yield Drop(k + 1)
        held.append(held[-1] + room(len(held) - 1, max(1, repeats - 1)))
        yield Keep(held[-1])
