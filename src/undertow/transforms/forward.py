"""Forward mode: each launch becomes its forward derivative, with tangents beside the values."""

from collections.abc import Callable, Sequence
from typing import Any

from undertow.runtime.launch.dispatch import Slots, Transform
from undertow.runtime.launch.program import Program
from undertow.runtime.launch.promises import PromiseCheck
from undertow.runtime.memory.storage import Span
from undertow.runtime.options import settings
from undertow.transforms.shadow import Shadow, covers

# It maps the tangents of a call's arguments to its value, and the tangents of that. None is zero.
Rule = Callable[[Sequence[Span | None]], tuple[Any, list[Span | None]]]


class Forward(Transform):
    """One run of a function in forward mode. An active storage's `Shadow` holds its tangent."""

    directions = 1  # Each element has this many tangents.

    def __init__(self) -> None:
        super().__init__()
        self.promises = PromiseCheck() if settings.options.debug else None

    def _stop(self) -> None:
        super()._stop()
        if self.promises:
            self.promises.close()

    def launch(self, program: Program, slots: Slots) -> None:
        derivatives = self.derivatives(program, slots)
        if derivatives is None:
            self.send(program, slots)
            return
        forward, tangents = derivatives.forward, []
        for k in derivatives.shadows:
            span = slots[k]
            storage = span.storage
            shadow = storage.shadows.get(self)
            if shadow is None:
                nbytes = storage.end - storage.start
                # A watcher may copy the storage, tangent and all, before the launch fills it.
                is_filled = k in program.fills and covers(span.layout, nbytes)
                is_filled = is_filled and not storage.watchers
                shadow = Shadow.allocate(
                    storage.start, nbytes, storage.device, zeroed=not is_filled
                )
                self.activate(storage, shadow)
            tangents.append(shadow.span(span.view[0] - storage.start, span.layout))
        self.send(forward, [*slots, *tangents])

    def apply_rule(self, rule: Rule, tangents: Sequence[Span | None]) -> tuple[Any, list[Any]]:
        """Runs a custom rule, which takes one direction at a time."""
        return rule(tangents)

    def seed(self, span: Span, tangent: Span) -> None:
        """Gives `span` a tangent. Both must be dense, and alone in their storages."""
        self.activate(span.storage, Shadow(tangent.storage))

    def tangent(self, span: Span) -> Span | None:
        """Returns the tangent of `span`, or None if it is not active."""
        shadow: Shadow | None = span.storage.shadows.get(self) if span.is_active else None
        return shadow.span(span.offset, span.layout) if shadow else None
