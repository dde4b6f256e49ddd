"""The experiment: each source around the map fires in turn, and every receiver records.

Lengths are in cells and times in steps. The map lies in a medium of known speed, whose rim absorbs
most of what reaches it. A shot is the firing of one source, and all shots are simulated side by
side. No code here deals with derivatives.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import undertow as ut

SPEED = 0.56  # This is the medium's wave speed. The scheme is stable up to 1 / sqrt(2).
# The map's speeds lie within this fraction of SPEED. So no picture shifts an arrival by half a
# period, past which the fit would lock on to the wrong crest.
CONTRAST = 0.02
_RIM = 14  # This many cells of medium lie on each side of the map.
_SHOTS, _RECEIVERS = 8, 96
_PULSE_WIDTH = 3.0


@ut.kernel
def step(now: Any, other: Any, speed: Any, damping: Any) -> None:
    """Takes a leapfrog step of the damped wave equation.

    `other` holds the step before `now`, and is overwritten with the step after it.
    """
    shots, n, m = now.shape
    for s, i, j in ut.parallel(shots, range(1, n - 1), range(1, m - 1)):
        around = now[s, i - 1, j] + now[s, i + 1, j] + now[s, i, j - 1] + now[s, i, j + 1]
        acceleration = speed[i, j] ** 2 * (around - 4.0 * now[s, i, j])
        decay = damping[i, j]
        other[s, i, j] = decay * (2.0 * now[s, i, j] - decay * other[s, i, j] + acceleration)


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
        # The pulse needs this long to cross the map's diagonal.
        self.steps = round(1.5 * size / SPEED + 16 * _PULSE_WIDTH)
        delay = np.arange(self.steps) / _PULSE_WIDTH - 4
        self.pulse = ut.asarray((-delay * np.exp(-(delay**2) / 2)).astype(np.float32))
        self.sources = ut.asarray(_around(size, _SHOTS))
        self.receivers = ut.asarray(_around(size, _RECEIVERS))

        cells = np.arange(size + 2 * _RIM)
        depth = np.clip(1 - np.minimum(cells, cells[::-1]) / (_RIM - 2), 0, 1)
        damping = np.exp(-0.2 * depth**2)
        self.damping = ut.asarray(np.outer(damping, damping).astype(np.float32))

    def speed(self, hidden: Any) -> Any:
        """Returns the speed in each cell of the medium, for a map of values from 0 to 1."""
        speed = ut.full(self.damping.shape, SPEED, ut.f32)
        speed[_RIM:-_RIM, _RIM:-_RIM] = SPEED * (1 + CONTRAST * (2 * hidden - 1))
        return speed

    def record(self, hidden: Any, shots: slice = slice(None)) -> Any:
        """Returns what the receivers record through a map, indexed by step, shot and receiver."""
        speed, sources = self.speed(hidden), self.sources[shots]
        now, other = (ut.zeros((len(sources), *speed.shape), ut.f32) for _ in range(2))
        traces = ut.zeros((self.steps, len(sources), _RECEIVERS), ut.f32)
        for t in range(self.steps):
            step(now, other, speed, self.damping)
            now, other = other, now
            fire_and_listen(now, sources, self.pulse, self.receivers, traces, t)
        return traces


def _around(size: int, count: int) -> NDArray[np.int32]:
    """Returns cells that are spaced evenly on a square just outside the map."""
    low, high = _RIM - 2, _RIM + size + 1
    along = (np.arange(count) + 0.5) * 4 / count
    rows = np.interp(along, range(5), [low, low, high, high, low])
    columns = np.interp(along, range(5), [low, high, high, low, low])
    return np.stack([rows, columns], axis=1).round().astype(np.int32)
