"""Runs a computation on a batch, for PyTorch's two implementations of vmap.

A call that has been traced makes the launches of `ut.vmap`. Any other takes the items in turn.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from undertow.interop import tracing
from undertow.interop.batching import mapped_call
from undertow.interop.derivatives import differentiate
from undertow.interop.specs import ArraySpec
from undertow.interop.torch.computations import Computation, specs_of
from undertow.interop.torch.targets import FunctionTarget
from undertow.interop.torch.tensors import TORCH_DTYPES, is_inexact
from undertow.transforms.tracing.pruning import optimised
from undertow.transforms.tracing.trace import Trace

Apply = Callable[[Computation, Sequence[Tensor], Tensor | None], Sequence[Tensor]]

_LEGACY_LEVELS = 64  # PyTorch's kVmapNumLevels limits how deeply the legacy vmap nests.


class TracedTarget(FunctionTarget):
    """A function that only replays launches on its arguments. It may know their `trace`."""

    may_capture = False

    def __init__(self, f: Callable[..., Any], memory: int | None, trace: Trace | None) -> None:
        super().__init__(f, None, memory)
        self.trace = trace
        # This has the call that maps it, or a derivative of it, over each kind of batch.
        self.mapped: dict[Hashable, Computation] = {}

    def may_draw_seed(self, template: Any) -> bool:
        return False


def map_items(
    apply: Apply,
    computation: Computation,
    size: int,
    inputs: Sequence[Tensor | None],
    axes: Sequence[int | None],
) -> tuple[Tensor, ...]:
    """Returns results with the batch on axis 0. `inputs` are the seed and then the tensors."""
    pairs = list(zip(inputs, axes, strict=True))
    if size == 0:
        tensors = [(x, axis) for x, axis in pairs[1:] if x is not None]
        return _empty_results(apply, computation, tensors)
    if isinstance(computation.target, TracedTarget) and computation.target.memory is None:
        tensors = [(x, axis) for x, axis in pairs[1:] if x is not None]
        return _map_trace(apply, computation, size, tensors)
    columns = [[x] * size if x is None or axis is None else x.unbind(axis) for x, axis in pairs]
    rows = [apply(computation, item[1:], item[0]) for item in zip(*columns, strict=True)]
    return tuple(torch.stack(column) for column in zip(*rows, strict=True))


def _map_trace(
    apply: Apply, computation: Computation, size: int, inputs: Sequence[tuple[Tensor, int | None]]
) -> tuple[Tensor, ...]:
    tensors = [x.movedim(axis, 0) if axis else x for x, axis in inputs]
    is_mapped = [axis is not None for _, axis in inputs]
    pairs = zip(specs_of(tensors), is_mapped, strict=True)
    items = [ArraySpec(x.shape[int(batched) :], x.dtype) for x, batched in pairs]
    target, kind = computation.target, (computation.derivatives, *items, *is_mapped)
    assert isinstance(target, TracedTarget)
    if kind not in target.mapped:
        trace = None if computation.derivatives else target.trace
        call = mapped_call(trace or _trace_item(computation, items), is_mapped, computation.name)
        mapped = TracedTarget(call.f, None, None)
        mapped.only_reads = True
        target.mapped[kind] = Computation(mapped, call)
    *results, residual = apply(target.mapped[kind], tensors, None)
    return (*results,) if computation.derivatives else (*results, residual.expand(size, -1))


def _trace_item(computation: Computation, specs: Sequence[ArraySpec]) -> Trace:
    call, name = computation.call, computation.name
    if computation.derivatives:
        f = differentiate(lambda spans: call(spans[:-1]), computation.derivatives)
        return optimised(tracing.trace(f, specs, name).recorded, keeps_errors=False)
    return tracing.trace(call, specs, name).trace


def _empty_results(
    apply: Apply, computation: Computation, inputs: Sequence[tuple[Tensor, int | None]]
) -> tuple[Tensor, ...]:
    # The sum over an empty batch is an item of zeros.
    item = [x if axis is None else x.sum(axis).to(x.dtype) for x, axis in inputs]
    specs = computation.output_specs(specs_of(item))
    if any(n is None for spec in specs for n in spec.shape):  # An operator's index gives the size.
        specs = specs_of(apply(computation, item, None))
    device = item[0].device if item else None
    # Adding this to an empty result keeps the inputs in the graph, with gradients of zero.
    link = sum(x.sum().to(device) for x in item if is_inexact(x)).real
    results = [torch.zeros(0, *shape, dtype=TORCH_DTYPES[t], device=device) for shape, t in specs]
    return tuple(x + link if is_inexact(x) else x for x in results)


def map_legacy_batch(
    apply: Apply, computation: Computation, tensors: Sequence[Tensor], seed: Tensor | None
) -> list[Tensor]:
    """Maps over the innermost batch of the legacy vmap, which ignores a node's own vmap rule.

    `jacobian(vectorize=True)` and `grad(is_grads_batched=True)` use that vmap.
    """
    innermost = [_innermost_legacy_batch(x) for x in tensors]
    level, size = max(innermost)
    axes = [0 if batch == (level, size) else None for batch in innermost]
    unwrapped = [
        x if axis is None else torch._remove_batch_dim(x, level, size, axis)
        for x, axis in zip(tensors, axes, strict=True)
    ]
    results = map_items(apply, computation, size, [seed, *unwrapped], [None, *axes])
    return [torch._add_batch_dim(result, 0, level) for result in results]


def _innermost_legacy_batch(tensor: Tensor) -> tuple[int, int]:
    """Returns the level and size of the tensor's innermost batch, or zeros if it has none."""
    if is_legacy_batchedtensor(tensor):
        for level in reversed(range(1, _LEGACY_LEVELS)):
            # PyTorch has no query for this. It uses the size that is passed here only at a level
            # where the tensor is not batched.
            first, second = (torch._remove_batch_dim(tensor, level, n, 0).shape[0] for n in (1, 2))
            if first == second:
                return level, first
    return 0, 0
