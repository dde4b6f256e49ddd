"""What a framework needs to know about an operator of `ut.ops`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from undertow.interop.specs import ArraySpec

# Takes an operator's arguments by name, with a spec for each array, and returns its results' specs.
ShapeRule = Callable[..., list[ArraySpec]]


class Operator(NamedTuple):
    """An operator. `body` returns an array or a tuple of them, and writes no argument but `out`."""

    body: Callable[..., Any]
    signature: inspect.Signature
    array_parameters: frozenset[str]
    shape_rule: ShapeRule
    linear: bool  # If so, its derivatives do not depend on the values of its float arrays.
    writes_out: bool  # If so, its first result is stored in the argument `out`.

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments that were given, by name."""
        given = dict(zip(self.signature.parameters, args, strict=False))
        if len(given) < len(args) or not given.keys().isdisjoint(kwargs):
            self.body(*args, **kwargs)  # This raises Python's own TypeError.
        return given | kwargs


OPERATORS: dict[str, Operator] = {}
