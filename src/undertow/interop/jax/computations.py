"""What the primitive computes: a call of a wrapped function, or a derivative of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from undertow.interop import residuals, seeds, tracing
from undertow.interop.batching import mapped_call
from undertow.interop.captures import Hook, intercept, undeclared_input
from undertow.interop.derivatives import Derivative, derivative_specs, differentiate
from undertow.interop.functions import Call, SpanFunction, read_only, unaliased, without_transforms
from undertow.interop.jax.randomness import CallSeed
from undertow.interop.specs import ArraySpec, require_specs, spec_of_span
from undertow.ir.types import FROM_NUMPY
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import as_span, asarray, wrap
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span
from undertow.transforms.arguments import name_of
from undertow.transforms.tracing.pruning import optimised
from undertow.transforms.tracing.trace import Trace


def is_tracer(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def spec_of(x: Any) -> ArraySpec:
    if not isinstance(x.dtype, np.dtype) or x.dtype not in FROM_NUMPY:
        raise TypeError(f"an argument has dtype {x.dtype}, which kernels do not have")
    return ArraySpec(x.shape, x.dtype)


def _span_of(x: Any) -> Span:
    """Returns a view of `x`. A JAX array never changes, so its memory may be borrowed."""
    array = np.asarray(x)
    return asarray(array)._span if isinstance(x, jax.Array) else as_span(array)


def run_on_host(f: SpanFunction, arrays: Sequence[Any]) -> list[np.ndarray]:
    def run() -> list[np.ndarray]:
        spans = [copying.lazy_copy(_span_of(x)) for x in arrays]
        return [host_memory.export(span) for span in unaliased(f(spans))]

    return without_transforms(run)


class Primal:
    """A user's function, for arguments of one shape and dtype.

    Like any Python in JAX, the function normally runs once, when it is traced. If that gives no
    replayable `trace`, it runs each time that its result or a derivative is needed.
    """

    def __init__(self, call: Call, arrays: Sequence[Any], memory: int | None) -> None:
        self.call, self.memory, self.name = call, memory, name_of(call.f)
        self.input_specs = [spec_of(x) for x in arrays]
        self.output_specs: list[ArraySpec] = []
        self.seed = CallSeed()
        self.trace: tracing.TracedFunction | None = None
        self.is_derivative = False  # True if it is a derivative of another, mapped over a batch.
        self._is_weak = [_is_weak(x) for x in arrays]

    def run_python(self, spans: Sequence[Span], on_capture: Hook | None = None) -> list[Span]:
        """Runs the function with JAX's types: Python numbers stay weak, and 64 bits may be off."""
        pairs = zip(spans, self._is_weak, strict=True)
        arguments = [_weakened(span) if is_weak else span for span, is_weak in pairs]
        with seeds.Stream(self.seed.get), intercept(on_capture or self._refuse_tracer):
            return [_canonical(span) for span in self.call(arguments)]

    def _refuse_tracer(self, x: Any) -> None:
        if is_tracer(x):
            raise undeclared_input(self.name, "JAX")

    def make_trace(self) -> list[Any]:
        """Traces the function, and returns the tracers that it captured, which are inputs too."""
        captured: dict[int, tuple[Any, Span]] = {}  # The key is the tracer's id.

        def run(spans: Sequence[Span], add_input: tracing.AddInput) -> list[Span]:
            def capture(x: Any) -> Span | None:
                if not is_tracer(x):
                    return None
                if id(x) not in captured:
                    span = read_only(add_input(spec_of(x)))
                    captured[id(x)] = x, _weakened(span) if _is_weak(x) else span
                return captured[id(x)][1]

            return self.run_python(spans, capture)

        try:
            trace = tracing.trace_with_captures(run, self.input_specs, self.name)
        except tracing.ShapesUnknown as error:
            if captured:
                raise undeclared_input(self.name, "JAX") from error.__cause__
            raise
        if captured and not trace.is_replayable:
            raise undeclared_input(self.name, "JAX")
        self.output_specs = trace.output_specs
        self.trace = trace if trace.is_replayable else None
        return [tracer for tracer, _ in captured.values()]

    def run(self, spans: Sequence[Span]) -> list[Span]:
        """Returns the results, and then their residual."""
        results = (self.trace or self.run_python)(spans)
        require_specs(self.name, [*map(spec_of_span, results)], self.output_specs)
        residual = residuals.pack(0, () if self.trace else results)  # `self.seed` has the seed.
        return [*results, copying.copy(as_span(residual))]

    def rerun(self, spans: Sequence[Span]) -> list[Span]:
        """Returns the results again, given the arguments and then the residual."""
        if self.trace:
            return self.trace(spans[:-1])
        return residuals.rerun(self.run_python, self.name)(spans)


def _is_weak(x: Any) -> bool:
    """Returns whether `x` stands for a Python number, which kernels take to have 64 bits."""
    return bool(getattr(x, "weak_type", False) and not x.shape and x.dtype.itemsize == 8)


def _weakened(span: Span) -> Span:
    return span.seen_as(dense(span.layout.dtype, (), "weak"))


def _canonical(span: Span) -> Span:
    dtype = jax.dtypes.canonicalize_dtype(span.layout.dtype.numpy)
    return span if dtype == span.layout.dtype.numpy else wrap(span).astype(dtype)._span


@dataclass(frozen=True)
class Computation:
    """A primal, with `derivatives` applied to it in order.

    The primal itself returns its results and then a residual, which every derivative takes. That
    dependence also makes XLA run the primal first, so derivatives need not repeat its checks.
    """

    primal: Primal
    derivatives: tuple[Derivative, ...] = ()

    def __repr__(self) -> str:
        return "_".join([self.primal.name, *(derivative.mode for derivative in self.derivatives)])

    def differentiated(self, derivative: Derivative) -> "Computation":
        return Computation(self.primal, (*self.derivatives, derivative))

    def output_specs(self, inputs: Sequence[ArraySpec]) -> list[ArraySpec]:
        specs = derivative_specs(self.derivatives, inputs, lambda: self.primal.output_specs)
        if self.derivatives:
            return specs
        return [*specs, residuals.spec(() if self.primal.trace else specs)]

    def function(self) -> SpanFunction:
        if self.derivatives:
            return differentiate(self.primal.rerun, self.derivatives, self.primal.memory)
        return self.primal.run

    def mapped(self, arrays: Sequence[Any], is_mapped: Sequence[bool]) -> "Computation":
        """Returns a new primal, which takes a batch on axis 0. This one must have a trace."""
        pairs = zip(map(spec_of, arrays), is_mapped, strict=True)
        trace = self.trace([ArraySpec(x.shape[int(batched) :], x.dtype) for x, batched in pairs])
        assert trace
        call = mapped_call(trace, is_mapped, f"{self!r}_vmap")
        primal = Primal(call, arrays, self.primal.memory)
        primal.is_derivative = bool(self.derivatives) or self.primal.is_derivative
        primal.make_trace()
        return Computation(primal)

    def trace(self, inputs: Sequence[ArraySpec]) -> Trace | None:
        if self.primal.trace and self.derivatives:
            trace = tracing.trace(self.function(), inputs, repr(self)).recorded
            return optimised(trace, keeps_errors=False)
        return self.primal.trace.trace if self.primal.trace else None
