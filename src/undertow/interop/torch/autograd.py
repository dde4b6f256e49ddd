"""A recipe as a node of autograd. Each derivative of one is another, so any order works."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._functorch import unwrap_if_dead

from undertow.interop.flat import Call, Step, split
from undertow.interop.torch import graphs, running
from undertow.interop.torch.recipes import Recipe, Target
from undertow.interop.torch.tensors import as_tensor

_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def _run(recipe: Recipe, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Anything that traces or intercepts operators has to see one."""
    if torch._C._len_torch_dispatch_stack() or torch.compiler.is_exporting():
        return graphs.run(recipe, tensors)
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_meta:
            return graphs.run(recipe, tensors)
    return running.run(recipe, tensors)


def _save(
    ctx: Any, recipe: Recipe, tensors: Sequence[Tensor], results: Sequence[Tensor]
) -> list[Any]:
    """Keeps the arguments of any derivative of `recipe`, but for floats that none depends on."""
    saved: list[Any] = [*tensors] if recipe.steps else [*tensors, results[-1]]
    ctx.recipe, ctx.unsaved = recipe, {}
    if recipe.target.is_linear:
        for k, tensor in enumerate(tensors):
            if tensor.is_floating_point():
                saved[k], ctx.unsaved[k] = None, (tensor.shape, tensor.dtype, tensor.device)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved)
    return saved


def _saved(ctx: Any) -> list[Tensor]:
    saved = list(ctx.saved_tensors)
    for k, (shape, dtype, device) in ctx.unsaved.items():
        saved[k] = torch.zeros((), dtype=dtype, device=device).expand(shape)
    return saved


def _backward(ctx: Any, needed: Sequence[bool], cotangents: Sequence[Any]) -> list[Tensor | None]:
    active = tuple([k for k, is_needed in enumerate(needed) if is_needed])
    seeded = tuple([k for k, g in enumerate(cotangents) if g is not None])
    gradients: list[Tensor | None] = [None] * len(needed)
    if active and seeded:
        recipe = ctx.recipe.then(Step("vjp", active, seeded))
        found = apply(recipe, [*_saved(ctx), *[cotangents[k] for k in seeded]])
        for k, gradient in zip(active, found, strict=True):
            gradients[k] = gradient
    return gradients


class Undertow(torch.autograd.Function):
    @staticmethod
    def forward(recipe: Recipe, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(_run(recipe, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_forward(*_save(ctx, inputs[0], inputs[1:], output))
        ctx.floats = [result.is_floating_point() for result in output]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        return None, *_backward(ctx, ctx.needs_input_grad[1:], cotangents)

    @staticmethod
    def jvp(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        tangents = {k: t for k, t in enumerate(given[1:]) if t is not None}
        recipe = ctx.recipe.then(Step("jvp", tuple(tangents)))
        found = iter(apply(recipe, [*_saved(ctx), *tangents.values()]))
        return tuple(next(found) if is_float else None for is_float in ctx.floats)

    @staticmethod
    def vmap(info: Any, in_dims: Any, recipe: Recipe, *tensors: Tensor) -> tuple[Any, Any]:
        count, pairs = info.batch_size, zip(tensors, in_dims[1:], strict=True)
        columns = [[t] * count if axis is None else t.unbind(axis) for t, axis in pairs]
        rows = [apply(recipe, row) for row in zip(*columns, strict=True)]
        results = tuple(torch.stack(column) for column in zip(*rows, strict=True))
        return results, (0,) * len(results)


# `Function.apply` inspects the signature on each call, which only torch.func needs.
_apply_directly = super(torch.autograd.Function, Undertow).apply


def apply(recipe: Recipe, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    is_recorded = torch.is_grad_enabled()
    active = tuple([k for k, t in enumerate(tensors) if t.requires_grad]) if is_recorded else ()
    if not recipe.steps:
        recipe = Recipe(recipe.target, recipe.call, (), active)
    results: Sequence[Tensor]
    if torch._C._are_functorch_transforms_active():
        results = Undertow.apply(recipe, *tensors)  # type: ignore[no-untyped-call]
    elif active or torch.autograd.forward_ad._current_level >= 0:
        results = _apply_directly(recipe, *map(unwrap_if_dead, tensors))  # type: ignore[no-untyped-call]
    else:
        results = _run(recipe, [*map(unwrap_if_dead, tensors)])
    return results


def _is_array(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray)


def call(target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    template, arrays = split(args, kwargs, _is_array)
    flat = Call(target.f, template)
    return flat.arrange(apply(Recipe(target, flat), [*map(as_tensor, arrays)])[:-1])


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _save(ctx, graphs.decode(*inputs[:4]), inputs[4], output)


def _operator_backward(ctx: Any, cotangents: list[Any]) -> tuple[Any, ...]:
    needed = ctx.needs_input_grad
    unused = [[None] * len(x) if isinstance(x, list) else None for x in needed]
    return *unused[:4], _backward(ctx, needed[4], cotangents), *unused[5:]


# An exported graph holds the operator, without the node around it.
graphs.operator.register_autograd(_operator_backward, setup_context=_setup_operator)
