"""What a framework needs to know of an operator of `ut.ops`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from undertow.interop.forms import Form

# From an operator's arguments by name, with a `Form` for each array, to the forms of its results.
Forms = Callable[..., list[Form]]


class Operator(NamedTuple):
    """`body` returns an array or a tuple of them, and writes no argument other than `out`."""

    body: Callable[..., Any]
    signature: inspect.Signature
    arrays: frozenset[str]  # the parameters that are always arrays
    forms: Forms
    linear: bool  # so no derivative depends on the values of its float arrays
    writes_out: bool  # its first result belongs in `out`

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that were given, by name."""
        given = dict(zip(self.signature.parameters, args, strict=False))
        if len(given) < len(args) or not given.keys().isdisjoint(kwargs):
            self.body(*args, **kwargs)  # raises Python's own TypeError
        return given | kwargs


OPERATORS: dict[str, Operator] = {}
