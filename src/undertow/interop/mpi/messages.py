"""Communication under transforms, which send derivatives along the same routes.

Note [Active messages]
A message carries a mask with one bit for each running transform, set if its contents are active in
that transform. So both ends know whether a derivative must pass between them, even where one rank's
values are constants. A replay from a checkpoint takes received arrays as given, and therefore never
communicates.
"""

import numpy as np

from undertow.errors import DifferentiationError, users_line
from undertow.interop.mpi.routes import Route
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import as_span, wrap
from undertow.runtime.launch.dispatch import in_force, outside, require_reach, running
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.storage import Span, allocate
from undertow.transforms.forward import Forward
from undertow.transforms.reverse import Reverse
from undertow.transforms.tape.sweep import Place, Sweep
from undertow.transforms.tracing.current import current_recorder


def communicate(route: Route, span: Span) -> Span:
    """Sends `span` along `route`, and returns what arrives. See Note [Active messages]."""
    out, unexpected = _communicate(route, span, 0)
    if unexpected:
        raise _unmatched_error()
    return out


def _unmatched_error() -> DifferentiationError:
    return DifferentiationError(
        "another rank sent a value that it is differentiating, and this rank is not",
        users_line(),
        "run the same transforms on every rank, or send ut.detach of the value",
    )


def _exchange(route: Route, span: Span, mask: int) -> tuple[Span, int]:
    """Returns what arrives, and its mask. Under `ut.jit` the exchange is a callback."""
    if recorder := current_recorder():
        masks: list[int] = []

        def replay(spans: list[Span]) -> list[Span]:
            out, received = _communicate(route, spans[0], mask)
            if not masks:
                masks.append(received)
            elif received != masks[0]:
                raise _unmatched_error()
            return [out]

        return recorder.call_back(replay, [span], "undertow.mpi")[0], masks[0]
    # Recording sends each message once more, so the two lowest bits say which kind this one is.
    own = 2 if running.is_rehearsing else 1
    data, received = route.exchange(host_memory.peek(span), mask << 2 | own)
    if received & 3 & ~own:
        raise RuntimeError(
            "ut.jit is recording on some ranks and not on others; all that communicate must jit "
            "the same function, and give it a new kind of call at the same time"
        )
    return _received_span(data, span), received >> 2


def _communicate(route: Route, span: Span, inner: int) -> tuple[Span, int]:
    """Also carries the mask `inner`, of transforms that ran inside a recording, and returns it."""
    require_reach([span])
    transforms = [transform for transform in in_force()[::-1] if not transform.is_recorder]
    for transform in transforms[::-1]:
        transform.prefer_reverse()
    shadows = span.storage.shadows if span.is_active and route.is_sending else {}
    sent = sum(1 << n for n, transform in enumerate(transforms) if transform in shadows)
    out, received = _exchange(route, span, sent | inner << len(transforms))
    for n, transform in enumerate(transforms):
        is_sent, is_received = bool(sent >> n & 1), bool(received >> n & 1)
        if not (is_sent or is_received):
            continue
        derivative_route = route.derivative(
            is_sent, is_received, transposed=isinstance(transform, Reverse)
        )
        if isinstance(transform, Forward):
            with outside(transform):
                tangent = transform.tangent(span) or copying.zeros(
                    span.layout.packed(), _device(span)
                )
                tangent = communicate(derivative_route, tangent)
            if is_received:
                transform.seed(out, tangent)
        elif isinstance(transform, Reverse):
            output = transform.seed(out) if is_received else None
            transform.append(
                _Message(derivative_route, transform.place(span) if is_sent else None, output)
            )
            transform.runs_host_code = True
    return out, received >> len(transforms)


def _device(span: Span) -> str:
    return span.storage.device


def _received_span(data: np.ndarray, like: Span) -> Span:
    source = as_span(data)
    is_weak = like.layout.role == "weak" and like.layout.is_same_view(source.layout)
    out = allocate(like.layout if is_weak else source.layout.packed())
    host_memory.copy(out, source)
    return wrap(out).to(_device(like))._span


class _Message:
    """A launch tape's record. It communicates even a zero adjoint, since other ranks wait."""

    def __init__(self, route: Route, sent: Place | None, received: Place | None) -> None:
        self._route, self._sent, self._received = route, sent, received
        self.created = [received[0]] if received else []

    def backward(self, sweep: Sweep) -> None:
        adjoint = sweep.adjoint(self._received) if self._received else as_span(0.0)
        returned = communicate(self._route, adjoint)
        if self._sent:
            sweep.add(self._sent, returned)
