"""Runs a trace on the CPU as tables of launches, with Python only at its callbacks."""

import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from undertow.backends import interface
from undertow.backends.cpu.executable import compile_together
from undertow.backends.llvm.arguments import packer
from undertow.backends.native.table import Address, Table
from undertow.ir.types import U8
from undertow.runtime import profiling
from undertow.runtime.array import copying
from undertow.runtime.launch.program import Program
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.pool import Lease
from undertow.runtime.memory.storage import Span, Storage, allocate
from undertow.runtime.options import Options
from undertow.transforms.tracing.planning import Arena
from undertow.transforms.tracing.trace import Buffer, Callback, Launch, Trace, View

_Rows = dict[tuple[str, str], list[int]]


class NativeReplay:
    """The tables of a trace.

    Their base addresses are those of the `external` buffers, which a run is given, then of the
    `constants`, then of the results, and last of the `arena`.
    """

    def __init__(self, trace: Trace, external: Sequence[Buffer], options: Options) -> None:
        self._trace, self._options = trace, options
        self._results = list(dict.fromkeys(view.buffer for view in trace.outputs))
        self._result_layouts = [dense(U8, (buffer.nbytes,)) for buffer in self._results]
        numbers = {buffer: k for k, buffer in enumerate(self._results)}
        self._outputs = [(numbers[x.buffer], x.offset, x.layout) for x in trace.outputs]
        filled = {x: x.contents for x in trace.last_uses if x.kind == "local" and x.contents}
        self.constants = list(filled.values())
        self._constant_addresses = [span.address for span in self.constants]
        self._contents = {buffer: (n, 0) for n, buffer in enumerate(filled, len(external))}
        self._places: dict[Buffer, Address] = {x: (n, 0) for n, x in enumerate(external)}
        first = len(external) + len(filled)
        self._places |= {buffer: (n, 0) for n, buffer in enumerate(self._results, first)}
        self.arena, self._arena_base = Arena(), first + len(self._results)
        self._samples: dict[Any, tuple[str, str, profiling.Sample]] = {}
        self._packers: dict[Program, Callable[..., bytes]] = {}
        # Each part has a table, the rows of each kernel and phase, and the callback that follows.
        self.parts: list[tuple[Table, _Rows, Callback | None]] = []
        self._table, self._names = Table(options.threads), _Rows()
        self._build()
        launches = {executable: args for *_, (executable, args, _) in self._samples.values()}
        compile_together(launches, options.threads)

    def _build(self) -> None:
        trace, started = self._trace, set[Buffer]()
        written, last_uses = trace.written, trace.last_uses
        for position, step in enumerate(trace.steps):
            buffers = dict.fromkeys(view.buffer for view in step.views())
            for buffer in buffers:
                if buffer.kind == "local" and buffer not in started:
                    started.add(buffer)
                    self._start(buffer, buffer in written)
            if isinstance(step, Callback):
                self._end_part(step)
            elif not step.program.is_idle:
                self._add_launch(step)
            for buffer in buffers:
                base, offset = self._places[buffer]
                if base == self._arena_base and last_uses[buffer] == position:
                    self.arena.give_back(offset, buffer.nbytes)
        for buffer in self._results:
            if buffer not in started:
                self._start(buffer, is_written=True)
        self._end_part(None)

    def _end_part(self, callback: Callback | None) -> None:
        self.parts.append((self._table, self._names, callback))
        self._table, self._names = Table(self._options.threads), _Rows()

    def _start(self, buffer: Buffer, is_written: bool) -> None:
        """Finds a place for a local buffer, and gives it its first contents."""
        contents = self._contents.get(buffer)
        if contents and not is_written and buffer not in self._places:
            self._places[buffer] = contents
            return
        if buffer not in self._places:
            self._places[buffer] = self._arena_base, self.arena.take(buffer.nbytes)
        if contents or buffer.is_zeroed:
            self._add_copy(self._places[buffer], contents, buffer.nbytes)

    def _address(self, view: View) -> Address:
        base, offset = self._places[view.buffer]
        return base, offset + view.offset

    def _add_copy(self, target: Address, source: Address | None, nbytes: int) -> None:
        if nbytes:
            self._table.add_copy(target, source, nbytes, copying.threads_for_copy(nbytes))
            self._name_row("copy" if source else "zeros", "forward")

    def _add_launch(self, step: Launch) -> None:
        program, slots = step
        if step.is_copy:
            self._add_copy(self._address(slots[1]), self._address(slots[0]), slots[0].layout.nbytes)
            return
        args, relocations, word = list(slots), list[int](), 0
        for k, slot in enumerate(slots):
            if type(slot) is View:
                base, offset = self._address(slot)
                args[k] = interface.View(offset, slot.layout.shape, slot.layout.strides)
                relocations += word, base
            elif type(slot) is Span:
                args[k] = slot.view
            word += 1 + 2 * len(program.function.params[k].shape)
        contiguities = [slots[k].layout.contiguity for k in program.arrays]
        executable: Any = program.executables.get((self._options, *contiguities))
        executable = executable or program.executable(self._options, contiguities)
        if program not in self._packers:
            self._packers[program] = packer(program.function.params)
        self._table.add(executable.call_table, self._packers[program](args, 0), relocations)
        self._name_row(program.name, program.phase)
        sample = executable, args, self._options.threads
        self._samples.setdefault(executable, (program.name, program.phase, sample))

    def _name_row(self, kernel: str, phase: str) -> None:
        self._names.setdefault((kernel, phase), []).append(self._table.count - 1)

    def __call__(self, addresses: Sequence[int]) -> list[Span]:
        """Returns the outputs."""
        results = [allocate(layout) for layout in self._result_layouts]
        self.run(addresses, [span.address for span in results])
        return [
            Span(results[k].storage, results[k].address + offset, layout)
            for k, offset, layout in self._outputs
        ]

    def run(self, external: Iterable[int], results: Iterable[int]) -> None:
        """Runs on these addresses. `results` has one for each distinct buffer of the outputs."""
        arena = Lease(self.arena.size) if self.arena.size else None
        addresses = [*external, *self._constant_addresses, *results, arena.address if arena else 0]
        bases = array.array("Q", addresses)
        for sample in self._samples.values() if profiling.active else ():
            profiling.remember(*sample)
        for table, names, callback in self.parts:
            if profiling.active:
                _profile(table, names, bases)
            else:
                table.run(bases)
            if callback:
                self._call_back(callback, bases)

    def _call_back(self, callback: Callback, bases: Sequence[int]) -> None:
        def span_of(view: View) -> Span:
            (base, offset), layout = self._address(view), view.layout
            address = bases[base] + offset
            return Span(Storage(address + layout.low, address + layout.high, None), address, layout)

        # The function gets copies, because it may keep what it is given.
        results = callback.call([copying.copy(span_of(view)) for view in callback.slots])
        for view, span in zip(callback.results, results, strict=True):
            host_memory.copy(span_of(view), span)


def _profile(table: Table, names: _Rows, bases: Any) -> None:
    seconds = table.run_timed(bases)
    for (name, phase), rows in names.items():
        profiling.count(name, phase, len(rows), float(seconds[rows].sum()))
