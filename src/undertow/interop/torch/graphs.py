"""`undertow::call`, the one operator that stands for every recipe in a traced graph.

Its `layout` is a Python literal: the arguments, with a marker in place of each array and number,
and the derivatives to take. So a graph holds all that it needs, and integers may stay symbolic.
"""

import ast
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from undertow.interop import notes
from undertow.interop.flat import HOLE, Call, Step, derived_forms
from undertow.interop.forms import Form, require_forms
from undertow.interop.torch import running
from undertow.interop.torch.recipes import FunctionTarget, Recipe, find_target
from undertow.interop.torch.tensors import TORCH_DTYPES, form_of

_INTEGER, _REAL = 0, 1

_latest = threading.local()  # `structure`: that of the result of the operator's last call


def encode(recipe: Recipe) -> tuple[str, str, list[Any], list[float]]:
    integers: list[Any] = []
    reals: list[float] = []

    def visit(x: Any) -> Any:
        x = x.item() if isinstance(x, np.generic) else x
        if x is None or x is HOLE or type(x) in (bool, str):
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
            f"in a compiled graph, `{recipe.name}` takes tensors, numbers, strings, and plain "
            f"tuples, lists and dicts of them, not a {type(x).__name__}"
        )

    layout = visit(recipe.call.template), [tuple(step) for step in recipe.steps], recipe.active
    return recipe.target.handle, repr(layout), integers, reals


@functools.lru_cache(1024)
def _parse(layout: str) -> Any:
    class Holes(ast.NodeTransformer):  # `repr` writes `...` as a name
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(HOLE)

    return ast.literal_eval(Holes().visit(ast.parse(layout, mode="eval")))


def decode(handle: str, layout: str, integers: Sequence[Any], reals: Sequence[float]) -> Recipe:
    numbers = iter(integers), iter(reals)

    def visit(x: Any) -> Any:
        if type(x) is dict:
            return {key: visit(item) for key, item in x.items()}
        if type(x) in (tuple, list):
            return type(x)(map(visit, x))
        return next(numbers[x]) if type(x) is int else x

    target, (template, steps, active) = find_target(handle), _parse(layout)
    return Recipe(target, Call(target.f, visit(template)), tuple(Step(*s) for s in steps), active)


@torch.library.custom_op("undertow::call", mutates_args=())
def operator(
    handle: str,
    layout: str,
    integers: Sequence[int],
    reals: Sequence[float],
    tensors: Sequence[Tensor],
    seed: Tensor | None,
) -> list[Tensor]:
    recipe = decode(handle, layout, integers, reals)
    results = running.run(recipe, tensors, seed, lent=True)
    _latest.structure, target = recipe.call.structure, recipe.target
    if isinstance(target, FunctionTarget) and target.out and not recipe.steps:
        expected = target.forms(recipe.call.template, [*map(form_of, tensors)])[1]
        require_forms(recipe.name, [*map(form_of, results[:-1])], expected)
    return results


@operator.register_fake
def _(
    handle: str,
    layout: str,
    integers: Sequence[int],
    reals: Sequence[float],
    tensors: Sequence[Tensor],
    seed: Tensor | None,
) -> list[Tensor]:
    recipe, inputs = decode(handle, layout, integers, reals), [*map(form_of, tensors)]

    def results() -> list[Form]:
        count = len(inputs) - sum(step.extra for step in recipe.steps) - bool(recipe.steps)
        _latest.structure, forms = recipe.target.forms(recipe.call.template, inputs[:count])
        return forms

    forms = derived_forms(recipe.steps, inputs, results)
    is_open = any(n is None for form in forms for n in form.shape)
    size: Any = torch.library.get_ctx().new_dynamic_size() if is_open else None
    found = [
        tensors[0].new_empty([size if n is None else n for n in shape], dtype=TORCH_DTYPES[dtype])
        for shape, dtype in forms
    ]
    note = tensors[0].new_empty(notes.FORM.shape, dtype=torch.uint8, device="cpu")
    return found if recipe.steps else [*found, note]


def run(recipe: Recipe, tensors: Sequence[Tensor]) -> list[Tensor]:
    # Drawn in the graph, so that two calls with equal arguments are not merged into one.
    seed = running.draw_seed() if recipe.target.may_draw and not recipe.steps else None
    results: list[Tensor] = operator(*encode(recipe), list(tensors), seed)
    if not recipe.steps:
        recipe.call.structure = _latest.structure
    return results
