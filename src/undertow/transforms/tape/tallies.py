"""Counts the launches of each kernel on a launch tape, to choose how the sweep runs them."""

import math

import numpy as np

from undertow.runtime.devices import device_among
from undertow.runtime.launch.dispatch import Slots, in_force, outermost
from undertow.runtime.launch.program import Derivatives
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.storage import Span
from undertow.runtime.numpy.functions import reduce
from undertow.runtime.options import settings
from undertow.transforms.forward import Forward

_WORTH_OMITTING_TESTS = 512  # A launch needs an array with this many elements.
_SEARCH_COST = 6  # Searching one element for NaN costs as much as this many zero tests.
_WORTH_A_KERNEL = 1 << 20  # A kernel does the search of this many bytes or more.
_FREQUENT = 16  # A frequent kernel has this many launches for each that makes an array active.


class Tally:
    """Counts the `launches` of one kernel. `creations` counts those that made an array active."""

    __slots__ = ("creations", "launches", "zero_tests")

    def __init__(self, derivatives: Derivatives, slots: Slots) -> None:
        self.launches = self.creations = 0
        self.zero_tests = _count_zero_tests(derivatives, slots)  # Each launch has this many.


class Tallies(dict[Derivatives, Tally]):
    def frequent(self) -> set[Derivatives]:
        return {d for d, n in self.items() if n.launches >= _FREQUENT * (n.creations + 1)}

    def fast_reverse(self, size: int) -> frozenset[Derivatives]:
        """Returns the derivatives to try without zero tests.

        That is wrong only where it gives NaN, so the result's `size` elements must then be
        searched. None is tried if a user's rule could hide a NaN, or if an outer launch tape would
        record it.
        """
        options = settings.options
        if options.deterministic or not options.is_compiled:
            return frozenset()
        if not all(isinstance(each, Forward) or each.speculates for each in in_force()):
            return frozenset()
        saved = {d: n.launches * n.zero_tests for d, n in self.items() if n.zero_tests}
        if sum(saved.values()) <= _SEARCH_COST * size:
            return frozenset()
        if any(d.program.has_reverse_rules for d in self):
            return frozenset()
        return frozenset(saved)


def shows_nan(adjoints: list[Span]) -> bool:
    """Whether there is a NaN in these adjoints or in their tangents."""
    if (recorder := outermost()) and recorder.speculates:
        for span in adjoints:
            recorder.expect(reduce("sum", span), lambda x: x == x)
        return False
    for transform in in_force():
        assert isinstance(transform, Forward)
        adjoints = [*adjoints, *filter(None, map(transform.tangent, adjoints))]
    return any(map(_has_nan, adjoints))


def _has_nan(span: Span) -> bool:
    if not span.shape:
        return math.isnan(host_memory.read_number(span))
    if span.layout.nbytes >= _WORTH_A_KERNEL:
        span = reduce("sum", span)
    with np.errstate(invalid="ignore"):
        return bool(np.isnan(host_memory.peek(span).min(initial=0)))


def _count_zero_tests(derivatives: Derivatives, slots: Slots) -> int:
    if max([slots[k].layout.size for k in derivatives.program.arrays]) < _WORTH_OMITTING_TESTS:
        return 0
    if device_among(slots) != "cpu":  # The search would make the host wait for a GPU.
        return 0
    arguments = [*slots, *[slots[k] for k in derivatives.shadows]]
    return derivatives.count_zero_tests(lambda k: arguments[k].shape)
