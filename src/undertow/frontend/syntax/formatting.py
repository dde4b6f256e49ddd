"""Text with run-time values in it, for `print`, `assert` and `raise`."""

import ast
import itertools
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from undertow.frontend.arrays import access, tensors
from undertow.frontend.unsupported import Unsupported
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Number,
    Scalar,
    Scoped,
    Struct,
    Tensor,
    View,
    describe,
    kind_of,
    known,
)
from undertow.ir.nodes import Const, Value

_PERCENT_FIELD = re.compile(r"%(\d*[di]|[rs]|[+ ]?\d*(?:\.\d+)?[efgEG])")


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
    if isinstance(value, View) and value.small_shape is None:
        shape = show(context, access.shape_of(context.b, value))
        return _joined([shape], "", "<an array of shape ", ">")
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
    if isinstance(value, Scalar) and numbers.is_complex(value):
        template = f"{{:{spec}}}{{:+{spec.lstrip('+- ')}}}j" if spec else "({}{:+}j)"
        return Text(template, tuple(context.b.parts(numbers.value_of(context.b, value))))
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


def plain(text: Text) -> str | Text:
    """Returns text whose values are all constant integers as a string, which can be a key."""
    if all(isinstance(v, Const) and v.dtype.is_integer for v in text.values):
        return text.template.format(*(known(Number(v)) for v in text.values))
    return text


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


def format_method(
    context: Context, template: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Text:
    """Returns the text of `template.format(*args, **kwargs)`."""
    values = {str(k): x for k, x in enumerate(args)} | kwargs
    parts, positions = [], map(str, itertools.count())
    for literal, field, spec, _ in string.Formatter().parse(template):
        parts.append(show(context, literal))
        if field is not None:
            if (name := field or next(positions)) not in values:
                raise Unsupported(f"`format` was given no `{name}`", "use an f-string")
            parts.append(show(context, values[name], spec or ""))
    return _joined(parts, "")


def combine(context: Context, code: str, x: str | Text, y: Any) -> Any:
    """Applies `+` or `%` to a string."""
    if code == "mod" and isinstance(x, str):
        return _percent_formatted(context, x, y)
    if code != "add" or not isinstance(y, str | Text):
        raise Unsupported("a string in a kernel has only `+` and `%`", "use an f-string")
    if isinstance(x, str) and isinstance(y, str):
        return x + y
    return _joined([show(context, x), show(context, y)], "")


def _percent_formatted(context: Context, template: str, values: Any) -> Text:
    """Returns the text of `template % values`."""
    given = values if isinstance(values, tuple) else (values,)
    literals, fields = _PERCENT_FIELD.split(template)[::2], _PERCENT_FIELD.findall(template)
    if len(fields) != len(given) or any("%" in literal for literal in literals):
        raise Unsupported("a kernel cannot format this string with `%`", "use an f-string")
    parts = [show(context, literals[0])]
    for field, value, literal in zip(fields, given, literals[1:], strict=True):
        if field[-1] in "di":
            value, field = context.call(int, (value,), {}), f"{field[:-1]}d"
        parts += [show(context, value, "" if field in "rs" else field), show(context, literal)]
    return _joined(parts, "")


def print_values(context: Context, *values: Any, sep: Any = " ", flush: Any = False) -> None:
    if not isinstance(sep, str):
        raise Unsupported("`sep` must be a constant string")
    line = _joined([show(context, value) for value in values], access.escape(sep))
    context.b.emit("print", line.values, attr=line.template)
