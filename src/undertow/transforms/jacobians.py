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

# With this many more outputs than inputs, forward mode repays the time that it takes to compile.
_TALL = 64


class _Jacobian(Derived):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        f = self.function
        if self.transform == "hessian":
            f = _Jacobian("jacobian", f, self.argnums, self.has_aux, self.memory)
            f.public_name = "hessian"
        inputs = Inputs(f, args, self.argnums)
        recording = self.record(f, inputs, kwargs)
        try:
            blocks = self._blocks(recording, inputs.spans)
        finally:
            recording.release()
        rows = [inputs.gradients(row) for row in blocks]
        result = trees.rebuild(recording.outputs.tree, rows, deep=True)
        return (result, deliver_arrays(recording.aux, inputs.kind)) if self.has_aux else result

    def __reduce__(self) -> Any:
        make = jacobian if self.transform == "jacobian" else hessian
        return make, (self.function, self.argnums, self.has_aux, self.memory)

    def _blocks(self, recording: Recording, inputs: Sequence[Span]) -> list[list[Span]]:
        """Returns a block for each output and input, with their shapes joined."""
        outputs = recording.outputs.spans
        if not outputs or not all(span.layout.dtype.is_float for span in outputs):
            name = self.public_name or self.transform
            raise TypeError(f"ut.{name} needs `{name_of(self.function)}` to return floats")
        flat = [
            [
                allocate(dense(x.layout.dtype, (y.layout.size, x.layout.size)), x.storage.device)
                for x in inputs
            ]
            for y in outputs
        ]
        height, width = (sum(span.layout.size for span in spans) for spans in (outputs, inputs))
        if height < 4 * width + _TALL or recording.transform.runs_host_code:
            _fill_rows(recording.pull, [y.layout for y in outputs], flat)
        else:
            columns = [
                [indexing.transpose(row[k], (1, 0)) for row in flat] for k in range(len(inputs))
            ]
            transposed = _transpose(recording)
            _fill_rows(transposed.pull, [x.layout for x in inputs], columns)
            transposed.release()
        return [
            [
                indexing.reshape(block, y.shape + x.shape)
                for block, x in zip(row, inputs, strict=True)
            ]
            for row, y in zip(flat, outputs, strict=True)
        ]


def _transpose(recording: Recording) -> Recording:
    """Records the pullback. It is linear, so its own pullback is the forward derivative."""

    def pullback(*cotangents: Any) -> Any:
        return [wrap(span) for span in recording.pull([x._span for x in cotangents])]

    zeros = [wrap(zeros_like(span.layout)) for span in recording.outputs.spans]
    return Recording(Reverse(), pullback, Inputs(pullback, zeros, tuple(range(len(zeros)))), {})


def _fill_rows(
    pull: Callable[[Sequence[Span | None]], list[Span]],
    layouts: Sequence[Layout],
    matrices: Sequence[Sequence[Span]],
) -> None:
    """Sets row `i` of `matrices[m][n]` to result `n` of `pull`, given a 1 at `i` in seed `m`."""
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
    """Returns a function for the dense Jacobian, with a block for each output and input."""
    return _Jacobian("jacobian", f, argnums, has_aux, memory)


def hessian(
    f: Function, argnums: Argnums = 0, has_aux: bool = False, memory: int | None = None
) -> Function:
    """Returns a function for the dense Hessian, which is the Jacobian of the Jacobian."""
    return _Jacobian("hessian", f, argnums, has_aux, memory)


define(jacobian, "jacobian")
define(hessian, "hessian")
