"""The loss of a stacked LSTM with diagonal weights that predicts the next row of a sequence."""

from typing import Any

import numpy as np

import undertow as ut
from benchmarks.gradbench.common import reals


@ut.kernel
def _loss(main: Any, extra: Any, start: Any, sequence: Any) -> Any:
    """`main` is (layer, weight or bias, gate, unit); `start` is (layer, hidden or cell, unit)."""
    steps, width = len(sequence) - 1, sequence.shape[1]
    y = ut.zeros((steps, width), main.dtype)
    for u in ut.parallel(width):  # with diagonal weights, the units meet only in the loss
        hidden, cell = ut.zeros(len(main), main.dtype), ut.zeros(len(main), main.dtype)
        for layer in range(len(main)):
            hidden[layer], cell[layer] = start[layer, 0, u], start[layer, 1, u]
        for t in range(steps):
            v = sequence[t, u] * extra[0, u]
            for layer in range(len(main)):
                weight, bias, h = main[layer, 0], main[layer, 1], hidden[layer]
                forget = ut.sigmoid(v * weight[0, u] + bias[0, u])
                admit = ut.sigmoid(h * weight[1, u] + bias[1, u])
                emit = ut.sigmoid(v * weight[2, u] + bias[2, u])
                change = ut.tanh(h * weight[3, u] + bias[3, u])
                s = cell[layer] * forget + admit * change
                v = emit * ut.tanh(s)
                hidden[layer], cell[layer] = v, s
            y[t, u] = v * extra[1, u] + extra[2, u]
    total = 0.0
    for t in ut.parallel(steps):
        partition = 2.0
        for u in range(width):
            partition += ut.exp(y[t, u])
        log_partition = ut.log(partition)
        for u in range(width):
            total += sequence[t + 1, u] * (y[t, u] - log_partition)
    return -total / (steps * width)


_gradient = ut.jit(ut.grad(_loss, (0, 1)))


def jacobian(*args: Any) -> Any:
    return np.concatenate([np.asarray(part).ravel() for part in _gradient(*args)])


def arguments(given: Any) -> tuple[Any, ...]:
    sequence = reals(given["sequence"])
    width = sequence.shape[1]
    main = reals(given["main_params"]).reshape(-1, 2, 4, width)
    start = reals(given["state"]).reshape(-1, 2, width)
    return main, reals(given["extra_params"]), start, sequence


FUNCTIONS = {"objective": _loss, "jacobian": jacobian}
