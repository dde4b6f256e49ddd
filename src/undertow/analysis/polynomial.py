"""Integer polynomials, whose variables ("atoms") are IR values."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from math import prod

from undertow.ir.nodes import ZERO, Value, const
from undertow.ir.rewrite import Rewriter

Monomial = tuple[Value, ...]  # The atoms are sorted by id. The constant term has none.
Interval = tuple[int, int]  # the least and the greatest value


class Polynomial:
    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms if all(terms.values()) else {m: c for m, c in terms.items() if c}

    @staticmethod
    def of(x: "Polynomial | Value | int") -> "Polynomial":
        if isinstance(x, Polynomial):
            return x
        return Polynomial({(): x} if isinstance(x, int) else {(x,): 1})

    def __add__(self, other: "Polynomial | int") -> "Polynomial":
        terms = dict(self.terms)
        for monomial, c in (((), other),) if isinstance(other, int) else other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + c
        return Polynomial(terms)

    def __neg__(self) -> "Polynomial":
        return Polynomial({m: -c for m, c in self.terms.items()})

    def __sub__(self, other: "Polynomial | int") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial | int") -> "Polynomial":
        if isinstance(other, int):
            return self if other == 1 else Polynomial({m: c * other for m, c in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for n, d in other.terms.items():
            for m, c in self.terms.items():
                monomial = tuple(sorted(m + n, key=id)) if m and n else m or n
                terms[monomial] = terms.get(monomial, 0) + c * d
        return Polynomial(terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        return " + ".join(f"{c}*{m}" for m, c in self.terms.items()) or "0"

    @property
    def offset(self) -> int:
        """The constant term."""
        return self.terms.get((), 0)

    @property
    def constant(self) -> int | None:
        """The polynomial's value, or None if it has atoms."""
        return self.offset if len(self.terms) == (() in self.terms) else None

    def atoms(self) -> Iterator[Value]:
        return (atom for monomial in self.terms for atom in monomial)

    def split(self, atom: Value) -> tuple["Polynomial", "Polynomial"]:
        """Returns (slope, rest) with self = slope * atom + rest. Higher powers go to `slope`."""
        slope, rest = {}, {}
        for monomial, c in self.terms.items():
            if atom in monomial:
                k = monomial.index(atom)
                slope[monomial[:k] + monomial[k + 1 :]] = c
            else:
                rest[monomial] = c
        return Polynomial(slope), Polynomial(rest)

    def only(self, keep: Callable[[Monomial], bool]) -> "Polynomial":
        """Returns the sum of the terms whose monomials pass `keep`."""
        return Polynomial({m: c for m, c in self.terms.items() if keep(m)})

    def interval(self, of_atom: Callable[[Value], Interval]) -> Interval:
        """Returns bounds on the polynomial, given bounds on each atom."""
        least = greatest = 0
        for monomial, c in self.terms.items():
            low = high = c
            for atom in monomial:
                first, last = of_atom(atom)
                corners = low * first, low * last, high * first, high * last
                low, high = min(corners), max(corners)
            least, greatest = least + low, greatest + high
        return least, greatest

    def build(self, rewriter: Rewriter) -> Value:
        """Emits the polynomial, whose atoms are values of the function that is being rewritten."""
        b = rewriter.b

        def value(atom: Value) -> Value:  # `Ranges` may choose an equal one that is out of scope.
            op = atom.op
            return rewriter.copy(op)[0] if op and op.code in ("dim", "cast") else rewriter[atom]

        products = [(c, map(value, monomial)) for monomial, c in self.terms.items() if monomial]
        terms = [reduce(partial(b, "mul"), atoms, const(c)) for c, atoms in products]
        return b("add", reduce(partial(b, "add"), terms, ZERO), self.offset)

    def evaluate(self, value: Callable[[Value], int]) -> int:
        return sum(c * prod(map(value, monomial)) for monomial, c in self.terms.items())
