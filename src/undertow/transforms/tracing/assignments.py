"""Refuses kernels that assign attributes of an object which outlives the recording.

Such an assignment is made in Python, after the launch, so no replay would make it again.
"""

import gc
import weakref
from typing import Any

from undertow.errors import Location, located, users_line
from undertow.runtime.memory.storage import ValueNeeded


class Assignments:
    def __init__(self) -> None:
        # Each attribute has its owner, its first value, and the line that first assigned it.
        self._first: dict[tuple[int, str], tuple[weakref.ref[Any], Any, Location]] = {}

    def add(self, owner: Any, name: str) -> None:
        """Call it before the assignment."""
        known = self._first.get(key := (id(owner), name))
        if known and known[0]() is owner:
            return
        try:
            self._first[key] = weakref.ref(owner), getattr(owner, name), users_line()
        except TypeError:  # It has `__slots__`, so there is no telling how long it lives.
            raise _refusal(owner, name, users_line()) from None

    def verify(self) -> None:
        """Raises if an owner is still alive with another value, and puts the first ones back."""
        if self._lasting():
            gc.collect()
        if lasting := self._lasting():
            for owner, name, value, _ in lasting:
                setattr(owner, name, value)
            owner, name, _, at = lasting[0]
            raise _refusal(owner, name, at)

    def _lasting(self) -> list[tuple[Any, str, Any, Location]]:
        return [
            (owner, name, value, at)
            for (_, name), (reference, value, at) in self._first.items()
            if (owner := reference()) is not None and getattr(owner, name) is not value
        ]


def _refusal(owner: Any, name: str, at: Location) -> ValueNeeded:
    return ValueNeeded(
        located(
            f"a kernel assigns the attribute `{name}` of a {type(owner).__name__}, which later "
            "calls would not do",
            at,
            "keep the value in an array and write into that, or pass the object as a struct or "
            "dataclass and return it",
        )
    )
