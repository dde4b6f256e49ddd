"""Finds the user's line, for an error that is raised on the host."""

import sys
from types import FrameType

from undertow.errors import Location

_INTERNAL = ("undertow.runtime", "undertow.transforms", "undertow.frontend", "numpy", "contextlib")


def caller() -> Location | None:
    """Returns the innermost running line that is not part of undertow's machinery or NumPy."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(_INTERNAL):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else None
