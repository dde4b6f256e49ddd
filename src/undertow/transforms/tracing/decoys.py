"""Notices when Python uses a plain array that a recorded launch writes.

That launch has not run, so whatever is read from the array is stale, and nothing tells us when
NumPy or PyTorch reads. So until the recording ends, the arrays over that memory point at a decoy,
a mapping of the same size that nothing else uses. Kernels that are given them still find the real
memory. The operating system knows whether a page of the decoy has been touched.
"""

import mmap
import sys
import weakref
from collections.abc import Iterable, Iterator
from traceback import walk_tb
from types import FrameType
from typing import Any

import numpy as np

from undertow.errors import is_library_file, located, users_line
from undertow.runtime.memory import foreign
from undertow.runtime.memory.host_memory import address_of, set_address
from undertow.runtime.memory.pool import ALIGNMENT
from undertow.runtime.memory.storage import Span, Storage, ValueNeeded, registry
from undertow.system import is_touched
from undertow.transforms.tracing.reachable import reachable
from undertow.transforms.tracing.shared_memory import tensor_under


class Decoys:
    """The decoys of the recording that runs below the frame `top`. `close` must be called."""

    def __init__(self, top: FrameType) -> None:
        self._top: FrameType | None = top
        self._outermost: list[FrameType] = []  # This is the frame of the user's function.
        self._hidden: dict[Storage, _Hidden] = {}

    def __contains__(self, storage: Storage) -> bool:
        return storage in self._hidden

    def hide(self, storage: Storage, source: Any, description: str) -> None:
        """Hides memory that a launch writes, through the array `source` if there is one."""
        arrays: list[Any] = [*_with_bases(source)]
        if storage not in self._hidden:
            frames = [*self._users_frames()]
            self._hidden[storage], self._outermost = _Hidden(storage, description), frames[-1:]
            arrays += [*_with_bases(storage.owner), tensor_under(storage)]
            arrays += _arrays_in_reach(frames)
        self._hidden[storage].hide(arrays)

    def _users_frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._top:
            if _runs_users_code(frame):
                yield frame
            frame = frame.f_back

    def verify(self, span: Span | None = None) -> None:
        """Raises if Python has used the array under `span`, or by default any hidden array."""
        for hidden in [self._hidden[span.storage]] if span else self._hidden.values():
            hidden.verify()

    def reveal(self) -> None:
        """Points the arrays at their own memory, those made since they were hidden too."""
        if not self._hidden:
            return
        error, traceback = sys.exc_info()[1:]  # Its handler or a debugger may look at views.
        frames = [frame for frame, _ in walk_tb(traceback) if _runs_users_code(frame)]
        arrays = _arrays_in_reach([*self._outermost, *frames], error)
        for hidden in self._hidden.values():
            hidden.reveal(arrays)

    def hide_again(self) -> None:
        for hidden in self._hidden.values():
            hidden.hide([*hidden.arrays.values()])

    def close(self) -> None:
        """It may be called again, as it must be if Ctrl-C stops it."""
        self.reveal()
        self._top, self._outermost, self._hidden = None, [], {}


class _Hidden:
    """One storage and its decoy. `arrays` has, by `id`, those that were pointed at the decoy."""

    def __init__(self, real: Storage, description: str) -> None:
        self._description, self._at = description, users_line()
        self.arrays: dict[int, Any] = {}
        self._pages = np.frombuffer(mmap.mmap(-1, real.nbytes + ALIGNMENT), np.uint8)
        start = address_of(self._pages) + real.start % ALIGNMENT
        self._decoy = foreign.Decoy(start, start + real.nbytes, self._pages)
        self._decoy.real = real
        registry.add(self._decoy)
        self._twins: dict[int, Any] = {}  # A hidden tensor has swapped memory with one of these.

    def hide(self, objects: list[Any]) -> None:
        real, decoy = self._decoy.real, self._decoy
        for x in objects:
            if type(x) is memoryview and _is_view_of(x, real):  # It cannot be pointed elsewhere.
                raise self._error()
            if (block := _block_within(x, real)) is not None:
                start = block.data_ptr() - real.start + real.start % ALIGNMENT
                part = self._pages[start : start + block.nbytes()]
                twin = sys.modules["torch"].from_numpy(part).untyped_storage()
                self.arrays[id(x)], self._twins[id(x)] = x, (block, twin)
                block._swap_data_ptr_(twin)
        for array in _within(objects, real):
            self.arrays[id(array)] = array
            if not isinstance(array.base, np.ndarray):  # A view of it may never be found again.
                weakref.finalize(array, id, self._pages)
            set_address(array, address_of(array) - real.start + decoy.start)

    def reveal(self, others: Iterable[Any]) -> None:
        real, decoy = self._decoy.real, self._decoy
        for array in _within([*self.arrays.values(), *others], decoy):
            self.arrays[id(array)] = array
            set_address(array, address_of(array) - decoy.start + real.start)
        for block, twin in self._twins.values():
            if decoy.start <= block.data_ptr() < decoy.end:
                block._swap_data_ptr_(twin)

    def verify(self) -> None:
        if is_touched(address_of(self._pages), self._pages.nbytes):
            raise self._error()

    def _error(self) -> ValueNeeded:
        return ValueNeeded(
            located(
                f"Python uses the plain array that is {self._description} after this launch, "
                "which has only been recorded, and so has not written it",
                self._at,
                "make the array with ut.zeros or ut.asarray and use that ut.Array; move a "
                "branch on its contents into a @ut.kernel",
            )
        )


def _runs_users_code(frame: FrameType) -> bool:
    return not is_library_file(frame.f_code.co_filename)


def _is_view_of(view: memoryview, storage: Storage) -> bool:
    try:
        return any(True for _ in _within([view.obj], storage))
    except ValueError:  # It has been released.
        return False


def _within(objects: Iterable[Any], storage: Storage) -> Iterator[np.ndarray]:
    """Yields those that are NumPy arrays over the storage."""
    arrays = (x for x in objects if isinstance(x, np.ndarray))
    return (x for x in arrays if x.size and storage.start <= address_of(x) < storage.end)


def _tensor_types() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    return (torch.Tensor, torch.nn.Parameter) if torch else ()


def _block_within(x: Any, storage: Storage) -> Any:
    """Returns the block that all views of a tensor share, if `x` is a tensor over the storage."""
    if type(x) not in _tensor_types() or not x.is_cpu or x.layout != sys.modules["torch"].strided:
        return None
    if sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(x):
        return None
    block = x.untyped_storage()
    start = block.data_ptr()
    return block if storage.start <= start < start + block.nbytes() <= storage.end else None


def _with_bases(array: Any) -> Iterator[np.ndarray]:
    while isinstance(array, np.ndarray):
        yield array
        array = array.base


def _arrays_in_reach(frames: Iterable[FrameType], *others: Any) -> list[Any]:
    return reachable(frames, others, (np.ndarray, memoryview, *_tensor_types()))
