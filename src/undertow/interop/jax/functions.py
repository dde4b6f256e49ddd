"""A call of a wrapped function, or a derivative of one, for arguments of given forms."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from undertow.interop import notes, seeds
from undertow.interop.flat import Call, Flat, Step, derive, derived_forms, separate
from undertow.interop.forms import Form, form_of, require_forms
from undertow.interop.tracing import Script, trace, trace_call
from undertow.ir.types import FROM_NUMPY
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import as_span, wrap
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span
from undertow.transforms.arguments import name_of


def form_of_array(x: Any) -> Form:
    if not isinstance(x.dtype, np.dtype) or x.dtype not in FROM_NUMPY:
        raise TypeError(f"an argument has dtype {x.dtype}, which kernels do not have")
    return Form(x.shape, x.dtype)


def run_on_host(f: Flat, arrays: Sequence[Any]) -> list[np.ndarray]:
    spans = [copying.lazy_copy(as_span(np.asarray(x))) for x in arrays]
    return [host_memory.export(span) for span in separate(f(spans))]


class Source:
    """A user's function, given these arrays.

    As any Python in JAX, it runs once, when it is traced, and seeds are drawn then. If that gives
    no complete `script`, it runs whenever its result or a derivative is needed.
    """

    def __init__(self, call: Call, arrays: Sequence[Any], memory: int | None) -> None:
        self.call, self.memory, self.name = call, memory, name_of(call.f)
        self.inputs = [form_of_array(x) for x in arrays]
        self._weak = [getattr(x, "weak_type", False) and not x.shape for x in arrays]
        self._seed = functools.cache(seeds.from_numpy)
        self.script: Script | None = None
        self.forms: list[Form] = []

    def plain(self, spans: Sequence[Span]) -> list[Span]:
        """The function, between JAX's types: a Python number stays weak, and 64 bits may be off."""
        given = [
            span.seen_as(dense(span.layout.dtype, (), "weak"))
            if is_weak and span.layout.dtype.size == 8
            else span
            for span, is_weak in zip(spans, self._weak, strict=True)
        ]
        with seeds.Stream(self._seed):
            return [_canonical(span) for span in self.call(given)]

    def trace(self) -> None:
        script = trace_call(self.plain, self.inputs, self.name)
        self.forms, self.script = script.forms, script if script.complete else None

    def first(self, spans: Sequence[Span]) -> list[Span]:
        """The results, and their note."""
        results = (self.script or self.plain)(spans)
        require_forms(self.name, [*map(form_of, results)], self.forms)
        note = notes.write(0, () if self.script else results)
        return [*results, copying.copy(as_span(np.frombuffer(note, np.uint8)))]

    def again(self, spans: Sequence[Span]) -> list[Span]:
        if self.script:
            return self.script(spans[:-1])
        return notes.again(self.plain, self.name, checked=True)(spans)


def _canonical(span: Span) -> Span:
    dtype = jax.dtypes.canonicalize_dtype(span.layout.dtype.numpy)
    return span if dtype == span.layout.dtype.numpy else wrap(span).astype(dtype)._span


@dataclass(frozen=True)
class Function:
    """Without `steps` it gives the results and then a note, which each derivative takes.

    The note also makes XLA run the function before its derivatives, so they can skip its checks.
    """

    source: Source
    steps: tuple[Step, ...] = ()

    def __repr__(self) -> str:
        return "_".join([self.source.name, *(step.mode for step in self.steps)])

    def then(self, step: Step) -> "Function":
        return Function(self.source, (*self.steps, step))

    def forms(self, inputs: Sequence[Form]) -> list[Form]:
        forms = derived_forms(self.steps, inputs, lambda: self.source.forms)
        return forms if self.steps else [*forms, notes.FORM]

    def flat(self) -> Flat:
        source = self.source
        return derive(source.again, self.steps, source.memory) if self.steps else source.first

    def script(self, inputs: Sequence[Form]) -> Script | None:
        script = self.source.script
        return trace(self.flat(), inputs).pruned() if script and self.steps else script
