"""A computation as a node of autograd. Its derivatives are such nodes too, so any order works."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import (
    TransformType,
    _add_batch_dim,
    _unwrap_batched,
    _unwrap_for_grad,
    _wrap_for_grad,
    is_legacy_batchedtensor,
    unwrap_if_dead,
)
from torch._functorch.pyfunctorch import VmapInterpreter, retrieve_current_functorch_interpreter
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from undertow.interop.derivatives import Derivative
from undertow.interop.torch import batching, eager, graphs
from undertow.interop.torch.computations import Computation
from undertow.interop.torch.dynamo import uncompiled
from undertow.interop.torch.tensors import is_inexact

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def needs_graph_operator(tensors: Sequence[Tensor]) -> bool:
    """Returns whether something traces or intercepts operators, and so has to be shown one."""
    if torch._C._len_torch_dispatch_stack() or torch.compiler.is_exporting():
        return True
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or tensor.is_meta:
            return True
    return torch._C._get_tracing_state() is not None


def _run(computation: Computation, tensors: Sequence[Tensor], seed: Tensor | None) -> list[Tensor]:
    run = graphs.run if needs_graph_operator(tensors) else eager.run
    return run(computation, tensors, seed)


def _save(
    ctx: Any, computation: Computation, tensors: Sequence[Tensor], results: Sequence[Tensor]
) -> list[Any]:
    """Saves the inputs of the computation's derivatives. A linear operator needs no floats."""
    saved: list[Any] = [*tensors] if computation.derivatives else [*tensors, results[-1]]
    ctx.computation, ctx.unsaved = computation, {}
    if computation.target.is_linear:
        for k, tensor in enumerate(tensors):
            if tensor.is_floating_point():
                saved[k], ctx.unsaved[k] = None, (tensor.shape, tensor.dtype, tensor.device)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved)
    return saved


def _restore(ctx: Any) -> list[Tensor]:
    saved = list(ctx.saved_tensors)
    for k, (shape, dtype, device) in ctx.unsaved.items():
        saved[k] = torch.zeros((), dtype=dtype, device=device).expand(shape)
    return saved


# After a graph break, torch.compile would otherwise try to compile the derivatives' Python.
@uncompiled
def _backward(ctx: Any, needed: Sequence[bool], cotangents: Sequence[Any]) -> list[Tensor | None]:
    return gradients(ctx.computation, _restore(ctx), needed, cotangents)


def gradients(
    computation: Computation,
    inputs: Sequence[Tensor],
    needed: Sequence[bool],
    cotangents: Sequence[Any],
) -> list[Tensor | None]:
    """Returns a gradient for each input that is `needed`. A cotangent of None stands for zeros."""
    active = tuple([k for k, is_needed in enumerate(needed) if is_needed])
    outputs = tuple([k for k, g in enumerate(cotangents) if g is not None])
    results: list[Tensor | None] = [None] * len(needed)
    if active and outputs:
        vjp = computation.differentiated(Derivative("vjp", active, outputs))
        found = apply(vjp, [*inputs, *[cotangents[k] for k in outputs]])
        for k, gradient in zip(active, found, strict=True):
            results[k] = gradient
    return results


class _Request(NamedTuple):
    """What a node is to compute, and its `results` if it has run already."""

    computation: Computation
    results: list[Tensor] | None = None


class Undertow(torch.autograd.Function):
    @staticmethod
    def forward(request: _Request, seed: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(request.results or _run(request.computation, tensors, seed))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_forward(*_save(ctx, inputs[0].computation, inputs[2:], output))
        ctx.floats = [is_inexact(result) for result in output]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(ctx, ctx.needs_input_grad[2:], cotangents)

    @staticmethod
    def jvp(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        tangents = {k: t for k, t in enumerate(given[2:]) if t is not None}
        jvp = ctx.computation.differentiated(Derivative("jvp", tuple(tangents)))
        found = iter(apply(jvp, [*_restore(ctx), *tangents.values()]))
        return tuple(next(found) if is_float else None for is_float in ctx.floats)


# `Function.apply` inspects the signature on each call, which is slow and of no use here.
_apply_directly: Callable[..., list[Tensor]] = super(torch.autograd.Function, Undertow).apply


class UndertowLevel(torch.autograd.function._SingleLevelFunction):
    """The node for the innermost `grad` or `jvp` of torch.func. See `_through_transforms`."""

    apply: Callable[..., list[Tensor]]

    @staticmethod
    def forward(request: _Request, seed: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        transform = retrieve_current_functorch_interpreter()
        level = transform.level()
        seed = seed if seed is None else _unwrap_for_grad(seed, level)
        unwrapped = [_unwrap_for_grad(x, level) for x in tensors]
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), transform.lower():
            results = _through_transforms(request.computation, unwrapped, seed)
        return tuple([_wrap_for_grad(x, level) for x in results])

    setup_context = staticmethod(Undertow.setup_context)
    backward = staticmethod(Undertow.backward)
    jvp = staticmethod(Undertow.jvp)


def active_positions(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    if not torch.is_grad_enabled():
        return ()
    return tuple([k for k, tensor in enumerate(tensors) if tensor.requires_grad])


def apply(
    computation: Computation, tensors: Sequence[Tensor], seed: Tensor | None = None
) -> Sequence[Tensor]:
    """Runs a computation, inside a node if it may be differentiated."""
    if any(map(is_legacy_batchedtensor, tensors)):
        return batching.map_legacy_batch(apply, computation, tensors, seed)
    if not computation.derivatives and (active := active_positions(tensors)) != computation.active:
        computation = computation._replace(active=active)
    return _through_transforms(computation, tensors, seed)


def _through_transforms(
    computation: Computation, tensors: Sequence[Tensor], seed: Tensor | None
) -> Sequence[Tensor]:
    """Takes a computation through each running transform of torch.func, innermost first.

    `Function.apply` would do the same, but it defines a class at each level of each call, and that
    takes longer than most batches do.
    """
    tensors = [*map(unwrap_if_dead, tensors)]
    if not torch._C._are_functorch_transforms_active():
        if not (active_positions(tensors) or forward_ad._current_level >= 0):
            return _run(computation, tensors, seed)
        return _apply_directly(_Request(computation), seed, *tensors)
    transform: Any = retrieve_current_functorch_interpreter()
    if transform.key() == TransformType.Vmap:
        return _through_vmap(transform, computation, tensors, seed)
    if transform.key() == TransformType.Functionalize:
        raise RuntimeError(f"`{computation.name}` cannot be called under torch.func.functionalize")
    lifted = [x if x is None else transform._cptr.lift(x) for x in (seed, *tensors)]
    with enable_single_level_autograd_function():
        return UndertowLevel.apply(_Request(computation), *lifted)


def _through_vmap(
    vmap: VmapInterpreter, computation: Computation, tensors: Sequence[Tensor], seed: Tensor | None
) -> Sequence[Tensor]:
    level, size = vmap.level(), vmap.batch_size()
    pairs = [(x, None) if x is None else _unwrap_batched(x, level) for x in (seed, *tensors)]
    inputs, axes = zip(*pairs, strict=True)
    with vmap.lower():
        if all(axis is None for axis in axes):
            return _through_transforms(computation, tensors, seed)
        results = batching.map_items(apply, computation, size, inputs, axes)
    return [_add_batch_dim(x, 0, level) for x in results]


def attach(
    computation: Computation, tensors: Sequence[Tensor], results: list[Tensor]
) -> Sequence[Tensor]:
    """Gives a node to the results of a call that has already run."""
    if computation.active or forward_ad._current_level >= 0:
        results = _apply_directly(_Request(computation, results), None, *tensors)
    return results


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _save(ctx, graphs.decode(*inputs[:4]), inputs[4], output)


def _operator_backward(ctx: Any, cotangents: list[Any]) -> tuple[Any, ...]:
    needed = ctx.needs_input_grad
    unused = [[None] * len(x) if isinstance(x, list) else None for x in needed]
    return *unused[:4], _backward(ctx, needed[4], cotangents), *unused[5:]


# An exported graph holds the operator without the node around it, so it needs its own backward.
graphs.operator.register_autograd(_operator_backward, setup_context=_setup_operator)
