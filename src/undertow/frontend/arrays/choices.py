"""Chooses one of several like arrays at run time, as in `meshes[i]`, without copying it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import Memory, Struct, View
from undertow.ir.builder import Builder
from undertow.ir.nodes import Chosen, Const, Value, const


def with_chosen_arrays(context: Context, selector: Value, items: Sequence[Any]) -> Sequence[Any]:
    """Returns the items with like arrays replaced by the one that `selector` picks among them.

    What then differs between the items is numbers, which a branch can merge.
    """
    first = items[0]
    if isinstance(selector, Const) or all(item is first for item in items):
        return items
    if len({_layout(item) for item in items}) > 1:
        return items
    if isinstance(first, View):
        memory = _chosen_memory(context, selector, [view.memory for view in items])
        return [replace(view, memory=memory, name=memory.name) for view in items]
    if not isinstance(first, tuple | Struct):
        return items
    parts = [[c.value for c in x.cells] if isinstance(x, Struct) else x for x in items]
    columns = [with_chosen_arrays(context, selector, each) for each in zip(*parts, strict=True)]
    rows = [[column[k] for column in columns] for k in range(len(items))]
    if isinstance(first, tuple):
        return [getattr(type(first), "_make", tuple)(row) for row in rows]
    pairs = zip(items, rows, strict=True)
    return [Struct(x.kind, dict(zip(x.fields, row, strict=True)), [x]) for x, row in pairs]


def _layout(item: Any) -> Any:
    """Returns a key that is equal for like items."""
    if isinstance(item, View):
        array, window = item.array, item.window
        return (
            array.dtype,
            len(array.shape),
            item.element,
            len(item.prefix),
            window and window.layout,
        )
    if isinstance(item, Struct):
        return item.kind, *item.fields
    return (type(item), len(item)) if isinstance(item, tuple) else None


def _chosen_memory(context: Context, selector: Value, options: list[Memory]) -> Memory:
    if len(set(options)) == 1:
        return options[0]
    memory = choose(context.b, selector, options, options[0].name.replace("[0]", "[...]"))
    context.memories[memory.array] = memory
    return memory


def choose(b: Builder, selector: Value, options: Sequence[Memory], name: str) -> Memory:
    arrays = [option.array for option in options]
    memory = Memory(Chosen(selector, arrays), name)
    memory.originals = [*{original: None for x in options for original in x.originals}]
    for original in memory.originals:
        original.choices.append(memory)
    if all(array in b.root.params for array in arrays):
        memory.chosen_param = b.pick(selector, [const(b.root.params.index(x)) for x in arrays])
    return memory


def position_among(b: Builder, array: Value, options: Sequence[Memory]) -> Value:
    """Returns which of `options` an array is, which may itself be chosen among some of them."""
    if isinstance(array, Chosen):
        return b.pick(array.selector, [position_among(b, x, options) for x in array.options])
    return const([option.array for option in options].index(array))
