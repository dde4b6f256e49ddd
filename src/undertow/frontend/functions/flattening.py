"""Converts the arguments and results of a function that is not inlined to and from IR values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from undertow.frontend.arrays import access, tensors
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Memory,
    Number,
    Scalar,
    Scoped,
    Struct,
    Tensor,
    Unusable,
    View,
    describe,
    kind_of,
    leaves,
    map_leaves,
    map_parts,
    number,
)
from undertow.ir.builder import Builder
from undertow.ir.nodes import Function, Value, const


def is_inexact(leaf: Scalar | View) -> bool:
    return (leaf.dtype if isinstance(leaf, View) else kind_of(leaf).dtype).is_inexact


def by_value(b: Builder, value: Any) -> Any:
    """Returns `value` with its small arrays read, and its other sliced ones copied."""

    def read(x: Any) -> Any:
        if isinstance(x, View) and x.small_shape is not None:
            return tensors.operand(b, x)
        if not isinstance(x, View):
            return x
        if not x.window:  # The callee only reads it, so its partners do not matter.
            return replace(x, memory=Memory(x.array, x.memory.name)) if x.memory.partners else x
        array = b.alloc(x.dtype, access.dims(b, x), zeroed=False)
        b.parallel(b.dims(array), lambda at: b.store(array, access.read(b, x, at).value, at))
        return View(Memory(array, x.name), x.name, x.element)

    return map_parts(value, read)


def result_values(b: Builder, result: Any, name: str) -> tuple[Any, list[Value]]:
    """Returns the result of a function that is not inlined, and the IR values that it yields."""
    if isinstance(result, Unusable):
        raise result.error(f"the result of `{name}`")

    def plain(x: Any) -> None:
        if not (x is None or isinstance(x, Scalar | Tensor)):
            raise mistyped(
                f"`{name}` cannot return {describe(x)}",
                "return numbers, vectors, matrices, structs or tuples; write arrays in place",
            )

    result = by_value(b, result)
    map_parts(result, plain)
    return result, [numbers.value_of(b, x) for x in leaves(result)]  # type: ignore[arg-type]


def with_values(template: Any, values: Iterator[Value]) -> Any:
    """Returns a copy of `template` that holds the next of `values` in place of each number."""
    return map_leaves(template, lambda x: number(next(values), kind_of(x).weak))


def matched(b: Builder, template: Any, value: Any, subject: str) -> list[Value]:
    """Returns an IR value for each float in `template`, from `value`, which has its structure.

    None stands for zeros.
    """
    floats = [x for x in leaves(template) if isinstance(x, Scalar) and is_inexact(x)]
    if value is None:
        return [const(0, kind_of(x).dtype) for x in floats]
    if isinstance(template, View) and is_inexact(template):
        raise mistyped(f"{subject} must be None: in a kernel, an array cannot be given one")
    parts = None
    if isinstance(template, Struct) and isinstance(value, Struct) and value.kind is template.kind:
        parts = [(p.read(), q.read()) for p, q in zip(template.cells, value.cells, strict=True)]
    elif isinstance(template, tuple) and isinstance(value, tuple) and len(value) == len(template):
        parts = list(zip(template, value, strict=True))
    elif not floats and not isinstance(template, tuple | Struct):
        return []
    elif isinstance(template, Scalar | Tensor) and isinstance(value, Scalar | Tensor | View):
        value = tensors.operand(b, value, tensors.shape_of(template))
        items = tensors.items_of(value)
        dtype, weak = kind_of(items[0])
        numeric = dtype.is_inexact or (weak and dtype.is_integer)
        if numeric and tensors.shape_of(value) == tensors.shape_of(template):
            return [numbers.convert(b, x, kind_of(floats[0]).dtype) for x in items]
    if parts is None:
        raise mistyped(f"{subject} must be {describe(template)}, not {describe(value)}")
    return [v for p, q in parts for v in matched(b, p, q, subject)]


def refuse_writes(context: Context, function: Function, why: str) -> None:
    for op in function.body.walk():
        for array in (array for array in op.writes if array in function.params):
            context.b.loc = op.loc
            raise Unsupported(f"cannot write `{array.name}`: it {why}", "return the values")


def passed(leaf: Scalar | View) -> Sequence[Value]:
    if isinstance(leaf, View):
        return (leaf.array, *leaf.prefix)
    return (leaf.value,) if isinstance(leaf, Number) else ()


def structure(value: Any) -> Any:
    """Returns a key that is equal for arguments that give the same code."""
    if isinstance(value, tuple):
        return (tuple, *map(structure, value))
    if isinstance(value, Tensor):
        return value.shape, structure(value.items)
    if isinstance(value, Struct):
        return (value.kind, *(structure(cell.read()) for cell in value.cells))
    if isinstance(value, View):
        if value.window or value.memory.partners:
            raise Unsupported("this view cannot be passed to a function that is not inlined")
        return value.array.type, value.element, len(value.prefix)
    if isinstance(value, slice):
        raise Unsupported("a func with a custom rule cannot be given a `slice`", "pass its bounds")
    if isinstance(value, Scoped):
        raise Unsupported(
            f"a func with a custom rule cannot be given {value.description} made here"
        )
    if isinstance(value, Number):
        return kind_of(value)
    # `hex` tells -0.0 from 0.0.
    return type(value), (value.hex() if isinstance(value, float) else value)
