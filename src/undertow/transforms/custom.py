"""`@ut.custom`, for Python functions that are differentiated by rules and not by their launches.

The innermost transform in which an argument is active runs the function, or its rule, on copies
that are constants to it. It does so outside itself, so the transforms around it meet the function
in their turn.
"""

import array
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from undertow.errors import DifferentiationError, Location, located, users_line
from undertow.frontend.definitions.func import HasRules
from undertow.frontend.definitions.pickling import PicklesAsFunction
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import Array, as_span, deliver, wrap
from undertow.runtime.launch.dispatch import (
    Transform,
    in_force,
    is_recording,
    live,
    outside,
    require_reach,
    running,
)
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.layout import Layout
from undertow.runtime.memory.storage import Span
from undertow.transforms import trees
from undertow.transforms.arguments import (
    conform,
    independent,
    is_numeric,
    zeros_like,
)
from undertow.transforms.forward import Forward
from undertow.transforms.reverse import Reverse
from undertow.transforms.tape.sweep import Place, Sweep
from undertow.transforms.tracing.callbacks import call_back, is_kernel_array
from undertow.transforms.tracing.current import current_recorder
from undertow.transforms.transposing import NotLinearError, Spans, transpose


class MissingRuleError(DifferentiationError):
    """A custom function has no rule for this mode, and none can be derived."""


class custom(HasRules, PicklesAsFunction):
    """Marks a Python function whose derivatives come from `ut.jvp_of` and `ut.vjp_of` rules.

    It and its rules get read-only NumPy arrays, so they may call any library. Only for a higher
    derivative does a rule get `ut.Array`s.
    """

    __name__: str
    __qualname__: str

    def __init__(self, f: Callable[..., Any]) -> None:
        if not callable(f):
            raise TypeError(f"ut.custom takes a function, not {type(f).__name__}")
        self.__name__ = self.__qualname__ = type(f).__name__
        functools.update_wrapper(self, f, updated=())
        self.py_func = f

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        spans = [span for x in trees.leaves((args, kwargs)) if (span := _span_of(x))]
        transform = running.transform
        if (recorder := current_recorder()) and not _is_differentiated(spans, recorder):
            return call_back(recorder, self._call_with, (args, kwargs), self.__name__)
        if not any(span.is_active for span in spans):
            result = self.py_func(*_for_numpy(args), **_for_numpy(kwargs))
            return _copied(result, deep=False) if spans else result
        require_reach(spans)
        assert transform
        if not self.rules.jvp:
            transform.prefer_reverse()
        if not any(transform in span.storage.shadows for span in spans):
            with outside(transform):
                return self(*args, **kwargs)
        call = _Call(self, self._positional(args, kwargs), transform)
        return call.forward(transform) if isinstance(transform, Forward) else call.record(transform)

    def _call_with(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self(*args, **kwargs)

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Returns every argument by position, defaults included, as rules take them."""
        if not isinstance(self.py_func, types.FunctionType):
            bound_args, bound_kwargs = args, kwargs
        else:
            bound = inspect.signature(self.py_func).bind(*args, **kwargs)
            bound.apply_defaults()
            bound_args, bound_kwargs = bound.args, bound.kwargs
        if bound_kwargs:
            raise TypeError(
                f"the rules of `{self.__name__}` take arguments by position, so "
                f"`{next(iter(bound_kwargs))}` cannot be keyword-only"
            )
        return bound_args

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _state(self) -> dict[str, Any]:
        return {"py_func": self.py_func, "rules": self.rules}

    def _restore(self, **state: Any) -> None:
        custom.__init__(self, state["py_func"])
        self.rules = state["rules"]

    def __repr__(self) -> str:
        return f"<custom {self.__qualname__}>"


def _is_differentiated(spans: Sequence[Span], recorder: Transform) -> bool:
    """Whether one of the spans is active in a transform that runs inside the recorder."""
    inner = set(in_force()) - {recorder}
    return any(span.is_active and not inner.isdisjoint(span.storage.shadows) for span in spans)


def _span_of(x: Any) -> Span | None:
    """Returns the span of a `ut.Array`, or of another library's view of active memory."""
    if type(x) is Array:
        return x._span if is_recording() else x._span.known()
    if not (live and (kind := foreign.kind_of(x))):
        return None
    try:
        span = foreign.direct_span(x) if kind is foreign.NUMPY else as_span(x)
    except (TypeError, DifferentiationError):  # Kernels could not have written it.
        return None
    return span if span and span.is_active else None


def _snapshot(x: Any) -> Any:
    """Copies an argument that is not a `ut.Array`, if it holds numbers that could change."""
    if is_recording() and is_kernel_array(x):
        return wrap(copying.copy(as_span(x)))
    if kind := foreign.kind_of(x):
        return kind.snapshot(x)
    if isinstance(x, np.generic | type):
        return x
    sparse = sys.modules.get("scipy.sparse")
    is_array = hasattr(x, "__array__") or isinstance(x, array.array | bytearray)
    return copy.deepcopy(x) if is_array or (sparse and sparse.issparse(x)) else x


def _copied(result: Any, deep: bool = True) -> Any:
    """Returns copies, because a function may return its argument or a buffer that it reuses."""
    return trees.map_leaves(
        lambda x: wrap(independent(as_span(x))) if is_numeric(x) else x, result, deep
    )


def _for_numpy(tree: Any) -> Any:
    """Replaces each `ut.Array` that is not active by a number or a read-only NumPy array."""

    def convert(x: Any) -> Any:
        if type(x) is not Array or x._span.is_active or is_recording():
            return x
        if not x.shape:
            return x.item() if x._span.layout.role == "weak" else deliver(x._span, foreign.NUMPY)
        copying.settle(x._span)  # The function may keep what it is given.
        contents = host_memory.peek(x._span)
        contents.flags.writeable = False
        return contents

    has_arrays = any(type(x) is Array for x in trees.leaves(tree))
    return trees.map_leaves(convert, tree) if has_arrays else tree


def _float_layouts(tree: Any) -> list[Layout | None]:
    """Returns the layout of each leaf that can have a derivative, and None for the others."""
    layouts = [
        x._span.layout if type(x) is Array else as_span(x).layout if _is_float(x) else None
        for x in trees.leaves(tree)
    ]
    return [layout if layout and layout.dtype.is_inexact else None for layout in layouts]


def _is_float(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "fcV" and not x.dtype.names
    return isinstance(x, float | complex)


class _Call:
    """A call with an argument that is active in `transform`. It keeps copies that are not."""

    def __init__(self, f: custom, args: tuple[Any, ...], transform: Transform) -> None:
        self._f, self._rules, self._at = f, f.rules, users_line()
        if not (f.rules.jvp or f.rules.vjp):
            raise MissingRuleError(
                f"`{f.__name__}` is marked @ut.custom, but has no rule",
                self._at,
                f"give it one with @ut.vjp_of({f.__name__}) or @ut.jvp_of({f.__name__})",
            )
        given = trees.leaves(args)
        self._spans = [_span_of(x) for x in given]
        copies = [
            wrap(copying.copy_outside(transform, span)) if span else _snapshot(x)
            for x, span in zip(given, self._spans, strict=True)
        ]
        self._args: tuple[Any, ...] = trees.rebuild(args, copies)
        self._layouts = _float_layouts(self._args)

    def forward(self, transform: Forward) -> Any:
        """Runs the call in forward mode, and returns its value."""
        tangents = [transform.tangent(span) if span else None for span in self._spans]
        with outside(transform):
            if self._rules.jvp:
                value, found = transform.apply_rule(self._push, tangents)
            else:
                value = _copied(self._f(*self._args))
                layouts = _float_layouts(value)
                found = self._transposed("jvp", lambda g: self._pull(value, g), layouts, tangents)
            found = [tangent and independent(tangent) for tangent in found]
        for x, tangent in zip(trees.leaves(value), found, strict=True):
            if tangent:
                transform.seed(x._span, tangent)
        return value

    def record(self, transform: Any) -> Any:
        """Runs the call, adds it to the launch tape, and returns its value."""
        assert isinstance(transform, Reverse)
        self._inputs = [transform.place(span) if span else None for span in self._spans]
        self._spans = []
        with outside(transform):
            self._value = _copied(self._f(*self._args))
            value = _copied(self._value)
        pairs = zip(trees.leaves(value), _float_layouts(value), strict=True)
        self._outputs = [layout and transform.seed(x._span) for x, layout in pairs]
        self.created = [place[0] for place in self._outputs if place]
        transform.append(self)
        transform.runs_host_code = True
        return value

    def backward(self, sweep: Sweep) -> None:
        if sweep.adjoints.keys().isdisjoint(self.created):
            return
        cotangents = [sweep.adjoint(place) if place else None for place in self._outputs]
        if self._rules.vjp:
            found = self._pull(self._value, cotangents)
        else:
            layouts = [place[2].packed() if place else None for place in self._inputs]
            found = self._transposed("vjp", lambda dx: self._push(dx)[1], layouts, cotangents)
        place: Place | None
        for place, cotangent in zip(self._inputs, found, strict=True):
            if place and cotangent:
                sweep.add(place, cotangent)

    def _push(self, tangents: Sequence[Span | None]) -> tuple[Any, list[Span | None]]:
        """Runs the forward rule. Returns the value, and a tangent for each of its leaves."""
        rule = self._rules.jvp
        pair = self._run(
            rule, [*self._args, *_as_rule_argument(self._args, self._layouts, tangents)]
        )
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(self._rule_error(rule, "must return (value, tangent)"))
        value = _copied(pair[0])
        return value, self._conform(rule, value, _float_layouts(value), pair[1], "tangent")

    def _pull(self, value: Any, cotangents: Sequence[Span | None]) -> list[Span | None]:
        """Runs the reverse rule. Returns a cotangent for each leaf of the arguments."""
        rule, output = self._rules.vjp, [value] * self._rules.vjp_takes_output
        found = self._run(
            rule,
            [*self._args, *output, _as_rule_argument(value, _float_layouts(value), cotangents)],
        )
        if len(self._args) == 1 and not isinstance(found, tuple | list):
            found = (found,)
        if not (isinstance(found, tuple | list) and len(found) == len(self._args)):
            count = len(self._args)
            raise TypeError(
                self._rule_error(rule, f"must return a tuple of {count}: one per argument")
            )
        return self._conform(rule, self._args, self._layouts, tuple(found), "cotangents")

    def _run(self, rule: Any, args: list[Any]) -> Any:
        try:
            inspect.signature(rule).bind(*args)
        except TypeError:
            raise TypeError(self._rule_error(rule, f"must take {len(args)} arguments")) from None
        return _call_rule(rule, args)

    def _conform(
        self, rule: Any, like: Any, layouts: Sequence[Layout | None], given: Any, name: str
    ) -> list[Span | None]:
        try:
            pairs = zip(trees.matching(like, given, name), layouts, strict=True)
            return [
                conform(x, layout, path) if layout and x is not None else None
                for (path, x), layout in pairs
            ]
        except (TypeError, ValueError) as error:
            raise type(error)(
                self._rule_error(rule, f"returned the wrong thing: {error}")
            ) from None

    def _rule_error(self, rule: Any, fault: str) -> str:
        code = getattr(rule, "__code__", None)
        at = Location(code.co_filename, code.co_firstlineno) if code else self._at
        return located(f"this rule of `{self._f.__name__}` {fault}", at)

    def _transposed(
        self,
        mode: str,
        linear: Callable[[Spans], Spans],
        layouts: Sequence[Layout | None],
        seeds: Spans,
    ) -> list[Span | None]:
        """Stands in for the missing rule of `mode`, by transposing the other rule, `linear`."""
        try:
            return list(transpose(linear, layouts, seeds))
        except NotLinearError as error:
            seed = "cotangent" if mode == "jvp" else "tangents"
            fault, cure = f"is not linear in its {seed}", "make the other linear"
            cause: Exception = error
        except DifferentiationError as error:
            fault, cause = "cannot be transposed", error
            cure = "write the other with ut's functions, kernels and custom functions only"
        raise MissingRuleError(
            f"`{self._f.__name__}` has no {mode} rule, and its other rule {fault}",
            self._at,
            f"add one with @ut.{mode}_of, or {cure}",
        ) from cause


def _call_rule(rule: Any, args: Sequence[Any]) -> Any:
    """Calls a rule. Under `ut.jit` it is a callback, unless it is being differentiated itself."""
    spans = [x._span for x in trees.leaves(args) if type(x) is Array]
    if (recorder := current_recorder()) and not _is_differentiated(spans, recorder):
        return call_back(recorder, lambda *given: _call_rule(rule, given), args, "a custom rule")
    return rule(*_for_numpy(args))


def _as_rule_argument(
    like: Any, layouts: Sequence[Layout | None], spans: Sequence[Span | None]
) -> Any:
    """Arranges derivatives for a rule: zeros for a float without one, None for a non-float."""
    pairs = zip(layouts, spans, strict=True)
    return trees.rebuild(
        like, [layout and wrap(span or zeros_like(layout)) for layout, span in pairs]
    )
