"""Shapes and dtypes, which frameworks need to know before a result is computed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from undertow.runtime.memory.storage import Span


class ArraySpec(NamedTuple):
    """An array's shape and dtype. An extent may be symbolic, or None if it depends on data."""

    shape: tuple[Any, ...]
    dtype: Any


def spec_of_span(span: Span) -> ArraySpec:
    return ArraySpec(span.shape, span.layout.dtype.numpy)


def is_float(spec: ArraySpec) -> bool:
    return spec.dtype.kind not in "biu"


def parse_declared(declared: Any, as_dtype: Callable[[Any], Any]) -> tuple[Any, list[ArraySpec]]:
    """Returns the structure and the specs in what a user's `out=` function returned."""
    specs: list[ArraySpec] = []

    def visit(x: Any) -> Any:
        if hasattr(x, "shape") and hasattr(x, "dtype"):
            specs.append(ArraySpec(tuple(x.shape), as_dtype(x.dtype)))
        elif _is_shape_and_dtype(x):
            specs.append(ArraySpec(tuple(x[0]), as_dtype(x[1])))
        elif isinstance(x, dict):
            return {key: visit(item) for key, item in x.items()}
        elif isinstance(x, tuple | list):
            items = map(visit, x)
            return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
        else:
            raise TypeError(
                "`out` must return a pair (shape, dtype), or something with those attributes, "
                f"for each array of the result, not {x!r}"
            )
        return 0

    return visit(declared), specs


def _is_shape_and_dtype(x: Any) -> bool:
    """Tells a pair (shape, dtype) from a pair of results."""
    if not (isinstance(x, tuple | list) and len(x) == 2 and isinstance(x[0], tuple | list)):
        return False
    return all(hasattr(n, "__index__") for n in x[0])


def require_specs(name: str, found: Sequence[ArraySpec], expected: Sequence[ArraySpec]) -> None:
    def describe(specs: Sequence[ArraySpec]) -> str:
        return ", ".join(f"{dtype} of shape {shape}" for shape, dtype in specs)

    if list(found) != list(expected):
        raise ValueError(
            f"`{name}` returned {describe(found)}, but {describe(expected)} was expected; "
            "give wrap an `out=` function that says what it returns"
        )
