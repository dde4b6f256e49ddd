"""Running a function again, for a derivative that its first run did not record.

The first run leaves a note: the seed that it drew, and a sample of its results. A later run takes
that seed, and must give that sample. Frameworks carry the note as one more array.
"""

import struct
from collections.abc import Sequence

import numpy as np

from undertow.errors import DifferentiationError
from undertow.interop import seeds
from undertow.interop.flat import Flat
from undertow.interop.forms import Form
from undertow.ir.types import F32, F64
from undertow.runtime.launch.dispatch import caller
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.storage import Span

_SAMPLES = 15
_LAYOUT = struct.Struct(f"=q{_SAMPLES}d")
FORM = Form((_LAYOUT.size,), np.dtype(np.uint8))

_TOLERANCES = {F64: 1e-7, F32: 1e-3}  # of the largest number sampled: sums may be reordered


def write(seed: int, results: Sequence[Span]) -> bytes:
    samples = [x for part in _samples(results) for x in part]
    return _LAYOUT.pack(seed, *samples, *[0.0] * (_SAMPLES - len(samples)))


def _samples(results: Sequence[Span]) -> list[list[float]]:
    chosen = results[:_SAMPLES]
    return [_sample(span, _SAMPLES // len(chosen)) for span in chosen]


def _sample(span: Span, count: int) -> list[float]:
    if span.storage.device != "cpu":  # reading it would stall the device
        return []
    step = span.layout.size // count | 1
    found: list[float] = host_memory.peek(span).flat[: step * count : step].tolist()
    return found


def again(f: Flat, name: str, checked: bool) -> Flat:
    """`f`, with the note of its first run as a last argument."""

    def run(spans: Sequence[Span]) -> list[Span]:
        seed, *expected = _LAYOUT.unpack(host_memory.peek(spans[-1]).tobytes())
        with seeds.Stream(lambda: seed):
            results = f(spans[:-1])
        if checked and not _agree(results, expected):
            raise DifferentiationError(
                f"this derivative runs `{name}` again, and it gave a different result",
                caller(),
                "pass what changes from call to call, such as a seed or a step count, as an "
                "argument",
            )
        return results

    return run


def _agree(results: Sequence[Span], expected: list[float]) -> bool:
    for span, found in zip(results, _samples(results), strict=False):
        wanted, expected = np.array(expected[: len(found)]), expected[len(found) :]
        tolerance = _TOLERANCES.get(span.layout.dtype, 0.05)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if not np.allclose(np.array(found, float), wanted, 0, tolerance * scale, equal_nan=True):
            return False
    return True
