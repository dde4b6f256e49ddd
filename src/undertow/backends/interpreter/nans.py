"""Finds where a NaN in a derivative came from, under `debug=True`.

A NaN has spare bits, and here they hold the number of a record of its origin. The origin therefore
goes wherever the NaN is copied: into arrays and snapshots, and on to later kernels and their
derivatives. A 16-bit float has too few bits for this.

A NaN is reported only if the kernel leaves it in a shadow array. One that is masked, multiplied by
a strong zero or overwritten does no harm.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from undertow.backends.interpreter.evaluate import Memory
from undertow.backends.interpreter.races import Index, describe_element
from undertow.errors import DifferentiationError, Location
from undertow.ir.nodes import Function, Op, Value

_MOST_RECORDS = 1 << 16  # Beyond this number, a new record replaces the oldest.
_TAG = 0b1101011  # This is the quiet bit, and then a pattern that other NaNs are unlikely to have.


class _Origin(NamedTuple):
    order: int
    cause: str
    loc: Location | None


_records: dict[int, _Origin] = {}
_orders = itertools.count()


def _origin_of(value: Any) -> _Origin | None:
    if value == value:
        return None
    # Conversions between f32 and f64 keep the top 23 bits of the fraction.
    tag, number = divmod(int(np.float32(value).view(np.uint32)) & 0x7FFFFF, _MOST_RECORDS)
    return _records.get(number) if tag == _TAG else None


def with_origin(nan: Any, operands: Sequence[Any], cause: str, loc: Location | None) -> Any:
    """Returns `nan` with the oldest origin among `operands`, or else with a new origin."""
    origin = min(filter(None, map(_origin_of, operands)), key=lambda o: o.order, default=None)
    if origin is None:
        origin = _Origin(next(_orders), cause, loc)
        _records[origin.order % _MOST_RECORDS] = origin
    bits = 0x7F800000 + _TAG * _MOST_RECORDS + origin.order % _MOST_RECORDS
    return np.copysign(type(nan)(np.uint32(bits).view(np.float32)), nan)


class NanTracker:
    """Reads and writes memory, and remembers which elements were last given a NaN."""

    def __init__(self) -> None:
        self._stored: dict[Memory, dict[Index, _Origin]] = defaultdict(dict)

    def load(self, op: Op, array: Memory, index: Index) -> Any:
        value = array.data[index]
        if value == value:
            return value
        cause = f"{_describe(op.args[0], index) or 'an input'} is NaN when read"
        return with_origin(value, [value], cause, op.loc)

    def store(self, op: Op, array: Memory, index: Index, value: Any) -> None:
        array.data[index] = value
        if value != value:
            self._stored[array][index] = _origin_of(value) or _Origin(0, "a NaN is stored", op.loc)
        elif array in self._stored:
            self._stored[array].pop(index, None)

    def report(self, function: Function, args: Sequence[Any]) -> None:
        """Raises `DifferentiationError` for the oldest NaN that is left in a shadow array."""
        names = {param.name for param in function.params}
        found = [
            (origin, _describe(param, index))
            for param, array in zip(function.params, args, strict=True)
            if param.is_array and param.name.endswith(("_tan", "_adj")) and param.name[:-4] in names
            for index, origin in self._stored[array].items()
        ]
        if found:
            origin, element = min(found, key=lambda pair: pair[0].order)
            subject = f"{element} in `{function.name}`" if element else "of an array operation"
            message = f"the derivative {subject} is NaN, as {origin.cause}"
            raise DifferentiationError(message, origin.loc)


def _describe(array: Value, index: Index) -> str | None:
    """Names an element, unless its array is one of undertow's own. See `passes.relocate`."""
    return None if array.name.startswith("_") else describe_element(array, index)
