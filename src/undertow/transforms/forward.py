"""Forward mode: each launch becomes its forward derivative, with tangents beside the values."""

from collections.abc import Callable, Sequence
from typing import Any

from undertow.runtime.launch.dispatch import Slots, Transform
from undertow.runtime.launch.program import Program
from undertow.runtime.launch.promises import PromiseCheck
from undertow.runtime.memory.storage import Span
from undertow.runtime.options import settings
from undertow.transforms.shadow import ShadowKey

# It maps the tangents of a call's arguments to its value, and the tangents of that. None is zero.
Rule = Callable[[Sequence[Span | None]], tuple[Any, list[Span | None]]]


class Forward(Transform):
    """One run of a function in forward mode. An active storage's shadow holds its tangent."""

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
                # A watcher may copy the storage, tangent and all, before the launch fills it.
                is_filled = k in program.fills and not storage.watchers
                shadow = ShadowKey(storage).shadow_for(span.layout, is_filled)
                self.activate(storage, shadow)
            tangents.append(shadow.at(span.address - storage.start, span.layout))
        self.send(forward, [*slots, *tangents])

    def apply_rule(self, rule: Rule, tangents: Sequence[Span | None]) -> tuple[Any, list[Any]]:
        """Runs a custom rule, which takes one direction at a time."""
        return rule(tangents)

    def seed(self, span: Span, tangent: Span) -> None:
        """Gives `span` a tangent. Both must be dense, and alone in their storages."""
        self.activate(span.storage, Span(tangent.storage, tangent.address, tangent.layout))

    def tangent(self, span: Span) -> Span | None:
        """Returns the tangent of `span`, or None if it is not active."""
        shadow: Span | None = span.storage.shadows.get(self) if span.is_active else None
        return shadow.at(span.offset, span.layout) if shadow else None
