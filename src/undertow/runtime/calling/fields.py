"""Hands a kernel's assignments to the fields of struct arguments on to its caller."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from undertow.frontend.functions.signature import Path
from undertow.frontend.values.captures import Captures
from undertow.runtime.launch.dispatch import outermost


def owners(
    args: tuple[Any, ...], paths: Sequence[Path], counts: Mapping[int, int], captures: Captures
) -> list[tuple[Any, str]]:
    """Returns the struct and the name of the field at each path.

    `counts` says how often each struct is passed, by its `id`.
    """
    found = []
    for *steps, field in paths:
        owner: Any = args
        for step in steps:
            owner = (
                owner[cast(Any, step)]
                if isinstance(owner, tuple | list | dict)
                else getattr(owner, str(step))
            )
        if counts[id(owner)] > 1:
            raise ValueError(
                f"the same {type(owner).__name__} is passed twice, and its field `{field}` is "
                "assigned; make the kernel take it once"
            )
        if captures.has_read(owner, str(field)):
            raise ValueError(
                f"the same {type(owner).__name__} is both passed and captured, and its field "
                f"`{field}` is assigned; make the kernel read it through the argument"
            )
        found.append((owner, str(field)))
    return found


def assign(fields: Sequence[tuple[Any, str]], values: Sequence[Any]) -> None:
    for (owner, name), value in zip(fields, values, strict=True):
        if transform := outermost():
            transform.assigns(owner, name)
        # A Python number stays one, or it would widen the arithmetic of the next call.
        is_weak = type(getattr(owner, name, None)) in (bool, int, float, complex)
        wide = isinstance(value, np.float64 | np.int64 | np.complex128 | np.bool_)
        setattr(owner, name, value.item() if is_weak and wide else value)
