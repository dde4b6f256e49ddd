"""Proves inequalities between i64 values, by replacing atoms with their bounds.

To show `n - 1 - (k + j) >= 0` inside `for j in range(n - k)`, the innermost atom `j` gives way to
its upper bound `n - k - 1`, which leaves `0 >= 0`. What is left in the end has only launch
constants in it (integer parameters and the shapes of array parameters), and a backend may decide
that by looking at the arguments: see `ShapeFacts`.
"""

from collections.abc import Callable, Iterator

from undertow.analysis.nest import Nest, counters, extents
from undertow.analysis.polynomial import Polynomial
from undertow.ir.builder import Builder
from undertow.ir.nodes import TRUE, Const, Op, Value
from undertow.ir.types import I64

# Whether a polynomial in launch constants is at least 0.
ShapeFacts = Callable[[Polynomial], bool]

_PATIENCE = 200  # substitutions tried for one proof


class Ranges:
    def __init__(self, nest: Nest, shape_facts: ShapeFacts | None = None) -> None:
        self.nest = nest
        self.shape_facts = shape_facts
        self._forms: dict[Value, Polynomial] = {}
        self._dims: dict[tuple[Value, int], Value] = {}
        self._proved: dict[Polynomial, bool] = {}
        self._patience = 0

    def __getitem__(self, value: Value) -> Polynomial:
        if value not in self._forms:
            self._forms[value] = self._form(value)
        return self._forms[value]

    def _form(self, value: Value) -> Polynomial:
        if isinstance(value, Const):
            return Polynomial.of(int(value.value))
        op = value.op
        if op is None or value.dtype is not I64:
            return Polynomial.of(value)
        match op.code:
            case "add":
                return self[op.args[0]] + self[op.args[1]]
            case "sub":
                return self[op.args[0]] - self[op.args[1]]
            case "neg":
                return -self[op.args[0]]
            case "mul" if len(self[op.args[0]].terms) * len(self[op.args[1]].terms) <= 32:
                return self[op.args[0]] * self[op.args[1]]
            case "dim":
                return Polynomial.of(self._dims.setdefault((op.args[0], op.attr), value))
            case "index" if self.nonnegative(self[op.args[0]]):
                return self[op.args[0]]
        return Polynomial.of(value)

    def extent(self, array: Value, axis: int) -> Polynomial:
        return self[Builder().dim(array, axis)]

    def is_launch_constant(self, atom: Value) -> bool:
        op = atom.op
        if op and (op.code == "dim" or (op.code == "cast" and op.args[0].dtype.is_integer)):
            atom = op.args[0]
        return atom in self.nest.root.params

    def nonnegative(self, p: Polynomial, at: Op | None = None) -> bool:
        """Whether `p >= 0` always, or given `at`, whenever that operation runs."""
        if p not in self._proved:
            self._proved[p] = self._attempt(p)
        if self._proved[p] or at is None:
            return self._proved[p]
        atoms = {atom for atom in p.atoms() if not self.is_launch_constant(atom)}
        return any(self._attempt(p - f) for f in self._facts(at) if atoms & set(f.atoms()))

    def equal(self, p: Polynomial, q: Polynomial) -> bool:
        """Whether `p == q` always."""
        gap = p - q
        return self.nonnegative(gap) and self.nonnegative(-gap)

    def _attempt(self, p: Polynomial) -> bool:
        outer, self._patience = self._patience, _PATIENCE
        proved = self._prove(p)
        self._patience = outer
        return proved

    def _prove(self, p: Polynomial) -> bool:
        if self._is_plainly_nonnegative(p):
            return True
        self._patience -= 1
        free = [atom for atom in p.atoms() if not self.is_launch_constant(atom)]
        if not free:
            return p.constant is None and self.shape_facts is not None and self.shape_facts(p)
        atom = max(free, key=self._position)
        slope, rest = p.split(atom)
        if self._patience < 0 or atom in slope.atoms():
            return False
        lower = self._is_plainly_nonnegative(slope)
        if not lower and not self._is_plainly_nonnegative(-slope):
            lower = self._prove(slope)
            if not lower and not self._prove(-slope):
                return False
        return any(
            all(self._prove(slope * bound + rest * scale) for bound in cases)
            for cases, scale in self._bounds(atom, lower)
        )

    def _position(self, atom: Value) -> int:
        op = atom.op or self.nest.owner.get(atom)
        return self.nest.order.get(op, -1) if op else -1

    def _is_plainly_nonnegative(self, p: Polynomial) -> bool:
        return all(c > 0 for c in p.terms.values()) and all(map(self._is_size, p.atoms()))

    def _is_size(self, atom: Value) -> bool:
        if atom.op:
            is_count = atom.op.code == "while" and atom is atom.op.result
            return is_count or atom.op.code in ("dim", "index", "length")
        loop = self.nest.owner.get(atom)
        return loop is not None and atom in counters(loop)

    def _bounds(self, atom: Value, lower: bool) -> Iterator[tuple[list[Polynomial], int]]:
        """Each (cases, scale) says that `scale * atom` is bounded by one of the cases."""
        zero = Polynomial.of(0)
        if lower and self._is_size(atom):
            yield [zero], 1
            return
        op = atom.op
        if op is None:
            loop = self.nest.owner.get(atom)
            if loop and atom in counters(loop) and (n := self._trip_count(loop, atom)):
                yield [n - 1], 1
            return
        args = op.args
        if op.code in ("min", "max") and (op.code == "max") == lower:
            yield from (([self[a]], 1) for a in reversed(args))
        elif op.code in ("min", "max", "select"):
            yield [self[a] for a in args[-2:]], 1
        elif op.code == "index" and op.attr.failure:
            yield [self[args[1]] - 1], 1
        elif op.code == "mod" and self._prove(self[args[1]] - 1):
            yield [zero if lower else self[args[1]] - 1], 1
        elif op.code == "and" and isinstance(args[1], Const) and args[1].value >= 0:
            yield [zero if lower else self[args[1]]], 1
        elif op.code in ("floordiv", "shr") and 0 < (by := self[args[1]].constant or 0):
            if op.code == "floordiv" or by < 63:
                divisor = by if op.code == "floordiv" else 1 << by
                yield [self[args[0]] - (divisor - 1 if lower else 0)], divisor
        elif (
            op.code == "floordiv" and self._prove(self[args[1]] - 1) and self._prove(self[args[0]])
        ):
            yield [zero if lower else self[args[0]]], 1
        elif op.code == "cast" and args[0].dtype.kind in "bu" and args[0].dtype.size < 8:
            yield [zero if lower else zero + ((1 << 8 * args[0].dtype.size) - 1)], 1

    def _trip_count(self, loop: Op, counter: Value) -> Polynomial | None:
        """An upper bound on it. A `for` that can break is a `while` that tests its counter."""
        if loop.code != "while":
            return self[extents(loop)[counters(loop).index(counter)]]
        for fact in self._implied(loop.body.yields[0], True):
            slope, rest = fact.split(counter)
            outside = not any(self.nest.is_defined_in(atom, loop) for atom in rest.atoms())
            if slope.constant == -1 and outside:
                entered = rest + 1 in self._implied(loop.args[0], True)
                if entered or (loop.args[0] is TRUE and self._prove(rest + 1)):
                    return rest + 2
        return None

    def _facts(self, at: Op) -> Iterator[Polynomial]:
        for region, block in self.nest.path[at]:
            if region.code == "if":
                yield from self._implied(region.args[0], block is region.body)

    def _implied(self, condition: Value, holds: bool) -> Iterator[Polynomial]:
        """Polynomials that are at least 0 when `condition` equals `holds`."""
        op = condition.op
        if op is None:
            return
        if op.code == "not":
            yield from self._implied(op.args[0], not holds)
        elif op.code == ("and" if holds else "or"):
            for arg in op.args:
                yield from self._implied(arg, holds)
        elif op.code in ("lt", "le") and op.args[0].dtype is I64:
            gap = self[op.args[1]] - self[op.args[0]] - (op.code == "lt")
            yield gap if holds else -gap - 1
        elif op.code == "if":  # a short circuit: one arm gives the opposite answer outright
            yes, no = (block.yields[op.results.index(condition)] for block in op.blocks)
            for taken, arm, other in ((True, yes, no), (False, no, yes)):
                if isinstance(other, Const) and other.value != holds:
                    yield from self._implied(op.args[0], taken)
                    yield from self._implied(arm, holds)
