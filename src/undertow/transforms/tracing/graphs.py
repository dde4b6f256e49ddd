"""Runs a trace on a GPU as one CUDA graph.

A graph holds addresses, but arguments and results move from call to call. So the small ones are
staged: they get a place among the temporaries, and are copied in before the launch or out after it.
All that lives on the host is staged too. The addresses of the rest pick one of a few graphs.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from undertow.backends import interface
from undertow.backends.cuda import Recorded
from undertow.backends.cuda.graphs import Builder, Graph, NeedsHost, measure
from undertow.ir.types import U8
from undertow.runtime.devices import GPU_BACKENDS, DeviceLease, gpu
from undertow.runtime.launch.device_launch import TRANSFER, on_gpu
from undertow.runtime.memory.device_memory import mirror
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span, allocate
from undertow.runtime.options import Options
from undertow.transforms.tracing.planning import Arena
from undertow.transforms.tracing.trace import Buffer, Launch, Trace, View

_LEAST_LAUNCHES = 3
_STAGED_FOR_EACH_LAUNCH = 256 << 10  # Copying so many bytes takes less time than a launch saves.
_MOST_GRAPHS = 8
_MOST_FOR_HOST = 1024  # A launch on fewer bytes of the host's is not worth ending the graph for.
_ALIGNMENT = 256


class _Extent(NamedTuple):
    """The bytes of a buffer that are used. A copy of them starts `skew` bytes into its block."""

    low: int
    nbytes: int
    skew: int = 0


class _Place(NamedTuple):
    """Where the caller has a buffer, or wants it."""

    buffer: Buffer
    device: str
    address: int


def graph_replay(
    trace: Trace, external: Sequence[Buffer], options: Options, fetched: int
) -> "GraphReplay | None":
    """Returns None if the trace cannot be one graph. Its last `fetched` outputs go to the host."""
    names = {buffer.device for buffer in trace.last_uses} - {"cpu"}
    if options.backend in GPU_BACKENDS:
        names.add(GPU_BACKENDS[options.backend])
    launches = [step for step in trace.steps if isinstance(step, Launch)]
    if options.debug or len(names) != 1 or not _LEAST_LAUNCHES <= len(launches) == len(trace.steps):
        return None
    if not all(_belongs_on_gpu(launch, options) for launch in launches):
        return None
    try:
        return GraphReplay(trace, launches, external, options, names.pop(), fetched)
    except NeedsHost:
        return None


def _belongs_on_gpu(launch: Launch, options: Options) -> bool:
    """Whether running it there neither takes work from the CPU, nor hides a mix of devices."""
    on_host = [view for view in launch.views() if view.buffer.device == "cpu"]
    if len(on_host) < len(launch.views()):
        is_value = (not view.layout.shape or view.layout.role != "array" for view in on_host)
        return launch.program.name == TRANSFER or all(is_value)
    nbytes = sum(view.layout.nbytes for view in on_host)
    return options.backend in GPU_BACKENDS or nbytes <= _MOST_FOR_HOST


class GraphReplay:
    """The graphs of a trace. A run is given the addresses of the `external` buffers."""

    def __init__(
        self,
        trace: Trace,
        launches: list[Launch],
        external: Sequence[Buffer],
        options: Options,
        device: str,
        fetched: int,
    ) -> None:
        self._trace, self._external, self._device = trace, external, gpu(device)
        self._launches = [(launch, _executable(launch, options, device)) for launch in launches]
        self._written, self._extents = trace.written, _extents(trace)
        # Each output has the device on which the caller wants it.
        first_fetched = len(trace.outputs) - fetched
        self._outputs = [
            (view, "cpu" if k >= first_fetched else view.buffer.device)
            for k, view in enumerate(trace.outputs)
        ]
        self._contents = {
            buffer: buffer.contents if buffer.device == device else mirror(buffer.contents, device)
            for buffer in self._extents
            if buffer.kind == "local" and buffer.contents
        }
        self._plan()

    def _plan(self) -> None:
        """Finds what the kernels need, chooses the buffers to stage, and lays out the block."""
        anywhere = dict.fromkeys(self._extents, _ALIGNMENT)
        needs = measure(self._device, partial(self._add_nodes, anywhere))
        most_staged = _STAGED_FOR_EACH_LAUNCH * len(self._launches)
        results = {view.buffer for view, name in self._outputs if name != "cpu"}
        self._in_place = [
            buffer
            for buffer, extent in self._extents.items()
            if (buffer.kind != "local" or buffer in results)
            and buffer.device != "cpu"
            and extent.nbytes > most_staged
            # A graph that may have to be repeated must leave its inputs as they were.
            and not (needs.can_run_out and buffer.kind != "local" and buffer in self._written)
        ]
        changing = self._written | {view.buffer for view in self._trace.outputs}
        self._constants = {
            buffer: span.address
            for buffer, span in self._contents.items()
            if buffer not in changing
        }
        self._offsets, size = self._lay_out({*self._in_place, *self._constants})
        self._scratch = size + -size % _ALIGNMENT
        self._size = self._scratch + needs.scratch_bytes
        self._graphs: dict[tuple[int, ...], Graph] = {}

    def _lay_out(self, elsewhere: set[Buffer]) -> tuple[dict[Buffer, int], int]:
        """Returns where each buffer's byte 0 lies in the block, and the size of the block."""
        arena, starts, last_uses = Arena(), dict[Buffer, int](), self._trace.last_uses
        sizes = {b: e.skew + e.nbytes for b, e in self._extents.items() if b not in elsewhere}

        def place(buffers: Iterable[Buffer]) -> None:
            for buffer in buffers:
                if buffer in sizes and buffer not in starts:
                    starts[buffer] = arena.take(sizes[buffer])

        place(self._external)
        for position, (launch, _) in enumerate(self._launches):
            place(buffers := dict.fromkeys(view.buffer for view in launch.views()))
            for buffer in buffers:
                if buffer.kind == "local" and buffer in sizes and last_uses[buffer] == position:
                    arena.give_back(starts[buffer], sizes[buffer])
        place(sizes)
        extents = self._extents
        return {b: at + extents[b].skew - extents[b].low for b, at in starts.items()}, arena.size

    def _add_nodes(self, addresses: dict[Buffer, int], builder: Builder) -> None:
        unstarted = {buffer: None for buffer in self._extents if buffer.kind == "local"}

        def start(buffer: Buffer) -> None:
            del unstarted[buffer]
            contents = self._contents.get(buffer)
            if contents and buffer.nbytes and contents.address != addresses[buffer]:
                builder.copy(addresses[buffer], contents.address, buffer.nbytes)
            elif buffer.is_zeroed and buffer.nbytes and not contents:
                builder.clear(addresses[buffer], buffer.nbytes)

        def argument(slot: Any) -> Any:
            if type(slot) is not View:
                return slot.view if type(slot) is Span else slot
            if slot.buffer in unstarted:
                start(slot.buffer)
            layout = slot.layout
            return interface.View(
                addresses[slot.buffer] + slot.offset, layout.shape, layout.strides
            )

        for launch, executable in self._launches:
            args = [argument(slot) for slot in launch.slots]
            if launch.is_copy and (nbytes := launch.slots[0].layout.nbytes):
                builder.copy(args[1].address, args[0].address, nbytes)
            elif not (launch.is_copy or launch.program.is_idle):
                executable.run(args, 1)
        for buffer in list(unstarted):
            start(buffer)

    def __call__(self, addresses: Sequence[int]) -> list[Span]:
        """Returns the outputs."""
        results = {
            (view.buffer, name): allocate(dense(U8, (view.buffer.nbytes,)), name)
            for view, name in dict.fromkeys(self._outputs)
        }
        pairs = zip(self._external, addresses, strict=True)
        given = [_Place(b, b.device, at) for b, at in pairs if b in self._extents]
        made = [_Place(buffer, name, span.address) for (buffer, name), span in results.items()]
        with (device := self._device):
            while not self._try(given, made):
                self._plan()
            if device.may_fail:
                device.suspects.update(span.storage for span in results.values())
        starts = [results[view.buffer, name] for view, name in self._outputs]
        return [
            Span(start.storage, start.address + view.offset, view.layout)
            for start, view in zip(starts, self._trace.outputs, strict=True)
        ]

    def _try(self, given: list[_Place], made: list[_Place]) -> bool:
        """Returns False if a tape ran out, and then leaves the arguments as they were."""
        device, block = self._device, DeviceLease(self._size, self._device.name)
        theirs = {buffer: at for buffer, name, at in (*given, *made) if name != "cpu"}
        in_place = {buffer: theirs[buffer] for buffer in self._in_place}

        def address(buffer: Buffer) -> int:
            return in_place.get(buffer) or block.address + self._offsets[buffer]

        for buffer, name, at in given:
            low, nbytes, _ = self._extents[buffer]
            if nbytes and buffer not in in_place:
                copy_in = device.upload if name == "cpu" else device.copy
                copy_in(address(buffer) + low, at + low, nbytes)
        if not self._graph(block.address, in_place).launch():
            return False
        written = [each for each in given if each.buffer in self._written]
        for buffer, name, at in written + made:
            low, nbytes, _ = self._extents[buffer]
            if nbytes and at != address(buffer):
                copy_out = device.start_download if name == "cpu" else device.copy
                copy_out(at + low, address(buffer) + low, nbytes)
        # Another library may be able to read an argument, so an error cannot wait for later.
        if any(name == "cpu" for _, name, _ in written + made) or (written and device.may_fail):
            device.wait()
        return True

    def _graph(self, block: int, in_place: dict[Buffer, int]) -> Graph:
        key = block, *in_place.values()
        graph = self._graphs.pop(key, None)
        if not graph:
            addresses = {buffer: block + offset for buffer, offset in self._offsets.items()}
            add_nodes = partial(self._add_nodes, addresses | self._constants | in_place)
            graph = Graph(self._device, add_nodes, block + self._scratch)
            if len(self._graphs) == _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = graph  # The most recently used comes last.
        return graph


def _executable(launch: Launch, options: Options, device: str) -> interface.Executable:
    program, slots = launch
    contiguities = [slots[k].layout.contiguity for k in program.arrays]
    key = [Recorded, device, options.deterministic, *contiguities]
    return on_gpu(Recorded, program, options, device, key)


def _extents(trace: Trace) -> dict[Buffer, _Extent]:
    views: dict[Buffer, list[View]] = {}
    for view in (*(view for step in trace.steps for view in step.views()), *trace.outputs):
        views.setdefault(view.buffer, []).append(view)
    return {buffer: _extent(buffer, used) for buffer, used in views.items()}


def _extent(buffer: Buffer, views: list[View]) -> _Extent:
    views = [view for view in views if view.layout.size]
    if buffer.kind == "local" or not views:
        return _Extent(0, buffer.nbytes if buffer.kind == "local" else 0)
    low = min(view.offset + view.layout.low for view in views)
    high = max(view.offset + view.layout.high for view in views)
    widest = max(views, key=lambda view: view.layout.dtype.size)
    return _Extent(low, high - low, (low - widest.offset) % widest.layout.dtype.size)
