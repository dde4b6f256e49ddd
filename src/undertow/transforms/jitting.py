"""`ut.jit`, which records a function's launches once for each kind of call, and replays them."""

import functools
import traceback
import types
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from undertow.errors import Location, is_library_file, located, users_line
from undertow.frontend.definitions.pickling import PicklesAsFunction
from undertow.runtime.memory.storage import ValueNeeded
from undertow.transforms.arguments import name_of, require_callable
from undertow.transforms.tracing.calls import Call
from undertow.transforms.tracing.recorder import Recorder
from undertow.transforms.tracing.recording import Recording

_MOST_KINDS = 256  # Past this number, the oldest recording is forgotten.


class Jitted(PicklesAsFunction):
    """What `jit` returns."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self.__name__ = self.__qualname__ = name_of(f)
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._recordings: dict[Hashable, Recording] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._f, args, kwargs)
        try:
            return self._run(call)
        except (ValueNeeded, ValueError) as error:
            # NumPy hides what `__float__` raises, when it is assigning an element of an array.
            if not any(isinstance(each, ValueNeeded) for each in (error, error.__cause__)):
                raise
            raise _value_needed(self._f, error) from None

    def _run(self, call: Call) -> Any:
        return self.recording(call)(call)

    def recording(self, call: Call, make_recorder: Callable[[], Recorder] = Recorder) -> Recording:
        """Returns the recording that suits this call, and makes it if need be."""
        pinned: dict[int, Hashable] = {}
        while True:
            key = call.key, make_recorder, *pinned.items()
            if (recording := self._recordings.get(key)) is None:
                recording = Recording(self._f, call, make_recorder(), pinned)
                call.find_storages()
                if not recording.captures_traced_arrays:
                    self._remember(key, recording)
            if not (aliases := recording.aliases(call)):
                return recording
            pinned |= aliases

    def _remember(self, key: Hashable, recording: Recording) -> None:
        self._recordings[key] = recording
        if len(self._recordings) > _MOST_KINDS:
            self._recordings.pop(next(iter(self._recordings.copy())), None)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _state(self) -> dict[str, Any]:
        return {"f": self._f}

    def _restore(self, **state: Any) -> None:
        type(self).__init__(self, **state)

    def __reduce__(self) -> Any:
        """Pickles `f` by its own name, unless `jit` was its decorator and so took that name."""
        return super().__reduce__() if self._is_found_by_name() else (jit, (self._f,))

    def __repr__(self) -> str:
        return f"<jit of {name_of(self._f)}>"


def _value_needed(f: Any, cause: Exception) -> TypeError:
    frames = traceback.extract_tb(cause.__traceback__)
    own = [
        x for x in frames if not (is_library_file(x.filename) or "numpy" in Path(x.filename).parts)
    ]
    message = located(
        f"`{name_of(f)}` needs the value of an array in Python, but ut.jit only records launches, "
        "and has not computed it",
        Location(own[-1].filename, own[-1].lineno or 0) if own else users_line(),
        "move the branch or loop into a @ut.kernel, use ut.where, pass a size or a flag as an int, "
        "or call the library from a @ut.custom function",
    )
    return TypeError(message).with_traceback(cause.__traceback__)


def jit(f: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `f` as one compiled program, which is recorded once for each kind of call.

    Python's own side effects happen only while it is recorded. `f` receives its array and float
    arguments as `ut.Array`s, whose values its host code cannot read. Other arguments must be
    hashable. Arrays that it captures or writes are used in place.
    """
    require_callable(f, "jit")
    return f if isinstance(f, Jitted) else Jitted(f)
