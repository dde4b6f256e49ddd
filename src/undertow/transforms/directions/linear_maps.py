"""A Jacobian as a matrix that is known only by its products.

The matrix joins all outputs and all inputs, flattened. A launch tape gives its transpose, and the
transpose of that is the forward derivative.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from undertow.autodiff.linearity import is_linear
from undertow.backends.locks import compiler_lock
from undertow.caching import cached_property
from undertow.ir.types import F32, DType
from undertow.passes.labels import Labels
from undertow.passes.widen import Direction
from undertow.runtime.array import copying, indexing
from undertow.runtime.array.host_array import as_span
from undertow.runtime.launch.program import Derivatives, Program, Slots
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span, allocate
from undertow.runtime.options import config
from undertow.transforms.derivatives import Recording
from undertow.transforms.directions import traces
from undertow.transforms.directions.programs import Kind
from undertow.transforms.reverse import Reverse


class LinearMap(ABC):
    """Its products take and fill matrices of any strides, with a column for each direction."""

    def __init__(self, shape: tuple[int, int], dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype

    @abstractmethod
    def multiply(self, x: Span, out: Span) -> None: ...

    @abstractmethod
    def reach(self, labels: Span, out: Span) -> None:
        """Takes an int32 label for each column, and gives each row the greatest that it depends on.

        0 stands for none. Where several meet, it may give a greater label than any of them.
        """

    @abstractmethod
    def transposed(self) -> "LinearMap | None":
        """Returns None if a custom rule stands in the way."""

    def structure(self) -> Hashable | None:
        """Returns all that `reach` depends on, unless that has floats."""
        return None

    def fill(self, matrix: Span) -> None:
        """Writes out the matrix itself, as its product with the identity."""
        size = self.shape[1]
        # Each row of the identity is a window on one vector, which stays in cache.
        unit = np.zeros(2 * size - 1, self.dtype.numpy)
        unit[size - 1] = 1
        identity = indexing.restride(copying.copy(as_span(unit)), (size, size), (-1, 1), size - 1)
        self.multiply(identity, matrix)


def pullback_of(recording: Recording, inputs: Sequence[Span], stack: ExitStack) -> LinearMap:
    """Returns the transposed Jacobian. It lasts as long as `recording` and `stack`."""
    outputs = recording.outputs.spans
    dtypes = {span.layout.dtype for span in (*inputs, *outputs)}
    dtype = max([*dtypes, *[F32] * (len(dtypes) > 1)], key=lambda each: each.size)
    shape = total_size(inputs), total_size(outputs)

    def pull(x: Span, out: Span) -> None:
        seeds = [_conformed(part, y) for part, y in zip(_parts(x, outputs), outputs, strict=True)]
        for part, result in zip(_parts(out, inputs), recording.pull(seeds), strict=True):
            copying.assign(part, result)

    tape = recording.transform
    if shape[1] > 1 and tape.only_launches and (found := traces.record(pull, shape, dtype)):
        return _Recorded(*found, dtype)
    tape.expects_nans = True
    return _OneAtATime(pull, shape, dtype, None if tape.runs_host_code else stack)


def total_size(spans: Sequence[Span]) -> int:
    return sum(span.layout.size for span in spans)


def _parts(vector: Span, like: Sequence[Span]) -> Iterator[Span]:
    start = 0
    for span in like:
        yield vector.seen_as(dense(vector.layout.dtype, span.shape), start)
        start += span.layout.size


def _conformed(part: Span, like: Span) -> Span:
    if part.layout.dtype is not like.layout.dtype:
        copying.assign(converted := allocate(dense(like.layout.dtype, like.shape)), part)
        part = converted
    return copying.moved(part, like.storage.device)


class _Recorded(LinearMap):
    """Each run of its trace carries many directions."""

    def __init__(self, trace: traces.LinearTrace, saved: list[Span], dtype: DType) -> None:
        super().__init__(trace.shape, dtype)
        self._trace, self._saved = trace, saved

    def multiply(self, x: Span, out: Span) -> None:
        self._apply(Direction, x, out)

    def reach(self, labels: Span, out: Span) -> None:
        self._apply(Labels, labels, out)

    def _apply(self, kind: Kind, x: Span, out: Span) -> None:
        count, most = x.shape[1], self._trace.widths[out.layout.strides[1] == 1]
        runs = -(-count // most)
        width = min(count, most, -(-count // (8 * runs)) * 8)
        for start in range(0, count, width):
            # The last run overlaps the one before it, so that all have one width.
            columns = (..., slice(first := min(start, count - width), first + width))
            self._trace.run(
                kind, indexing.view(x, columns), indexing.view(out, columns), self._saved
            )

    def transposed(self) -> LinearMap | None:
        trace = self._trace.transposed
        return _Recorded(trace, self._saved, self.dtype) if trace else None

    def structure(self) -> Hashable | None:
        if (positions := self._trace.steering) is None:
            return None
        return self._trace, *[host_memory.peek(self._saved[k]).tobytes() for k in positions]


class _OneAtATime(LinearMap):
    """A function that must be run for each direction. With a `stack`, it may be transposed."""

    def __init__(
        self, linear: traces.Linear, shape: tuple[int, int], dtype: DType, stack: ExitStack | None
    ) -> None:
        super().__init__(shape, dtype)
        self._linear, self._stack = linear, stack

    def _product(self, x: Span) -> Span:
        self._linear(x, out := copying.empty(dense(self.dtype, self.shape[:1]), x.storage.device))
        return out

    def multiply(self, x: Span, out: Span) -> None:
        for k in range(x.shape[1]):
            column = copying.moved(copying.copy(indexing.view(x, (..., k))), out.storage.device)
            copying.assign(indexing.view(out, (..., k)), self._product(column))

    def reach(self, labels: Span, out: Span) -> None:
        """Sends each bit of the labels through as a NaN, which nothing can cancel."""
        given, found = host_memory.peek(labels), np.zeros(out.shape, np.int32)
        with config(debug=False):  # It would report the NaNs.
            for k, bits in enumerate(np.bitwise_or.reduce(given)):
                for bit in (1 << n for n in range(31) if bits >> n & 1):
                    seed = np.where(given[:, k] & bit, np.nan, 0).astype(self.dtype.numpy)
                    found[np.isnan(host_memory.peek(self._product(as_span(seed)))), k] |= bit
        host_memory.peek(out)[...] = found

    def transposed(self) -> LinearMap | None:
        return self._transposed

    @cached_property
    def _transposed(self) -> LinearMap | None:
        if self._stack is None:
            return None
        self._stack.callback((tape := _LinearTape()).release)
        linear = traces.transpose(self._linear, self.shape, self.dtype, tape)
        tape.expects_nans = True
        return _OneAtATime(linear, self.shape[::-1], self.dtype, None) if tape.is_linear else None


class _LinearTape(Reverse):
    """A launch tape that notices a launch which may not be linear."""

    is_linear = True

    def derivatives(self, program: Program, slots: Slots) -> Derivatives | None:
        active = [k for k in program.floats if self in slots[k].storage.shadows]
        with compiler_lock:
            self.is_linear &= is_linear(program.function, active, trusts_blas=True)
        return super().derivatives(program, slots)
