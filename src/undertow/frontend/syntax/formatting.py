"""Text with run-time values in it, for `print` and `assert`."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from undertow.frontend.arrays import access, tensors
from undertow.frontend.unsupported import Unsupported
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import Scalar, Scoped, Struct, Tensor, View, describe, kind_of
from undertow.ir.nodes import Value


@dataclass(eq=False)
class Text(Scoped):
    """A `str.format` template, and the run-time values that fill it."""

    template: str
    values: tuple[Value, ...] = ()
    description = "a string"


def _joined(parts: Sequence[Text], between: str, before: str = "", after: str = "") -> Text:
    template = before + between.join(part.template for part in parts) + after
    return Text(template, tuple(v for part in parts for v in part.values))


def show(context: Context, value: Any, spec: str = "") -> Text:
    """Returns the text of `format(value, spec)`."""
    if isinstance(value, View):
        value = tensors.operand(context.b, value)
    if spec:
        try:
            format(
                numbers.wrapped(0, kind_of(value).dtype) if isinstance(value, Scalar) else None,
                spec,
            )
        except (TypeError, ValueError):
            raise Unsupported(f"{describe(value)} cannot be formatted with `{spec}`") from None
    if isinstance(value, Scalar):
        return Text(f"{{:{spec}}}" if spec else "{}", (numbers.value_of(context.b, value),))
    if isinstance(value, Tensor):
        rows = [tensors.get(context, value, [k], "") for k in range(value.shape[0])]
        return _joined([show(context, row) for row in rows], " ", "[", "]")
    if isinstance(value, tuple):
        return _joined([show(context, x) for x in value], ", ", "(", ",)"[len(value) != 1 :])
    if isinstance(value, Struct):
        fields = [_joined([show(context, c.read())], "", f"{k}=") for k, c in value.fields.items()]
        return _joined(fields, ", ", f"{value.kind.__name__}(", ")")
    if isinstance(value, Text):
        return value
    return Text(access.escape(describe(value) if isinstance(value, Scoped) else str(value)))


def formatted(context: Context, node: ast.JoinedStr) -> Text:
    """Returns the text of an f-string."""
    parts = []
    for part in node.values:
        if isinstance(part, ast.FormattedValue):
            value = context.evaluate(part.value)
            spec = context.evaluate(part.format_spec) if part.format_spec else Text("")
            if spec.values:
                raise Unsupported("a format specification must be written out")
            parts.append(show(context, value, spec.template))
        else:
            parts.append(show(context, context.evaluate(part)))
    return _joined(parts, "")


def print_values(context: Context, *values: Any, sep: Any = " ", flush: Any = False) -> None:
    if not isinstance(sep, str):
        raise Unsupported("`sep` must be a constant string")
    line = _joined([show(context, value) for value in values], access.escape(sep))
    context.b.emit("print", line.values, attr=line.template)
