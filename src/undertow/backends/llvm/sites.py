"""Sites are the places where compiled code reports an error or a print to Python."""

import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from undertow.errors import Location
from undertow.ir.attributes import Failure
from undertow.ir.nodes import Op, Value
from undertow.ir.types import DTYPES
from undertow.passes.inline import called_from

_DTYPES = {dtype.name: dtype for dtype in DTYPES}


def reported(op: Op) -> Sequence[Value]:
    """Returns the values that a failure or a print sends to Python."""
    return op.args[1:] if op.code == "check" else op.args


class Sites:
    """A module's sites. Each row of `table` is [error, template, location, dtypes], as JSON data.

    The error is "" for a print, and None for a call.
    """

    def __init__(self, table: list[Any] | None = None) -> None:
        self.table = table or []

    def add(self, op: Op) -> int:
        """Returns a new site for an `index`, `check` or `print`."""
        failure = op.attr.failure if op.code == "index" else op.attr
        error, template = (
            ("", op.attr) if op.code == "print" else (_path(failure.error), failure.template)
        )
        self.table.append([error, template, op.loc, [v.dtype.name for v in reported(op)]])
        return len(self.table) - 1

    def add_call(self, op: Op) -> int:
        """Returns a new site for a call, which reports nothing of its own."""
        self.table.append([None, None, op.loc, []])
        return len(self.table) - 1

    def is_call(self, site: int) -> bool:
        return self.table[site][0] is None

    def location(self, site: int, caller: Location | None = None) -> Location | None:
        return called_from(_location(self.table[site][2]), caller)

    def error(self, site: int, words: Sequence[int], caller: Location | None = None) -> Exception:
        error, template, _, dtypes = self.table[site]
        failure = Failure(pkgutil.resolve_name(error), template)
        return failure.at(self.location(site, caller), decode(words, dtypes))

    def print(self, site: int, words: Sequence[int]) -> None:
        _, template, _, dtypes = self.table[site]
        # A single write keeps the lines of different threads apart.
        sys.stdout.write(template.format(*decode(words, dtypes)) + "\n")


def decode(words: Sequence[int], dtypes: Sequence[str]) -> list[Any]:
    pairs = zip(words, (_DTYPES[name].numpy for name in dtypes), strict=True)
    return [np.int64(word).astype(f"u{dtype.itemsize}").view(dtype) for word, dtype in pairs]


def _path(error: type[Exception]) -> str:
    return f"{error.__module__}:{error.__qualname__}"


def _location(data: Any) -> Location | None:
    return Location(data[0], data[1], _location(data[2])) if data else None
