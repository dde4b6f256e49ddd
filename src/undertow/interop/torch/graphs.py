"""`undertow::call`, the operator that stands for every computation in a traced graph.

Its `description` is a Python literal: the call's template, with a marker in place of each number,
and the computation's other fields. So a graph holds all that it needs, and its integers may stay
symbolic.
"""

import ast
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from undertow.interop.derivatives import Derivative
from undertow.interop.functions import PLACEHOLDER, Call
from undertow.interop.specs import require_specs
from undertow.interop.torch import eager
from undertow.interop.torch.computations import Computation, specs_of
from undertow.interop.torch.targets import FunctionTarget, find_target
from undertow.interop.torch.tensors import TORCH_DTYPES

_INTEGER, _REAL = 0, 1

# An operator can return only tensors, so it leaves the structure of its result here.
_last_call = threading.local()


def encode(computation: Computation) -> tuple[str, str, list[Any], list[float]]:
    """Returns the operator's arguments `handle`, `description`, `integers` and `reals`."""
    integers: list[Any] = []
    reals: list[float] = []

    def visit(x: Any) -> Any:
        x = x.item() if isinstance(x, np.generic) else x
        if x is None or x is PLACEHOLDER or type(x) in (bool, str):
            return x
        if isinstance(x, int | torch.SymInt):
            integers.append((x + 2**63) % 2**64 - 2**63 if type(x) is int else x)
            return _INTEGER
        if isinstance(x, float | torch.SymFloat):
            reals.append(float(x))
            return _REAL
        if type(x) is dict:
            return {key: visit(item) for key, item in x.items()}
        if type(x) in (tuple, list):
            return type(x)(map(visit, x))
        raise TypeError(
            f"in a compiled graph, `{computation.name}` takes tensors, numbers, strings, and plain "
            f"tuples, lists and dicts of them, not a {type(x).__name__}"
        )

    target, call, derivatives, *options = computation
    description = visit(call.template), [*map(tuple, derivatives)], *options
    return target.handle, repr(description), integers, reals


class _NamesToPlaceholders(ast.NodeTransformer):
    """`repr` writes a placeholder as the name `Ellipsis`, which `literal_eval` does not take."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(PLACEHOLDER)


@functools.lru_cache(1024)
def _parse(description: str) -> Any:
    return ast.literal_eval(_NamesToPlaceholders().visit(ast.parse(description, mode="eval")))


def decode(
    handle: str, description: str, integers: Sequence[Any], reals: Sequence[float]
) -> Computation:
    numbers = {_INTEGER: iter(integers), _REAL: iter(reals)}

    def visit(x: Any) -> Any:
        if type(x) is dict:
            return {key: visit(item) for key, item in x.items()}
        if type(x) in (tuple, list):
            return type(x)(map(visit, x))
        return next(numbers[x]) if type(x) is int else x

    target, (template, derivatives, *options) = find_target(handle), _parse(description)
    call = Call(target.f, visit(template))
    return Computation(target, call, tuple(Derivative(*x) for x in derivatives), *options)


# A CUDA graph of PyTorch's must leave the operator out, since it may wait, and has its own memory.
@torch.library.custom_op("undertow::call", mutates_args=(), tags=torch.Tag.cudagraph_unsafe)
def operator(
    handle: str,
    description: str,
    integers: Sequence[int],
    reals: Sequence[float],
    tensors: Sequence[Tensor],
    seed: Tensor | None,
) -> list[Tensor]:
    computation = decode(handle, description, integers, reals)
    results = eager.run(computation, tensors, seed, inputs_may_be_reused=True)
    _last_call.structure, target = computation.call.structure, computation.target
    if isinstance(target, FunctionTarget) and target.out and not computation.derivatives:
        declared = computation.output_specs(specs_of(tensors))
        require_specs(computation.name, specs_of(results[:-1]), declared[:-1])
    return [
        x.to(on)
        for x, on in zip(results, _devices(computation, tensors, len(results)), strict=True)
    ]


def _devices(computation: Computation, tensors: Sequence[Tensor], count: int) -> list[Any]:
    """Returns the device of each result, which a graph must know beforehand."""
    derivatives = computation.derivatives
    if derivatives and derivatives[-1].mode == "vjp":
        return [tensors[k].device for k in derivatives[-1].active]
    # A kernel runs on the GPU even if some of its numbers are on the host, as a residual is.
    device = next((x.device for x in tensors if x.device.type != "cpu"), "cpu")
    return [device] * count if derivatives else [device] * (count - 1) + ["cpu"]


@operator.register_fake
def _(
    handle: str,
    description: str,
    integers: Sequence[int],
    reals: Sequence[float],
    tensors: Sequence[Tensor],
    seed: Tensor | None,
) -> list[Tensor]:
    computation = decode(handle, description, integers, reals)
    specs = computation.output_specs(specs_of(tensors))
    _last_call.structure = computation.call.structure
    depends_on_data = any(n is None for spec in specs for n in spec.shape)
    size: Any = torch.library.get_ctx().new_dynamic_size() if depends_on_data else None
    devices = _devices(computation, tensors, len(specs))
    return [
        torch.empty([size if n is None else n for n in shape], dtype=TORCH_DTYPES[dtype], device=on)
        for (shape, dtype), on in zip(specs, devices, strict=True)
    ]


def run(computation: Computation, tensors: Sequence[Tensor], seed: Tensor | None) -> list[Tensor]:
    is_call, template = not computation.derivatives, computation.call.template
    if is_call and seed is None and computation.target.may_draw_seed(template):
        # The seed is drawn in the graph, so that it is fresh at each run, and so that two calls
        # with equal arguments are not merged into one.
        seed = None if computation.forbids_randomness else eager.draw_seed()
    results: list[Tensor] = operator(*encode(computation), list(tensors), seed)
    if is_call:
        computation.call.structure = _last_call.structure
    return results
