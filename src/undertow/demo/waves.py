"""The experiment: each source around the map fires in turn, and every receiver listens.

Lengths are in cells and times in steps. The map lies in a medium of known speed, whose rim absorbs
most of what reaches it. All the shots are simulated side by side, and nothing here knows of
derivatives.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import undertow as ut

SPEED = 0.56  # of the medium; the scheme is stable up to 1 / sqrt(2)
# The map's speeds lie within this fraction of SPEED. So no picture shifts an arrival by half a
# period, past which the fit would lock on to the wrong crest.
CONTRAST = 0.02
_RIM = 14  # cells of medium on each side
_SHOTS, _RECEIVERS = 8, 96
_PULSE_WIDTH = 3.0


@ut.kernel
def step(now: Any, then: Any, speed: Any, keep: Any) -> None:
    """Leapfrogs the damped wave equation: `then` goes from one step behind `now` to one ahead."""
    shots, n, m = now.shape
    for s, i, j in ut.parallel(shots, range(1, n - 1), range(1, m - 1)):
        around = now[s, i - 1, j] + now[s, i + 1, j] + now[s, i, j - 1] + now[s, i, j + 1]
        push = speed[i, j] ** 2 * (around - 4.0 * now[s, i, j])
        then[s, i, j] = keep[i, j] * (2.0 * now[s, i, j] - keep[i, j] * then[s, i, j] + push)


@ut.kernel
def fire_and_listen(
    field: Any, sources: Any, pulse: Any, receivers: Any, traces: Any, t: int
) -> None:
    for s in ut.parallel(field.shape[0]):
        field[s, sources[s, 0], sources[s, 1]] += pulse[t]
    for s, r in ut.parallel(field.shape[0], receivers.shape[0]):
        traces[t, s, r] = field[s, receivers[r, 0], receivers[r, 1]]


class Survey:
    """The sources, receivers and absorbing rim around a map of `size` by `size` cells."""

    def __init__(self, size: int) -> None:
        self.steps = round(1.5 * size / SPEED + 16 * _PULSE_WIDTH)  # time to cross the diagonal
        delay = np.arange(self.steps) / _PULSE_WIDTH - 4
        self.pulse = ut.asarray((-delay * np.exp(-(delay**2) / 2)).astype(np.float32))
        self.sources = ut.asarray(_around(size, _SHOTS))
        self.receivers = ut.asarray(_around(size, _RECEIVERS))

        cells = np.arange(size + 2 * _RIM)
        depth = np.clip(1 - np.minimum(cells, cells[::-1]) / (_RIM - 2), 0, 1)
        keep = np.exp(-0.2 * depth**2)
        self.keep = ut.asarray(np.outer(keep, keep).astype(np.float32))

    def speed(self, hidden: Any) -> Any:
        """The speed in each cell of the medium, for a map of values from 0 to 1."""
        speed = ut.full(self.keep.shape, SPEED, ut.f32)
        speed[_RIM:-_RIM, _RIM:-_RIM] = SPEED * (1 + CONTRAST * (2 * hidden - 1))
        return speed

    def record(self, hidden: Any, shots: slice = slice(None)) -> Any:
        """What the receivers hear through a map: (step, shot, receiver)."""
        speed, sources = self.speed(hidden), self.sources[shots]
        now, then = (ut.zeros((len(sources), *speed.shape), ut.f32) for _ in range(2))
        traces = ut.zeros((self.steps, len(sources), _RECEIVERS), ut.f32)
        for t in range(self.steps):
            step(now, then, speed, self.keep)
            now, then = then, now
            fire_and_listen(now, sources, self.pulse, self.receivers, traces, t)
        return traces


def _around(size: int, count: int) -> NDArray[np.int32]:
    """Cells spaced evenly on a square just outside the map."""
    low, high = _RIM - 2, _RIM + size + 1
    along = (np.arange(count) + 0.5) * 4 / count
    rows = np.interp(along, range(5), [low, low, high, high, low])
    columns = np.interp(along, range(5), [low, high, high, low, low])
    return np.stack([rows, columns], axis=1).round().astype(np.int32)
