"""Jacobians and Hessians, dense or sparse. The function runs once, however large they are."""

import functools
import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from undertow.errors import DifferentiationError, users_line
from undertow.frontend.definitions.builtin import define
from undertow.ir.types import F64
from undertow.runtime.array import copying, indexing
from undertow.runtime.array.host_array import wrap
from undertow.runtime.devices import device_among
from undertow.runtime.launch.dispatch import is_recording
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span, allocate
from undertow.transforms import trees
from undertow.transforms.arguments import Argnums, Inputs, deliver_arrays, name_of
from undertow.transforms.complex_results import RealResults
from undertow.transforms.derivatives import Derived, Function, Gradient, Recording

# Forward mode is cheap for this many inputs, so it is chosen before the outputs are known.
_FEW_INPUTS = 8
_MOST_TANGENTS = 256  # With more inputs, columns come from a launch tape, a few at a time.
_WORTH_TRANSPOSING = 64  # Saving fewer directions does not repay the time that it takes to compile.


class _Jacobian(Derived):
    mode = "auto"
    sparse: Any = False  # It is a bool, or a pattern.
    _plan: Any = None  # It has the colouring of the last sparse result.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        f, is_sparse = self.function, self.sparse is not False
        if self.transform == "hessian":
            inner, name = (Gradient, "grad") if is_sparse else (_Jacobian, "jacobian")
            f = inner(name, f, self.argnums, self.has_aux, self.memory)
            f.public_name = "hessian"
        given = f, args, self.argnums
        inputs = Inputs(*given) if is_sparse else RealResults(*given, self.has_aux)
        self._require_real(inputs.spans)
        with ExitStack() as stack:
            if not isinstance(inputs, RealResults):
                recording = self._record(f, inputs, kwargs, stack)
                result = self._sparse(recording, inputs.spans, stack)
            else:
                run = self._forward if self._starts_forward(inputs.spans) else self._from_tape
                recording, rows = run(f, inputs, kwargs, stack)
                blocks = inputs.joined(_blocks(rows, recording.outputs.spans, inputs.spans))
                result = trees.rebuild(recording.outputs.tree, map(inputs.gradients, blocks), True)
        return (result, deliver_arrays(recording.aux, inputs.kind)) if self.has_aux else result

    def __reduce__(self) -> Any:
        make = jacobian if self.transform == "jacobian" else hessian
        options: Any = {"sparse": self.sparse} | ({"mode": self.mode} if make is jacobian else {})
        arguments = self.function, self.argnums, self.has_aux, self.memory
        return functools.partial(make, **options), arguments

    def _record(
        self, f: Function, inputs: Inputs, kwargs: dict[str, Any], stack: ExitStack
    ) -> Recording:
        stack.callback((recording := self.record(f, inputs, kwargs)).release)
        outputs = recording.outputs.spans
        self._require_real(outputs)
        if not outputs or not all(span.layout.dtype.is_float for span in outputs):
            name = self.public_name or self.transform
            raise TypeError(f"ut.{name} needs `{name_of(self.function)}` to return floats")
        return recording

    def _require_real(self, spans: Sequence[Span]) -> None:
        if any(span.layout.dtype.is_complex for span in spans):
            name = self.public_name or self.transform
            what = "arguments" if self.sparse is False else "arguments and results"
            raise TypeError(f"ut.{name} needs real {what}; use .real and .imag")

    def _starts_forward(self, inputs: Sequence[Span]) -> bool:
        size = sum(span.layout.size for span in inputs)
        if not 0 < size <= _MOST_TANGENTS or device_among(inputs) != "cpu":
            return False
        # The inner half of a Hessian usually has one output.
        is_cheap = size <= _FEW_INPUTS and self.memory is None and not self.public_name
        return self.mode == "forward" or (self.mode == "auto" and is_cheap)

    def _forward(
        self, f: Function, inputs: Inputs, kwargs: dict[str, Any], stack: ExitStack
    ) -> tuple[Recording, list[Span]]:
        """Returns the run, and for each output its derivatives in all inputs, on a last axis."""
        from undertow.transforms.directions.forward import WideForward

        made: list[WideForward] = []

        def run(shift: Any) -> Any:
            made.append(forward := WideForward(shift._span, inputs.spans, self.mode == "auto"))
            return forward.run(lambda: inputs.call(forward, kwargs))

        size = sum(span.layout.size for span in inputs.spans)
        shift = Inputs(run, [wrap(copying.zeros(dense(F64, (size,))))], 0)
        recording = self._record(f, shift, {}, stack)
        if made[0].has_handed_over:
            return recording, self._rows(recording, shift.spans, stack)
        return recording, [made[0].final_tangent(span) for span in recording.outputs.spans]

    def _from_tape(
        self, f: Function, inputs: Inputs, kwargs: dict[str, Any], stack: ExitStack
    ) -> tuple[Recording, list[Span]]:
        """As `_forward`, but the function runs under a launch tape."""
        recording = self._record(f, inputs, kwargs, stack)
        return recording, self._rows(recording, inputs.spans, stack)

    def _rows(self, recording: Recording, inputs: Sequence[Span], stack: ExitStack) -> list[Span]:
        from undertow.transforms.directions.linear_maps import pullback_of

        pullback, outputs = pullback_of(recording, inputs, stack), recording.outputs.spans
        width, height = pullback.shape
        matrix = allocate(dense(pullback.dtype, (height, width)), device_among(inputs))
        # A column costs about half as much as a row, because its launches fuse better.
        is_tall = self.mode == "auto" and width + _WORTH_TRANSPOSING < 2 * height
        wants_columns = matrix.layout.size and (is_tall or self.mode == "forward")
        if wants_columns and (pushforward := pullback.transposed()):
            pushforward.fill(matrix)
        elif matrix.layout.size:
            pullback.fill(indexing.transpose(matrix, (1, 0)))
        return [
            matrix.seen_as(dense(pullback.dtype, (*y.shape, width)), start * width)
            for y, start in zip(outputs, _starts(outputs), strict=False)
        ]

    def _sparse(self, recording: Recording, inputs: Sequence[Span], stack: ExitStack) -> Any:
        """Returns one CSR array over all outputs and inputs, flattened."""
        from undertow.transforms.directions.linear_maps import pullback_of
        from undertow.transforms.sparse.plans import Plan  # It imports SciPy.

        spans = *inputs, *recording.outputs.spans
        if is_recording() or any(span.storage.shadows for span in spans):
            raise DifferentiationError(
                "a sparse derivative is a SciPy array, which no transform or ut.jit can follow",
                users_line(),
                "take it outside them, or use a dense one, ut.jvp or ut.vjp",
            )
        pullback, plan = pullback_of(recording, inputs, stack), self._plan
        if not (plan and plan.suits(pullback)):
            pattern = None if self.sparse is True else self.sparse
            plan = self._plan = Plan(pullback, self.mode, pattern)
        is_double = any(span.layout.dtype is F64 for span in inputs)
        return plan.matrix(pullback, np.float64 if is_double else np.float32)


def _starts(spans: Sequence[Span]) -> list[int]:
    """Returns where each span starts in the vector that joins them."""
    return list(itertools.accumulate((span.layout.size for span in spans), initial=0))


def _blocks(
    rows: Sequence[Span], outputs: Sequence[Span], inputs: Sequence[Span]
) -> list[list[Span]]:
    """Cuts out a dense block for each output and input, with their shapes joined."""

    def block(row: Span, y: Span, x: Span, start: int) -> Span:
        part = indexing.view(row, (..., slice(start, start + x.layout.size)))
        is_ready = len(rows) == 1 and part.layout.dense and part.layout.dtype is x.layout.dtype
        if not is_ready or part.storage.device != x.storage.device:
            copy = allocate(dense(x.layout.dtype, part.shape), x.storage.device)
            copying.assign(copy, part)
            part = copy
        return part.seen_as(dense(x.layout.dtype, y.shape + x.shape))

    return [
        [block(row, y, *pair) for pair in zip(inputs, _starts(inputs), strict=False)]
        for row, y in zip(rows, outputs, strict=True)
    ]


def jacobian(
    f: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    memory: int | None = None,
    *,
    mode: str = "auto",
    sparse: Any = False,
) -> Function:
    """Returns a function for the Jacobian, with a dense block for each output and input.

    `mode` may be "forward" to compute it by columns, or "reverse" by rows. With `sparse=True` it
    is one SciPy CSR array over the flattened outputs and inputs. `sparse` may also be a pattern,
    and a nonzero outside that raises `ValueError`.
    """
    if mode not in ("auto", "forward", "reverse"):
        raise ValueError(f'`mode` must be "auto", "forward" or "reverse", not {mode!r}')
    made = _Jacobian("jacobian", f, argnums, has_aux, memory)
    made.mode, made.sparse = mode, _flag_or_pattern(sparse)
    return made


def hessian(
    f: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    memory: int | None = None,
    *,
    sparse: Any = False,
) -> Function:
    """Returns a function for the Jacobian of the Jacobian. With `sparse`, `f` must be scalar."""
    made = _Jacobian("hessian", f, argnums, has_aux, memory)
    made.sparse = _flag_or_pattern(sparse)
    return made


def _flag_or_pattern(sparse: Any) -> Any:
    return sparse if np.ndim(sparse) else bool(sparse)


define(jacobian, "jacobian")
define(hessian, "hessian")
