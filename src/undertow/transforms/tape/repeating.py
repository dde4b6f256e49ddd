"""Notices which launches on a launch tape repeat, and records those by a faster route."""

from typing import TYPE_CHECKING, Any

from undertow.runtime.devices import device_among
from undertow.runtime.launch.dispatch import Call, Slots, Transform
from undertow.runtime.launch.program import Program, compiler
from undertow.transforms.tape.repeats import Repeat, Repeated, key_of
from undertow.transforms.tape.saved_arrays import OVERHEAD, SavedArrays
from undertow.transforms.tape.stash import Stash
from undertow.transforms.tape.sweep import Failed, Launched, Record
from undertow.transforms.tape.tallies import Tally

if TYPE_CHECKING:
    from undertow.transforms.tape.logbook import Logbook

_MOST_REPEATS = 256
# Making a shortcut takes as long as twenty launches, so it waits for as many that are alike. It
# waits for fewer if the kernel's last shortcut paid for itself.
_WORTH_A_SHORTCUT, _IF_IT_PAID = 20, 2


class Repeats:
    """The repeating launches of one launch tape. `close` must be called."""

    def __init__(self, saved_arrays: SavedArrays) -> None:
        self.programs: set[Program] = set()  # These have a `Repeat`.
        self.book: Logbook | None = None
        self._saved_arrays, self._stash = saved_arrays, Stash(saved_arrays)
        self._known: dict[tuple[Any, ...], Repeat | None] = {}

    def expect(self, record: Launched, slots: Slots, tally: Tally) -> None:
        """Notes a launch. The second on the same spans gets a `Repeat`."""
        if len(self._known) >= _MOST_REPEATS:
            self._known = {key: x for key, x in self._known.items() if x and _is_alive(key)}
            if len(self._known) >= _MOST_REPEATS // 2:
                self._known.clear()
        key = key_of(record.derivatives.program, slots)
        if key not in self._known:
            self._known[key] = None  # A view that was made for one launch never comes again.
        elif not (known := self._known[key]) or known.derivatives is not record.derivatives:
            self._known[key] = Repeat(record, tally)
            self.programs.add(key[0])

    def record(self, transform: Transform, program: Program, slots: Slots) -> Repeated | None:
        repeat = self._known.get(key_of(program, slots))
        if not (repeat and repeat.applies(transform, slots)):
            return None
        repeat.tally.launches += 1
        return repeat.record(self._saved_arrays, self._stash, slots)

    def is_worth_a_shortcut(self, repeat: Repeat) -> bool:
        has_paid = repeat.derivatives.shortcut_uses >= _WORTH_A_SHORTCUT
        least = _IF_IT_PAID if has_paid else _WORTH_A_SHORTCUT
        return repeat.steady >= least and (not self.book or self.book.lacks(repeat))

    def offer_shortcut(self, transform: Transform, call: Call) -> None:
        repeat = self._known.get(key_of(call.program, call.slots))
        if repeat and self.is_worth_a_shortcut(repeat) and device_among(call.slots) == "cpu":
            with compiler.lock:  # The import is late because the Python backend never loads LLVM.
                from undertow.transforms.tape.logbook import Logbook

            self.book = self.book or Logbook(self._stash)
            self.book.install(transform, repeat, call)

    def catch_up(self, records: list[Record]) -> int:
        """Adds the records of the launches that took a shortcut, and returns their number."""
        launches = 0
        for item in self.book.drain() if self.book else ():
            if isinstance(item, Repeat):
                records.append(Failed(item.derivatives, None, item.places, ()))
            else:
                records.append(item)
                launches += len(item.rows)
        self._saved_arrays.bytes += launches * OVERHEAD // 4
        return launches

    def close(self) -> None:
        if self.book:
            self.book.close()


def _is_alive(key: tuple[Any, ...]) -> bool:
    return all(reference() for reference in key[1:])
