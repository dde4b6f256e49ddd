"""Runs a recipe on tensors that have memory.

The note of a call is a tensor that autograd saves, and the call's tape lives as long as it does.
"""

import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from undertow.interop import notes, seeds
from undertow.interop.flat import Tape, derive, separate
from undertow.interop.torch.recipes import Recipe
from undertow.interop.torch.tensors import span_of, tensor_of
from undertow.runtime.array import copying
from undertow.runtime.memory.storage import Span


class _Note(bytearray):
    """The memory of a note's tensor."""

    __slots__ = ("__weakref__", "active", "addresses", "tape")
    tape: Tape | None
    active: tuple[int, ...]
    addresses: list[tuple[int, int]]  # of the arguments that the tape may read


_recorded: weakref.WeakValueDictionary[int, _Note] = weakref.WeakValueDictionary()  # by address


def draw_seed() -> Tensor:
    return torch.randint(seeds.LIMIT, (), device="cpu")


def _copies(recipe: Recipe, spans: Sequence[Span]) -> list[Span]:
    """Arguments that a flat function may have. A large one is copied only if it is written."""
    is_operator = recipe.target.is_operator
    return [
        span if is_operator and not span.layout.dtype.is_float else copying.lazy_copy(span)
        for span in spans
    ]


def run(
    recipe: Recipe, tensors: Sequence[Tensor], seed: Tensor | None = None, lent: bool = False
) -> list[Tensor]:
    """With `lent`, the arguments' memory may be reused unnoticed once this returns."""
    if recipe.steps:
        return _derivative(recipe, tensors)
    spans, target = [span_of(tensor) for tensor in tensors], recipe.target
    tape = Tape(target.memory) if recipe.active else None
    source: Callable[[], int] = lambda: int(draw_seed() if seed is None else seed)  # noqa: E731
    with seeds.Stream(source) as stream:
        copies = _copies(recipe, spans)
        found = tape.record(recipe.call, copies, recipe.active) if tape else recipe.call(copies)
    del copies
    note = _Note(notes.write(stream.first, () if target.is_operator else found))
    results = [*map(tensor_of, separate(found)), torch.from_numpy(np.frombuffer(note, np.uint8))]
    if tape:
        note.tape, note.active, note.addresses = tape, recipe.active, []
        _recorded[results[-1].data_ptr()] = note
        for k, span in enumerate(spans):
            if lent:
                span.storage.let_go()
            elif not (target.is_linear and span.layout.dtype.is_float):
                note.addresses.append((k, tensors[k].data_ptr()))
    return results


def _derivative(recipe: Recipe, tensors: Sequence[Tensor]) -> list[Tensor]:
    found = _from_tape(recipe, tensors)
    if found is None:
        f = notes.again(recipe.call, recipe.name, checked=not recipe.target.is_operator)
        spans = _copies(recipe, [span_of(tensor) for tensor in tensors])
        found = derive(f, recipe.steps, recipe.target.memory)(spans)
    return [tensor_of(span) for span in separate(found)]


def _from_tape(recipe: Recipe, tensors: Sequence[Tensor]) -> list[Span] | None:
    step = recipe.steps[0]
    if step.mode != "vjp" or len(recipe.steps) > 1:
        return None
    note = _recorded.get(tensors[-step.extra - 1].data_ptr())
    if note is None or note.tape is None or not set(step.active) <= set(note.active):
        return None
    if any(tensors[k].data_ptr() != address for k, address in note.addresses):
        return None  # a sharded parameter, say, has been freed and gathered again
    tape, last = note.tape, not torch._C._autograd._get_current_graph_task_keep_graph()
    if last:
        note.tape = None
    found = tape.pull(step.seeded, [span_of(g) for g in tensors[-step.extra :]], last)
    return [found[note.active.index(k)] for k in step.active]
