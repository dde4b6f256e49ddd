"""Shapes and dtypes, for frameworks that need those of a result before it is computed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from undertow.runtime.memory.storage import Span


class Form(NamedTuple):
    """An extent may be symbolic, or None if it depends on the values in an array."""

    shape: tuple[Any, ...]
    dtype: Any


def form_of(span: Span) -> Form:
    return Form(span.shape, span.layout.dtype.numpy)


def is_float(form: Form) -> bool:
    return form.dtype.kind not in "biu"


def declared(answer: Any, as_dtype: Callable[[Any], Any]) -> tuple[Any, list[Form]]:
    """What a user's `out=` function returned: the structure of the result, and its forms."""
    forms: list[Form] = []

    def visit(x: Any) -> Any:
        if hasattr(x, "shape") and hasattr(x, "dtype"):
            forms.append(Form(tuple(x.shape), as_dtype(x.dtype)))
        elif _is_pair(x):
            forms.append(Form(tuple(x[0]), as_dtype(x[1])))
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

    return visit(answer), forms


def _is_pair(x: Any) -> bool:
    """Whether `x` is (shape, dtype), as opposed to two results."""
    if not (isinstance(x, tuple | list) and len(x) == 2 and isinstance(x[0], tuple | list)):
        return False
    return all(hasattr(n, "__index__") for n in x[0])


def require_forms(name: str, found: Sequence[Form], expected: Sequence[Form]) -> None:
    def text(forms: Sequence[Form]) -> str:
        return ", ".join(f"{dtype} of shape {shape}" for shape, dtype in forms)

    if list(found) != list(expected):
        raise ValueError(
            f"`{name}` returned {text(found)}, but {text(expected)} was expected; "
            "give wrap an `out=` function that says what it returns"
        )
