"""Replays the small calls of a pure function natively, forward and backward.

Python's share of such a call is most of its time. So a kind of call that comes a second time is
recorded, if `purity` shows that no one could tell. All that is unusual about a call or its backward
pass takes the general route, which runs the function.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from undertow.interop import residuals
from undertow.interop.functions import SCALAR_TYPES, Call, extract_arrays
from undertow.interop.purity import purity_test
from undertow.interop.staging import NotReplayable, stage
from undertow.interop.torch import autograd
from undertow.interop.torch.computations import Computation
from undertow.interop.torch.dynamo import uncompiled
from undertow.interop.torch.targets import Target
from undertow.interop.torch.tensors import TORCH_DTYPES, span_of
from undertow.ir.types import U8, DType
from undertow.runtime.launch.dispatch import live
from undertow.runtime.options import settings
from undertow.transforms.tracing.trace import Trace

_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_is_transformed = torch._C._are_functorch_transforms_active

_MOST_KINDS = 64
# Past these sizes in bytes, eager code is as fast, and can save less or skip zero tests.
_MOST_ARGUMENT_BYTES, _MOST_SAVED_BYTES = 1 << 20, 16 << 20


def find_replay(target: Target, args: tuple[Any, ...]) -> tuple["Replay | None", list[Tensor]]:
    """Returns the replay that suits a call, or None, and the tensors among its arguments."""
    key: list[Hashable] = [id(settings.options), torch.is_grad_enabled()]
    tensors: list[Tensor] = []
    # `checkpoint` sets hooks, and requires that a second run saves what the first one did.
    if live or _is_watched() or _saved_tensors_hooks(False):
        return None, []
    for x in args:
        if _is_plain(x):
            key += x.dtype, x.shape, x.requires_grad
            tensors.append(x)
        elif type(x) in SCALAR_TYPES:
            key.append(repr(x))  # It tells 1 from 1.0, and 0.0 from -0.0.
        else:
            return None, []
    known, kind = target.replays, tuple(key)
    if replay := known.get(kind):
        if replay.is_current():
            return replay, tensors
        known[kind] = None
    elif kind not in known:
        if len(known) >= _MOST_KINDS:
            known.clear()
        known[kind] = None
    elif replay is None:
        known[kind] = replay = _record(target, args, tensors)
        return replay or None, tensors
    return None, []


def _is_watched() -> bool:
    """Whether forward mode, a torch.func transform or a tracer has to see the call."""
    return forward_ad._current_level >= 0 or _is_transformed() or autograd.needs_graph_operator(())


def _is_plain(x: Any) -> bool:
    """Whether `x` is a tensor whose elements simply lie at an aligned address on the host."""
    if type(x) not in autograd.PLAIN_TYPES or not x.is_cpu or x.is_nested:
        return False
    try:
        address = x.data_ptr()
    except RuntimeError:  # It is sparse, or a transform has wrapped it.
        return False
    return address != 0 and not (address % x.itemsize or x.is_neg() or x.is_conj())


def _record(
    target: Target, args: tuple[Any, ...], tensors: list[Tensor]
) -> "Replay | Literal[False]":
    """Returns False if this kind of call cannot be replayed."""
    is_small = sum(x.nbytes for x in tensors) <= _MOST_ARGUMENT_BYTES
    if not (is_small and settings.options.is_native and purity_test(target.f)):
        return False
    try:
        return Replay(target, args, tensors)
    except Exception:  # If the error is the user's, the general route raises it too.
        return False


class _Stage:
    """A trace as a function of addresses, whose results are new tensors."""

    def __init__(self, trace: Trace) -> None:
        from undertow.transforms.tracing.native import NativeReplay  # It loads LLVM.

        captured = trace.captured_ranges()
        self._captured = [buffer.contents for buffer in captured if buffer.contents]
        self._run = NativeReplay(trace, [*captured, *trace.inputs], settings.options).run
        self.models = [_model(x.layout.shape, x.layout.dtype) for x in trace.outputs]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        results = [*map(torch.empty_like, self.models)]
        captured = [span.address for span in self._captured] if self._captured else ()
        self._run([*captured, *map(Tensor.data_ptr, inputs)], map(Tensor.data_ptr, results))
        return results


def _model(shape: tuple[int, ...], dtype: DType) -> Tensor:
    """Returns a tensor for `empty_like`, which is faster than `empty`. It is never touched."""
    return torch.empty(shape, dtype=TORCH_DTYPES[dtype.numpy], device="cpu")


class Replay:
    """One kind of call. It holds for as long as `is_current` returns True."""

    is_current: Callable[[], bool]

    def __init__(self, target: Target, args: tuple[Any, ...], tensors: list[Tensor]) -> None:
        template, _ = extract_arrays(args, {}, lambda x: isinstance(x, Tensor))
        self._call, self.active = Call(target.f, template), autograd.active_positions(tensors)
        layouts = [span_of(x.detach()).layout for x in tensors]
        stages = stage(self._call, layouts, self.active, target.memory)
        is_current = purity_test(target.f)  # Its kernels have now been traced.
        if not is_current or stages.saved.nbytes > _MOST_SAVED_BYTES:
            raise NotReplayable
        self.is_current, self._outputs = is_current, stages.outputs
        self._saved = _model((stages.saved.nbytes,), U8)
        self._make_saved = torch.zeros_like if stages.saved.is_zeroed else torch.empty_like
        self._forward, self._backward = _Stage(stages.forward), _Stage(stages.backward)
        self.computation = Computation(target, self._call, (), self.active)

    def __call__(self, tensors: list[Tensor]) -> Any:
        results = _apply(self, *tensors) if self.active else self.forward(tensors)[1]
        return self._call.unflatten(results)

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Returns what the backward pass needs, and the results."""
        saved = self._make_saved(self._saved)
        return saved, self._forward([*map(Tensor.contiguous, tensors), saved])

    def backward(self, saved: Tensor, cotangents: Sequence[Any]) -> list[Tensor] | None:
        """Returns the gradient of each active argument, or None if a cotangent is unusual."""
        inputs = [saved]
        for k in self._outputs:
            if cotangents[k] is None:
                inputs.append(torch.zeros_like(self._forward.models[k]))
            elif _is_plain(cotangents[k]):
                inputs.append(cotangents[k].contiguous())
            else:
                return None
        return self._backward(inputs)


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, *tensors: Tensor) -> Any:
        saved, results = replay.forward(tensors)
        ctx.replay = replay
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, saved)
        return tuple(results)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        replay, (*tensors, saved) = ctx.replay, ctx.saved_tensors
        if _keeps_graph():
            saved = saved.clone()
        is_usual = not (torch.is_grad_enabled() or _is_watched())
        if (found := replay.backward(saved, cotangents) if is_usual else None) is None:
            return None, *_by_running_again(replay, tensors, ctx.needs_input_grad[1:], cotangents)
        gradients: list[Tensor | None] = [None] * len(tensors)
        for k, gradient in zip(replay.active, found, strict=True):
            gradients[k] = gradient
        return None, *gradients


_apply: Any = super(torch.autograd.Function, Replayed).apply  # See `autograd._apply_directly`.


def _by_running_again(
    replay: Replay, tensors: list[Tensor], needed: Sequence[bool], cotangents: Sequence[Any]
) -> list[Tensor | None]:
    if not replay.is_current():
        raise residuals.not_repeatable(replay.computation.name)
    residual = torch.from_numpy(residuals.pack(0, ()))
    return autograd.gradients(replay.computation, [*tensors, residual], needed, cotangents)
