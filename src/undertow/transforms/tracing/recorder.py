"""Lists the launches that a function makes, and runs none of them.

A storage is traced once its contents depend on the run: it is an input, or a recorded launch has
written it. Host code that asks for a value from it then gets `ValueNeeded`. A storage from before
the recording is captured, and so is another library's array that outlives the recording.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from undertow.errors import Location, located, users_line
from undertow.ir.types import U8
from undertow.runtime.array import copying
from undertow.runtime.launch.dispatch import (
    Slots,
    Transform,
    in_force,
    outermost,
    replaying,
    running,
    tell_watchers,
    without_transforms,
)
from undertow.runtime.launch.program import Program
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.storage import (
    Borrowed,
    Span,
    Storage,
    Untouched,
    ValueNeeded,
    allocate,
    next_serial,
    shape_only,
)
from undertow.runtime.options import settings
from undertow.transforms.shadow import covers
from undertow.transforms.tape.saved_arrays import SavedArrays
from undertow.transforms.tracing.assignments import Assignments
from undertow.transforms.tracing.births import is_born_since, noting_births
from undertow.transforms.tracing.decoys import Decoys
from undertow.transforms.tracing.rehearsal import Rehearsal
from undertow.transforms.tracing.shared_memory import SharedMemory, is_abandoned
from undertow.transforms.tracing.trace import (
    Buffer,
    Callback,
    Launch,
    Step,
    Trace,
    View,
    copy_launch,
)

_NOWHERE = 1 << 12  # An input has no memory, and its storage starts at this address.


class Recorder(Transform):
    """Records one run. The shadow of a traced storage is a `View` of the buffer that stands for it.

    The transforms that were running before it see none of the launches until they are replayed.
    If it `speculates`, a transform may record a faster way that is right only for usual values,
    provided that it calls `expect` to have them tested. If it `is_first_stage`, its trace will be
    replayed only under a gradient.
    """

    is_recorder = True

    def __init__(
        self, is_final: bool = False, speculates: bool = False, is_first_stage: bool = False
    ) -> None:
        first = outermost()
        self._enclosing: Recorder | None = first if isinstance(first, Recorder) else None
        hidden = (*in_force(), *(first.hidden if first else ()))
        without_transforms(super().__init__)
        self.hidden, self.is_final, self.speculates = hidden, is_final, speculates
        self.depth, self.is_first_stage = 1 + len(hidden), is_first_stage
        self.masks: list[tuple[Span, bytes]] = []  # The trace holds only for these contents.
        self.expectations: list[tuple[Span, Callable[[float], bool]]] = []
        self.steps: list[Step] = []
        self._options = settings.options
        self._serial = next_serial()
        self._new = object()  # A new storage has an `Untouched` watcher under this key.
        self._inputs: list[Buffer] = []
        self._sources: dict[Buffer, Callable[[], Span]] = {}
        self._kept: dict[Storage, Buffer] = {}  # These had contents when they were first used.
        self._was_traced: dict[Storage, bool] = {}  # Those of them that are written are here.
        self._shared: dict[Storage, SharedMemory] = {}
        self._volatile: set[Storage] = set()
        self._fixed: dict[Storage, Location] = {}  # Python has read these captured ones, there.
        self._assignments = Assignments()
        # The rest serves only callbacks, which must be run to learn what they return.
        self._given: dict[Buffer, Span] = {}
        self._traced: set[weakref.ref[Storage]] = set()
        self._rehearsal = Rehearsal()

    def record(self, body: Callable[[], Sequence[Span]]) -> Trace:
        """Calls `body`, which returns the outputs."""

        def run() -> list[View]:
            return [self._output(span) for span in body()]

        self._decoys = Decoys(sys._getframe())
        try:
            with noting_births(self._serial):
                outputs = without_transforms(self.run, run)
        except Exception:
            self._decoys.verify()  # What Python read there may have caused the error.
            raise
        else:
            self._decoys.verify()
        finally:
            try:
                self._decoys.close()
            except BaseException:  # Ctrl-C must not leave the user's arrays at a decoy.
                self._decoys.close()
                raise
        self._assignments.verify()
        self._rehearsal.values.clear()
        self._find_captures()
        trace = Trace(
            [*self._inputs, *self._sources], [*self._sources.values()], self.steps, outputs
        )
        vars(self).clear()  # An array that the function has kept still refers to this object.
        return trace

    def _start(self) -> None:
        super()._start()
        replaying.add(self)

    def _stop(self) -> None:
        for storage, was_traced in self._was_traced.items():
            storage.is_traced = was_traced
            storage.shadows.pop(self, None)
        for storage in self._kept:
            storage.watchers.pop(self, None)
        super()._stop()

    def _find_captures(self) -> None:
        for storage, buffer in self._kept.items():
            is_written = storage in self._was_traced
            if buffer.kind == "local" and storage.is_foreign:
                if storage.device != "cpu" or not is_abandoned(storage, must_be_sure=is_written):
                    buffer.kind = "captured"
                    if is_written and is_born_since(storage.owner, self._serial):
                        self._reset_at_start(buffer)
            if (is_written or buffer.kind == "captured") and storage in self._shared:
                self._shared[storage].verify()
            if buffer.kind == "captured":
                buffer.contents = _whole(storage)
                if storage in self._volatile:
                    buffer.contents.source = storage.owner
                else:
                    buffer.contents.is_promised = storage.is_foreign
            elif is_written:
                storage.is_traced = True  # The function may have kept it, and it has no value.

    def _reset_at_start(self, buffer: Buffer) -> None:
        """Makes each run restore the contents of an array that the function made, and has kept."""
        assert buffer.contents
        first = Buffer("local", buffer.nbytes, buffer.device, buffer.contents)
        row = buffer.contents.layout
        self.steps.insert(0, copy_launch(View(first, 0, row), View(buffer, 0, row)))

    # Inputs and outputs

    def add_input(self, layout: Layout, given: Span | None = None) -> Span:
        """Returns a dense span that stands for an input. Callbacks need its bytes to be `given`."""
        storage = self._placeholder(given or shape_only(layout))
        self._inputs.append(storage.shadows[self].buffer)
        return Span(storage, storage.start, layout)

    def add_source(self, layout: Layout, source: Callable[[], Span]) -> Span:
        """Returns a span that stands for what `source` returns, which is called at each run."""
        host_memory.clear(sample := allocate(layout))
        storage = self._placeholder(sample)
        self._sources[storage.shadows[self].buffer] = source
        return Span(storage, storage.start, layout, writeable=False)

    def _placeholder(self, given: Span) -> Storage:
        start, nbytes = _NOWHERE + given.address % 8, given.layout.nbytes
        storage = Storage(start, start + nbytes, None, given.storage.device)
        self._given[buffer := Buffer("input", nbytes, storage.device)] = given
        self._trace(buffer, Span(storage, start, given.layout))
        return storage

    def _output(self, span: Span) -> View:
        storage = span.storage
        view = storage.shadows.get(self)
        if view is None or view.buffer.kind != "local" or storage in self._kept:
            span = copying.copy(span)
        return self._view(span)

    def expect(self, number: Span, test: Callable[[float], bool]) -> None:
        """Makes each run valid only if this span of rank 0, as it now is, passes the test."""
        self.expectations.append((copying.copy(number, self.launch), test))

    def depends_on(self, mask: Span) -> None:
        self.masks.append((mask, host_memory.peek(mask).tobytes()))

    def fixes(self, span: Span) -> None:
        if span.storage.serial < self._serial:
            self._fixed[span.storage] = users_line()
        if self._enclosing:
            self._enclosing.fixes(span)

    def assigns(self, owner: Any, name: str) -> None:
        self._assignments.add(owner, name)

    # Launches

    def allocated(self, span: Span, zeroed: bool) -> None:
        Untouched(span.storage, self._new, zeroed)

    def launch(self, program: Program, slots: Slots) -> None:
        if program.is_idle and self.is_final:  # Otherwise its derivative may yet be needed.
            return
        if settings.options is not self._options:
            self._require_same_options()
        given, slots = slots, list(slots)
        for k in program.arrays:
            if k not in program.reads and k not in program.writes:
                slots[k] = shape_only(slots[k].layout)
                continue
            if slots[k].source is not None:
                slots[k] = self._claimed(slots[k])
            if self._shared:
                self._verify(program, slots, k)
        for k in program.writes:
            if slots[k].storage.watchers:
                self._tell_watchers(program, slots, k)
        views = slots.copy()
        for k in program.writes:
            views[k] = self._written_view(slots[k], k in program.fills)
        for k in program.reads:
            if k not in program.writes:
                views[k] = self._view(slots[k])
        self.steps.append(Launch(program, views))
        for k in program.writes if self._shared else ():
            if slots[k].storage in self._shared and slots[k].layout.size:
                self._decoys.hide(slots[k].storage, given[k].source, program.describe(k))

    def _require_same_options(self) -> None:
        if settings.options._replace(threads=self._options.threads) != self._options:
            raise ValueError(
                located(
                    "ut.config changes inside a jitted function, which runs as one program",
                    users_line(),
                    "put the `with ut.config(...)` around the call",
                )
            )

    def _claimed(self, span: Span) -> Span:
        """Returns a span of another library's array with a storage of its own."""
        span = foreign.claimed(span)
        self._volatile.add(span.storage)
        return span

    def _verify(self, program: Program, slots: Slots, position: int) -> None:
        span = slots[position]
        if span.storage in self._decoys:
            self._decoys.verify(span)
        elif shared := self._shared.get(span.storage):
            for footprint in program.read_footprint, program.write_footprint:
                box = footprint.box(position, slots) if program.takes_integers else None
                shared.verify(span.within(box))
                if box is None:
                    break

    def _tell_watchers(self, program: Program, slots: Slots, position: int) -> None:
        """Nothing runs yet, but a launch tape must still save what is to be overwritten.

        A tape or a recorder from before this recording hears of the write when that is replayed.
        """
        watchers = slots[position].storage.watchers
        older = [key for key in watchers if type(key) is SavedArrays and key.serial < self._serial]
        keys = self._new, self, *self.hidden, *older
        untold = {key: watchers.pop(key) for key in keys if key in watchers}
        if watchers:
            tell_watchers(program, slots, position)
        watchers.update(untold)

    def _view(self, span: Span) -> View:
        storage = span.storage
        offset = span.address - storage.start
        view: View | None = storage.shadows.get(self)
        if view is None:
            return View(self._kept.get(storage) or self._keep(span), offset, span.layout)
        if view.layout is span.layout and view.offset == offset:
            return view  # The fewer objects a long trace has, the less the garbage collector does.
        return View(view.buffer, offset, span.layout)

    def _written_view(self, span: Span, is_filled: bool) -> View:
        storage = span.storage
        if self in storage.shadows:
            return self._view(span)
        if storage in self._fixed:
            raise ValueNeeded(
                located(
                    "Python reads a captured array that the function goes on to write, so later "
                    "calls would use the value from the first",
                    self._fixed[storage],
                    "compute with the ut.Array itself, and move a branch on it into a @ut.kernel",
                )
            )
        untouched: Any = storage.watchers.pop(self._new, None)
        nbytes = storage.end - storage.start
        is_blank = untouched or (is_filled and covers(span.layout, nbytes))
        is_new = storage.serial > self._serial and not storage.is_shared
        if is_blank and is_new and storage not in self._kept:
            is_zeroed = bool(untouched and untouched.zeroed)
            buffer = Buffer("local", nbytes, storage.device, None, is_zeroed)
        else:
            buffer = self._kept.get(storage) or self._keep(span)
            self._was_traced[storage] = storage.is_traced
            storage.watchers.pop(self, None)
        return self._trace(buffer, span)

    def _trace(self, buffer: Buffer, span: Span) -> View:
        storage = span.storage
        view = storage.shadows[self] = View(buffer, span.address - storage.start, span.layout)
        storage.is_traced = True
        self._traced.add(weakref.ref(storage, self._traced.discard))
        return view

    def _keep(self, span: Span) -> Buffer:
        """Makes the buffer of a storage whose present contents matter."""
        storage = span.storage
        buffer = Buffer("local", storage.nbytes, storage.device)
        if untouched := storage.watchers.pop(self._new, None):
            buffer.is_zeroed = untouched.zeroed  # type: ignore[attr-defined]
            return self._trace(buffer, span).buffer
        self._kept[storage] = buffer
        if storage.is_shared and _can_be_compared(storage):
            self._shared[storage] = SharedMemory(storage)
        else:
            storage.watchers[self] = _Exposure(self, storage)
        if storage.serial < self._serial:
            buffer.kind = "captured"
            return buffer
        if shared := self._shared.get(storage):
            buffer.contents = shared.original
        else:
            buffer.contents = allocate(dense(U8, (storage.nbytes,)), storage.device)
            host_memory.copy(buffer.contents, _whole(storage))
        return buffer

    def exposed(self, storage: Storage) -> None:
        """Called when a storage that launches have only read may change without a launch."""
        del storage.watchers[self]
        if self._kept[storage].kind == "local":
            del self._kept[storage]  # Its next use will take the contents that it has then.
        elif _can_be_compared(storage):
            self._shared[storage] = SharedMemory(storage)

    # Callbacks

    def call_back(
        self, function: Callable[[list[Span]], list[Span]], spans: Sequence[Span], name: str
    ) -> list[Span]:
        """Records a call of `function`, and returns traced spans for its results."""
        spans = [span if span.source is None else self._claimed(span) for span in spans]
        for span in spans:
            if shared := self._shared.get(span.storage):
                shared.verify(span)
        views = [self._view(span) for span in spans]
        was_rehearsing, running.is_rehearsing = running.is_rehearsing, True
        try:
            self._decoys.reveal()  # At a replay, the function will see what launches have written.
            found = without_transforms(lambda: function([*map(self._evaluate, spans)]))
            values = [without_transforms(copying.copy, span) for span in found]
        finally:
            running.is_rehearsing = was_rehearsing
            self._decoys.hide_again()
        results = [allocate(value.layout, value.storage.device) for value in values]
        outputs = [self._written_view(span, is_filled=True) for span in results]
        self._rehearsal.values.update(zip([x.buffer for x in outputs], values, strict=True))
        self.steps.append(Callback(function, views, outputs, name))
        return results

    def _evaluate(self, span: Span) -> Span:
        """Returns a copy of what a traced span holds in this call. Nothing else is changed."""
        view = self._view(span)
        given = self._given | {buffer: _whole(storage) for storage, buffer in self._kept.items()}
        storages = filter(None, [reference() for reference in list(self._traced)])
        live = {*self._kept.values(), *(storage.shadows[self].buffer for storage in storages)}
        return self._rehearsal.value_of(
            view, self.steps, live, lambda buffer: self._first_contents(given[buffer])
        )

    def _first_contents(self, span: Span) -> Span:
        """Returns a copy of the bytes that `span` had when the recording began."""
        storage = span.storage
        outer = self._enclosing
        while outer and outer not in storage.shadows:
            outer = outer._enclosing
        if outer:
            return outer._evaluate(span)
        if shared := self._shared.get(storage):
            span = shared.original.seen_as(span.layout, span.offset)
        elif self._was_traced.get(storage) is False:  # Its memory has not changed yet.
            twin = Storage(storage.start, storage.end, storage, storage.device)
            span = Span(twin, span.address, span.layout)
        host_memory.copy(copy := allocate(span.layout, storage.device), span)
        return copy


class _Exposure:
    """The watcher on a private storage that launches have read, and not written."""

    def __init__(self, recorder: Recorder, storage: Storage) -> None:
        self._recorder, self._storage = recorder, storage

    def before_write(self, low: int, high: int) -> None:
        self.let_go()

    def let_go(self) -> None:
        self._recorder.exposed(self._storage)


def _can_be_compared(storage: Storage) -> bool:
    """Whether it has memory of its own on the host. An input of a recording has none."""
    is_lazy_copy = isinstance(storage, Borrowed) and storage.lender
    return storage.device == "cpu" and storage.owner is not None and not is_lazy_copy


def _whole(storage: Storage) -> Span:
    return Span(storage, storage.start, dense(U8, (storage.nbytes,)))
