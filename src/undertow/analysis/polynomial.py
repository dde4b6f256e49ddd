"""Integer polynomials, whose variables ("atoms") are IR values."""

from collections.abc import Callable, Iterator
from math import prod

from undertow.ir.nodes import Value

Monomial = tuple[Value, ...]  # sorted by id; empty for the constant term


class Polynomial:
    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = {m: c for m, c in terms.items() if c}

    @staticmethod
    def of(x: "Polynomial | Value | int") -> "Polynomial":
        if isinstance(x, Polynomial):
            return x
        return Polynomial({(): x} if isinstance(x, int) else {(x,): 1})

    def __add__(self, other: "Polynomial | int") -> "Polynomial":
        terms = dict(self.terms)
        for monomial, c in Polynomial.of(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + c
        return Polynomial(terms)

    def __neg__(self) -> "Polynomial":
        return Polynomial({m: -c for m, c in self.terms.items()})

    def __sub__(self, other: "Polynomial | int") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial | int") -> "Polynomial":
        terms: dict[Monomial, int] = {}
        for n, d in Polynomial.of(other).terms.items():
            for m, c in self.terms.items():
                monomial = tuple(sorted(m + n, key=id))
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
        return self.terms.get((), 0)

    @property
    def constant(self) -> int | None:
        """Its value, if it has no atoms."""
        return self.offset if len(self.terms) == (() in self.terms) else None

    def atoms(self) -> Iterator[Value]:
        return (atom for monomial in self.terms for atom in monomial)

    def split(self, atom: Value) -> tuple["Polynomial", "Polynomial"]:
        """(slope, rest) with self = slope * atom + rest; `slope` keeps any higher powers."""
        slope, rest = {}, {}
        for monomial, c in self.terms.items():
            if atom in monomial:
                k = monomial.index(atom)
                slope[monomial[:k] + monomial[k + 1 :]] = c
            else:
                rest[monomial] = c
        return Polynomial(slope), Polynomial(rest)

    def only(self, keep: Callable[[Monomial], bool]) -> "Polynomial":
        return Polynomial({m: c for m, c in self.terms.items() if keep(m)})

    def evaluate(self, value: Callable[[Value], int]) -> int:
        return sum(c * prod(map(value, monomial)) for monomial, c in self.terms.items())
