"""Integers that the host works out from a launch's arguments, such as the shape of a result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from undertow.ir.nodes import Const, Value
from undertow.ir.scalar import SCALAR


class _Step(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[int, ...]  # These are the positions of earlier steps.


class Sizes:
    """A straight-line program over the numbers and shapes of the arguments.

    It is a copy of the IR that computes them, since passes will change that in place.
    """

    def __init__(self, params: Sequence[Value]) -> None:
        self._slots = {param: k for k, param in enumerate(params)}
        self._inputs: list[tuple[int, int | None]] = []  # Each is a slot, and perhaps an axis.
        self._steps: list[_Step] = []
        self._positions: dict[Value, int | None] = {}
        self._run = functools.lru_cache(64)(self._run_steps)

    def add(self, value: Value) -> int | None:
        """Returns where `evaluate` will put `value`, or None if only the kernel can compute it."""
        if value not in self._positions:
            step = self._step_for(value)
            self._positions[value] = None if step is None else len(self._steps)
            self._steps += [step] if step else []
        return self._positions[value]

    def _step_for(self, value: Value) -> _Step | None:
        op, convert = value.op, value.dtype.numpy.type
        if isinstance(value, Const):
            constant = convert(value.value)
            return _Step(lambda inputs: constant, ())
        source, axis = (op.args[0], op.attr) if op and op.code == "dim" else (value, None)
        if source in self._slots:
            position = len(self._inputs)
            self._inputs.append((self._slots[source], axis))
            return _Step(lambda inputs: convert(inputs[position]), ())
        if op and op.code == "index":
            return self._apply(lambda k, n: k + n if k < 0 else k, op.args[:2])
        if op and op.code == "if":
            arms = [block.yields[op.results.index(value)] for block in op.blocks]
            return self._apply(SCALAR["select"].reference, [op.args[0], *arms])
        if op and op.code in SCALAR:
            reference = SCALAR[op.code].reference
            extra = [op.attr] if op.code in ("cast", "bitcast") else []
            return self._apply(lambda *xs: convert(reference(*xs, *extra)), op.args)
        return None

    def _apply(self, function: Callable[..., Any], args: Sequence[Value]) -> _Step | None:
        operands = tuple(k for k in map(self.add, args) if k is not None)
        return _Step(lambda _, *xs: function(*xs), operands) if len(operands) == len(args) else None

    def evaluate(self, slots: Sequence[Any]) -> list[Any]:
        inputs = [slots[k] if axis is None else slots[k].shape[axis] for k, axis in self._inputs]
        return self._run(tuple(inputs))

    def _run_steps(self, inputs: tuple[Any, ...]) -> list[Any]:
        values: list[Any] = []
        with np.errstate(all="ignore"):
            for function, operands in self._steps:
                values.append(function(inputs, *(values[k] for k in operands)))
        return [value.item() for value in values]
