"""Runs a computation on tensors that have memory.

Autograd saves a call's residual as a tensor. The call's launch tape is attached to that tensor's
memory, so the two are freed together.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from undertow.interop import residuals, seeds
from undertow.interop.captures import intercept
from undertow.interop.derivatives import LaunchTape, differentiate
from undertow.interop.functions import unaliased, without_transforms
from undertow.interop.torch import captures
from undertow.interop.torch.computations import Computation
from undertow.interop.torch.tensors import span_of, tensor_of
from undertow.runtime.array import copying
from undertow.runtime.memory.storage import Span


class _Residual(np.ndarray):
    """The memory of a residual's tensor."""

    tape: LaunchTape | None
    active: tuple[int, ...]  # The tape's inputs are at these positions.
    addresses: list[tuple[int, int]]  # The tape may read the inputs at these positions, here.


_by_address: weakref.WeakValueDictionary[int, _Residual] = weakref.WeakValueDictionary()


def draw_seed() -> Tensor:
    return torch.randint(seeds.LIMIT, (), device="cpu")


def run(
    computation: Computation,
    tensors: Sequence[Tensor],
    seed: Tensor | None = None,
    inputs_may_be_reused: bool = False,
) -> list[Tensor]:
    """Runs a computation whose inputs are fixed.

    With `inputs_may_be_reused`, their memory may be overwritten unnoticed once this returns.
    """
    if computation.derivatives:
        return without_transforms(_run_derivative, computation, tensors)
    return without_transforms(_run_call, computation, tensors, seed, inputs_may_be_reused)


def _run_call(
    computation: Computation,
    tensors: Sequence[Tensor],
    seed: Tensor | None,
    inputs_may_be_reused: bool,
) -> list[Tensor]:
    run = _FirstRun(computation, tensors, seed, records=bool(computation.active))
    if computation.target.may_capture:
        with captures.refuse_tracked(computation.name, computation.grad_enabled):
            outputs = run.execute()
    else:
        outputs = run.execute()
    return run.finish(outputs, computation.saves_results, inputs_may_be_reused)


def run_capturing(
    computation: Computation, tensors: Sequence[Tensor]
) -> tuple[Computation, list[Tensor], list[Tensor]]:
    """Runs a call, and makes an input of each tracked tensor that it captures.

    Returns the call with those inputs added, all its inputs, and its results.
    """
    # A launch tape slows launches, so none is made if no input is expected to need it. Should one
    # be captured after all, its gradient comes from a second run.
    target = computation.target
    records = bool(computation.active) or (computation.grad_enabled and target.captured_last_time)
    run = _FirstRun(computation, tensors, None, records)
    with intercept(captures.NumberingHook(run.capture)):
        outputs = run.execute()
    if computation.grad_enabled:
        target.captured_last_time = bool(run.captured)
    if run.captured:
        computation = computation._replace(active=tuple(run.active), captured=tuple(run.captured))
    is_differentiated = bool(run.active) or torch.autograd.forward_ad._current_level >= 0
    results = run.finish(outputs, computation.saves_results and is_differentiated)
    return computation, run.tensors, results


class _FirstRun:
    """The run of a call that produces its results, and its launch tape if it `records` one."""

    def __init__(
        self,
        computation: Computation,
        tensors: Sequence[Tensor],
        seed: Tensor | None,
        records: bool,
    ) -> None:
        self._computation, self._seed = computation, seed
        self.tensors, self.active = list(tensors), list(computation.active)
        self.captured: list[int] = []
        self._spans = [span_of(tensor) for tensor in tensors]
        self._tape = LaunchTape(computation.target.memory) if records else None
        self._first_seed, self._outer_stream = 0, seeds.current_stream()

    def capture(self, tensor: Tensor, number: int) -> Span | None:
        if not captures.is_tracked(tensor):
            return None
        tensor = captures.snapshot(tensor)
        span = span_of(tensor)
        copy = without_transforms(copying.lazy_copy, span)
        if tensor.requires_grad:
            self.active.append(len(self.tensors))
            if self._tape:
                self._tape.add_input(copy)
        self.captured.append(number)
        self.tensors.append(tensor)
        self._spans.append(span)
        return copy

    def _draw_seed(self) -> int:
        if self._computation.forbids_randomness:
            raise RuntimeError(
                "a random operator such as dropout was called under vmap(randomness='error'); give "
                "vmap randomness='same' or 'different', or give the operator a `seed`"
            )
        seed: Any = self._seed
        if seed is None and self._outer_stream:
            # A call inside a wrapped function draws from that function's seed, and so repeats when
            # it does. A traced seed has no value, but a traced function never runs again.
            seed = drawn if type(drawn := self._outer_stream.next()) is int else None
        self._first_seed = int(draw_seed() if seed is None else seed)
        return self._first_seed

    def execute(self) -> list[Span]:
        computation = self._computation
        needs_copies = self._tape or not computation.target.only_reads
        copies = _copies(computation, self._spans) if needs_copies else self._spans
        with seeds.Stream(self._draw_seed):
            if self._tape:
                return self._tape.record(computation.call, copies, computation.active)
            return computation.call(copies)

    def finish(
        self, outputs: list[Span], saves_results: bool, inputs_may_be_reused: bool = False
    ) -> list[Tensor]:
        """Returns the outputs as tensors, and then the residual."""
        residual = residuals.pack(self._first_seed, outputs if saves_results else ()).view(
            _Residual
        )
        results = [*map(tensor_of, unaliased(outputs)), torch.from_numpy(residual)]
        if self._tape and self.active:
            residual.tape, residual.active, residual.addresses = self._tape, tuple(self.active), []
            _by_address[results[-1].data_ptr()] = residual
            is_linear = self._computation.target.is_linear
            for k, span in enumerate(self._spans):
                if inputs_may_be_reused:
                    span.storage.let_go()
                elif not (is_linear and span.layout.dtype.is_float):
                    residual.addresses.append((k, self.tensors[k].data_ptr()))
        return results


def _copies(computation: Computation, spans: Sequence[Span]) -> list[Span]:
    """Returns arguments that the function is free to write."""
    is_operator = computation.target.is_operator
    return [
        span if is_operator and not span.layout.dtype.is_float else copying.lazy_copy(span)
        for span in spans
    ]


def _run_derivative(computation: Computation, tensors: Sequence[Tensor]) -> list[Tensor]:
    results = _pull_back_tape(computation, tensors)
    if results is None:
        name = computation.name
        call = captures.with_captures_as_arguments(computation.call, computation.captured, name)
        f = differentiate(
            residuals.rerun(call, name), computation.derivatives, computation.target.memory
        )
        results = f(_copies(computation, [span_of(tensor) for tensor in tensors]))
    return [tensor_of(span) for span in unaliased(results)]


def _pull_back_tape(computation: Computation, tensors: Sequence[Tensor]) -> list[Span] | None:
    """Returns a first gradient from the call's launch tape, or None if the call must run again."""
    vjp, *higher = computation.derivatives
    if vjp.mode != "vjp" or higher:
        return None
    count = vjp.added_arguments
    residual = _by_address.get(tensors[-count - 1].data_ptr())
    if residual is None or residual.tape is None or not set(vjp.active) <= set(residual.active):
        return None
    if any(tensors[k].data_ptr() != address for k, address in residual.addresses):
        return None  # An input has moved, as a sharded parameter does when it is gathered again.
    tape, is_last = residual.tape, not torch._C._autograd._get_current_graph_task_keep_graph()
    if is_last:
        residual.tape = None
    gradients = tape.pull_back(vjp.outputs, [span_of(g) for g in tensors[-count:]], is_last)
    return [gradients[residual.active.index(k)] for k in vjp.active]
