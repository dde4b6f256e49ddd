"""Derivatives of span functions. Each is a span function too, so they nest to any order."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from undertow.interop.functions import SpanFunction
from undertow.interop.specs import ArraySpec, is_float
from undertow.runtime.launch.dispatch import require_reach
from undertow.runtime.memory.storage import Span
from undertow.transforms.arguments import zeros_like
from undertow.transforms.forward import Forward
from undertow.transforms.reverse import Reverse


class LaunchTape:
    """A recorded run of a span function, which is freed with this object."""

    __slots__ = ("__weakref__", "_transform")

    def __init__(self, memory: int | None = None) -> None:
        self._transform = Reverse(memory)

    def record(self, f: SpanFunction, spans: Sequence[Span], active: Sequence[int]) -> list[Span]:
        """Runs `f`, with the arguments at the positions in `active` as the tape's inputs."""
        return self._transform.record(lambda: f(spans), [spans[k] for k in active])

    def add_input(self, span: Span) -> None:
        """Makes `span` one more input, while the function is running."""
        self._transform.inputs.append(self._transform.seed(span))

    def pull_back(
        self, outputs: Sequence[int], cotangents: Sequence[Span], is_last: bool
    ) -> list[Span]:
        """Returns each input's gradient. `outputs` says which result each cotangent belongs to."""
        given, count = dict(zip(outputs, cotangents, strict=True)), len(self._transform.outputs)
        return self._transform.pull([*map(given.get, range(count))], is_last)

    def __del__(self) -> None:
        self._transform.release()


class Derivative(NamedTuple):
    """One differentiation, with respect to the arguments at the positions in `active`.

    A "jvp" takes the function's arguments and then a tangent for each active one, and returns a
    tangent for each float result. A "vjp" takes the arguments and then a cotangent for each result
    at the positions in `outputs`, and returns a gradient for each active argument.
    """

    mode: Literal["jvp", "vjp"]
    active: tuple[int, ...]
    outputs: tuple[int, ...] = ()

    @property
    def added_arguments(self) -> int:
        """The number of tangents or cotangents that follow the function's own arguments."""
        return len(self.active if self.mode == "jvp" else self.outputs)


def differentiate(
    f: SpanFunction, derivatives: Iterable[Derivative], memory: int | None = None
) -> SpanFunction:
    """Returns `f` with each of `derivatives` applied in turn."""
    for derivative in derivatives:
        if derivative.mode == "jvp":
            f = partial(_jvp, f, derivative)
        else:
            f = partial(_vjp, f, derivative, memory)
    return f


def _jvp(f: SpanFunction, derivative: Derivative, spans: Sequence[Span]) -> list[Span]:
    count = len(spans) - derivative.added_arguments
    transform = Forward()

    def body() -> list[Span]:
        for k, tangent in zip(derivative.active, spans[count:], strict=True):
            transform.seed(spans[k], tangent)
        outputs = [span for span in f(spans[:count]) if span.layout.dtype.is_inexact]
        require_reach(outputs)
        return [
            transform.tangent(span) or zeros_like(span.layout, span.storage.device)
            for span in outputs
        ]

    return transform.run(body)


def _vjp(
    f: SpanFunction, derivative: Derivative, memory: int | None, spans: Sequence[Span]
) -> list[Span]:
    count = len(spans) - derivative.added_arguments
    tape = LaunchTape(memory)
    tape.record(f, spans[:count], derivative.active)
    return tape.pull_back(derivative.outputs, spans[count:], is_last=True)


def derivative_specs(
    derivatives: Sequence[Derivative],
    inputs: Sequence[ArraySpec],
    primal_specs: Callable[[], list[ArraySpec]],
) -> list[ArraySpec]:
    """Returns the specs of a derivative's results. `primal_specs` is called only if needed."""
    if not derivatives:
        return primal_specs()
    *inner, outermost = derivatives
    if outermost.mode == "vjp":
        return [inputs[k] for k in outermost.active]
    return [spec for spec in derivative_specs(inner, inputs, primal_specs) if is_float(spec)]
