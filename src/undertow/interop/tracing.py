"""The launches that a flat function makes, found without running any that needs its arguments.

Memory whose contents depend on the arguments is `unknown`, so host code that asks for a value from
it raises `ValueNeeded`. What does not depend on them is computed now, and becomes a constant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from undertow.frontend.definitions.builtin import scalar_type
from undertow.interop.flat import Flat
from undertow.interop.forms import Form
from undertow.ir.types import FROM_NUMPY, U8, U64
from undertow.runtime.array import copying, kernels
from undertow.runtime.launch.dispatch import (
    Slots,
    Transform,
    execute,
    launch,
    replaying,
    running,
    tell_watchers,
)
from undertow.runtime.launch.program import Program
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.storage import (
    UNCLAIMED,
    Span,
    Storage,
    Untouched,
    ValueNeeded,
    allocate,
)
from undertow.transforms.shadow import covers


@dataclass(eq=False)
class Block:
    """Memory in a script. Launches never write one that is an argument or a `constant`."""

    nbytes: int
    constant: Span | None = None  # its bytes


class Place(NamedTuple):
    block: Block
    offset: int
    layout: Layout


class Launch(NamedTuple):
    program: Program
    slots: list[Any]  # a `Place` for each array

    def blocks(self) -> list[Block]:
        return [self.slots[k].block for k in self.program.arrays]


@dataclass(eq=False)
class Script:
    """A flat function as a list of launches.

    It is not `complete` if the function writes memory that outlives the call, or that host code
    can read unnoticed. It then gives the forms of the results, and no more.
    """

    inputs: list[Block]
    launches: list[Launch]
    outputs: list[Place]  # each is all of a block that launches write
    complete: bool

    @property
    def forms(self) -> list[Form]:
        return [Form(p.layout.shape, p.layout.dtype.numpy) for p in self.outputs]

    def pruned(self) -> "Script":
        """Without the launches that no result depends on, and so without their errors."""
        needed, kept = {place.block for place in self.outputs}, []
        for step in reversed(self.launches):
            if any(step.slots[k].block in needed for k in step.program.writes):
                needed.update(step.slots[k].block for k in step.program.reads)
                kept.append(step)
        return Script(self.inputs, kept[::-1], self.outputs, self.complete)

    def last_uses(self) -> dict[int, list[Block]]:
        """The blocks that each launch is the last to need."""
        last = {block: n for n, step in enumerate(self.launches) for block in step.blocks()}
        for place in self.outputs:
            last.pop(place.block, None)
        found: dict[int, list[Block]] = {}
        for block, n in last.items():
            found.setdefault(n, []).append(block)
        return found

    def __call__(self, spans: Sequence[Span]) -> list[Span]:
        """Makes the launches, through the transforms in force. The arguments must be dense."""
        memory = dict(zip(self.inputs, spans, strict=True))

        def view(place: Place) -> Span:
            block = place.block
            if block not in memory:
                memory[block] = block.constant or copying.empty(dense(U8, (block.nbytes,)))
            whole = memory[block]
            return Span(whole.storage, whole.view[0] + place.offset, place.layout)

        last_uses = self.last_uses()
        for n, (program, slots) in enumerate(self.launches):
            launch(program, [view(x) if type(x) is Place else x for x in slots])
            for block in last_uses.get(n, ()):
                del memory[block]
        return [view(place) for place in self.outputs]


def trace(f: Flat, forms: Sequence[Form]) -> Script:
    """Raises `ValueNeeded` if the host code of `f` depends on the values in its arguments."""
    outer, running.level = running.level, None
    try:
        with _Tracer() as tracer:
            spans = [allocate(dense(FROM_NUMPY[form.dtype], form.shape)) for form in forms]
            inputs = [tracer.take_argument(span) for span in spans]
            outputs = [tracer.give_result(span) for span in f(spans)]
        return Script(inputs, tracer.launches, outputs, tracer.complete)
    finally:
        running.level = outer


class _Tracer(Transform):
    """Marks an unknown storage with the `Block` that stands for it."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.complete = True
        self._arguments: dict[Block, Layout] = {}
        self._results: set[Block] = set()
        self._own: set[Storage] = set()  # made during the trace, and so far known
        self._constants: dict[tuple[int, int], Block] = {}
        self._claimed: list[Storage] = []
        replaying.add(self)

    def __exit__(self, *error: object) -> None:
        for reference in list(self._followed):
            if storage := reference():
                storage.is_traced = False
        super().__exit__(*error)

    def allocated(self, span: Span, zeroed: bool) -> None:
        self._own.add(span.storage)
        Untouched(span.storage, _Tracer, zeroed)

    def take_argument(self, span: Span) -> Block:
        block = self._begin(span.storage)
        self._arguments[block] = span.layout
        return block

    def give_result(self, span: Span) -> Place:
        block: Any = span.storage.shadows.get(self)
        is_free = block and block not in self._arguments and block not in self._results
        if not (is_free and covers(span.layout, block.nbytes)):
            given, span = span, allocate(span.layout.packed())
            block = self._begin(span.storage)
            self._fill(span, given)
        self._results.add(block)
        return self.place(span)

    def launch(self, program: Program, slots: Slots) -> None:
        for k in program.fills:
            if covers(slots[k].layout, slots[k].storage.end - slots[k].storage.start):
                self._own.add(slots[k].storage)
        is_known = not any(slots[k].storage.is_traced for k in program.arrays)
        if is_known and all(self._is_own(slots[k]) for k in program.writes):
            execute(program, slots)
            return
        slots = list(slots)
        for k in program.writes:  # a tape must save what it keeps there, though nothing runs yet
            watchers = slots[k].storage.watchers
            untouched = watchers.pop(_Tracer, None)
            if watchers:
                tell_watchers(program, slots, k)
            if untouched:
                watchers[_Tracer] = untouched
        for k in program.writes:
            slots[k] = self._make_writeable(slots[k], is_filled=k in program.fills)
        self._log(program.with_serial_atomics, slots)

    def _log(self, program: Program, slots: Slots) -> None:
        places = [self.place(x) if type(x) is Span else x for x in slots]
        self.launches.append(Launch(program, places))

    def _is_own(self, span: Span) -> bool:
        storage = span.storage
        return storage in self._own and not (storage.is_exclusive or span.is_volatile)

    def _begin(self, storage: Storage) -> Block:
        self._own.discard(storage)
        self.follow(storage, block := Block(storage.end - storage.start))
        storage.is_traced = True
        return block

    def _make_writeable(self, span: Span, is_filled: bool) -> Span:
        """Gives its storage a block that launches may write, with the present contents."""
        if span.storage is UNCLAIMED:
            self._claimed.append(storage := foreign.claim(span.source))
            span = Span(storage, span.view[0], span.layout, source=span.source)
        storage = span.storage
        block = storage.shadows.get(self)
        if block and block not in self._arguments:
            return span
        self.complete &= bool(block) or self._is_own(span)
        nbytes = storage.nbytes
        untouched: Any = storage.watchers.get(_Tracer)
        whole = Span(storage, storage.start, self._arguments[block] if block else _words(nbytes))
        if (is_filled and covers(span.layout, nbytes)) or (untouched and not untouched.zeroed):
            self._begin(storage)
        elif untouched:
            self._begin(storage)
            self._fill(whole, whole.layout.dtype.numpy.type(0))
        else:
            before = Storage(0, nbytes, None)
            before.shadows[self] = self.place(whole).block
            self._begin(storage)
            self._fill(whole, Span(before, 0, whole.layout))
        return span

    def _fill(self, target: Span, value: Any) -> None:
        kernels.elementwise(scalar_type(target.layout.dtype), [value], target, self._log)

    def place(self, span: Span) -> Place:
        form, address = span.layout, span.view[0]
        if block := span.storage.shadows.get(self):
            return Place(block, span.offset, form)
        if not address:  # only its shape is read
            return Place(Block(0), 0, form)
        extent = dense(U8, (form.high - form.low,))
        contents = Span(span.storage, address + form.low, extent)
        block = self._constants.get(key := (address + form.low, extent.size))
        if not (block and block.constant and host_memory.same_bytes(block.constant, contents)):
            host_memory.copy(constant := allocate(extent), contents)
            block = self._constants[key] = Block(extent.size, constant)
        return Place(block, -form.low, form)


def _words(nbytes: int) -> Layout:
    """Integers, which no transform follows."""
    return dense(U8, (nbytes,)) if nbytes % 8 else dense(U64, (nbytes // 8,))


class ShapesUnknown(TypeError):
    """A function cannot be traced for the shapes of its results."""


def trace_call(f: Flat, forms: Sequence[Form], name: str) -> Script:
    """`trace`, for a user's function that has no `out=`."""
    try:
        return trace(f, forms)
    except ValueNeeded as error:
        raise ShapesUnknown(
            f"the shapes that `{name}` returns are needed before it runs, but its host "
            "code depends on the values in its arguments; say what they are with "
            "`wrap(f, out=...)`, a function from the arguments' shapes and dtypes to the result's"
        ) from error
