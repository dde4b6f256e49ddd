"""Proves inequalities between i64 values, by replacing atoms with their bounds.

To show `n - 1 - (k + j) >= 0` inside `for j in range(n - k)`, the prover replaces the innermost
atom `j` by its upper bound `n - k - 1`, which leaves `0 >= 0`. What is left in the end holds only
launch constants (integer parameters and the shapes of array parameters), and a backend may decide
that by looking at the arguments: see `ShapeFacts`.

Note [Wrap-around]
Polynomials are over the whole numbers, but i64 arithmetic wraps. So `ranges[value]` expands an
operation only if its result provably fits in an i64, and otherwise the value is an atom. Intervals
settle most such proofs at once, from the guard that a launch constant is at most `_MODERATE` in
magnitude. Without `ShapeFacts` there are no guards. Nothing is then known of integer parameters,
and extents and the iterations of a loop nest are taken to be at most `_MODERATE`, since no array
fills more memory and no longer nest ends. Checks are never removed on those terms.
"""

from collections.abc import Callable, Iterator
from math import prod
from typing import TypeVar

from undertow.analysis.nest import Nest, counters, extents
from undertow.analysis.polynomial import Interval, Polynomial
from undertow.caching import cached_property
from undertow.ir.builder import Builder
from undertow.ir.nodes import TRUE, ZERO, Const, Op, Value
from undertow.ir.operations import ACCESSES
from undertow.ir.types import I64, DType

# A function that says whether a polynomial in launch constants is at least 0.
ShapeFacts = Callable[[Polynomial], bool]

_T = TypeVar("_T")

_MOST_SUBSTITUTIONS = 200  # in one proof
_MOST_DEPTH = 40  # operations that are followed back from one value
_MOST_TERMS = 32  # in a product that is multiplied out
_LEAST, _GREATEST = -(2**63), 2**63 - 1
_MODERATE = 2**48
_MOST_WHILE_TRIPS = 2**56  # A `while` counts up from 0, and would take years to get this far.


class Ranges:
    def __init__(self, nest: Nest, shape_facts: ShapeFacts | None = None) -> None:
        self.nest = nest
        self.shape_facts = shape_facts
        self._exact: dict[Value, Polynomial] = {}
        self._congruent: dict[Value, Polynomial] = {}
        self._intervals: dict[Value, Interval] = {}
        self._dims: dict[tuple[Value, int], Value] = {}
        self._proved: dict[Polynomial, bool] = {}
        self._substitutions_left = 0
        self._depth = 0

    def __getitem__(self, value: Value) -> Polynomial:
        """Returns a polynomial that equals `value`. See Note [Wrap-around]."""
        if isinstance(value, Const):
            return Polynomial.of(int(value.value))
        return self._cached(self._exact, value, self._find_exact, Polynomial.of)

    def congruent(self, value: Value) -> Polynomial:
        """Returns a polynomial that equals `value` modulo 2**64."""

        def find(value: Value) -> Polynomial:
            return _arithmetic(value, self.congruent) or self[value]

        if isinstance(value, Const):
            return self[value]
        return self._cached(self._congruent, value, find, Polynomial.of)

    def polynomials(self, value: Value, at: Op) -> list[Polynomial]:
        """Returns polynomials that equal `value` whenever `at` runs.

        There are two if only the branches around `at` keep the value from wrapping.
        """
        exact, congruent = self[value], self.congruent(value)
        return [exact, congruent] if exact != congruent and self._fits(congruent, at) else [exact]

    def extent(self, array: Value, axis: int) -> Polynomial:
        return self[Builder().dim(array, axis)]

    def is_launch_constant(self, atom: Value) -> bool:
        op = atom.op
        if op and (op.code == "dim" or _is_lossless_cast(op)):
            atom = op.args[0]
        return atom in self.nest.root.params

    def estimate(self, count: Value) -> Polynomial | None:
        """Returns the likely value of a count in launch constants, for a cost model.

        It sees through the `min` and `max` that keep a slice within its array.
        """
        p = self[count]
        for _ in range(_MOST_DEPTH):
            atom = next((x for x in p.atoms() if x.op and x.op.code in ("min", "max")), None)
            if atom is None or atom.op is None:
                break
            wanted, limit = map(self.__getitem__, atom.op.args)
            excess = wanted - limit if atom.op.code == "min" else limit - wanted
            is_given = all(map(self.is_launch_constant, excess.atoms()))
            slope, rest = p.split(atom)
            p = slope * (limit if is_given and self.nonnegative(excess - 1) else wanted) + rest
        return p if all(map(self.is_launch_constant, p.atoms())) else None

    def nonnegative(self, p: Polynomial, at: Op | None = None) -> bool:
        """Returns whether `p >= 0` always, or, given `at`, whenever that operation runs."""
        if p not in self._proved:
            self._proved[p] = self._attempt(p)
        if self._proved[p] or at is None:
            return self._proved[p]
        atoms = {atom for atom in p.atoms() if not self.is_launch_constant(atom)}
        return any(self._attempt(p - f) for f in self.facts(at) if atoms & set(f.atoms()))

    def equal(self, p: Polynomial, q: Polynomial) -> bool:
        """Returns whether `p == q` always."""
        gap = p - q
        return self.nonnegative(gap) and self.nonnegative(-gap)

    def is_positive(self, value: Value, at: Op) -> bool:
        """Returns whether `value >= 1` whenever `at` runs, as the count of a loop around it is."""
        loops = self.nest.loops(at) if at in self.nest.path else []
        is_count = any(value in extents(loop) for loop in loops if loop.code != "while")
        return is_count or self.nonnegative(self[value] - 1)

    def is_never_negative_case(self, op: Op) -> bool:
        """Returns whether `op` is `select(k < 0, a, b)` with `k >= 0`, as in a slice's bound."""
        test = op.args[0].op if op.code == "select" and op.result.dtype is I64 else None
        if test is None or test.code != "lt" or test.args[1] is not ZERO:
            return False
        return self.nonnegative(self[test.args[0]])

    def _cached(
        self,
        cache: dict[Value, _T],
        value: Value,
        find: Callable[[Value], _T],
        trivial: Callable[[Value], _T],
    ) -> _T:
        """Returns `find(value)`, or the trivial answer where that is circular or too deep."""
        if value not in cache:
            cache[value] = trivial(value)
            if self._depth < _MOST_DEPTH:
                self._depth += 1
                cache[value] = find(value)
                self._depth -= 1
        return cache[value]

    def _find_exact(self, value: Value) -> Polynomial:
        op = value.op
        if op and op.code == "dim":
            return Polynomial.of(self._dims.setdefault((op.args[0], op.attr), value))
        if op and op.code == "index" and self.nonnegative(self[op.args[0]]):
            return self[op.args[0]]
        if op and self.is_never_negative_case(op):
            return self[op.args[2]]
        if op and op.code == "sub_saturated":
            expanded: Polynomial | None = self[op.args[0]] - self[op.args[1]]
        else:
            expanded = _arithmetic(value, self.__getitem__)
        if expanded and (self._is_unwrapped_address(value, expanded) or self._fits(expanded)):
            return expanded
        if expanded and self.shape_facts is None:
            flattened = _arithmetic(value, self.congruent)
            if flattened and self._is_within_its_nest(flattened):
                return flattened
        return Polynomial.of(value)

    def _is_within_its_nest(self, p: Polynomial) -> bool:
        """Returns whether `p` is at most a small multiple of the iterations of its loop nest.

        Such an index, as `i * m + j` is, cannot wrap in a nest that ends.
        """
        nest = self.nest
        owners = [nest.owner[atom] for atom in p.atoms() if atom in nest.owner]
        if not owners:
            return False
        outer, inner = (
            min(owners, key=nest.order.__getitem__),
            max(owners, key=nest.order.__getitem__),
        )
        regions = [*(region for region, _ in nest.path[inner][len(nest.path[outer]) :]), inner]
        if not set(owners) <= set(regions) or any(
            r.code not in ("for", "parallel") for r in regions
        ):
            return False
        counts = [count for loop in regions for count in extents(loop)]
        if len(counts) > 4 or any(nest.is_defined_in(count, outer) for count in counts):
            return False
        # The margins cover a stencil's borders. They multiply `_MODERATE` by less than 2**14.
        bound = prod((self[count] + 4 for count in counts), start=Polynomial.of(16))
        return self.nonnegative(bound - p) and self.nonnegative(bound + p)

    def _is_unwrapped_address(self, value: Value, p: Polynomial) -> bool:
        """Returns whether `value` serves only to address memory, where it must equal `p`.

        The index of an access is in bounds, and `p` is too small to wrap all the way round to that.
        """
        if value not in self._addresses:
            return False
        low, high = p.interval(self._interval)
        return _LEAST + _LEAST // 2 < low and high < 2**64

    @cached_property
    def _addresses(self) -> set[Value]:
        """The values that index an access, and are otherwise used only by `_arithmetic`."""
        indices, others = set[Value](), set(self.nest.root.yields)
        for op in self.nest.order:
            others.update(*(block.yields for block in op.blocks))
            if op.code in ACCESSES:
                indices.update(op.indices)
                others.update(op.args[: len(op.args) - len(op.indices)])
            elif op.code not in ("add", "sub", "neg", "mul"):
                others.update(op.args)
        return indices - others

    def _fits(self, p: Polynomial, at: Op | None = None) -> bool:
        low, high = p.interval(self._interval)
        return (low >= _LEAST or self.nonnegative(p - _LEAST, at)) and (
            high <= _GREATEST or self.nonnegative(-p + _GREATEST, at)
        )

    def _interval(self, atom: Value) -> Interval:
        return self._cached(self._intervals, atom, self._find_interval, lambda v: _limits(v.dtype))

    def _find_interval(self, atom: Value) -> Interval:
        op, is_size = atom.op, self._is_size(atom)
        low, high = _limits(op.args[0].dtype if op and _is_lossless_cast(op) else atom.dtype)
        low = 0 if is_size else low
        if is_size and (self.shape_facts is None or (op and op.code == "length")):
            return 0, _MODERATE
        if is_size and (op or self.nest.owner[atom]).code == "while":
            return 0, _MOST_WHILE_TRIPS
        if self.is_launch_constant(atom):
            if low < -_MODERATE and self.nonnegative(Polynomial.of(atom) + _MODERATE):
                low = -_MODERATE
            if high > _MODERATE and self.nonnegative(-Polynomial.of(atom) + _MODERATE):
                high = _MODERATE
            return low, high
        for cases, scale in self.bounds(atom, lower=True):
            low = max(low, min(p.interval(self._interval)[0] for p in cases) // scale)
        for cases, scale in self.bounds(atom, lower=False):
            high = min(high, max(p.interval(self._interval)[1] for p in cases) // scale)
        return low, max(low, high)  # The counter of a loop that never runs has crossed bounds.

    def _attempt(self, p: Polynomial) -> bool:
        outer, self._substitutions_left = self._substitutions_left, _MOST_SUBSTITUTIONS
        proved = self._prove(p)
        self._substitutions_left = outer
        return proved

    def _prove(self, p: Polynomial) -> bool:
        if self._is_plainly_nonnegative(p):
            return True
        self._substitutions_left -= 1
        free = [atom for atom in p.atoms() if not self.is_launch_constant(atom)]
        if not free:
            return p.constant is None and self.shape_facts is not None and self.shape_facts(p)
        atom = max(free, key=self._position)
        slope, rest = p.split(atom)
        if self._substitutions_left < 0 or atom in slope.atoms():
            return False
        lower = self._is_plainly_nonnegative(slope)
        if not lower and not self._is_plainly_nonnegative(-slope):
            lower = self._prove(slope)
            if not lower and not self._prove(-slope):
                return False
        return any(
            all(self._prove(slope * bound + rest * scale) for bound in cases)
            for cases, scale in self.bounds(atom, lower)
        )

    def _position(self, atom: Value) -> int:
        op = atom.op or self.nest.owner.get(atom)
        return self.nest.order.get(op, -1) if op else -1

    def _is_plainly_nonnegative(self, p: Polynomial) -> bool:
        return all(c > 0 for c in p.terms.values()) and all(map(self._is_size, p.atoms()))

    def _is_size(self, atom: Value) -> bool:
        """Returns whether `atom` is an extent, a count, a counter or an index."""
        if atom.op:
            is_count = atom.op.code == "while" and atom is atom.op.result
            return is_count or atom.op.code in ("dim", "index", "length")
        loop = self.nest.owner.get(atom)
        return loop is not None and atom in counters(loop)

    def bounds(self, atom: Value, lower: bool) -> Iterator[tuple[list[Polynomial], int]]:
        """Yields pairs (cases, scale), which say that one of the cases bounds `scale * atom`."""
        zero = Polynomial.of(0)
        if lower and self._is_size(atom):
            yield [zero], 1
            return
        op = atom.op
        if op is None:
            loop = self.nest.owner.get(atom)
            if loop and atom in counters(loop) and (count := self._trip_count(loop, atom)):
                yield [count - 1], 1
                if difference := self._unsaturated(count):
                    yield [difference - 1], 1
            return
        args = op.args
        if op.code in ("min", "max") and (op.code == "max") == lower:
            yield from (([self[a]], 1) for a in reversed(args))
        elif op.code in ("min", "max", "select"):
            yield [self[a] for a in args[-2:]], 1
        elif op.code == "index" and op.attr.failure:
            yield [self[args[1]] - 1], 1
        elif op.code in ("mod", "wrap") and self.is_positive(args[1], op):
            yield [zero if lower else self[args[1]] - 1], 1
        elif op.code == "and" and isinstance(args[1], Const) and args[1].value >= 0:
            yield [zero if lower else self[args[1]]], 1
        elif op.code in ("floordiv", "shr") and 0 < (by := self[args[1]].constant or 0):
            if op.code == "floordiv" or by < 63:
                divisor = by if op.code == "floordiv" else 1 << by
                yield [self[args[0]] - (divisor - 1 if lower else 0)], divisor
        elif op.code == "floordiv" and self.nonnegative(self[args[1]] - 1):
            if self.nonnegative(self[args[0]]):
                yield [zero if lower else self[args[0]]], 1
        elif _is_lossless_cast(op) or (op.code == "cast" and args[0].dtype.kind == "b"):
            yield [zero + _limits(args[0].dtype)[not lower]], 1

    def _unsaturated(self, count: Polynomial) -> Polynomial | None:
        """Returns `a - b` if `count` is `sub_saturated(a, b)`. No positive count exceeds that."""
        atom = next(count.atoms(), None)
        if atom and atom.op and atom.op.code == "sub_saturated" and count == Polynomial.of(atom):
            return self[atom.op.args[0]] - self[atom.op.args[1]]
        return None

    def _trip_count(self, loop: Op, counter: Value) -> Polynomial | None:
        """Returns an upper bound. A `for` that can break is a `while` that tests its counter."""
        if loop.code != "while":
            return self[extents(loop)[counters(loop).index(counter)]]
        for fact in self._implied(loop.body.yields[0], True):
            slope, rest = fact.split(counter)
            outside = not any(self.nest.is_defined_in(atom, loop) for atom in rest.atoms())
            if slope.constant == -1 and outside:
                entered = rest + 1 in self._implied(loop.args[0], True)
                if entered or (loop.args[0] is TRUE and self.nonnegative(rest + 1)):
                    return rest + 2
        return None

    def facts(self, at: Op) -> Iterator[Polynomial]:
        """Yields polynomials that the branches around `at` show to be at least 0."""
        for region, block in self.nest.path[at]:
            if region.code == "if":
                yield from self._implied(region.args[0], block is region.body)

    def _implied(self, condition: Value, holds: bool) -> Iterator[Polynomial]:
        """Yields polynomials that are at least 0 when `condition` equals `holds`."""
        pending = [(condition, holds)]
        while pending:
            condition, holds = pending.pop()
            op = condition.op
            if op is None:
                continue
            if op.code == "not":
                pending.append((op.args[0], not holds))
            elif op.code == ("and" if holds else "or"):
                pending += [(arg, holds) for arg in reversed(op.args)]
            elif op.code in ("lt", "le") and op.args[0].dtype is I64:
                gap = self[op.args[1]] - self[op.args[0]] - (op.code == "lt")
                yield gap if holds else -gap - 1
            elif op.code == "if":  # In a short circuit, one arm gives the opposite answer outright.
                yes, no = (block.yields[op.results.index(condition)] for block in op.blocks)
                for taken, arm, other in ((False, no, yes), (True, yes, no)):
                    if isinstance(other, Const) and other.value != holds:
                        pending += [(arm, holds), (op.args[0], taken)]


def _arithmetic(value: Value, operand: Callable[[Value], Polynomial]) -> Polynomial | None:
    """Returns the operation that makes `value`, as a polynomial and so without wrapping."""
    op = value.op
    if op is None or value.dtype is not I64:
        return None
    match op.code:
        case "add":
            return operand(op.args[0]) + operand(op.args[1])
        case "sub":
            return operand(op.args[0]) - operand(op.args[1])
        case "neg":
            return -operand(op.args[0])
        case "mul":
            first, second = map(operand, op.args)
            is_small = len(first.terms) * len(second.terms) <= _MOST_TERMS
            return first * second if is_small else None
    return None


def _limits(dtype: DType) -> Interval:
    count = 2 if dtype.kind == "b" else 1 << 8 * dtype.size
    return (-count // 2, count // 2 - 1) if dtype.kind == "i" else (0, count - 1)


def _is_lossless_cast(op: Op) -> bool:
    if op.code != "cast" or not (op.args[0].dtype.is_integer and op.result.dtype.is_integer):
        return False
    (low, high), (least, greatest) = _limits(op.args[0].dtype), _limits(op.result.dtype)
    return least <= low and high <= greatest
