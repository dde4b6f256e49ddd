"""Kernels, and calling a kernel or func from Python."""

import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, overload

import numpy as np

from undertow import frontend
from undertow.frontend.annotations import struct_fields
from undertow.frontend.builtin import Builtin
from undertow.frontend.func import Func, Transformed
from undertow.frontend.signature import Group, Output, Returned, Signature
from undertow.ir.printer import show
from undertow.runtime import foreign
from undertow.runtime.array import Array, deliver
from undertow.runtime.binding import Binding
from undertow.runtime.devices import device_among
from undertow.runtime.geometry import Geometry, dense
from undertow.runtime.launch import launch
from undertow.runtime.options import BACKENDS, settings
from undertow.runtime.program import Program, compiler, prepare
from undertow.runtime.storage import Span, allocate

_STAGES = ("ir", "llvm", "asm", "ptx")
_MOST_SHORTCUTS = 512


class _Plan(NamedTuple):
    program: Program
    is_current: Callable[[], bool]
    writes: tuple[int, ...]  # of the arguments' slots
    returned: Returned
    outputs: tuple[Geometry, ...]


class Launcher:
    """Calls one func, compiled once for each signature."""

    def __init__(self, func: Func, small_vectors: bool) -> None:
        self._func, self._small_vectors = func, small_vectors
        parameters = func.signature.parameters.values()
        positional = all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        self._arity = len(parameters) if positional else -1
        self._plans: dict[Signature, _Plan] = {}
        # By the geometry or type of each argument, for calls that need no `Binding`.
        self._shortcuts: dict[tuple[Any, ...], _Plan] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != self._arity:
            args = self._in_order(args, kwargs)
        key: list[Any] = []
        slots: list[Any] = []
        spans = []
        for x in args:
            kind = type(x)
            if kind is Array:
                x = x._span
            elif kind is np.ndarray and (span := foreign.direct_span(x)):
                x = span
            else:
                if kind is float or kind is bool or (kind is int and x.bit_length() < 64):
                    slots.append(x)
                elif isinstance(x, np.number):
                    slots.append(x.item())
                elif isinstance(x, Func | Builtin | Transformed):
                    kind = x  # type: ignore[assignment]
                else:
                    return self._call_bound(args, None)
                key.append(kind)
                continue
            key.append(x.geometry)
            slots.append(x)
            spans.append(x)
        plan = self._shortcuts.get(tuple(key))
        if plan is None or not plan.is_current() or not _are_apart(spans):
            return self._call_bound(args, tuple(key))
        for k in plan.writes:
            if not slots[k].writeable:
                return self._call_bound(args, None)
        if plan.returned is None:
            return launch(plan.program, slots)
        return _run(plan, slots)

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            bound = self._func.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._func.__name__}(): {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def _call_bound(self, args: tuple[Any, ...], key: tuple[Any, ...] | None) -> Any:
        binding = Binding(self._func, args, self._small_vectors)
        plan = self._plan(binding.signature)
        binding.check_writes(plan.writes)
        if key is not None and binding.is_simple:
            if len(self._shortcuts) >= _MOST_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[key] = plan
        try:
            return _run(plan, binding.slots)
        finally:
            binding.finish(plan.writes)

    def _plan(self, signature: Signature) -> _Plan:
        plan = self._plans.get(signature)
        if plan and plan.is_current():
            return plan
        with compiler.lock:
            if (newer := self._plans.get(signature)) and newer is not plan:
                return newer
            traced = frontend.trace(self._func, signature)
            count = len(signature.slots)
            fills = range(count, len(traced.function.params))
            program = prepare(traced.function, self._func.__name__, fills)
            writes = tuple(k for k in program.writes if k < count)
            outputs = tuple(_outputs(traced.returned))
            plan = _Plan(program, traced.is_current, writes, traced.returned, outputs)
            self._plans[signature] = plan
            return plan

    def inspect(self, args: tuple[Any, ...], kwargs: dict[str, Any], stage: str, grad: bool) -> str:
        if stage not in _STAGES:
            raise ValueError(f"`stage` must be one of {list(_STAGES)}, not {stage!r}")
        binding = Binding(self._func, self._in_order(args, kwargs), self._small_vectors)
        plan = self._plan(binding.signature)
        program, slots = plan.program, [*binding.slots, *map(allocate, plan.outputs)]
        if grad:
            derivatives = program.derivatives(program.floats)
            program = derivatives.reverse
            slots += [slots[k] for k in derivatives.shadows]
        if stage == "ir":
            return show(program.function)
        options = settings.options._replace(debug=False)
        target = program.target(options, [slots[k].geometry.layout for k in program.arrays])
        views = [slot.view if type(slot) is Span else slot for slot in slots]
        with compiler.lock:
            if stage == "ptx":
                from undertow.backends.cuda import inspect_ptx

                return inspect_ptx(program.function, target, views)
            executable = importlib.import_module(BACKENDS["cpu"]).load(program.function, target)
            text: str = executable.text(stage, views, options.threads)
        return text


def _are_apart(spans: list[Span]) -> bool:
    """Whether no two of them have a byte in common."""
    if len(spans) < 2 or len({span.storage for span in spans}) == len(spans):
        return True
    reach = 0
    bounds = [(s.view[0] + s.geometry.low, s.view[0] + s.geometry.high) for s in spans]
    for low, high in sorted(bounds):
        if low < reach:
            return not any(a.overlaps(b) for k, a in enumerate(spans) for b in spans[:k])
        reach = high
    return True


def _outputs(returned: Returned) -> Iterator[Geometry]:
    if isinstance(returned, Output):
        kind = "weak" if returned.weak else "value" if returned.shape else "array"
        yield dense(returned.dtype, returned.shape, kind)
    elif isinstance(returned, Group):
        for item in returned.items:
            yield from _outputs(item)


def _run(plan: _Plan, slots: list[Any]) -> Any:
    outputs = [allocate(form, device_among(slots)) for form in plan.outputs]
    launch(plan.program, slots + outputs)
    return _results(plan.returned, iter(outputs))


def _results(returned: Returned, outputs: Iterator[Span]) -> Any:
    if not isinstance(returned, Group):
        return returned and deliver(next(outputs), foreign.NUMPY)
    items = [_results(item, outputs) for item in returned.items]
    if issubclass(returned.kind, tuple):
        return getattr(returned.kind, "_make", tuple)(items)
    return make_struct(returned.kind, items)


def make_struct(kind: type, values: list[Any]) -> Any:
    """An instance with these fields. The class's own initialiser has had its turn already."""
    instance: Any = object.__new__(kind)
    for field, value in zip(struct_fields(kind), values, strict=True):
        object.__setattr__(instance, field, value)
    return instance


class Kernel(Func):
    """A compiled function. `py_func` is the function as it was written."""

    def __init__(self, py_func: Callable[..., Any], checked: bool = True) -> None:
        super().__init__(py_func, checked)
        self._launcher = Launcher(self, small_vectors=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._launcher.call(args, kwargs)

    def inspect(self, /, *args: Any, stage: str = "ir", grad: bool = False, **kwargs: Any) -> str:
        """The code for these arguments, at the stage "ir", "llvm", "asm" or "ptx". Nothing runs.

        With `grad`, that of the reverse derivative with respect to every float array.
        """
        return self._launcher.inspect(args, kwargs, stage, grad)

    def __reduce__(self) -> Any:
        found: Any = sys.modules.get(self.__module__)
        for name in self.__qualname__.split("."):
            found = getattr(found, name, None)
        return self.__qualname__ if found is self else (Kernel, (self.py_func, self.checked))

    def __repr__(self) -> str:
        return f"<kernel {self.__qualname__}>"


@overload
def kernel(f: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(*, checked: bool = True) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    f: Callable[..., Any] | None = None, /, *, checked: bool = True
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """Compiles a function on its first call with each set of argument types.

    `checked=False` drops bounds checks.
    """
    return Kernel(f, checked) if f is not None else lambda f: Kernel(f, checked)


def call_func(func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    launcher = vars(func).get("_launcher")
    if launcher is None:
        launcher = vars(func).setdefault("_launcher", Launcher(func, small_vectors=True))
    return launcher.call(args, kwargs)
