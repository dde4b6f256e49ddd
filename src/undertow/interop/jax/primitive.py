"""The JAX primitive for all wrapped calls. Its rules bind it again, to a derivative."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from undertow.interop import residuals
from undertow.interop.derivatives import Derivative
from undertow.interop.jax import ffi, gpu
from undertow.interop.jax.computations import Computation, run_on_host, spec_of
from undertow.interop.specs import is_float
from undertow.runtime.options import settings

primitive = Primitive("undertow")
primitive.multiple_results = True


@primitive.def_impl  # type: ignore[untyped-decorator]
def _run(*args: Any, f: Computation) -> list[Any]:
    inputs = [*map(spec_of, args)]
    if (device := gpu.device_of(args)) and (trace := f.trace(inputs)):
        return gpu.run(trace, f.output_specs(inputs), args, device)
    return [jax.device_put(result) for result in run_on_host(f.function(), args)]


def _must_run(f: Computation) -> bool:
    """Returns whether the call has to run even if its results are unused.

    Only running an untraced function shows whether it captures a tracer. If it does, JAX takes the
    derivative to be zero, and would otherwise drop the call that is to report the error.
    """
    return not (f.derivatives or f.primal.trace)


def _keep_alive(*arrays: Any) -> None:
    jax.debug.callback(lambda *_: None, *arrays)


@functools.cache
def _keep_alive_effects() -> Any:
    return jax.make_jaxpr(_keep_alive)().effects


@primitive.def_effectful_abstract_eval  # type: ignore[untyped-decorator]
def _abstract_eval(*avals: Any, f: Computation) -> tuple[list[Any], Any]:
    results = [jax.core.ShapedArray(*spec) for spec in f.output_specs([*map(spec_of, avals)])]
    return results, _keep_alive_effects() if _must_run(f) else frozenset()


def _lower_to_callback(*args: Any, f: Computation) -> Any:
    specs = [jax.ShapeDtypeStruct(*spec) for spec in f.output_specs([*map(spec_of, args)])]
    function = f.function()
    results = jax.pure_callback(lambda *arrays: run_on_host(function, arrays), specs, *args)
    if _must_run(f):
        _keep_alive(results[-1][0])
    return results


def _lower_on_cpu(*args: Any, f: Computation) -> Any:
    inputs, options = [*map(spec_of, args)], settings.options
    trace = f.trace(inputs) if options.backend == "cpu" and options.is_compiled else None
    if trace is None:
        return _lower_to_callback(*args, f=f)
    return ffi.call(trace, f.output_specs(inputs), *args)


def _lower_on_gpu(*args: Any, f: Computation) -> Any:
    inputs = [*map(spec_of, args)]
    if settings.options.debug or (trace := f.trace(inputs)) is None:
        return _lower_to_callback(*args, f=f)
    return ffi.call_on_gpu(trace, f.output_specs(inputs), *args)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], f: Computation) -> tuple[Any, Any]:
    results = primitive.bind(*primals, f=f)
    nonzero = {
        k: tangent
        for k, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    }
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if not nonzero:
        return results, zeros
    residual = [] if f.derivatives else results[-1:]
    jvp = f.differentiated(Derivative("jvp", tuple(nonzero)))
    found = iter(primitive.bind(*primals, *residual, *nonzero.values(), f=jvp))
    pairs = zip(results, zeros, strict=True)
    return results, [next(found) if is_float(spec_of(y)) else zero for y, zero in pairs]


def _transpose(cotangents: Sequence[Any], *args: Any, f: Computation) -> list[Any]:
    if not (f.derivatives or f.primal.is_derivative):
        raise TypeError(f"`{f}` is not known to be linear, so it cannot be transposed; use jax.vjp")
    linear = [k for k, x in enumerate(args) if ad.is_undefined_primal(x)]
    nonzero = {k: g for k, g in enumerate(cotangents) if type(g) is not ad.Zero}
    outermost = f.derivatives[-1] if f.derivatives else None
    count = len(args) - (outermost.added_arguments if outermost else 0)
    if outermost and outermost.mode == "jvp" and linear[0] >= count:
        # The transpose of a function's jvp, in its tangents, is that function's vjp.
        f, primals = Computation(f.primal, f.derivatives[:-1]), args[:count]
        specs = f.output_specs([*map(spec_of, primals)])
        floats = [k for k, spec in enumerate(specs) if is_float(spec)]
        active = tuple(outermost.active[k - count] for k in linear)
        vjp = Derivative("vjp", active, tuple(floats[k] for k in nonzero))
    else:
        # A linear function has the same vjp at every point, so it is taken at zero.
        primals = tuple(
            jnp.zeros(x.aval.shape, x.aval.dtype) if k in linear else x for k, x in enumerate(args)
        )
        primals += () if outermost else (jnp.zeros(*residuals.spec(())),)
        vjp = Derivative("vjp", tuple(linear), tuple(nonzero))
    # JAX's cotangents are the conjugates of undertow's.
    given = [jnp.conj(g) for g in nonzero.values()]
    found = primitive.bind(*primals, *given, f=f.differentiated(vjp)) if given else []
    by_position = dict(zip(linear, map(jnp.conj, found), strict=False))
    return [by_position.get(k) for k in range(len(args))]


def _batch(args: Sequence[Any], axes: Sequence[int | None], f: Computation) -> tuple[Any, Any]:
    """Maps the trace as `ut.vmap` does. A function without one takes the items in turn."""
    if not f.derivatives:
        f.primal.seed.forbid()
    pairs = enumerate(zip(args, axes, strict=True))
    mapped = {k: jnp.moveaxis(x, axis, 0) for k, (x, axis) in pairs if axis is not None}
    if f.primal.trace:
        args = [mapped.get(k, x) for k, x in enumerate(args)]
        batched = f.mapped(args, [axis is not None for axis in axes])
        *results, residual = primitive.bind(*args, f=batched)
        found = [0] * len(results)
        return (results, found) if f.derivatives else ([*results, residual], [*found, None])

    def run_item(item: dict[int, Any]) -> Any:
        return primitive.bind(*[item.get(k, x) for k, x in enumerate(args)], f=f)

    results = jax.lax.map(run_item, mapped)
    return results, [0] * len(results)


_lowering = functools.partial(mlir.lower_fun, multiple_results=True)
mlir.register_lowering(primitive, _lowering(_lower_to_callback))
mlir.register_lowering(primitive, _lowering(_lower_on_cpu), platform="cpu")
mlir.register_lowering(primitive, _lowering(_lower_on_gpu), platform="cuda")
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.primitive_batchers[primitive] = _batch
