"""A run of a function, as a list of steps that can be repeated on other memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from undertow.caching import cached_property
from undertow.frontend.definitions.builtin import scalar_type
from undertow.ir.types import U8
from undertow.runtime.array.kernels import elementwise
from undertow.runtime.launch.program import Program, Slots
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.storage import UNCLAIMED, Span, shape_only


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory in a trace.

    Each run is given its "input" buffers, and uses a "captured" one in place, at `contents`. It
    makes a "local" one afresh, as a copy of `contents`, as zeros, or uninitialised.
    """

    kind: Literal["input", "captured", "local"]
    nbytes: int
    device: str
    contents: Span | None = None
    is_zeroed: bool = False


class View(NamedTuple):
    buffer: Buffer
    offset: int
    layout: Layout

    @property
    def is_whole(self) -> bool:
        return self.layout.dense and self.layout.nbytes == self.buffer.nbytes and not self.offset


class Launch(NamedTuple):
    """A launch, with a `View` for each array whose contents it uses. Other slots are constants."""

    program: Program
    slots: list[Any]

    def views(self) -> list[View]:
        return [slot for slot in self.slots if type(slot) is View]

    def written(self) -> list[View]:
        return [self.slots[k] for k in self.program.writes]

    def sizes(self) -> tuple[Any, ...]:
        """Returns what a `Specialiser` may ask about: the layouts and the integers."""
        arrays = View, Span
        return tuple(
            x.layout if type(x) in arrays else 0.0 if type(x) is float else x for x in self.slots
        )

    @property
    def is_copy(self) -> bool:
        """Whether it only copies adjacent bytes, from its first slot to its second."""
        if not self.program.is_copy:
            return False
        source, target = (slot.layout for slot in self.slots)
        return bool(source.dense and target.dense and source.shape == target.shape)


class Callback(NamedTuple):
    """A call of Python. `function` takes the spans of `slots`, and returns those of `results`."""

    function: Callable[[list[Span]], list[Span]]
    slots: list[View]
    results: list[View]
    name: str

    def views(self) -> list[View]:
        return self.slots + self.results

    def written(self) -> list[View]:
        return self.results

    def call(self, spans: list[Span]) -> list[Span]:
        results = self.function(spans)
        found, recorded = _describe(results), _describe(self.results)
        if found != recorded:
            raise ValueError(
                f"`{self.name}` returned {found}, but {recorded} when it was recorded; "
                "sizes cannot depend on data under ut.jit or ut.vmap"
            )
        return results


def trimmed_launch(program: Program, slots: Slots) -> Launch:
    """Leaves only the shape of each array that the program neither reads nor writes."""
    unused = set(program.arrays).difference(program.reads, program.writes)
    return Launch(
        program, [shape_only(x.layout) if k in unused else x for k, x in enumerate(slots)]
    )


def copy_launch(source: View, target: View) -> Launch:
    """Returns a launch that copies between two rows of bytes."""
    launches: list[Launch] = []

    def send(program: Program, slots: Slots) -> None:
        views = [
            view._replace(layout=x.layout) for view, x in zip((source, target), slots, strict=True)
        ]
        launches.append(Launch(program, views))

    first, second = (Span(UNCLAIMED, k, view.layout) for k, view in enumerate((source, target)))
    elementwise(scalar_type(U8), [first], second, send)
    return launches[0]


def _describe(arrays: Sequence[Span | View]) -> list[str]:
    return [f"{each.layout.dtype.numpy_name} of shape {each.layout.shape}" for each in arrays]


Step = Launch | Callback


@dataclass(eq=False, frozen=True)
class Trace:
    """The steps of a run. Its `outputs` are views of local buffers.

    Its inputs are the arguments, and then one for each of `sources`, which are called at each run.
    """

    inputs: list[Buffer]
    sources: list[Callable[[], Span]]
    steps: list[Step]
    outputs: list[View]

    @cached_property
    def written(self) -> set[Buffer]:
        return {view.buffer for step in self.steps for view in step.written()}

    @cached_property
    def _uses(self) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
        first, last = dict[Buffer, int](), dict[Buffer, int]()
        for position, step in enumerate(self.steps):
            for slot in step.slots if type(step) is Launch else step.views():
                if type(slot) is View:
                    first.setdefault(slot.buffer, position)
                    last[slot.buffer] = position
        return first, last | {view.buffer: len(self.steps) for view in self.outputs}

    @property
    def first_uses(self) -> dict[Buffer, int]:
        return self._uses[0]

    @property
    def last_uses(self) -> dict[Buffer, int]:
        """Maps each buffer to the position of its last step. Outputs are used after them all."""
        return self._uses[1]

    def captured_ranges(self) -> dict[Buffer, Span]:
        """Returns the bytes of each captured buffer, from the first to the last that is used."""
        bounds: dict[Buffer, tuple[int, int]] = {}
        for step in self.steps:
            for slot in step.slots:
                if type(slot) is View and slot.buffer.kind == "captured":
                    buffer, offset, layout = slot
                    low, high = bounds.get(buffer, (buffer.nbytes, 0))
                    bounds[buffer] = min(low, offset + layout.low), max(high, offset + layout.high)
        return {
            buffer: buffer.contents.seen_as(dense(U8, (max(0, high - low),)), low)
            for buffer, (low, high) in bounds.items()
            if buffer.contents
        }
