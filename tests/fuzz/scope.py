"""What generated code may touch at one point of a kernel, and how, so that it has no races.

Every array, and every variable, is used through windows. Outside parallel loops it has one, which
allows anything. On entering a parallel loop each window narrows to one of three things: reading,
one kind of update, or elements that the loop's counters make the iteration's own.
"""

from bisect import bisect
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate

from hypothesis import strategies as st

UPDATES = ("add", "mul", "min", "max")
TYPICAL = {"n": 20, "m": 5, "steps": 3}  # sizes, for estimating work


@cache
def _below(count):
    return st.sampled_from(range(count))


class Choices:
    """Decisions, each drawn by Hypothesis."""

    def __init__(self, draw):
        self.draw = draw
        self._tastes = {}

    def pick(self, options):
        options = list(options)
        return options[self.draw(_below(len(options)))] if len(options) > 1 else options[0]

    def chance(self, percent):
        return self.draw(_below(100)) >= 100 - percent

    def weighted(self, weights):
        ends = list(accumulate(weights.values()))
        return list(weights)[bisect(ends, self.draw(_below(ends[-1])))]

    def to_taste(self, weights):
        """`weights`, each scaled by a factor that holds for the whole program.

        A program that dwells on a few features combines them in ways that an even mix seldom does.
        """
        for option in weights:
            if option not in self._tastes:
                self._tastes[option] = self.pick([2, 2, 1, 1, 2, 12])
        return {option: weight * self._tastes[option] for option, weight in weights.items()}

    def first(self, weights, *args):
        """The result of a function from `weights`; one that does not apply returns None."""
        weights = dict(weights)
        while (result := (function := self.weighted(weights))(*args)) is None:
            del weights[function]
        return result


@dataclass(frozen=True)
class Counter:
    """A loop variable, known to lie in `range(low, extent - margin)`."""

    name: str
    extent: str
    low: int = 0
    margin: int = 0


@dataclass(frozen=True)
class Window:
    """Part of an array, or with no `shape` a variable. `names` are aliases of one another.

    `fixed` gives the allowed indices of some axes; in one of them, `{}` stands for any index below
    `n`. `mode` is "own", "read" or one of `UPDATES`.
    """

    names: tuple[str, ...]
    element: str  # "float", "int", "vec" or "mat"
    shape: tuple[str, ...] = ()
    mode: str = "own"
    fixed: dict[int, tuple[str, ...]] = field(default_factory=dict)

    def free_axes(self):
        return [axis for axis in range(len(self.shape)) if axis not in self.fixed]

    def pinned(self, axis, *indices):
        return replace(self, fixed=self.fixed | {axis: indices})


@dataclass
class Scope:
    windows: list[Window]
    counters: tuple[Counter, ...] = ()
    exits: tuple[str, ...] = ()  # the statements that may leave the innermost loop
    returns: bool = False
    is_parallel: bool = False
    is_smooth: bool = False  # no kink and no branch may depend on a float
    work: int = 1  # about how often this code runs
    depth: int = 0

    def nested(self, **changes):
        return replace(self, **{"windows": [*self.windows], "depth": self.depth + 1} | changes)

    def swept(self, windows):
        """Those of `windows` that have a loop around for each of their axes."""
        extents = {counter.extent for counter in self.counters} | {"3"}
        return [w for w in windows if all(extents & set(n.split()) for n in w.shape)]

    def matching(self, element, *modes):
        return [w for w in self.windows if w.element == element and w.mode in modes]


def narrowed(choose, scope, counters):
    """The windows inside a parallel loop over `counters`."""
    return [part for window in scope.windows for part in _narrow(choose, window, scope, counters)]


def _narrow(choose, window, scope, counters):
    if window.mode != "own":
        return [window]
    reading = replace(window, mode="read")
    if choose.chance(60) and (owned := _owned(choose, window, counters)):
        return [owned]
    if window.shape and not window.fixed and (halves := _halves(choose, window, scope, counters)):
        return halves
    if choose.chance(20 if window.fixed else 55):
        return [reading]
    is_number = window.element in ("float", "int")
    kinds = {"add": 4, "mul": window.element != "int", "min": is_number, "max": is_number}
    return [replace(window, mode=choose.weighted(choose.to_taste(kinds)))]


def _owned(choose, window, counters):
    """`window` cut down to elements that no other iteration gets, if its shape allows."""
    if window.shape == ("n * m",) and not window.fixed:
        return _flattened(choose, window, {counter.extent: counter.name for counter in counters})
    for counter in counters:
        name, extent = counter.name, counter.extent
        axes = [a for a in window.free_axes() if window.shape[a] in (extent, f"2 * {extent}")]
        if not axes:
            return None
        axis = choose.pick(axes)
        if window.shape[axis] != extent:
            pairs = (f"2 * {name}", f"2 * {name} + 1"), (name, f"{name} + {extent}")
            window = window.pinned(axis, *choose.pick(pairs))
            continue
        ways = {
            (name,): 10,
            (name, f"{name} - {extent}"): 1,
            (f"{name} - 1",): 1,
            (f"{name} + 1",): 2 * (counter.margin > 0),
            (f"{extent} - 1 - {name}", f"-1 - {name}"): 1,
            (f"({name} + 2) % {extent}",): 1,
            (f"order[{name}]",): extent == "n",
        }
        window = window.pinned(axis, *choose.weighted(ways))
    return window


def _flattened(choose, window, names):
    if names.keys() != {"n", "m"}:
        return None
    i, j = names["n"], names["m"]
    return window.pinned(0, choose.pick([f"{i} * m + {j}", f"{j} * n + {i}"]))


def _halves(choose, window, scope, counters):
    """One part to read and another to own: two rows of a history, or odd and even elements."""
    reading = replace(window, mode="read")
    if window.shape == ("2 * n",) and [counter.extent for counter in counters] == ["n"]:
        return [reading.pinned(0, "2 * ({}) + 1"), window.pinned(0, f"2 * {counters[0].name}")]
    times = [counter.name for counter in scope.counters if counter.extent == "steps"]
    if window.shape[0] != "steps + 1" or not times:
        return None
    rows = [times[-1], f"{times[-1]} + 1"]
    old, new = rows if choose.chance(80) else reversed(rows)
    owned = _owned(choose, window.pinned(0, new), counters)
    return owned and [reading.pinned(0, old), owned]
