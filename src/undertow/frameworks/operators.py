"""What a framework needs to know of an operator of `ut.ops`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Form(NamedTuple):
    """A shape and a dtype. An extent may be symbolic, or None if it depends on an array's values."""

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]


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


OPERATORS: dict[str, Operator] = {}
