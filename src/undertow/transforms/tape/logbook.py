"""Records launches without running any Python.

Once a `Repeat` is steady, its kernel gets a native shortcut. That tests that the call is the same
again, saves the arrays, launches, and adds a row of words to a log:

    which shortcut, the launch's status, the address of each copy, the value of each scalar

The transform turns the rows into records before it records anything else.
"""

import ctypes
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from undertow.backends.native import copy as native_copy
from undertow.backends.native.library import STATUS, Code
from undertow.backends.native.shortcut import Register
from undertow.runtime.array import copying
from undertow.runtime.calling.shortcuts import CallBuilder
from undertow.runtime.launch.dispatch import Call, Transform, live, relauncher, running
from undertow.runtime.memory.storage import Span, Storage
from undertow.transforms.tape.repeats import Repeat, Repeated
from undertow.transforms.tape.saved_arrays import SavedArray
from undertow.transforms.tape.stash import Stash, room_for
from undertow.transforms.tape.sweep import AdjointKey, Sweep

_WORDS = 4096  # This is the length of the log.
_MOST_SHORTCUTS = 64
_WORTH_A_VARIANT = 128 << 10  # A kernel is compiled again to make a copy of this many bytes.


class _RowFormat:
    """The meaning of the rows that one shortcut writes."""

    def __init__(self, repeat: Repeat, slots: Sequence[Any]) -> None:
        self.repeat, self.uses = repeat, 0
        self.copied = [(k, slots[k].layout) for k in sorted(repeat.eager)]
        self.slots = [None if k in repeat.eager else x for k, x in enumerate(repeat.latest)]
        self.varying = [*sorted(repeat.eager), *repeat.scalars]
        self.kinds = [type(slots[k]) for k in repeat.scalars]
        codes = "".join("d" if kind is float else "q" for kind in self.kinds)
        self.row = struct.Struct(f"={2 + len(self.copied)}q{codes}")

    def is_current(self) -> bool:
        repeat = self.repeat
        is_same = all(
            a is b for a, b in zip(self.slots, repeat.latest, strict=True) if type(a) is SavedArray
        )
        return is_same and repeat.eager == {k for k, _ in self.copied}

    def record(self, row: Sequence[Any], slab: Storage) -> Repeated:
        slots, words = self.slots.copy(), iter(row[2:])
        for k, layout in self.copied:
            slots[k] = Span(slab, next(words), layout)
        for k, kind in zip(self.repeat.scalars, self.kinds, strict=True):
            slots[k] = kind(next(words))
        return Repeated(self.repeat, slots)


class Run:
    """One record for consecutive rows of the log."""

    created: Sequence[AdjointKey] = ()

    def __init__(self, slab: Storage) -> None:
        self._slab = slab
        self.rows: list[tuple[_RowFormat, Sequence[Any]]] = []

    def backward(self, sweep: Sweep) -> None:
        quick: dict[_RowFormat, Callable[[Sequence[Any]], bool] | None] = {}
        for row_format, row in reversed(self.rows):
            if (again := quick.get(row_format)) and again(row[2:]):
                continue
            record = row_format.record(row, self._slab)
            record.backward(sweep)  # This also tells the watchers of its adjoints.
            if not again and (ready := sweep.ready.get(row_format.repeat)):
                for shadow in ready[1]:
                    copying.settle(shadow)  # A lazy copy would move if another kernel wrote it.
                quick[row_format] = relauncher(
                    ready[0], record.spans(sweep) + ready[1], row_format.varying
                )


class Logbook:
    """The log of one launch tape, and the shortcuts that write it. `close` must be called."""

    def __init__(self, stash: Stash) -> None:
        self._stash = stash
        self._words = (ctypes.c_int64 * (2 * _WORDS))()  # A signal's handler may overrun the limit.
        self._start = ctypes.addressof(self._words)
        self.bounds = (ctypes.c_int64 * 2)(self._start, self._start + 8 * _WORDS)
        self._formats: list[_RowFormat] = []
        self._installed: dict[Repeat, tuple[_RowFormat, Call, Any]] = {}

    def lacks(self, repeat: Repeat) -> bool:
        is_served = repeat in self._installed and self._installed[repeat][0].is_current()
        return not is_served and len(self._formats) < _MOST_SHORTCUTS

    def install(self, transform: Transform, repeat: Repeat, call: Call) -> None:
        self._remove(repeat)
        self._formats.append(row_format := _RowFormat(repeat, call.slots))
        builder = _Builder(call, row_format)
        shortcut = builder.build(transform, self, self._stash, len(self._formats) - 1)
        if shortcut:
            call.shortcuts.add(shortcut)
        self._installed[repeat] = row_format, call._replace(slots=(), args=()), shortcut

    def _remove(self, repeat: Repeat) -> None:
        if repeat in self._installed:
            row_format, call, shortcut = self._installed[repeat]
            repeat.derivatives.shortcut_uses = row_format.uses
            call.shortcuts.remove(shortcut)
            del self._installed[repeat]

    def close(self) -> None:
        for repeat in list(self._installed):
            self._remove(repeat)

    def drain(self) -> Iterator[Run | Repeat]:
        """Yields the launches since the last call. One that raised is given as its `Repeat`."""
        offset, end = 0, self.bounds[0] - self._start
        self.bounds[0], run = self._start, Run(self._stash.slab)
        while offset < end:
            row_format = self._formats[self._words[offset // 8]]
            row = row_format.row.unpack_from(self._words, offset)
            offset += row_format.row.size
            if row[1] == 0:
                run.rows.append((row_format, row))
                row_format.repeat.tally.launches += 1
                row_format.uses += 1
            elif row[1] > 0:
                yield run
                yield row_format.repeat
                run = Run(self._stash.slab)
        if run.rows:
            yield run


class _Builder(CallBuilder):
    """Builds a shortcut that requires the very arrays of `call`, and so tests no sizes."""

    def __init__(self, call: Call, row_format: _RowFormat) -> None:
        super().__init__(call.program, call.slots, len(call.args))
        self._call, self._format = call, row_format
        self._scalars: list[Register] = []

    def _plain(self, array: Register, like: Any) -> None:
        next(self._params)
        self._is_possible = False

    def slot(self, value: Register, like: Any) -> None:
        super().slot(value, like)
        if type(like) is not Span:
            is_float = type(self._slots[self._format.repeat.scalars[len(self._scalars)]]) is float
            self._scalars.append(self.out.emit(Code.FLOAT if is_float else Code.INTEGER, value, 8))

    def _span(self, span: Register, like: Span, position: int) -> tuple[Register, Register]:
        out, repeat = self.out, self._format.repeat
        out.require(span, id(like))
        out.require(out.emit(Code.CALL, out.constant(weakref.ref(like))), id(like))
        out.require_is(self._field(span, like, "view"), like.view)
        storage = self._field(span, like, "storage")
        out.require_is(self._field(storage, like.storage, "pending_launch"), None)
        if position in self._program.writes or position in repeat.eager:
            out.require_length(self._field(storage, like.storage, "watchers"), 0)
        if position in repeat.passive:
            out.require_length(self._field(storage, like.storage, "shadows"), 0)
        if type(kept := self._format.slots[position]) is SavedArray:
            self._is_possible &= kept.watched is not None
            out.require_is(out.attribute(out.constant(kept), "watched"), kept.watched)
        for word in (like.view.address, *like.view.shape, *like.view.strides):
            self._put(Code.CONSTANT, 0, word)
        return storage, storage

    def build(self, transform: Transform, book: Logbook, stash: Stash, number: int) -> Any:
        out, row_format = self.out, self._format
        out.require_is(out.attribute(out.constant(running), "transform"), transform)
        out.require_length(out.constant(live), 1)
        self.arguments(self._call)
        log, slab, credit = map(out.buffer, (book.bounds, stash.bounds, row_format.repeat.credit))
        out.emit(Code.BELOW, out.emit(Code.LOAD, log), out.emit(Code.LOAD, log, 8), to=0)
        addresses = self._reserve(slab, credit) if row_format.copied else []
        copies = {k: address for (k, _), address in zip(row_format.copied, addresses, strict=True)}
        if not self.launch({k: at for k, at in copies.items() if not self._copy_now(k, at)}):
            return None
        row = out.emit(Code.LOAD, log)
        words = [out.emit(Code.CONSTANT, 0, number), STATUS, *addresses, *self._scalars]
        for n, word in enumerate(words):
            out.emit(Code.STORE, row, 8 * n, to=word)
        out.emit(Code.STORE, log, to=out.plus(row, row_format.row.size))
        return out.finish()

    def _reserve(self, slab: Register, credit: Register) -> list[Register]:
        out, copied = self.out, self._format.copied
        left, addresses = out.emit(Code.LOAD, credit), [out.emit(Code.LOAD, slab)]
        for _, layout in copied:
            addresses.append(out.plus(addresses[-1], room_for(layout)))
        out.require(out.emit(Code.CLIP, left, 1), 1)
        out.emit(Code.BELOW, addresses[-1], out.plus(out.emit(Code.LOAD, slab, 8), 1), to=0)
        out.emit(Code.STORE, credit, to=out.plus(left, -1))
        out.emit(Code.STORE, slab, to=addresses.pop())
        return addresses

    def _copy_now(self, position: int, address: Register) -> bool:
        """Emits the copy of one array, or returns False if the kernel had better make it."""
        out, program, span = self.out, self._program, self._slots[position]
        nbytes = span.layout.nbytes
        threads, is_for_later = copying.snapshot_options(nbytes)
        if is_for_later and nbytes >= _WORTH_A_VARIANT and program.works_by_rows:
            if position not in program.writes:
                return False
        block = out.plus(address, 0)  # The block goes on in the next registers.
        for word in (span.view.address, nbytes, native_copy.share(nbytes, threads), is_for_later):
            out.emit(Code.CONSTANT, 0, word)
        out.run(block, native_copy.entries(), threads)
        out.require(STATUS, 0)
        return True
