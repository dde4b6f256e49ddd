"""Converts the arrays in a call of an operator to `ut.Array`s, and its results back."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

import undertow as ut
from undertow.interop.operators import OPERATORS, Operator, ShapeRule
from undertow.runtime.array.host_array import as_span, deliver, kind_among, wrap
from undertow.runtime.memory import foreign
from undertow.runtime.memory.layout import Role, strided
from undertow.runtime.memory.storage import Span

P = ParamSpec("P")

_ARRAY_PARAMETERS = frozenset({"src", "index", "indptr", "out", "x", "input", "output"})


def operator(
    shape_rule: ShapeRule, *, linear: bool = False, writes_out: bool = True
) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """Lets a function of `ut.Array`s take any kind of array. `Operator` explains the options."""

    def decorate(body: Callable[P, Any]) -> Callable[P, Any]:
        name, signature = body.__name__, inspect.signature(body)
        OPERATORS[name] = Operator(
            body, signature, _ARRAY_PARAMETERS, shape_rule, linear, writes_out
        )

        # torch.compile reads this function's code, so it only chooses another to call.
        @functools.wraps(body)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            framework = _framework((*args, *kwargs.values()))
            if framework == "torch":
                from undertow.interop.torch.operators import on_tensors

                return on_tensors(name, *args, **kwargs)
            if framework == "jax":
                from undertow.interop.jax.operators import on_tracers

                return on_tracers(call, *args, **kwargs)
            return _on_arrays(OPERATORS[name], args, kwargs)

        # torch.compile limits the recompilations of a code object, so each operator has its own.
        named: Any = call
        named.__code__ = named.__code__.replace(co_name=name)
        return call

    return decorate


def _framework(values: tuple[Any, ...]) -> str | None:
    """Returns the name of the framework that has to see the call, if one does."""
    found = None
    for x in values:
        if type(x) is ut.Array:
            return None
        if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
            found = "torch"
        elif not found and "jax" in sys.modules and isinstance(x, sys.modules["jax"].core.Tracer):
            found = "jax"
    return found


def _on_arrays(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = op.bind(args, kwargs)
    spans = {
        k: as_span(x, f"`{k}`")
        for k, x in given.items()
        if k in _ARRAY_PARAMETERS and x is not None
    }
    arrays = {k: wrap(_with_role(span, "array")) for k, span in spans.items()}
    out = given.get("out") if op.writes_out else None
    if out is not None:
        _require_writeable(out, spans["out"])
    result = op.body(**given | arrays)
    kind, role = kind_among(given.values()), spans["x"].layout.role if "x" in spans else "array"
    first, *rest = result if type(result) is tuple else (result,)
    if out is None:
        out = deliver(_with_role(first._span, role), kind)
    elif isinstance(out, np.ndarray) and spans["out"].source is not out:
        out[...] = np.asarray(first)  # It is unaligned or byte-swapped, so its span views a copy.
    else:
        arrays["out"][...] = first
    return (out, *[deliver(x._span, kind) for x in rest]) if rest else out


def _with_role(span: Span, role: Role) -> Span:
    """Returns a view with this role. Kernels take a vector by value, but operators do not."""
    layout = span.layout
    if layout.role == role:
        return span
    return span.seen_as(strided(layout.dtype, layout.shape, layout.strides, role))


def _require_writeable(out: Any, span: Span) -> None:
    if type(out) is not ut.Array and not foreign.kind_of(out):
        raise TypeError(f"`out` must be an array, not a {type(out).__name__}")
    if not (span.writeable or (isinstance(out, np.ndarray) and out.flags.writeable)):
        raise ValueError("`out` is read-only")
    if span.layout.overlaps_itself:
        raise ValueError("the elements of `out` overlap, as those of a broadcast view do")
