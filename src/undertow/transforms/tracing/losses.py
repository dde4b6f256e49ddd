"""Lets the reverse derivative of a loss compute the loss too, so that it needs no forward run.

If a trace ends in a sum, that sum and the launches that lead to it become one kernel, in which
each term is multiplied by a `scale` of 1 (`passes.compose_loss`). The adjoint of `scale` is then
the sum. `grad` returns that as its value, which leaves the forward launch to be pruned.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from undertow.analysis.cost import count_runs
from undertow.backends.guards import Specialiser
from undertow.backends.locks import compiler_lock
from undertow.ir.types import F64, Type
from undertow.passes.compose_loss import Composable, Link, as_composable, compose, is_safe_factor
from undertow.runtime.array.host_array import as_span
from undertow.runtime.launch.dispatch import running
from undertow.runtime.launch.program import Program, prepare
from undertow.runtime.memory.layout import Shape, dense
from undertow.runtime.memory.storage import Span, shape_only
from undertow.transforms.tracing.trace import Buffer, Launch, Step, Trace, View

_MOST_LINKS = 8


def is_loss_recorded() -> bool:
    """Whether the running gradient is being recorded, with no other transform around it."""
    transform = running.transform
    return bool(transform and transform.outer and transform.outer.is_final)


def seeded_scale() -> Span:
    """Returns the last input of a trace with a composed loss, for the running gradient."""
    transform: Any = running.transform
    transform.inputs.append(transform.seed(scale := as_span(1.0)))
    transform.has_loss_scale = True
    return scale


def with_composed_loss(trace: Trace) -> Trace | None:
    """Returns a trace that takes `scale` as a last input, if its first output is such a sum."""
    if not trace.outputs or trace.outputs[0].layout.shape:
        return None
    loss, steps = trace.outputs[0].buffer, trace.steps
    uses = [n for n, step in enumerate(steps) if any(v.buffer is loss for v in step.views())]
    if len(uses) != 1 or sum(view.buffer is loss for view in trace.outputs) > 1:
        return None
    start = stop = uses[0] + 1
    first_uses, last_uses = trace.first_uses, trace.last_uses
    counts = Counter(step.program for step in steps if isinstance(step, Launch))
    while start and stop - start < _MOST_LINKS:
        step: Any = steps[start - 1]
        if not (_is_composable(step) and first_uses[step.written()[0].buffer] == start - 1):
            break
        if counts[step.program] > _MOST_LINKS and start < stop:  # It is one step of a long loop.
            break
        start -= 1
    chains = [_Chain(steps[first:stop], first) for first in range(start, stop)]
    chains = [
        chain
        for chain in chains
        if chain.is_complete and all(last_uses[buffer] < stop for buffer in chain.shapes)
    ]
    if not chains:
        return None
    chain, scale = max(chains, key=lambda chain: chain.work), Buffer("input", F64.size, "cpu")
    steps = [*steps[: chain.start], *chain.hoisted, chain.launch(scale), *steps[stop:]]
    return replace(trace, inputs=[*trace.inputs, scale], steps=steps)


def _is_composable(step: Step) -> bool:
    if not (isinstance(step, Launch) and len(step.program.writes) == 1):
        return False
    (out,) = step.written()
    is_new = out.is_whole and out.buffer.kind == "local" and not out.buffer.contents
    is_alone = sum(view.buffer is out.buffer for view in step.views()) == 1
    part = _part(step.program, step.sizes()) if is_new and is_alone else None
    return part is not None and all(is_safe_factor(step.slots[k]) for k in part.factors)


@functools.lru_cache(256)
def _part(program: Program, sizes: tuple[Any, ...]) -> Composable | None:
    with compiler_lock:
        shape_facts = Specialiser(program.function, sizes)
        return as_composable(program.function, program.writes[0], shape_facts)


class _Chain:
    """The first of some composable launches, and those that go on from its output to the last.

    The others are `hoisted` above it. `shapes` has the buffers that are handed on, each with the
    shape that the composed loop gives it.
    """

    def __init__(self, launches: Sequence[Any], start: int) -> None:
        self.start, self.work, self.is_complete = start, 0, False
        self.hoisted: list[Step] = []
        self.shapes: dict[Buffer, Shape] = {}
        self._links: list[Link] = []
        self._names: list[str] = []
        self._slots: list[Any] = []
        self._types: list[Type] = []
        for step in launches:
            slots = step.slots
            handed = [k for k in sorted(step.program.reads) if slots[k].buffer in self.shapes]
            if self._links and not handed:
                self.hoisted.append(step)
            elif not self._join(step, handed, is_last=step is launches[-1]):
                return

    def _join(self, step: Launch, handed: list[int], is_last: bool) -> bool:
        program, slots = step
        part = _part(program, step.sizes())
        assert part
        if bool(part.total) != is_last or not part.owned.issuperset(handed):
            return False
        shape, viewed = slots[part.output].layout.shape, None
        if handed:
            numbers = [list(self.shapes).index(slots[k].buffer) for k in handed]
            made = [self._links[n].part for n in numbers]
            for k, maker in zip(handed, made, strict=True):
                dtype = maker.function.params[maker.output].dtype
                if not slots[k].is_whole or slots[k].layout.dtype is not dtype:
                    return False
            is_deep_enough = len(part.loop.args) >= len(self._links[0].part.loop.args)
            is_alike = all(slots[k].layout.shape == self.shapes[slots[k].buffer] for k in handed)
            if not (is_deep_enough and is_alike):
                shape, *others = {self.shapes[slots[k].buffer] for k in handed}
                is_dense = all(slots[k].layout.dense for k in part.owned)
                if others or not (part.is_elementwise and is_dense):
                    return False
                viewed = sorted(part.owned - {*handed, part.output})
        self._add_link(step, part, handed, viewed, shape)
        self.work += count_runs(program.function, None)(lambda k: slots[k].layout.shape)
        self.is_complete = is_last
        if not is_last:
            self.shapes[slots[part.output].buffer] = shape
        return True

    def _add_link(
        self,
        step: Launch,
        part: Composable,
        handed: list[int],
        viewed: list[int] | None,
        shape: Shape,
    ) -> None:
        """`viewed` are the other arrays of an elementwise launch, which are to take `shape`."""
        program, slots = step
        unused = {*handed, *(viewed or ()), *([] if part.total else [part.output])}
        sources = [
            self._position(shape_only(slot.layout) if k in unused else slot, param.type)
            for k, (param, slot) in enumerate(zip(program.function.params, slots, strict=True))
        ]
        views = []
        for k in viewed or ():
            layout = dense(slots[k].layout.dtype, shape)
            views.append((k, self._position(slots[k]._replace(layout=layout), layout.type)))
        pairs = tuple((k, list(self.shapes).index(slots[k].buffer)) for k in handed)
        self._links.append(
            Link(part, tuple(sources), pairs, None if viewed is None else tuple(views))
        )
        self._names.append(program.name)

    def _position(self, slot: Any, kind: Type) -> int:
        """Returns the slot's place in the composed kernel. Equal views share one."""
        for k, other in enumerate(self._slots):
            if type(slot) is type(other) is View and slot == other and self._types[k] == kind:
                return k
        self._slots.append(slot)
        self._types.append(kind)
        return len(self._slots) - 1

    def launch(self, scale: Buffer) -> Launch:
        program = _program("+".join(self._names), tuple(self._links), tuple(self._types))
        return Launch(program, [*self._slots, View(scale, 0, dense(F64, ()))])


@functools.lru_cache(256)
def _program(name: str, links: tuple[Link, ...], types: tuple[Type, ...]) -> Program:
    with compiler_lock:
        fills = (links[-1].sources[links[-1].part.output],)
        return prepare(compose(name, links, types), name, fills)
