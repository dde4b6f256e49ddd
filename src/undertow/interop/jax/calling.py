"""A call of a user's function on JAX's arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from undertow.interop.flat import Call, fill, split
from undertow.interop.forms import declared
from undertow.interop.jax.functions import Function, Source, form_of_array, run_on_host
from undertow.interop.jax.primitive import primitive
from undertow.interop.tracing import ShapesUnknown


def is_tracer(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def call(
    f: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_input: Callable[[Any], bool] = is_array,
    out: Callable[..., Any] | None = None,
    memory: int | None = None,
) -> Any:
    template, arrays = split(args, kwargs, is_input)
    arrays = [x if isinstance(x, jax.Array) else _canonical(x) for x in arrays]
    source = Source(flat := Call(f, template), arrays, memory)
    if not any(map(is_tracer, arrays)):
        return flat.arrange([jax.device_put(y) for y in run_on_host(source.plain, arrays)])
    if out:
        given, named = fill(template, source.inputs)
        flat.structure, source.forms = declared(out(*given, **named), jax.dtypes.canonicalize_dtype)
    else:
        _find_forms(source, arrays)
    return flat.arrange(primitive.bind(*map(jnp.asarray, arrays), f=Function(source))[:-1])


def _canonical(x: np.ndarray) -> np.ndarray:
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("=")), copy=False)


def _find_forms(source: Source, arrays: list[Any]) -> None:
    """By tracing; or by running, where there are values, as under `jax.grad` without `jit`."""
    try:
        source.trace()
    except ShapesUnknown:
        values = [x.to_concrete_value() if is_tracer(x) else x for x in arrays]
        if any(value is None for value in values):
            raise
        source.forms = [form_of_array(y) for y in run_on_host(source.plain, values)]
