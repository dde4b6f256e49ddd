"""What a call saves for the derivatives that have to run it again.

The residual is an array of bytes, which frameworks carry as one more result. It holds the random
seed that the call drew, and then a copy of its float results. A second run reuses the seed, and is
refused unless it reproduces those results.
"""

import math
from collections.abc import Sequence

import numpy as np

from undertow.errors import DifferentiationError, users_line
from undertow.interop import seeds
from undertow.interop.functions import SpanFunction
from undertow.interop.specs import ArraySpec, is_float
from undertow.ir.types import F32, F64
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.storage import Span

_SEED_BYTES = 8

# Two runs may add in different orders. These are relative to the largest element of a result.
_TOLERANCES = {F64: 1e-7, F32: 1e-3}
_HALF_TOLERANCE = 0.05


def spec(results: Sequence[ArraySpec]) -> ArraySpec:
    """Returns the spec of a residual that holds these results."""
    sizes = [math.prod(x.shape) * x.dtype.itemsize for x in results if is_float(x)]
    return ArraySpec((_SEED_BYTES + sum(sizes),), np.dtype(np.uint8))


def pack(seed: int, results: Sequence[Span]) -> np.ndarray:
    """Returns a residual. If `results` is empty, a second run will not be checked."""
    parts = [np.frombuffer(seed.to_bytes(_SEED_BYTES, "little"), np.uint8)]
    parts += [host_memory.peek(span).ravel().view(np.uint8) for span in _floats(results)]
    return np.concatenate(parts)


def rerun(f: SpanFunction, name: str) -> SpanFunction:
    """Returns `f` as a function that takes the residual of its first run as a last argument."""

    def run(spans: Sequence[Span]) -> list[Span]:
        *arguments, residual = spans
        seed = int.from_bytes(host_memory.peek(residual)[:_SEED_BYTES].tobytes(), "little")
        with seeds.Stream(lambda: seed):
            results = f(arguments)
        saved = host_memory.peek(residual)[_SEED_BYTES:]
        if saved.size and not _reproduces(_floats(results), saved):
            raise not_repeatable(name)
        return results

    return run


def not_repeatable(name: str) -> DifferentiationError:
    return DifferentiationError(
        f"this derivative runs `{name}` again, and it gave a different result",
        users_line(),
        "pass what changes from call to call, such as a seed or a step count, as an argument",
    )


def _floats(spans: Sequence[Span]) -> list[Span]:
    return [span for span in spans if span.layout.dtype.is_inexact]


def _reproduces(results: Sequence[Span], saved: np.ndarray) -> bool:
    if sum(span.layout.nbytes for span in results) != saved.size:
        return False
    for span in results:
        dtype, found = span.layout.dtype, host_memory.peek(span).ravel()
        expected, saved = saved[: found.nbytes].view(dtype.numpy), saved[found.nbytes :]
        if np.array_equal(found, expected):
            continue
        found, expected = found.astype(dtype.widest.numpy), expected.astype(dtype.widest.numpy)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        tolerance = _TOLERANCES.get(dtype.part, _HALF_TOLERANCE) * largest
        if not np.allclose(found, expected, rtol=0, atol=tolerance, equal_nan=True):
            return False
    return True
