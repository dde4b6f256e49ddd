"""How often a tape has each kernel, and what follows from that for the sweep."""

import math

import numpy as np

from undertow.runtime.array import operations
from undertow.runtime.devices import device_among
from undertow.runtime.launch.dispatch import Slots, in_force
from undertow.runtime.launch.program import Derivatives
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.storage import Span
from undertow.runtime.options import settings
from undertow.transforms.forward import Forward

_WORTH_OMITTING_TESTS = 512  # elements in the largest array of a launch
_SEARCH_COST = 6  # of looking for NaN in an element of the result, in guards
_WORTH_A_KERNEL = 1 << 20  # bytes to search for NaN
_FREQUENT = 16  # launches of a kernel for each that makes a new array


class Tally:
    """The launches of one kernel: all of them, and those that made an array followed."""

    __slots__ = ("count_zero_tests", "creations", "launches")

    def __init__(self, derivatives: Derivatives, slots: Slots) -> None:
        self.launches = self.creations = 0
        self.count_zero_tests = _count_zero_tests(derivatives, slots)  # in each


class Tallies(dict[Derivatives, Tally]):
    def frequent(self) -> set[Derivatives]:
        return {d for d, n in self.items() if n.launches >= _FREQUENT * (n.creations + 1)}

    def fast_reverse(self, size: int) -> frozenset[Derivatives]:
        """The derivatives to try without guards: that is wrong only where it gives NaN.

        `size` elements would have to be searched for that. A user's rule could hide a NaN, and an
        outer tape could not take the sweep back.
        """
        options = settings.options
        if options.deterministic or not options.is_compiled:
            return frozenset()
        if not all(isinstance(transform, Forward) for transform in in_force()):
            return frozenset()
        saved = {
            d: n.launches * n.count_zero_tests
            for d, n in self.items()
            if n.count_zero_tests and not d.needs_zero_tests
        }
        if sum(saved.values()) <= _SEARCH_COST * size:
            return frozenset()
        if any(d.program.has_reverse_rules for d in self):
            return frozenset()
        return frozenset(saved)


def shows_nan(adjoints: list[Span]) -> bool:
    """In these, or in their tangents."""
    for transform in in_force():
        assert isinstance(transform, Forward)
        adjoints = [*adjoints, *filter(None, map(transform.tangent, adjoints))]
    return any(map(_has_nan, adjoints))


def _has_nan(span: Span) -> bool:
    if not span.shape:
        return math.isnan(host_memory.read_number(span))
    if span.layout.nbytes >= _WORTH_A_KERNEL:
        span = operations.reduce("add", span, None, keepdims=False)
    with np.errstate(invalid="ignore"):
        return bool(np.isnan(host_memory.peek(span).min(initial=0)))


def _count_zero_tests(derivatives: Derivatives, slots: Slots) -> int:
    if max([slots[k].layout.size for k in derivatives.program.arrays]) < _WORTH_OMITTING_TESTS:
        return 0
    if device_among(slots) != "cpu":  # looking for NaN would make the host wait for a GPU
        return 0
    arguments = [*slots, *[slots[k] for k in derivatives.shadows]]
    return derivatives.count_zero_tests(lambda k: arguments[k].shape)
