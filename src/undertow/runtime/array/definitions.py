"""Launches the definitions in `language/numpy` on `ut.Array`s, each call as one kernel."""

import inspect
from collections.abc import Sequence
from typing import Any

from undertow.errors import CompileError
from undertow.frontend.definitions.annotations import Const
from undertow.frontend.definitions.builtin import Builtin
from undertow.frontend.definitions.func import Func
from undertow.frontend.hooks import hooks
from undertow.runtime.array.host_array import as_span, wrap

# A kernel is compiled for the values of these parameters.
_OPTIONS = frozenset(
    """axes axis axis1 axis2 compute_uv destination full_matrices indices_or_sections keepdims
    lower n ord retstep rowvar source trans upper""".split()
)
# A list that is given for one of these is a sequence of separate values, and not an array.
_SEQUENCES = _OPTIONS | {"arrays", "constant_values", "pad_width", "reps", "shift", "tup"}

_call_by_name = Builtin("call_by_name", id)


@Func
def numpy_function(definition: Any, variables: Any, options: Const[tuple]) -> Any:  # type: ignore[type-arg]
    return _call_by_name(definition, variables + options)


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns the result, or NotImplemented if no definition takes these arguments."""
    if not (found := hooks.find_definition(function)):
        return NotImplemented
    definition, first = found
    try:
        given = inspect.signature(definition).bind(*first, *args, **kwargs).arguments
    except TypeError:
        return NotImplemented
    pairs = [(name, _as_argument(x, name in _SEQUENCES)) for name, x in given.items()]
    variables = tuple(pair for pair in pairs if pair[0] not in _OPTIONS)
    options = tuple(pair for pair in pairs if pair[0] in _OPTIONS)
    try:
        return numpy_function(definition, variables, options)
    except CompileError:
        return NotImplemented


def _as_argument(x: Any, is_sequence: bool) -> Any:
    if isinstance(x, tuple) or (isinstance(x, list) and is_sequence):
        return tuple(_as_argument(item, is_sequence) for item in x)
    return wrap(as_span(x)) if isinstance(x, list | range) else x
