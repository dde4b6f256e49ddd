"""Forward mode: each launch becomes its forward derivative, on tangents kept beside the values."""

from undertow.runtime.launch import Level, Slots
from undertow.runtime.program import Program
from undertow.runtime.storage import Span
from undertow.transforms.shadow import Shadow, covers


class Forward(Level):
    """Marks a storage with the `Shadow` that holds its tangent."""

    def launch(self, program: Program, slots: Slots) -> None:
        derivatives = self.derivatives(program, slots)
        if derivatives is None:
            self.send(program, slots)
            return
        forward, tangents = derivatives.forward, []
        for k in derivatives.shadows:
            span = slots[k]
            storage = span.storage
            shadow = storage.marks.get(self)
            if shadow is None:
                nbytes = storage.end - storage.start
                # A watcher may copy the storage, tangent and all, before the launch fills it.
                is_filled = k in program.fills and covers(span.geometry, nbytes)
                is_filled = is_filled and not storage.watchers
                shadow = Shadow.allocate(
                    storage.start, nbytes, storage.device, zeroed=not is_filled
                )
                self.follow(storage, shadow)
            tangents.append(shadow.span(span.view[0] - storage.start, span.geometry))
        self.send(forward, [*slots, *tangents])

    def seed(self, span: Span, tangent: Span) -> None:
        """Both must be dense, and alone in their storages."""
        self.follow(span.storage, Shadow(tangent.storage))

    def tangent(self, span: Span) -> Span | None:
        shadow: Shadow | None = span.storage.marks.get(self) if span.is_followed else None
        return shadow.span(span.offset, span.geometry) if shadow else None
