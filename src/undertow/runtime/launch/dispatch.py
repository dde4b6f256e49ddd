"""Launching a program, through the transforms in force.

Each transform that is running is a level. A launch goes to the innermost one, which hands launches
on to the level outside it, and the outermost hands them to `execute`. A level follows a storage by
leaving a mark on it, under its own key, so nested derivatives cannot be confused.
"""

import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple, Self

from undertow.errors import DifferentiationError, Location
from undertow.frontend.values.captures import Captures
from undertow.runtime import profiling
from undertow.runtime.devices import GPU_BACKENDS, device_among, opened
from undertow.runtime.launch import device_launch
from undertow.runtime.launch.program import Derivatives, Program
from undertow.runtime.memory.layout import strided
from undertow.runtime.memory.storage import Span, Storage
from undertow.runtime.options import settings

Slots = Sequence[Any]  # a span for each array, and a Python number for each scalar
Send = Callable[[Program, Slots], None]


class Call(NamedTuple):
    """A kernel's call from Python, whose slots are distinct, and the kernel's `Shortcuts`."""

    program: Program
    slots: Slots
    args: Sequence[Any]
    constants: Collection[int]  # positions in `args`
    captures: Captures
    shortcuts: Any


class _Running(threading.local):
    level: "Transform | None" = None


running = _Running()
live: set["Transform"] = set()  # in all threads
# Levels that may run launches again. While there is one, host code writes arrays only by launches.
replaying: set["Transform"] = set()


class Transform(ABC):
    """A transform, in force on this thread for the length of a `with`."""

    wants_call = False  # that led to the launch which it has just had

    def __init__(self) -> None:
        self.outer = outer = running.level
        self.outers: tuple[Transform, ...] = (outer, *outer.outers) if outer else ()
        self.send: Send = outer.launch if outer else execute
        self._followed: set[weakref.ref[Storage]] = set()

    @abstractmethod
    def launch(self, program: Program, slots: Slots) -> None: ...

    def allocated(self, span: Span, zeroed: bool) -> None:  # noqa: B027
        """`span` is the whole of a new storage, which holds zeros or nothing yet."""

    def offer_shortcut(self, call: Call) -> None:  # noqa: B027
        """Its chance to give the kernel a shortcut, if it `wants_call`."""

    def follow(self, storage: Storage, mark: Any) -> None:
        self._followed.add(weakref.ref(storage, self._followed.discard))
        storage.shadows[self] = mark

    def derivatives(self, program: Program, slots: Slots) -> Derivatives | None:
        """None if the launch changes nothing that this level follows or should follow."""
        active = tuple([k for k in program.floats if self in slots[k].storage.shadows])
        if not active:
            return None
        derivatives = program.derivatives(active)
        for k in derivatives.outputs:
            if slots[k].source is not None and k not in active:
                raise DifferentiationError(
                    f"`{program.name}` writes a value that is being differentiated into "
                    f"`{program.function.params[k].name}`, a plain array, where it would be lost",
                    caller(),
                    "make that array with ut.zeros, ut.empty or ut.asarray",
                )
        return derivatives if derivatives.outputs else None

    def __enter__(self) -> Self:
        live.add(self)
        running.level = self
        return self

    def __exit__(self, *error: object) -> None:
        """Values that outlive the transform are constants from here on."""
        running.level = self.outer
        while self._followed:
            if storage := self._followed.pop()():
                del storage.shadows[self]
        live.discard(self)
        replaying.discard(self)


def in_force() -> tuple[Transform, ...]:
    """On this thread, innermost first."""
    transform = running.level
    return (transform, *transform.outers) if transform else ()


@contextmanager
def outside(transform: Transform) -> Iterator[None]:
    """Runs host code as the level around `level` would."""
    inner, running.level = running.level, transform.outer
    try:
        yield
    finally:
        running.level = inner


def launch(program: Program, slots: Slots) -> None:
    transform = running.level
    if live and (transform is None or len(live) > len(transform.outers) + 1):
        require_reach(slots[k] for k in program.floats)
    if transform is None:
        execute(program, slots)
    else:
        transform.launch(program, slots)


def announce(span: Span, zeroed: bool) -> Span:
    """Tells the transforms in force of a new array."""
    transform = running.level
    while transform:
        transform.allocated(span, zeroed)
        transform = transform.outer
    return span


def require_reach(spans: Iterable[Span]) -> None:
    """Refuses values that are followed by a transform which would not see what is done to them."""
    reached = set(in_force())
    if any(span.is_active and not reached.issuperset(span.storage.shadows) for span in spans):
        raise DifferentiationError(
            "a value that is being differentiated is used where its transform cannot follow: "
            "in another thread, or in a custom function or rule that did not get it as an argument",
            caller(),
            "compute on the thread that called the transform, pass the value as an argument, "
            "or use ut.detach",
        )


def execute(program: Program, slots: Slots) -> None:
    """Runs the program, with no transform looking."""
    if program.is_idle:
        return
    for k in program.writes:
        if slots[k].storage.watchers:
            tell_watchers(program, slots, k)
    if program.shortcuts and program.shortcuts.call(*slots) is None:
        return
    options = settings.options
    if (opened or options.backend in GPU_BACKENDS) and device_launch.run(program, slots, options):
        return
    args, key = list(slots), [options]
    for k in program.arrays:
        span = args[k]
        args[k] = span.known().view
        key.append(span.layout.contiguity)
    executable = program.executables.get(tuple(key))
    if executable is None:
        executable = program.executable(
            options, [slots[k].layout.contiguity for k in program.arrays]
        )
    if profiling.active:
        start = time.perf_counter()
        executable.run(args, options.threads)
        profiling.count(program.name, program.phase, 1, time.perf_counter() - start)
    else:
        executable.run(args, options.threads)
        if options.is_native:
            _offer_shortcut(program, slots)


def broken_promise(program: Program, position: int, did: str) -> DifferentiationError:
    """For memory that was given to `ut.asarray`, and changed after the program `did` something."""
    name = program.function.params[position].name
    return DifferentiationError(
        f"the memory behind `{name}` was changed by another route after `{program.name}` {did}",
        caller(),
        "pass the plain array without ut.asarray, or write it through the ut.Array",
    )


def tell_watchers(program: Program, slots: Slots, position: int) -> None:
    """Of a write that the launch is about to make."""
    span = slots[position]
    rows = program.rows(position, slots, written=True) if position in program.banded else None
    (span if rows is None else band(span, rows)).before_write()


def relauncher(
    program: Program, slots: Slots, positions: Sequence[int]
) -> Callable[[Sequence[Any]], bool] | None:
    """Runs `program` again, with other addresses or numbers at `positions`; False if it cannot.

    It is for use straight after a launch on `slots`, while their memory has no watchers and does
    not move.
    """
    options = settings.options
    if not options.is_native or profiling.active or device_among(slots) != "cpu":
        return None
    if program.is_idle:
        return lambda _: True
    executable: Any = program.executable(
        options, [slots[k].layout.contiguity for k in program.arrays]
    )
    args = [x.view if type(x) is Span else x for x in slots]
    again: Callable[[Sequence[Any]], bool] = executable.rerunner(args, options.threads, positions)
    return again


def _offer_shortcut(program: Program, slots: Slots) -> None:
    """Makes one for the third launch of a kind, since that takes as long as ten launches."""
    key = (settings.options, *[x.layout.kind if type(x) is Span else type(x) for x in slots])
    program.launches[key] = count = program.launches.get(key, 0) + 1
    if count == 3:
        from undertow.backends.native.shortcut import Shortcuts
        from undertow.runtime.launch import shortcuts

        if shortcut := shortcuts.for_slots(program, slots):
            program.shortcuts = program.shortcuts or Shortcuts(lambda *slots: False)
            program.shortcuts.add(shortcut)


def band(span: Span, rows: range) -> Span:
    """`span[rows]`."""
    layout = span.layout
    rows = range(min(rows.start, layout.shape[0]), min(rows.stop, layout.shape[0]))
    part = strided(layout.dtype, (len(rows), *layout.shape[1:]), layout.strides)
    return span.seen_as(part, rows.start * layout.strides[0])


def caller() -> Location | None:
    """The innermost line being run that is neither this package's plumbing nor NumPy's."""
    frame: FrameType | None = sys._getframe(1)
    inside = ("undertow.runtime", "undertow.transforms", "undertow.frontend", "numpy", "contextlib")
    while frame and frame.f_globals.get("__name__", "").startswith(inside):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else None
