"""What `ut.jit` returns: a function that is recorded once for each kind of call."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Hashable
from typing import Any

from undertow.runtime.launch.dispatch import is_recording, running
from undertow.runtime.memory.storage import ValueNeeded
from undertow.transforms.derivatives import Gradient
from undertow.transforms.recorded_function import RecordedFunction
from undertow.transforms.tracing.calls import Call
from undertow.transforms.tracing.recorder import Recorder
from undertow.transforms.tracing.recording import FrameworkCapture, Recording, is_wrapped
from undertow.transforms.tracing.refusals import asks_for_value, value_needed

MakeRecorder = Callable[[], Recorder]

_MOST_KINDS = 256  # Past this number, the oldest recording is forgotten.


class Jitted(RecordedFunction):
    """A function and its recordings."""

    _transform = "jit"

    def __init__(self, f: Callable[..., Any], make_recorder: MakeRecorder = Recorder) -> None:
        super().__init__(f)
        self._make_recorder, self._lock = make_recorder, threading.RLock()
        self._framework_kinds: set[Hashable] = set()  # These capture a framework's arrays.
        self._recordings: dict[Hashable, Recording] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._f, args, kwargs)
        if not (is_wrapped() and call.key in self._framework_kinds):
            try:
                return self._run(call)
            except FrameworkCapture:
                self._framework_kinds.add(call.key)
        return self._f(*args, **kwargs)

    def _record(self, call: Call, recorder: Recorder, pinned: Collection[int]) -> Recording:
        try:
            return Recording(self._f, call, recorder, pinned)
        except (ValueNeeded, ValueError) as error:
            if not asks_for_value(error):
                raise
            if not is_recording() and any(span.storage.is_traced for span in call.spans):
                raise  # `wrap` is tracing, and may be able to run the function instead.
            raise value_needed(self._f, error, "jit", TypeError) from None

    def _run(self, call: Call) -> Any:
        return self.recording(call, self._make_recorder)(call)

    def recording(self, call: Call, make_recorder: MakeRecorder) -> Recording:
        """Returns the recording that suits this call, and makes it if need be."""
        pinned: dict[int, Hashable] = {}
        while True:
            key = call.key, make_recorder, *pinned.items()
            if (recording := self._recordings.get(key)) is None or recording.is_stale:
                with self._lock:  # Two recordings would both hide the arrays that `f` captures.
                    if (recording := self._recordings.get(key)) is None or recording.is_stale:
                        recording = self._record(call, make_recorder(), pinned)
                        self._remember(key, call, recording)
                call.find_storages()
            if not (aliases := recording.aliases(call)):
                return recording
            pinned |= aliases

    def _remember(self, key: Hashable, call: Call, recording: Recording) -> None:
        if recording.captures_framework_arrays:
            self._framework_kinds.add(call.key)
        if not recording.captures_traced_arrays:
            self._recordings[key] = recording
        if len(self._recordings) > _MOST_KINDS:
            self._recordings.pop(next(iter(self._recordings.copy())), None)


_FIRST_STAGE = functools.partial(Recorder, is_first_stage=True)
_CAREFUL = functools.partial(Recorder, is_final=True)
_SPECULATING = functools.partial(Recorder, is_final=True, speculates=True)


class JittedGradient(Jitted):
    """A jitted `grad` or `value_and_grad`, which is recorded in two stages.

    The function itself is recorded first, so its launches are fused before they are differentiated,
    and the launch tape saves less. Its gradient can then be recorded more than once, and in more
    than one way, without running the user's Python again.
    """

    def __init__(self, f: Gradient) -> None:
        super().__init__(f)
        self._staged = f.of(Jitted(f.function, _FIRST_STAGE))
        self._needs_values: set[Hashable] = set()  # Python takes the gradient of these kinds.

    def _record(self, call: Call, recorder: Recorder, pinned: Collection[int]) -> Recording:
        return Recording(self._staged, call, recorder, pinned)

    def _run(self, call: Call) -> Any:
        if running.transform or call.key in self._needs_values:
            args, kwargs = call.template.fill(call.variables)
            return self._staged(*args, **kwargs)
        try:
            recording = self.recording(call, _SPECULATING)
        except ValueNeeded:
            self._needs_values.add(call.key)
            return self._run(call)
        if not recording.expects_values:
            return recording(call)
        if recording.is_repeatable:
            with contextlib.suppress(Exception):  # An error that is real will come again.
                return recording(call)
        return self.recording(call, _CAREFUL)(call)
