"""Calls a user's function on JAX's arrays and tracers."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from undertow.interop.captures import UndeclaredInput
from undertow.interop.functions import Call, extract_arrays, insert_arrays
from undertow.interop.jax import gpu
from undertow.interop.jax.computations import Computation, Primal, is_tracer, run_on_host, spec_of
from undertow.interop.jax.primitive import primitive
from undertow.interop.specs import parse_declared
from undertow.interop.tracing import ShapesUnknown


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def call(
    f: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_input: Callable[[Any], bool] = _is_array,
    out: Callable[..., Any] | None = None,
    memory: int | None = None,
) -> Any:
    template, arrays = extract_arrays(args, kwargs, is_input)
    arrays = [x if isinstance(x, jax.Array) else _canonical(x) for x in arrays]
    primal = Primal(Call(f, template), arrays, memory)
    if not any(map(is_tracer, arrays)):
        if not out and gpu.device_of(arrays):  # Only a trace can be moved to the GPU.
            with contextlib.suppress(ShapesUnknown):
                arrays += primal.make_trace()
        try:
            if not primal.trace:
                results = run_on_host(primal.run_python, arrays)
                return primal.call.unflatten([jax.device_put(result) for result in results])
        except UndeclaredInput:
            arrays += primal.make_trace()
    elif out:
        positional, named = insert_arrays(template, primal.input_specs)
        declared = parse_declared(out(*positional, **named), jax.dtypes.canonicalize_dtype)
        primal.call.structure, primal.output_specs = declared
    else:
        arrays += _trace_or_run(primal, arrays)
    *results, _residual = primitive.bind(*map(jnp.asarray, arrays), f=Computation(primal))
    return primal.call.unflatten(results)


def _canonical(x: np.ndarray) -> np.ndarray:
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("=")), copy=False)


def _trace_or_run(primal: Primal, arrays: list[Any]) -> list[Any]:
    """Finds the specs of the results, and returns the tracers that the function captured.

    A function that cannot be traced is run, if there are values, as under `jax.grad` without `jit`.
    """
    try:
        return primal.make_trace()
    except ShapesUnknown:
        values = [x.to_concrete_value() if is_tracer(x) else x for x in arrays]
        if any(value is None for value in values):
            raise
    primal.output_specs = [spec_of(result) for result in run_on_host(primal.run_python, values)]
    return []
