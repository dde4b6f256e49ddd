"""`ut.ops` on JAX's tracers."""

from collections.abc import Callable
from typing import Any

from undertow.interop.jax.calling import call
from undertow.interop.jax.computations import is_tracer
from undertow.interop.operators import OPERATORS
from undertow.interop.tracing import ShapesUnknown


def on_tracers(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    operator = OPERATORS[f.__name__]
    if operator.writes_out and operator.bind(args, kwargs).get("out") is not None:
        raise ValueError("JAX's arrays are read-only, so `out` cannot be given beside them")
    try:
        return call(f, args, kwargs, is_tracer)
    except ShapesUnknown:
        raise TypeError(
            f"the shape of the result of {f.__name__} depends on values that JAX is tracing; "
            "give `dim_size`, or an index that is not traced"
        ) from None
