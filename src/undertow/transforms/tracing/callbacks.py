"""Records calls of Python functions that need values, such as custom functions and their rules."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from undertow.ir.types import FROM_NUMPY
from undertow.runtime.array.host_array import Array, as_span, wrap
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.storage import Span
from undertow.transforms.arguments import is_numeric
from undertow.transforms.tracing.current import current_recorder
from undertow.transforms.trees import Template

if TYPE_CHECKING:
    from undertow.transforms.tracing.recorder import Recorder


def call_back(recorder: "Recorder", f: Callable[..., Any], args: Any, name: str) -> Any:
    """Records `f(*args)`. Each replay calls `f` with `ut.Array`s in place of the arrays."""
    arrays: list[Any] = []
    template = Template(args, is_kernel_array, arrays)
    returned: list[Template] = []

    def function(spans: list[Span]) -> list[Span]:
        results: list[Any] = []
        found = Template(f(*template.fill(map(wrap, spans))), is_numeric, results)
        if not returned:
            returned.append(found)
        elif found.key != returned[0].key:
            raise TypeError(
                f"under ut.jit, only the arrays and numbers that `{name}` returns may change from "
                "call to call"
            )
        return [as_span(result) for result in results]

    results = recorder.call_back(function, [as_span(x) for x in arrays], name)
    return returned[0].fill(map(wrap, results))


def check_values(check: Callable[..., None], spans: Sequence[Span]) -> None:
    """Calls `check` with the contents of the spans. Under `ut.jit` it does so at each replay."""

    def replay(spans: list[Span]) -> list[Span]:
        check_values(check, spans)
        return []

    if recorder := current_recorder():
        recorder.call_back(replay, spans, check.__name__)
    else:
        check(*map(host_memory.peek, spans))


def is_kernel_array(x: Any) -> bool:
    """Whether `x` is an array of a dtype that kernels have."""
    if isinstance(x, np.ndarray):
        return x.dtype in FROM_NUMPY
    return type(x) is Array or foreign.kind_of(x) is not None
