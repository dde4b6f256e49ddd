"""The one primitive. Its rules bind it again, to a derivative of its function."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from undertow.interop.flat import Step
from undertow.interop.forms import is_float
from undertow.interop.jax import ffi
from undertow.interop.jax.functions import Function, form_of_array, run_on_host
from undertow.runtime.options import settings

primitive = Primitive("undertow")
primitive.multiple_results = True


@primitive.def_impl  # type: ignore[untyped-decorator]
def _run(*args: Any, f: Function) -> list[Any]:
    return [jax.device_put(result) for result in run_on_host(f.flat(), args)]


@primitive.def_abstract_eval  # type: ignore[untyped-decorator]
def _shapes(*avals: Any, f: Function) -> list[Any]:
    return [jax.core.ShapedArray(*form) for form in f.forms([*map(form_of_array, avals)])]


def _by_callback(*args: Any, f: Function) -> Any:
    results = [jax.ShapeDtypeStruct(*form) for form in f.forms([*map(form_of_array, args)])]
    flat = f.flat()
    return jax.pure_callback(lambda *arrays: run_on_host(flat, arrays), results, *args)


def _on_cpu(*args: Any, f: Function) -> Any:
    inputs, options = [*map(form_of_array, args)], settings.options
    script = f.script(inputs) if options.backend == "cpu" and options.is_compiled else None
    return ffi.call(script, f.forms(inputs), *args) if script else _by_callback(*args, f=f)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], f: Function) -> tuple[Any, Any]:
    results = primitive.bind(*primals, f=f)
    given = {
        k: tangent
        for k, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    }
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if not given:
        return results, zeros
    note = [] if f.steps else results[-1:]
    derivative = f.then(Step("jvp", tuple(given)))
    found = iter(primitive.bind(*primals, *note, *given.values(), f=derivative))
    pairs = zip(results, zeros, strict=True)
    return results, [next(found) if is_float(form_of_array(y)) else zero for y, zero in pairs]


def _transpose(cotangents: Sequence[Any], *args: Any, f: Function) -> list[Any]:
    linear = [k for k, x in enumerate(args) if ad.is_undefined_primal(x)]
    seeds = {k: g for k, g in enumerate(cotangents) if type(g) is not ad.Zero}
    if not f.steps:
        raise TypeError(f"`{f}` is not known to be linear, so it cannot be transposed; use jax.vjp")
    step = f.steps[-1]
    count = len(args) - step.extra
    if step.mode == "jvp" and linear[0] >= count:  # that is the vjp of what it is the jvp of
        f, primals = Function(f.source, f.steps[:-1]), args[:count]
        forms = f.forms([*map(form_of_array, primals)])
        floats = [k for k, form in enumerate(forms) if is_float(form)]
        step = Step(
            "vjp", tuple(step.active[k - count] for k in linear), tuple(floats[k] for k in seeds)
        )
    else:  # a linear function has the same vjp everywhere
        primals = tuple(
            jnp.zeros(x.aval.shape, x.aval.dtype) if k in linear else x for k, x in enumerate(args)
        )
        step = Step("vjp", tuple(linear), tuple(seeds))
    found = primitive.bind(*primals, *seeds.values(), f=f.then(step)) if seeds else []
    by_position = dict(zip(linear, found, strict=False))
    return [by_position.get(k) for k in range(len(args))]


def _batch(args: Sequence[Any], axes: Sequence[int | None], f: Function) -> tuple[Any, Any]:
    """One item after another: each is parallel within itself."""
    pairs = enumerate(zip(args, axes, strict=True))
    mapped = {k: jnp.moveaxis(x, axis, 0) for k, (x, axis) in pairs if axis is not None}

    def one(item: dict[int, Any]) -> Any:
        return primitive.bind(*[item.get(k, x) for k, x in enumerate(args)], f=f)

    results = jax.lax.map(one, mapped)
    return results, [0] * len(results)


_lower = functools.partial(mlir.lower_fun, multiple_results=True)
mlir.register_lowering(primitive, _lower(_by_callback))
mlir.register_lowering(primitive, _lower(_on_cpu), platform="cpu")
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.primitive_batchers[primitive] = _batch
