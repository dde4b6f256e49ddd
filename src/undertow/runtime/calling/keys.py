"""Finds the slots of a call quickly, with a key that tells calls apart.

Calls with equal keys bind in the same way, so only the first needs a `Binding`.
"""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from undertow.frontend.definitions.annotations import is_struct, struct_fields
from undertow.frontend.definitions.builtin import Builtin
from undertow.frontend.definitions.func import Func, Transformed
from undertow.runtime.array.host_array import Array
from undertow.runtime.memory import foreign
from undertow.runtime.memory.storage import Span


def flatten(args: Iterable[Any], key: list[Any], slots: list[Any], spans: list[Span]) -> bool:
    """Adds the arguments to the three lists. Returns False if one of them needs a `Binding`."""
    for x in args:
        kind: Any = type(x)
        if kind is Array:
            x = x._span
        elif kind is np.ndarray and x.ndim and (span := foreign.direct_span(x)):
            x = span
        else:
            key.append(kind)
            if kind in (float, bool, complex) or (kind is int and x.bit_length() < 64):
                slots.append(x)
            elif isinstance(x, np.number):
                slots.append(x.item())
            elif is_struct(kind):
                if not flatten([getattr(x, f) for f in struct_fields(kind)], key, slots, spans):
                    return False
            elif isinstance(x, tuple):
                key.append(len(x))
                if not flatten(x, key, slots, spans):
                    return False
            elif x is None or isinstance(x, _CONSTANTS):
                key.append(x)
            else:
                return False
            continue
        key.append(x.layout)
        slots.append(x)
        spans.append(x)
    return True


_CONSTANTS = (Func, Builtin, Transformed, str)


def flatten_constant(x: Any, key: list[Any]) -> bool:
    """Adds a `Const` argument to the key. Returns False if it needs a `Binding`."""
    key += type(x), struct.pack("d", x) if type(x) is float else x  # The bits tell 0.0 from -0.0.
    return x is None or type(x) in (int, float, bool) or isinstance(x, _CONSTANTS)


def are_apart(spans: list[Span]) -> bool:
    """Whether no two of them have a byte in common."""
    if len(spans) < 2 or len({span.storage for span in spans}) == len(spans):
        return True
    reach = 0
    bounds = [(s.address + s.layout.low, s.address + s.layout.high) for s in spans]
    for low, high in sorted(bounds):
        if low < reach:
            return not any(a.overlaps(b) for k, a in enumerate(spans) for b in spans[:k])
        reach = high
    return True


def merge_aliases(key: list[Any], slots: list[Any]) -> bool:
    """Leaves one slot for a `ut.Array` that is passed twice. Returns False if others overlap."""
    firsts = [slots.index(x) if type(x) is Span else k for k, x in enumerate(slots)]
    key.append(tuple(firsts))
    slots[:] = [x for k, x in enumerate(slots) if firsts[k] == k]
    return are_apart([x for x in slots if type(x) is Span])
