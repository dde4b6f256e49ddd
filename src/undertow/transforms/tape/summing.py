"""Runs a composed sum for its value and gradient at once, and hands the gradient to the sweep.

That gradient is for a cotangent of 1, and is scaled later. Scaling late can overflow, as it would
in `log(sum(exp(x)))`, so the kernels run separately if the sum is far from 1 or the gradient is not
finite.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from undertow.frontend.definitions.builtin import scalar_type
from undertow.frontend.definitions.func import Func
from undertow.ir.types import F64, I32, DType
from undertow.passes.assume_zero_or_dead import watch_for_extremes
from undertow.runtime.array import kernels
from undertow.runtime.launch.dispatch import execute
from undertow.runtime.launch.program import Derivatives, Program, compiler
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span, allocate
from undertow.runtime.numpy.functions import reduce
from undertow.runtime.options import settings
from undertow.transforms.tape.sweep import AdjointKey, Place, Sweep
from undertow.transforms.tracing.current import current_recorder

_WORTH_WATCHING = 256 << 10  # The kernel itself tests that a gradient of this size is finite.

Summed = tuple["Sum", list[tuple[Span, Span]]]  # The list pairs inputs with their gradients.


class Sum:
    """A kernel from `compose`. It `is_wasteful` once the separate kernels have had to run too."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._variants: dict[tuple[Any, ...], Program] = {}
        self.is_wasteful = False

    def run(self, slots: list[Any], active: tuple[int, ...], out: Span) -> Summed | None:
        """Writes the value to `out`. Returns None if the separate kernels must run instead."""
        slots = [*slots, _number(1, F64)]
        derivatives = self._program.derivatives((*active, len(slots) - 1))
        (result,) = self._program.writes
        if result not in derivatives.shadows:
            return None
        shadows = {k: allocate(slots[k].layout.packed()) for k in derivatives.shadows}
        omits_tests = settings.options.deterministic or not derivatives.needs_zero_tests
        least = max(np.finfo(span.layout.dtype.numpy).tiny for span in shadows.values()) ** (1 / 3)

        def is_moderate(value: float) -> bool:
            return bool(least < abs(value) < 1 / least)

        if recorder := current_recorder():
            self._launch(derivatives, slots, shadows, not omits_tests)
            recorder.expect(total := shadows[len(slots) - 1], is_moderate)
            kernels.elementwise(scalar_type(out.layout.dtype), [total], out, recorder.launch)
            return self, [(slots[k], shadows[k]) for k in active]
        is_finite = omits_tests and self._launch(derivatives, slots, shadows, False)
        if not is_finite:
            derivatives.needs_zero_tests = True
            is_finite = self._launch(derivatives, slots, shadows, True)
        value = host_memory.read_number(shadows[len(slots) - 1])
        if not (is_finite and is_moderate(value)):
            self.is_wasteful = True
            return None
        host_memory.write_number(out, value)
        return self, [(slots[k], shadows[k]) for k in active]

    def _launch(
        self,
        derivatives: Derivatives,
        slots: list[Any],
        shadows: dict[int, Span],
        has_zero_tests: bool,
    ) -> bool:
        """Runs the derivative, and returns whether the gradient is finite, or is expected to be."""
        (result,) = self._program.writes
        host_memory.write_number(shadows[result], 1)
        gradients = {
            n: span for n, (k, span) in enumerate(shadows.items(), len(slots)) if k != result
        }
        large = [n for n, span in gradients.items() if span.layout.nbytes >= _WORTH_WATCHING]
        key = (derivatives, has_zero_tests, frozenset(large))
        if key not in self._variants:
            with compiler.lock:
                program = (
                    derivatives.reverse
                    if has_zero_tests
                    else derivatives.reverse_without_zero_tests
                )
                program = Program(
                    watch_for_extremes(program.function, key[2]), program.name, "backward"
                )
                self._variants[key] = program.assuming(tuple(gradients), ())
        flag = _number(0, I32)
        if recorder := current_recorder():
            recorder.launch(self._variants[key], [*slots, *shadows.values(), flag])
            recorder.expect(flag, operator.not_)
            for span in (span for n, span in gradients.items() if n not in large):
                recorder.expect(reduce("sum", span), math.isfinite)
            return True
        execute(self._variants[key], [*slots, *shadows.values(), flag])
        small = (span for n, span in gradients.items() if n not in large and span.shape)
        numbers = (host_memory.read_number(span) for span in gradients.values() if not span.shape)
        return (
            not host_memory.read_number(flag)
            and all(map(math.isfinite, numbers))
            and all(np.isfinite(host_memory.peek(span)).all() for span in small)
        )


def _number(value: int, dtype: DType) -> Span:
    span = allocate(dense(dtype, ()))
    host_memory.write_number(span, value)
    return span


@Func
def scaled(gradient: Any, factor: Any) -> Any:
    return gradient * factor if gradient != 0 else gradient  # See Note [Strong zeros].


class Presummed:
    """The record of a sum whose gradient is known."""

    def __init__(
        self,
        whole: Sum,
        output: Place,
        gradients: list[tuple[Place, Span]],
        created: Sequence[AdjointKey],
    ) -> None:
        self._whole, self._output, self._gradients, self.created = whole, output, gradients, created

    def backward(self, sweep: Sweep) -> None:
        if sweep.tick:
            sweep.tick()
        if self._output[0] not in sweep.adjoints:
            self._whole.is_wasteful = True
            return
        adjoint, recorder = sweep.adjoint(self._output), current_recorder()
        if recorder and sweep.has_begun:
            for place, gradient in self._gradients:
                sweep.adopt(
                    place,
                    kernels.elementwise(scaled, [gradient, adjoint], allocate(gradient.layout)),
                )
            return
        if recorder:  # The sum is the last thing on the launch tape, so it is the loss itself.
            recorder.expect(adjoint, lambda factor: factor == 1)
        factor = 1.0 if recorder else float(host_memory.read_number(adjoint))
        for place, gradient in self._gradients if factor else ():
            if factor != 1:
                out = gradient if sweep.is_last else None
                sweep.adopt(place, kernels.elementwise(scaled, [gradient, factor], out))
            else:
                (sweep.adopt if sweep.is_last else sweep.seed)(place, gradient)
