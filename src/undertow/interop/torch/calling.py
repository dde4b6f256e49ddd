"""Calls a wrapped function or an operator on tensors. See Note [Captured tensors]."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor, unwrap_if_dead
from torch._functorch.pyfunctorch import VmapInterpreter, retrieve_all_functorch_interpreters

from undertow.interop.captures import UndeclaredInput
from undertow.interop.functions import Call, extract_arrays, without_transforms
from undertow.interop.torch import autograd, captures, eager
from undertow.interop.torch.computations import Computation
from undertow.interop.torch.dynamo import uncompiled
from undertow.interop.torch.replaying import find_replay
from undertow.interop.torch.targets import FunctionTarget, Target
from undertow.interop.torch.tensors import as_tensor
from undertow.interop.torch.traced import call_trace


def _is_array(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray)


# When torch.compile leaves a call to eager mode, it must not go on to compile undertow's own code.
@uncompiled
def call(target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not (kwargs or target.is_operator):
        replay, tensors = find_replay(target, args)
        if replay:
            return replay(tensors)
    template, arrays = extract_arrays(args, kwargs, _is_array)
    tensors = [unwrap_if_dead(as_tensor(x)) for x in arrays]
    computation = _describe(target, template, tensors)
    if _is_worth_mapping(target, tensors):
        with contextlib.suppress(UndeclaredInput):  # It has no trace, so it runs for each item.
            return computation.call.unflatten(call_trace(computation, tensors))
    # TorchScript's tracer crashes if it carries on after an operator has raised.
    if target.is_operator or torch._C._get_tracing_state():
        results = _apply_with_seed(computation, tensors)[:-1]
    elif _is_transformed(tensors):
        _require_visible_captures(computation)
        try:
            results = _apply_with_seed(computation, tensors)[:-1]
        except UndeclaredInput as error:
            results = _recover(computation, tensors, error)
    else:
        computation, inputs, outputs = without_transforms(eager.run_capturing, computation, tensors)
        results = autograd.attach(computation, inputs, outputs)[:-1]
    return computation.call.unflatten(results)


def _describe(target: Target, template: Any, tensors: Sequence[Tensor]) -> Computation:
    # TorchScript traces once with gradients and once without, and requires equal graphs.
    grad_enabled = torch.is_grad_enabled() or torch._C._get_tracing_state() is not None
    may_run_again = grad_enabled or torch.autograd.forward_ad._current_level >= 0
    # Saving results from a GPU would make the host wait for it.
    saves_results = may_run_again and not target.is_operator and all(x.is_cpu for x in tensors)
    active = autograd.active_positions(tensors)
    return Computation(
        target, Call(target.f, template), (), active, (), grad_enabled, saves_results
    )


def _is_transformed(tensors: Sequence[Tensor]) -> bool:
    """Returns whether the tensors' memory can be reached only from inside a node."""
    return (
        torch._C._are_functorch_transforms_active()
        or autograd.needs_graph_operator(tensors)
        or any(map(is_legacy_batchedtensor, tensors))
    )


def _running_vmaps() -> list[VmapInterpreter]:
    return [x for x in retrieve_all_functorch_interpreters() if isinstance(x, VmapInterpreter)]


def _is_worth_mapping(target: Target, tensors: Sequence[Tensor]) -> bool:
    """Whether the call is under a `vmap` that could run its trace on the whole batch at once."""
    return (
        torch._C._are_functorch_transforms_active()
        and bool(_running_vmaps())
        and all(x.is_cpu for x in tensors)
        and not (autograd.needs_graph_operator(tensors) or captures.is_compiling())
        and not (isinstance(target, FunctionTarget) and target.out)
    )


def _apply_with_seed(computation: Computation, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Under vmap, draws the seed out here, where PyTorch applies `randomness=` to the draw."""
    seed = None
    target, template = computation.target, computation.call.template
    if torch._C._are_functorch_transforms_active() and target.may_draw_seed(template):
        modes = [x.randomness() for x in _running_vmaps()]
        if "error" in modes:
            computation = computation._replace(forbids_randomness=True)
        elif modes:
            seed = eager.draw_seed()
    return autograd.apply(computation, tensors, seed)


def _leave_to_eager_mode(reason: str) -> None:
    """Makes torch.compile break its graph at this call, or raise if it may not."""
    torch._dynamo.exc.unimplemented(gb_type="undertow", context="", explanation=reason, hints=[])


def _require_visible_captures(computation: Computation) -> None:
    """Keeps a function that is never traced out of a graph that torch.func transforms.

    If it captured the differentiated tensor, the graph would drop the call and return zeros.
    """
    is_untraced = isinstance(computation.target, FunctionTarget) and computation.target.out
    if is_untraced and torch._C._are_functorch_transforms_active() and captures.is_compiling():
        _leave_to_eager_mode(f"`{computation.name}` has `out=`, and is called under torch.func")


def _recover(
    computation: Computation, tensors: Sequence[Tensor], error: UndeclaredInput
) -> Sequence[Tensor]:
    """Returns the results of a call that turned out to capture a tracked tensor."""
    if torch.compiler.is_exporting() or not all(x.is_cpu for x in tensors):
        raise error
    if captures.is_compiling():  # The graph cannot be given another input.
        _leave_to_eager_mode(str(error))
    return call_trace(computation, tensors)
