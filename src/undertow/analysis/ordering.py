"""Proves from the bounds of triangular loops that one access never meets a later one.

    for i in range(n):
        for k in range(i):
            x[i] -= a[i, k] * x[k]

For `x[k]` to be overwritten, a later iteration `i'` would need `i' == k`, `k < i` and `i < i'`.
Fourier-Motzkin elimination shows that such a system of inequalities has no solution.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from math import gcd

from undertow.analysis.nest import counters, extents
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges
from undertow.ir.nodes import Op, Value

# An inequality says that a sum is at least 0. It has a coefficient for each product of unknowns,
# and its constant under the empty product.
Inequality = dict[frozenset[Hashable], int]
Choice = list[Inequality]  # At least one of these holds.

_CONSTANT: frozenset[Hashable] = frozenset()
_MOST_INEQUALITIES = 150
_MOST_CHOICES = 5
_MOST_ATOMS = 24


def is_always_later(ranges: Ranges, a: Op, b: Op, array: Value) -> bool:
    """Whether the access `b` provably never touches an element after the access `a` has."""
    nest = ranges.nest
    own = nest.loops(a, array), nest.loops(b, array)
    shared = [x for x, y in zip(*own, strict=False) if x is y]
    counts = [n for loops in own for loop in loops if loop.code != "while" for n in extents(loop)]
    if not shared or not any(nest.is_defined_in(n, shared[0]) for n in counts):
        return False
    # The two run in different iterations of one of these loops, or else in the same of all.
    carriers: list[Op | None] = [*shared, *[None] * (nest.order[a] < nest.order[b])]
    return not any(_System(ranges, loop).may_hold(a, b) for loop in carriers)


class _System:
    """What holds if `a` and then `b` touch one element, in different iterations of `loop`."""

    def __init__(self, ranges: Ranges, loop: Op | None) -> None:
        self.ranges, self.loop = ranges, loop
        self.atoms: dict[tuple[Value, int], None] = {}

    def unknown(self, atom: Value, side: int) -> tuple[Value, int]:
        """A value inside the loop is one unknown for `a`, and another for `b`."""
        is_own = self.loop is not None and self.ranges.nest.is_defined_in(atom, self.loop)
        self.atoms.setdefault(key := (atom, side if is_own else 0))
        return key

    def inequality(self, *parts: tuple[Polynomial, int]) -> Inequality:
        total: Counter[frozenset[Hashable]] = Counter()
        for p, side in parts:
            for monomial, c in p.terms.items():
                total[frozenset(Counter(self.unknown(v, side) for v in monomial).items())] += c
        return {product: c for product, c in total.items() if c}

    def may_hold(self, a: Op, b: Op) -> bool:
        choices = list(self.choices(a, b))
        known = [choice[0] for choice in choices if len(choice) == 1]
        return _is_feasible(
            known, [choice for choice in choices if len(choice) > 1][:_MOST_CHOICES]
        )

    def choices(self, a: Op, b: Op) -> Iterator[Choice]:
        ranges, loop = self.ranges, self.loop
        for i, j in zip(a.indices, b.indices, strict=True):
            for sign in (1, -1):
                yield [self.inequality((ranges[i] * sign, 1), (ranges[j] * -sign, 2))]
        if loop and loop.code != "parallel":
            step = Polynomial.of(loop.body.params[0]) * (-1 if _is_reversed(loop) else 1)
            yield [self.inequality((step - 1, 2), (-step, 1))]
        for side, op in enumerate((a, b), 1):
            yield from ([self.inequality((fact, side))] for fact in ranges.facts(op))
            for counter in (k for each in ranges.nest.loops(op) for k in counters(each)):
                self.unknown(counter, side)
        for n in range(_MOST_ATOMS):
            if n == len(self.atoms):
                break
            atom, side = list(self.atoms)[n]
            for sign in (1, -1):
                for cases, scale in ranges.bounds(atom, lower=sign > 0):
                    gaps = [(Polynomial.of(atom) * scale - case) * sign for case in cases]
                    yield [self.inequality((gap, side)) for gap in gaps]


def _is_reversed(loop: Op) -> bool:
    return loop.code == "for" and loop.attr.reverse


def _is_feasible(known: list[Inequality], choices: Sequence[Choice]) -> bool:
    if not _may_have_solution(known):
        return False
    return not choices or any(_is_feasible([*known, case], choices[1:]) for case in choices[0])


def _may_have_solution(system: list[Inequality]) -> bool:
    while len(system) <= _MOST_INEQUALITIES:
        if any(each.keys() <= {_CONSTANT} and each.get(_CONSTANT, 0) < 0 for each in system):
            return False
        signs = Counter((key, c > 0) for each in system for key, c in each.items() if key)
        if not signs:
            break
        key = min((key for key, _ in signs), key=lambda k: signs[k, True] * signs[k, False])
        lower = [each for each in system if each.get(key, 0) > 0]
        upper = [each for each in system if each.get(key, 0) < 0]
        system = [each for each in system if key not in each]
        system += [_eliminated(p, q, key) for p in lower for q in upper]
    return True


def _eliminated(p: Inequality, q: Inequality, key: frozenset[Hashable]) -> Inequality:
    total = {k: c for k in p | q if (c := p.get(k, 0) * -q[key] + q.get(k, 0) * p[key])}
    # The unknowns are integers, so the constant may be rounded down.
    divisor = gcd(*(c for k, c in total.items() if k)) or 1
    return {k: c // divisor for k, c in total.items()}
