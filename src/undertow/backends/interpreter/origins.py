"""Where each NaN came from.

A NaN has spare bits, and under `debug=True` they hold the number of a record of its making. So its
origin goes wherever the NaN is copied: into arrays and snapshots, and on to later kernels and their
derivatives. A 16-bit float has no room for one.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from undertow.errors import Location

_RECORDS = 1 << 16  # the latest are kept
_MARK = 0b1101011  # the quiet bit, and a pattern that other NaNs are unlikely to have


class Origin(NamedTuple):
    order: int
    cause: str
    loc: Location | None


_records: dict[int, Origin] = {}
_orders = itertools.count()


def origin_of(value: Any) -> Origin | None:
    if value == value:
        return None
    # Conversions between f32 and f64 keep the top 23 bits of the fraction.
    mark, number = divmod(int(np.float32(value).view(np.uint32)) & 0x7FFFFF, _RECORDS)
    return _records.get(number) if mark == _MARK else None


def traced(nan: Any, operands: Sequence[Any], cause: str, loc: Location | None) -> Any:
    """A NaN like `nan`, with the oldest origin among `operands`, or else with this one."""
    origin = min(filter(None, map(origin_of, operands)), key=lambda o: o.order, default=None)
    if origin is None:
        origin = Origin(next(_orders), cause, loc)
        _records[origin.order % _RECORDS] = origin
    bits = 0x7F800000 + _MARK * _RECORDS + origin.order % _RECORDS
    return np.copysign(type(nan)(np.uint32(bits).view(np.float32)), nan)
