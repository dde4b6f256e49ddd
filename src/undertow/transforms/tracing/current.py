"""Finds the running recorder, without importing what only `ut.jit` needs."""

from typing import TYPE_CHECKING, cast

from undertow.runtime.launch.dispatch import outermost

if TYPE_CHECKING:
    from undertow.transforms.tracing.recorder import Recorder


def current_recorder() -> "Recorder | None":
    """Returns the recorder that this thread's launches end at, if there is one."""
    transform = outermost()
    return cast("Recorder", transform) if transform and transform.is_recorder else None
