"""Checks of the arguments that several operators share."""

from collections.abc import Collection
from operator import index as to_index
from typing import Any

import numpy as np

import undertow as ut


def require_integer(value: Any, name: str) -> int:
    try:
        return to_index(value)
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {value!r}") from None


def require_axis(x: ut.Array, axis: Any, name: str) -> int:
    """Returns `axis` counted from the first axis."""
    if not -x.ndim <= (axis := require_integer(axis, name)) < x.ndim:
        raise np.exceptions.AxisError(f"`{name}` is {axis}, but the array has shape {x.shape}")
    return int(axis % x.ndim)


def require_choice(value: Any, choices: Collection[str], name: str) -> str:
    """Returns `value` in lower case, if it is one of `choices` in any letter case."""
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}")
    return value.lower()
