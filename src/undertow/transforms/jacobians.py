"""Dense Jacobians and Hessians. The function runs once, however large they are."""

from collections.abc import Callable, Sequence
from typing import Any

from undertow.frontend.definitions.builtin import define
from undertow.runtime.array import copying, indexing
from undertow.runtime.array.host_array import wrap
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.storage import Span, allocate
from undertow.transforms import trees
from undertow.transforms.arguments import Argnums, Inputs, deliver_arrays, name_of, zeros_like
from undertow.transforms.derivatives import Derived, Function, Recording
from undertow.transforms.reverse import Reverse

# With this many more outputs than inputs, a sweep for each input repays compiling them.
_TALL = 64


class _Jacobian(Derived):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        f = self.function
        if self.transform == "hessian":
            f = _Jacobian("jacobian", f, self.argnums, self.has_aux, self.memory)
        inputs = Inputs(f, args, self.argnums)
        recording = self.record(f, inputs, kwargs)
        try:
            blocks = self._blocks(recording, inputs.spans)
        finally:
            recording.release()
        rows = [inputs.gradients(row) for row in blocks]
        result = trees.rebuild(recording.outputs.tree, rows)
        return (result, deliver_arrays(recording.aux, inputs.kind)) if self.has_aux else result

    def __reduce__(self) -> Any:
        make = jacobian if self.transform == "jacobian" else hessian
        return make, (self.function, self.argnums, self.has_aux, self.memory)

    def _blocks(self, recording: Recording, ins: Sequence[Span]) -> list[list[Span]]:
        """For each output and each input, an array with the shape of one and then the other."""
        outs = recording.outputs.spans
        if not outs or not all(span.layout.dtype.is_float for span in outs):
            raise TypeError(
                f"ut.{self.transform} needs `{name_of(self.function)}` to return floats"
            )
        flat = [
            [
                allocate(dense(x.layout.dtype, (y.layout.size, x.layout.size)), x.storage.device)
                for x in ins
            ]
            for y in outs
        ]
        height, width = (sum(span.layout.size for span in spans) for spans in (outs, ins))
        if height < 4 * width + _TALL or recording.transform.runs_host_code:
            _fill_rows(recording.pull, [y.layout for y in outs], flat)
        else:
            columns = [
                [indexing.transpose(row[k], (1, 0)) for row in flat] for k in range(len(ins))
            ]
            transposed = _transpose(recording)
            _fill_rows(transposed.pull, [x.layout for x in ins], columns)
            transposed.release()
        return [
            [indexing.reshape(block, y.shape + x.shape) for block, x in zip(row, ins, strict=True)]
            for row, y in zip(flat, outs, strict=True)
        ]


def _transpose(recording: Recording) -> Recording:
    """A pullback is linear, so its own pullback is the forward derivative."""

    def pullback(*cotangents: Any) -> Any:
        return [wrap(span) for span in recording.pull([x._span for x in cotangents])]

    zeros = [wrap(zeros_like(span.layout)) for span in recording.outputs.spans]
    return Recording(Reverse(), pullback, Inputs(pullback, zeros, tuple(range(len(zeros)))), {})


def _fill_rows(
    pull: Callable[[Sequence[Span | None]], list[Span]],
    layouts: Sequence[Layout],
    matrices: Sequence[Sequence[Span]],
) -> None:
    """Row `i` of `matrices[m][n]` is result `n` of `pull`, given a 1 at element `i` of seed `m`."""
    for m, layout in enumerate(layouts):
        for i in range(layout.size):
            unit = zeros_like(layout)
            copying.assign(indexing.view(indexing.reshape(unit, (-1,)), (i,)), 1.0)
            results = pull([unit if k == m else None for k in range(len(layouts))])
            for matrix, result in zip(matrices[m], results, strict=True):
                copying.assign(indexing.view(matrix, (i,)), indexing.reshape(result, (-1,)))


def jacobian(
    f: Function, argnums: Argnums = 0, has_aux: bool = False, memory: int | None = None
) -> Function:
    """The dense Jacobian: for each output and input, an array of their shapes joined."""
    return _Jacobian("jacobian", f, argnums, has_aux, memory)


def hessian(
    f: Function, argnums: Argnums = 0, has_aux: bool = False, memory: int | None = None
) -> Function:
    """The dense Hessian: the Jacobian of the Jacobian."""
    return _Jacobian("hessian", f, argnums, has_aux, memory)


define(jacobian, "jacobian")
define(hessian, "hessian")
