"""Decides whether a sum of products can move out of a loop, which is called its root.

A carried sum moves ahead of its root, and an accumulate moves behind it. The loops from the root
inwards then form a box. Triangular bounds and branches become conditions, each of which must
concern a single operand, and leaves gaps in it.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

from undertow.analysis.dependence import Dependence
from undertow.analysis.nest import counters, extents
from undertow.analysis.polynomial import Polynomial
from undertow.backends.cpu.contraction.operands import (
    TAP,
    Axis,
    Captured,
    Condition,
    Extents,
    Formula,
    Operand,
    Window,
    counter_axes,
)
from undertow.backends.cpu.contraction.terms import Term
from undertow.ir.nodes import FALSE, ZERO, Op, Value
from undertow.ir.scalar import COMPARISONS, SCALAR
from undertow.ir.types import I64

_MOST_FORMULA_OPS = 64
_LOAD_COST = 6  # This counts additions.


@dataclass(eq=False)
class Contraction:
    """`target += factors[0] * factors[1]`, over a box of counters."""

    terms: list[Term]  # There is one for each tap.
    root: Op
    extents: Extents
    factors: list[Operand]
    target: Operand
    triangles: int  # This many loops run over about half of their extent.
    is_shared: bool  # Other iterations of a parallel loop may load or store the target's array.

    @property
    def operands(self) -> list[Operand]:
        return [*self.factors, self.target]


class _Immovable(Exception):
    pass


def as_contraction(dependence: Dependence, term: Term, root: Op) -> Contraction | None:
    try:
        return _Analysis(dependence, term, root).contraction()
    except _Immovable:
        return None


def merge_taps(contractions: Iterable[Contraction]) -> list[Contraction]:
    """Joins those that differ only by constants in their indices. It changes them in place."""
    merged: dict[Hashable, Contraction] = {}
    for each in contractions:
        (term,) = each.terms
        kind = term.total, term.is_negated, term.op.code == "mul0", term.dtype
        # Taps in the target would also add zeros to the elements between them.
        element = [axis.shifts[0] for axis in each.target.axes if each.is_shared]
        key = kind, *each.extents.items(), *map(_form, each.operands), *element
        first = merged.setdefault(key, each)
        if first is each:
            continue
        first.terms.append(term)
        first.extents[TAP] = Polynomial.of(len(first.terms))
        for operand, other in zip(first.operands, each.operands, strict=True):
            if isinstance(operand, Window) and isinstance(other, Window):
                operand.has_gaps |= other.has_gaps
                operand.overhangs = list(map(max, operand.overhangs, other.overhangs))
                for axis, more in zip(operand.axes, other.axes, strict=True):
                    axis.shifts += more.shifts
    return list(merged.values())


def _form(operand: Operand) -> Hashable:
    """Returns what an operand must share with another, if the two are to be taps of one."""
    if isinstance(operand, Window):
        return operand.array, *((frozenset(a.slopes.items()), a.base) for a in operand.axes)
    if isinstance(operand, Captured):
        return operand if operand.has_gaps else (*operand.values, len(operand.axes))
    if isinstance(operand, Formula):
        return *operand.values, *operand.conditions
    return None


class _Analysis:
    def __init__(self, dependence: Dependence, term: Term, root: Op) -> None:
        self.dependence, self.nest, self.ranges = dependence, dependence.nest, dependence.ranges
        self.term, self.root, self.path = term, root, dependence.nest.path[term.place]
        self.extents: Extents = {}
        self.depths: dict[Value, int] = {}  # This many regions enclose each counter.
        self.conditions: list[Condition] = []
        self.triangles, self.is_shared = 0, False
        self.factors_of: dict[Operand, list[Value]] = {}

    def contraction(self) -> Contraction:
        self.find_box()
        # A condition that cannot be computed from the counters is captured with a factor.
        hidden = [c.depth for c in self.conditions if self.formula_ops(c.args) is None]
        factors = [self.factor(group) for group in self.factor_groups()]
        factors.sort(key=lambda operand: not isinstance(operand, Captured))
        if hidden and not self.term.total:
            factors[0] = self.captured(self.factors_of[factors[0]], max(hidden))
        operands = [*factors, self.target()]
        for condition in self.conditions:
            if not self.is_met(condition, operands):
                self.attach(condition, operands)
        for operand in operands:
            if isinstance(operand, Formula):
                self.check_formula(operand)
        *factors, target = operands
        return Contraction(
            [self.term], self.root, self.extents, factors, target, self.triangles, self.is_shared
        )

    # The box

    def is_inside(self, value: Value) -> bool:
        return self.nest.is_defined_in(value, self.root)

    def find_box(self) -> None:
        start = len(self.nest.path[self.root])
        for depth, (region, block) in enumerate(self.path[start:], start + 1):
            if region.code == "if":
                self.conditions += _conditions(region.args[0], block is region.body, depth)
                continue
            if region.code == "while":
                raise _Immovable
            for counter, count in zip(counters(region), extents(region), strict=True):
                self.extents[counter] = self.greatest(self.ranges[count])
                self.depths[counter] = depth
                if self.extents[counter] != self.ranges[count]:
                    self.conditions.append(Condition("lt", (counter, count), True, depth))
                    self.triangles += 1

    def greatest(self, p: Polynomial) -> Polynomial:
        """Returns an upper bound on `p` that does not change within the root."""
        for atom in [atom for atom in p.atoms() if self.is_inside(atom)]:
            slope, p = p.split(atom)
            if slope.constant is None:
                raise _Immovable
            if slope.constant > 0:
                p += self.greatest_atom(atom) * slope
            elif atom not in self.extents:
                raise _Immovable
        return p

    def greatest_atom(self, atom: Value) -> Polynomial:
        op = atom.op
        if atom in self.extents:
            return self.extents[atom] - 1
        if op and op.code == "min":
            return self.greatest(self.ranges[min(op.args, key=self.is_inside)])
        if op and op.code == "max" and op.args[1] is ZERO:
            bound = self.greatest(self.ranges[op.args[0]])
            if self.ranges.nonnegative(bound):
                return bound
        raise _Immovable

    def counters_at(self, depth: int) -> list[Value]:
        return [k for k, own in self.depths.items() if own <= depth]

    # Formulas

    def formula_ops(self, values: Iterable[Value]) -> set[Op] | None:
        """Returns the root's operations that give `values`, if those need only the counters."""
        ops, pending = set[Op](), list(values)
        while pending:
            value = pending.pop()
            op = value.op
            if op in ops or value in self.extents or not self.is_inside(value):
                continue
            if op is None or len(ops) == _MOST_FORMULA_OPS:
                return None
            if not (op.code in SCALAR or op.code == "index" or self.is_steady_load(op)):
                return None
            ops.add(op)
            pending += op.args
        return ops

    def is_steady_load(self, op: Op) -> bool:
        """Whether `op` is a load of an element that the root does not change."""
        if op.code != "load" or self.is_inside(op.args[0]):
            return False
        return not any(op.args[0] in other.writes for other in self.meeting(op))

    def meeting(self, access: Op) -> list[Op]:
        """Returns the root's uses of an array that may touch an element which `access` does."""
        uses = self.nest.uses_in(access.args[0], self.root)
        return [op for op in uses if self.dependence.distances(op, access, self.root) is not None]

    def leaves(self, values: Sequence[Value]) -> set[Value]:
        """Returns the counters and the outer values of which a formula is made."""
        ops = self.formula_ops(values)
        if ops is None:
            raise _Immovable
        return {v for v in (*values, *(v for op in ops for v in op.args)) if v.op not in ops}

    def formula(self, values: list[Value], conditions: Sequence[Condition] = ()) -> Formula:
        leaves = self.leaves([*values, *(v for c in conditions for v in c.args)])
        axes = counter_axes([k for k in self.extents if k in leaves])
        inputs = leaves - self.extents.keys()
        return Formula(axes, bool(conditions), inputs, values=values, conditions=[*conditions])

    def check_formula(self, formula: Formula) -> None:
        """Makes sure that computing the formula touches no memory that it should not."""
        ops = self.formula_ops([*formula.values, *(v for c in formula.conditions for v in c.args)])
        accesses = [op for op in ops or () if op.code == "load"]
        accesses += [self.term.place] if formula.values[0].is_array else []
        windows = [self.window(op, is_packed=False) for op in accesses]
        is_safe = all(window and not window.has_gaps for window in windows)
        formula.may_fail = not is_safe or any(op.code == "index" for op in ops or ())
        if formula.may_fail:
            has_checks = any(op.code == "check" for op in self.root.walk())
            if has_checks or formula.conditions != self.conditions:
                raise _Immovable

    # Windows

    def window(self, access: Op, is_packed: bool = True) -> Window | None:
        """Describes an access whose indices are linear in the counters."""
        array, axes, overhangs = access.args[0], [], []
        if array.op and array.op.code == "tape":
            return None
        for n, index in enumerate(access.indices):
            if not (axis := self.axis(self.ranges[index], is_packed)):
                return None
            axes.append(axis)
            first = axis.base + axis.least(self.extents)
            spare = self.ranges.extent(array, n) - first - axis.length(self.extents)
            overhangs.append(not all(map(self.ranges.nonnegative, (first, spare))))
        used = [k for axis in axes for k in axis.slopes]
        if is_packed and len(used) > len(set(used)):
            return None
        inputs = {
            array,
            *(atom for a in axes for p in (a.base, *a.slopes.values()) for atom in p.atoms()),
        }
        return Window(axes, any(overhangs), inputs, array=array, overhangs=overhangs)

    def axis(self, index: Polynomial, is_packed: bool) -> Axis | None:
        slopes, holds = {}, self.ranges.nonnegative
        for counter in [k for k in self.extents if k in index.atoms()]:
            slopes[counter], index = index.split(counter)
        if any(self.is_inside(v) for p in (index, *slopes.values()) for v in p.atoms()):
            return None
        falling = frozenset(k for k, slope in slopes.items() if not holds(slope))
        if not all(holds(-slopes[k]) for k in falling):
            return None
        axis = Axis(slopes, falling, [index.offset], index - index.offset)
        if is_packed and any(slope.constant is None for slope in slopes.values()):
            # A flattened index is better packed with an axis for each of its counters.
            points = prod((self.extents[k] for k in slopes), start=Polynomial.of(1))
            return axis if holds(points - axis.length(self.extents) - 1) else None
        return axis

    def is_implied(self, gap: Polynomial, window: Window) -> bool:
        """Whether `gap >= 0` wherever the index of `window` is within bounds."""
        for n, axis in enumerate(window.axes):
            steps = (Polynomial.of(k) * slope for k, slope in axis.slopes.items())
            index = sum(steps, axis.base + axis.shifts[0])
            for margin in (index, self.ranges.extent(window.array, n) - index - 1):
                excess = gap - margin
                if not any(map(self.is_inside, excess.atoms())) and self.ranges.nonnegative(excess):
                    return True
        return False

    # Operands

    def factor_groups(self) -> list[list[Value]]:
        """Divides the factors in two, by the counters that they depend on."""

        def dependencies(value: Value) -> set[Value]:
            if self.formula_ops([value]) is None:
                return set(self.counters_at(len(self.nest.home(value))))
            return self.leaves([value]) & self.extents.keys()

        known = [(dependencies(v), v) for v in self.term.factors]
        groups: list[tuple[set[Value], list[Value]]] = []
        for own, value in sorted(known, key=lambda pair: -len(pair[0])):
            wider = [group for more, group in groups if own <= more]
            if wider and len(groups) > 1:
                wider[-1].append(value)
            else:
                groups.append((own, [value]))
        if len(groups) != 2:
            raise _Immovable
        return [group for _, group in groups]

    def factor(self, values: list[Value]) -> Operand:
        load = values[0].op if len(values) == 1 else None
        operand: Operand
        ops = self.formula_ops(values)
        if ops is None or (not self.term.total and self.is_dear(values, ops)):
            operand = self.captured(values, 0)
        elif load and load.code == "load" and self.is_inside(values[0]):
            operand = self.window(load) or self.formula(values)
        else:
            operand = self.formula(values)
        self.factors_of[operand] = values
        return operand

    def is_dear(self, values: list[Value], ops: set[Op]) -> bool:
        """Whether a formula costs more than to capture its value, which takes no more memory."""
        cost = sum(SCALAR[op.code].cost if op.code in SCALAR else _LOAD_COST for op in ops)
        around = self.counters_at(max(len(self.nest.home(v)) for v in values))
        return cost >= 2 * _LOAD_COST and self.leaves(values).issuperset(around)

    def captured(self, values: list[Value], depth: int) -> Captured:
        if self.term.total:
            raise _Immovable
        depth = max(depth, *(len(self.nest.home(v)) for v in values))
        site = self.path[depth][0] if depth < len(self.path) else self.term.place
        has_gaps = any(condition.depth <= depth for condition in self.conditions)
        return Captured(counter_axes(self.counters_at(depth)), has_gaps, values=values, site=site)

    def target(self) -> Operand:
        total, place = self.term.total, self.term.place
        if total:
            if not (self.is_inside(total) or total.op is self.root):
                raise _Immovable
            return Operand(counter_axes(self.counters_at(len(self.nest.home(total)))))
        if self.is_inside(place.args[0]) or not all(map(only_adds, self.meeting(place))):
            raise _Immovable
        return self.array_target(place)

    def array_target(self, place: Op) -> Operand:
        """A product adds zeros to elements that the nest leaves alone, which must not be a race."""
        array, window = place.args[0], self.window(place)
        loop = next((op for op in self.nest.loops(place, array) if op.code == "parallel"), None)
        others = [op for op in self.nest.uses_in(array, loop) if not only_adds(op)] if loop else []
        self.is_shared = bool(others)
        is_exact = window and not self.conditions and all(axis.is_plain for axis in window.axes)
        if window and (is_exact or not others):
            return window
        if loop and self.conditions:
            if any(self.dependence.collide(place, op, loop) for op in others):
                raise _Immovable
        return self.formula([array, *place.indices])

    # Conditions

    def is_met(self, condition: Condition, operands: list[Operand]) -> bool:
        """Whether the operands leave out, as they are, every term for which it fails."""
        total = self.term.total
        if total and condition.depth <= len(self.nest.home(total)):
            return True  # That element of the target is never read.
        for operand in operands:
            if isinstance(operand, Captured):
                if condition.depth <= len(self.nest.path[operand.site]):
                    return True
        if condition.code not in ("lt", "le") or condition.args[0].dtype is not I64:
            return False
        left, right = (self.ranges[v] for v in condition.args)
        gap = right - left - (condition.code == "lt")
        gap = gap if condition.holds else -gap - 1
        if any(self.is_implied(gap, each) for each in operands if isinstance(each, Window)):
            return True
        try:
            return self.ranges.nonnegative(-self.greatest(-gap))
        except _Immovable:
            return False

    def attach(self, condition: Condition, operands: list[Operand]) -> None:
        """Makes a condition part of an operand that has all of its counters."""
        needed, place = self.leaves(condition.args) & self.extents.keys(), self.term.place
        for n, operand in enumerate(operands):
            if needed <= operand.counters and isinstance(operand, Formula):
                operands[n] = self.formula(operand.values, [*operand.conditions, condition])
                return
            if needed <= operand.counters and isinstance(operand, Window) and not operand.has_gaps:
                values = self.factors_of.get(operand) or [place.args[0], *place.indices]
                operands[n] = self.formula(values, [condition])
                return
        raise _Immovable


def only_adds(op: Op) -> bool:
    return (op.code, op.attr) == ("accumulate", "add") and not op.results


def _conditions(test: Value, holds: bool, depth: int) -> Iterator[Condition]:
    op = test.op
    if op and op.code == "not":
        yield from _conditions(op.args[0], not holds, depth)
    elif op and op.code == ("and" if holds else "or"):
        for arg in op.args:
            yield from _conditions(arg, holds, depth)
    elif op and op.code in COMPARISONS:
        yield Condition(op.code, op.args, holds, depth)
    else:
        yield Condition("ne", (test, FALSE), holds, depth)
