"""Launches a program through the running transforms.

A launch goes to the innermost transform of its thread. Each transform sends launches on to the one
around it, and the outermost sends them to `execute`. A storage is active in a transform if it has a
shadow under that transform's key, so nested derivatives cannot be confused.
"""

import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from undertow.errors import DifferentiationError, users_line
from undertow.runtime import profiling
from undertow.runtime.devices import GPU_BACKENDS, opened
from undertow.runtime.launch import device_launch
from undertow.runtime.launch.direct import DirectLaunches
from undertow.runtime.launch.program import Derivatives, Program
from undertow.runtime.launch.program import Slots as Slots
from undertow.runtime.launch.promises import PromiseCheck, ViewCheck, warn_of_view
from undertow.runtime.memory import foreign
from undertow.runtime.memory.storage import Borrowed, Span, Storage, ValueNeeded, split_complex
from undertow.runtime.options import settings
from undertow.system import register_at_fork

Send = Callable[[Program, Slots], None]
T = TypeVar("T")


class _Running(threading.local):
    transform: "Transform | None" = None  # This is the thread's innermost transform.
    is_rehearsing = False  # True while a recorder runs a callback to learn what it returns.


running = _Running()
live: set["Transform"] = set()  # These are the running transforms of all threads.
# These transforms may run launches again. While there is one, host code writes only by launches.
replaying: set["Transform"] = set()
_view_checks: dict["Transform", ViewCheck] = {}  # Few transforms have one.


class Transform(ABC):
    """Intercepts the launches that this thread makes during `run`."""

    promises: PromiseCheck | None = None
    is_recorder = False  # True if it lists launches for `ut.jit`, and runs none. It is outermost.
    is_final = False  # True for a recorder whose launches no transform will ever see.
    speculates = False  # True for a recorder that can test values afterwards, and start again.
    hidden: tuple["Transform", ...] = ()  # These were running when a recorder began.

    def __init__(self) -> None:
        self.outer = outer = running.transform
        self.outers: tuple[Transform, ...] = (outer, *outer.outers) if outer else ()
        self.depth: int = outer.depth + 1 if outer else 1  # This many transforms see its launches.
        self.send: Send = outer.launch if outer else execute
        self._active: set[weakref.ref[Storage]] = set()
        self._forget = self._active.discard
        self._pinned: list[Storage] = []
        self._prune_at = 2

    @abstractmethod
    def launch(self, program: Program, slots: Slots) -> None: ...

    def allocated(self, span: Span, zeroed: bool) -> None:  # noqa: B027
        """Called for each new array. `span` is its whole storage, and holds zeros if `zeroed`."""

    def depends_on(self, mask: Span) -> None:  # noqa: B027
        """Called on a recorder when the contents of a mask decide which launches are made."""

    def expect(self, number: Span, test: Callable[[float], bool]) -> None:
        """Called on a recorder that `speculates`, to have a value tested at each run."""
        raise NotImplementedError

    def fixes(self, span: Span) -> None:  # noqa: B027
        """Called on a recorder when Python takes numbers from an array, which no replay will do."""

    def assigns(self, owner: Any, name: str) -> None:  # noqa: B027
        """Called on the outermost transform before a kernel's assignment to an attribute."""

    def in_place_of_view(self, base: Span, copy: Span) -> Span:
        """Called on a recorder for a view of `base` whose address only a value can give."""
        raise ValueNeeded

    def prefer_reverse(self) -> None:  # noqa: B027
        """Called ahead of host code that may have only a reverse derivative."""

    def inspected(self) -> None:  # noqa: B027
        """Called when host code looks at an active value in a way that has no derivative."""

    def activate(self, storage: Storage, shadow: Any) -> None:
        """Makes `storage` active in this transform."""
        self._active.add(weakref.ref(storage, self._forget))
        storage.shadows[self] = shadow
        if storage.is_foreign and not isinstance(storage, Borrowed):
            self._pin(storage)

    def _pin(self, storage: Storage) -> None:
        """Keeps another library's memory active for as long as its arrays can lead back to it."""
        if len(self._pinned) >= self._prune_at:
            self._pinned = list(filter(foreign.is_held_elsewhere, self._pinned))
            self._prune_at = 2 * len(self._pinned) + 2
        self._pinned.append(storage)

    def derivatives(self, program: Program, slots: Slots) -> Derivatives | None:
        """Returns the launch's derivatives, or None if it neither writes nor makes active data."""
        active: tuple[int, ...] = ()
        for k in program.floats:
            if self in slots[k].storage.shadows:
                active += (k,)
        if not active:
            return None
        derivatives = program.derivatives(active)
        for k in derivatives.outputs:
            if k not in active and (slots[k].is_volatile or self.promises):
                self._require_hidden_from_numpy(slots[k], program, k)
        return derivatives if derivatives.outputs else None

    def _require_hidden_from_numpy(self, span: Span, program: Program, position: int) -> None:
        """Refuses to put active values where NumPy could read or overwrite them unnoticed."""
        if span.source is not None:
            fault = "a plain array, where its derivative would be lost"
            cure = "make that array with ut.zeros or ut.empty"
        elif span.is_volatile and not self.promises:
            warn_of_view(program.describe(position))
            _view_checks.setdefault(self, ViewCheck(self))
            return
        elif span.is_volatile:
            fault = "which still has a view from np.asarray or DLPack, where no derivative can go"
            cure = "delete that view first, and take a new one when the transform has returned"
        elif span.is_promised and foreign.is_held_elsewhere(span.storage):
            fault = "which the array given to ut.asarray also shows, without any derivative"
            cure = "debug=True cannot see NumPy read it; drop that array, or use ut.zeros instead"
        else:
            return
        raise DifferentiationError(
            f"a value that is being differentiated is written into {program.describe(position)}, "
            + fault,
            users_line(),
            cure,
        )

    def run(self, body: Callable[[], T]) -> T:
        """Calls `body` under this transform.

        This is not a context manager because Ctrl-C can arrive before the first line of an
        `__exit__`. Here it cannot arrive before the assignment, and `_stop` can be repeated.
        """
        try:
            self._start()
            result = body()
            if self in _view_checks:
                _view_checks[self].verify()
            return result
        finally:
            running.transform = self.outer
            try:
                self._stop()
            except BaseException:
                self._stop()
                raise

    def _start(self) -> None:
        live.add(self)
        running.transform = self

    def _stop(self) -> None:
        """Makes the values that outlive the transform constants."""
        for reference in list(self._active):
            if storage := reference():
                storage.shadows.pop(self, None)
        self._active.clear()
        self._pinned.clear()
        if self in _view_checks:
            _view_checks[self].close()
            del _view_checks[self]
        live.discard(self)
        replaying.discard(self)


def in_force() -> tuple[Transform, ...]:
    """Returns the running transforms of this thread, innermost first."""
    transform = running.transform
    return (transform, *transform.outers) if transform else ()


def outermost() -> Transform | None:
    transform = running.transform
    return transform.outers[-1] if transform and transform.outers else transform


def is_recording() -> bool:
    """Whether this thread's launches end at a recorder, and so do not run now."""
    transform = outermost()
    return transform is not None and transform.is_recorder


def is_differentiating() -> bool:
    """Whether a derivative is being taken on this thread, inside or around a recorder."""
    first = outermost()
    return first is not None and not all(x.is_recorder for x in (*in_force(), *first.hidden))


def without_transforms(f: Callable[..., T], /, *args: Any) -> T:
    """Calls `f` so that the transforms running on this thread do not see its launches."""
    outer = running.transform
    try:
        running.transform = None
        return f(*args)
    finally:
        running.transform = outer


def _stop_other_threads() -> None:
    """Ends, in a forked child, the transforms of the threads that were left in the parent."""
    for transform in live.union(replaying).difference(in_force()):
        Transform._stop(transform)


register_at_fork(after_in_child=_stop_other_threads)


class outside:
    """A `with` block whose launches skip `transform` and go to the one around it.

    If Ctrl-C skips `__exit__`, the `run` that the exception passes through repairs the state.
    """

    def __init__(self, transform: Transform) -> None:
        self._outer = transform.outer

    def __enter__(self) -> None:
        self._inner, running.transform = running.transform, self._outer

    def __exit__(self, *error: object) -> None:
        running.transform = self._inner


def launch(program: Program, slots: Slots) -> None:
    """Runs a program through the running transforms."""
    if program.takes_complex:
        slots = split_complex(slots)
    transform = running.transform
    if live and len(live) > (transform.depth if transform else 0):
        require_reach(slots[k] for k in program.floats)
    if transform is None:
        execute(program, slots)
    elif settings.options.debug:
        _launch_debugging(transform, program, slots)
    else:
        if _view_checks:
            _check_views(ViewCheck.before_launch, program, slots)
        transform.launch(program, slots)
        if _view_checks:  # The launch itself may have made the first.
            _check_views(ViewCheck.after_launch, program, slots)


def _check_views(
    step: Callable[[ViewCheck, Program, Slots], None], program: Program, slots: Slots
) -> None:
    for transform in in_force():
        if transform in _view_checks:
            step(_view_checks[transform], program, slots)


def _launch_debugging(transform: Transform, program: Program, slots: Slots) -> None:
    checks = [each.promises for each in in_force() if each.promises]
    for check in checks:
        check.before_launch(program, slots)
    transform.launch(program.called_from(users_line()), slots)
    for check in checks:
        check.after_launch(program, slots)


def announce(span: Span, zeroed: bool) -> Span:
    """Tells the running transforms of a new array."""
    transform = running.transform
    while transform:
        transform.allocated(span, zeroed)
        transform = transform.outer
    return span


def inspect_values(span: Span) -> Span:
    """Returns `span`, for host code that will compare or detach it, and tells its transforms."""
    for transform in list(span.storage.shadows):
        transform.inspected()
    return span


def for_python(span: Span) -> Span:
    """Returns `span`, for host code that will take numbers from it, and tells a recorder."""
    if (first := outermost()) and first.is_recorder:
        first.fixes(span)
    return span


def require_reach(spans: Iterable[Span]) -> None:
    """Refuses values that are active in a transform which does not see this thread's launches."""
    first = outermost()
    reached = {*in_force(), *(first.hidden if first else ())}
    if any(span.is_active and not reached.issuperset(span.storage.shadows) for span in spans):
        raise DifferentiationError(
            "a value that is being differentiated is used where its transform cannot see it: "
            "in another thread, or in a custom function or rule that did not get it as an argument",
            users_line(),
            "compute on the thread that called the transform, pass the value as an argument, "
            "or use ut.detach",
        )


def execute(program: Program, slots: Slots) -> None:
    """Runs a program on its backend. No transform sees the launch."""
    if program.is_idle:
        return
    for k in program.writes:
        if slots[k].storage.watchers:
            tell_watchers(program, slots, k)
    options, signature = settings.options, None
    if program.direct and not profiling.active:
        if (signature := program.direct.launch(slots, options)) is True:
            return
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
        if options.is_native:
            profiling.remember(program.name, program.phase, (executable, args, options.threads))
    else:
        executable.run(args, options.threads)
        if signature and options.is_native:
            program.direct.add(signature, program, slots, options)
        elif options.is_native and not program.direct:
            program.direct = DirectLaunches()


def tell_watchers(program: Program, slots: Slots, position: int) -> None:
    """Tells the watchers of one array which part of it the launch is about to write."""
    box = program.write_footprint.box(position, slots) if program.takes_integers else None
    slots[position].within(box).before_write()
