"""Jacobians and Hessians, dense or sparse. The function runs once, however large they are."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from undertow.errors import DifferentiationError, users_line
from undertow.frontend.definitions.builtin import define
from undertow.runtime.array import copying, indexing
from undertow.runtime.array.host_array import as_span, wrap
from undertow.runtime.launch.dispatch import is_recording
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.storage import Span, allocate
from undertow.runtime.options import config, settings
from undertow.transforms import trees
from undertow.transforms.arguments import Argnums, Inputs, deliver_arrays, name_of, zeros_like
from undertow.transforms.derivatives import Derived, Function, Gradient, Recording
from undertow.transforms.reverse import Reverse

# With this many more outputs than inputs, forward mode repays the time that it takes to compile.
_TALL = 64
_MANY = 256  # From this many seeds on, batches of them repay the time that they take to compile.


class _Jacobian(Derived):
    mode = "auto"
    sparse: Any = False  # It is a bool, or a pattern.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        f, is_sparse = self.function, self.sparse is not False
        if self.transform == "hessian":
            inner, name = (Gradient, "grad") if is_sparse else (_Jacobian, "jacobian")
            f = inner(name, f, self.argnums, self.has_aux, self.memory)
            f.public_name = "hessian"
        inputs = Inputs(f, args, self.argnums)
        recording = self.record(f, inputs, kwargs)
        try:
            self._require_floats(recording.outputs.spans)
            if is_sparse:
                result = self._sparse(recording, inputs.spans)
            else:
                rows = [inputs.gradients(row) for row in self._blocks(recording, inputs.spans)]
                result = trees.rebuild(recording.outputs.tree, rows, deep=True)
        finally:
            recording.release()
        return (result, deliver_arrays(recording.aux, inputs.kind)) if self.has_aux else result

    def __reduce__(self) -> Any:
        make = jacobian if self.transform == "jacobian" else hessian
        options: Any = {"sparse": self.sparse} | ({"mode": self.mode} if make is jacobian else {})
        arguments = self.function, self.argnums, self.has_aux, self.memory
        return functools.partial(make, **options), arguments

    def _require_floats(self, outputs: Sequence[Span]) -> None:
        if not outputs or not all(span.layout.dtype.is_float for span in outputs):
            name = self.public_name or self.transform
            raise TypeError(f"ut.{name} needs `{name_of(self.function)}` to return floats")

    def _sparse(self, recording: Recording, inputs: Sequence[Span]) -> Any:
        """Returns one CSR array over all outputs and inputs, flattened."""
        from undertow.transforms import sparsity  # It imports SciPy.

        outputs = recording.outputs.spans
        if is_recording() or any(span.storage.shadows for span in (*inputs, *outputs)):
            raise DifferentiationError(
                "a sparse derivative is a SciPy array, which no transform or ut.jit can follow",
                users_line(),
                "take it outside them, or use a dense one, ut.jvp or ut.vjp",
            )
        height, width = _size(outputs), _size(inputs)
        recording.transform.expects_nans = True

        @functools.cache
        def transposed() -> Recording:
            made = _transpose(recording)
            made.transform.expects_nans = True
            return made

        rows = sparsity.Search(lambda x: _pull_flat(recording, outputs, x), (width, height))
        columns = sparsity.Search(lambda x: _pull_flat(transposed(), inputs, x), (height, width))
        searches = {"auto": [rows, columns], "forward": [columns], "reverse": [rows]}[self.mode]
        with config(debug=False):  # It would report the NaNs of the search.
            found = sparsity.first_to_finish([rows] if _is_reverse_only(recording) else searches)
            matrix = (found.matrix().T if found is rows else found.matrix()).tocsr()
        if self.sparse is not True:
            sparsity.require_within(matrix, self.sparse)
        return matrix

    def _blocks(self, recording: Recording, inputs: Sequence[Span]) -> list[list[Span]]:
        """Returns a block for each output and input, with their shapes joined."""
        outputs = recording.outputs.spans
        flat = [
            [
                allocate(dense(x.layout.dtype, (y.layout.size, x.layout.size)), x.storage.device)
                for x in inputs
            ]
            for y in outputs
        ]
        is_wide = _size(outputs) < 4 * _size(inputs) + _TALL
        may_batch = self.memory is None and not _is_reverse_only(recording)
        if (
            self.mode == "reverse"
            or (self.mode == "auto" and is_wide)
            or _is_reverse_only(recording)
        ):
            _fill_rows(recording.pull, [y.layout for y in outputs], flat, may_batch)
        else:
            columns = [
                [indexing.transpose(row[k], (1, 0)) for row in flat] for k in range(len(inputs))
            ]
            transposed = _transpose(recording)
            _fill_rows(transposed.pull, [x.layout for x in inputs], columns, may_batch)
            transposed.release()
        return [
            [
                indexing.reshape(block, y.shape + x.shape)
                for block, x in zip(row, inputs, strict=True)
            ]
            for row, y in zip(flat, outputs, strict=True)
        ]


def _size(spans: Sequence[Span]) -> int:
    return sum(span.layout.size for span in spans)


def _is_reverse_only(recording: Recording) -> bool:
    """Returns whether the pullback runs Python rules, which may have no derivative themselves."""
    return recording.transform.runs_host_code


def _pull_flat(recording: Recording, like: Sequence[Span], seed: np.ndarray) -> np.ndarray:
    """Returns all results of a pullback as one vector. `seed` is cut into parts `like` these."""
    parts = np.split(seed, np.cumsum([span.layout.size for span in like])[:-1])
    seeds = [
        copying.moved(
            as_span(part.astype(span.layout.dtype.numpy, copy=False).reshape(span.shape)),
            span.storage.device,
        )
        for part, span in zip(parts, like, strict=True)
    ]
    # Only a pullback that depends on an enclosing transform's values is active, and that raises.
    results = [np.asarray(wrap(copying.moved(x, "cpu"))).ravel() for x in recording.pull(seeds)]
    found = np.concatenate(results)
    return found if found.dtype.itemsize >= 4 else found.astype(np.float32)  # SciPy has no halves.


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
    may_batch: bool,
) -> None:
    """Sets row `i` of `matrices[m][n]` to result `n` of `pull`, given a 1 at `i` in seed `m`."""
    may_batch &= settings.options.is_native and not is_recording()
    may_batch &= all(span.storage.device == "cpu" for row in matrices for span in row)
    for m, layout in enumerate(layouts):

        def pull_one(seed: Span, m: int = m) -> list[Span]:
            return pull([seed if k == m else None for k in range(len(layouts))])

        if may_batch and layout.size >= _MANY:
            from undertow.transforms.tracing.directions import fill_rows_in_batches

            if fill_rows_in_batches(pull_one, layout, matrices[m]):
                continue
        for i in range(layout.size):
            unit = zeros_like(layout)
            copying.assign(indexing.view(indexing.reshape(unit, (-1,)), (i,)), 1.0)
            for matrix, result in zip(matrices[m], pull_one(unit), strict=True):
                copying.assign(indexing.view(matrix, (i,)), indexing.reshape(result, (-1,)))


def jacobian(
    f: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    memory: int | None = None,
    *,
    mode: str = "auto",
    sparse: Any = False,
) -> Function:
    """Returns a function for the Jacobian, with a dense block for each output and input.

    `mode` may be "forward" to compute it by columns, or "reverse" by rows. With `sparse=True` it
    is one SciPy CSR array over the flattened outputs and inputs. `sparse` may also be a pattern,
    and a nonzero outside that raises `ValueError`.
    """
    if mode not in ("auto", "forward", "reverse"):
        raise ValueError(f'`mode` must be "auto", "forward" or "reverse", not {mode!r}')
    made = _Jacobian("jacobian", f, argnums, has_aux, memory)
    made.mode, made.sparse = mode, _flag_or_pattern(sparse)
    return made


def hessian(
    f: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    memory: int | None = None,
    *,
    sparse: Any = False,
) -> Function:
    """Returns a function for the Jacobian of the Jacobian. With `sparse`, `f` must be scalar."""
    made = _Jacobian("hessian", f, argnums, has_aux, memory)
    made.sparse = _flag_or_pattern(sparse)
    return made


def _flag_or_pattern(sparse: Any) -> Any:
    return sparse if np.ndim(sparse) else bool(sparse)


define(jacobian, "jacobian")
define(hessian, "hessian")
