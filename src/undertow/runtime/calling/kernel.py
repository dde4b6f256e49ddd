"""`ut.kernel`, and calls of kernels and funcs from Python."""

import importlib
import operator
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from undertow import frontend
from undertow.backends.locks import compiler_lock
from undertow.errors import CompileError, is_library_file, users_line
from undertow.frontend.definitions.annotations import ConstOf
from undertow.frontend.definitions.func import Func
from undertow.frontend.functions.signature import ArrayOutputs, Input, Path, Returned, Signature
from undertow.frontend.functions.specialising import NeedsValues
from undertow.frontend.hooks import hooks
from undertow.frontend.unsupported import BroadcastError
from undertow.frontend.values.captures import Captures, NeedsBinding
from undertow.ir.printer import show
from undertow.runtime import profiling
from undertow.runtime.array.host_array import Array
from undertow.runtime.calling import fields, results
from undertow.runtime.calling.binding import Binding, Extras
from undertow.runtime.calling.keys import are_apart, flatten, flatten_constant, merge_aliases
from undertow.runtime.devices import device_among
from undertow.runtime.launch.direct import DirectLaunches
from undertow.runtime.launch.dispatch import Slots, launch, live
from undertow.runtime.launch.program import Program, prepare
from undertow.runtime.memory.layout import Layout
from undertow.runtime.memory.storage import Span, allocate, split_complex, watcher_tokens
from undertow.runtime.options import BACKENDS, settings

_STAGES = ("ir", "llvm", "asm", "ptx")
_MOST_KEYS = 1024
_MOST_ARRAYS_OF_ONE_NAME = 64  # A captured tuple may hold this many.
_FRAME = re.compile(r'  File "(?P<file>.*)", line \d+(\n    .*)?')  # A `Location` prints so.


class _Plan(NamedTuple):
    """A func as compiled for one signature, and how to build its result."""

    program: Program
    captures: Captures
    writes: tuple[int, ...]  # These are the positions of the arguments that it writes.
    returned: Returned
    outputs: tuple[Layout, ...]
    assigned: tuple[Path, ...]
    arrays: ArrayOutputs | None
    broadcasts: bool
    reshapes: bool
    captured: tuple[Any, ...]  # These arrays are passed after the arguments.
    signature: Signature


class Launcher:
    """Calls one func, which it compiles once for each signature.

    A call takes the fastest of three routes: a direct launch, a plan found by the key from `keys`,
    or a full `Binding`.
    """

    def __init__(self, func: Func, small_vectors: bool) -> None:
        self._func, self._small_vectors = func, small_vectors
        parameters = func.signature.parameters.values()
        positional = all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        self._arity = len(parameters) if positional else -1
        self._plans: dict[Signature, _Plan] = {}
        self._plans_by_key: dict[tuple[Any, ...], _Plan] = {}
        self._needs: dict[Signature, tuple[Input, ...]] = {}  # These inputs must be fixed too.
        self._direct: DirectLaunches | None = None
        self._extras = Extras()
        self._constants: frozenset[int] | None = None  # Annotations are resolved at the first call.

    def current_captures(self) -> list[Captures]:
        """Returns what each compiled signature has captured, unless that has been rebound."""
        return [plan.captures for plan in [*self._plans.values()] if plan.captures.is_current()]

    def _find_constants(self) -> frozenset[int]:
        """Returns the positions of the `Const` parameters."""
        annotations = map(self._func.annotations.get, self._func.signature.parameters)
        return frozenset(k for k, each in enumerate(annotations) if isinstance(each, ConstOf))

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != self._arity:
            args = self._in_order(args, kwargs)
        signature = None
        if self._direct and not (live or profiling.active):
            if (signature := self._direct.launch(args, settings.options)) is True:
                return None
        key: list[Any] = []
        slots: list[Any] = []
        spans: list[Span] = []
        variables: Any = args
        if (constants := self._constants) is None:
            constants = self._constants = self._find_constants()
        if constants:
            variables = [x for k, x in enumerate(args) if k not in constants]
            if not all(flatten_constant(args[k], key) for k in constants):
                return self._call_bound(args, None, slots)
        if not flatten(variables, key, slots, spans):
            return self._call_bound(args, None, slots)
        is_aliased = len(spans) > 1 and not are_apart(spans)
        if is_aliased and not merge_aliases(key, slots):
            return self._call_bound(args, None, slots)
        plan = self._plans_by_key.get(hashable_key := tuple(key))
        if plan is None or not plan.captures.is_current():
            return self._call_bound(args, hashable_key, slots)
        for source, value in plan.signature.fixed:
            if _value_of(source, slots) != value:
                return self._call_bound(args, hashable_key, slots)
        for k in plan.writes:
            if not slots[k].writeable:
                return self._call_bound(args, None, slots)
        if plan.returned is not None:
            return self._run(plan, slots)
        launch(plan.program, slots)
        if signature and not (is_aliased or plan.program.takes_complex or plan.signature.fixed):
            self._add_direct(signature, plan, args, slots)
        elif not (self._direct or constants or live) and settings.options.is_native:
            self._direct = DirectLaunches(Array)
        return None

    def _add_direct(
        self, signature: bytes, plan: _Plan, args: tuple[Any, ...], slots: Slots
    ) -> None:
        """Lets calls with this signature skip Python, unless their writes have to be announced."""
        options, is_current = settings.options, plan.captures.is_current
        written = [slots[k] for k in plan.writes]
        is_plain = any(span.source is not None for span in written)
        if (is_plain and watcher_tokens) or any(span.storage.watchers for span in written):
            return
        if self._direct and options.is_native and device_among(slots) == "cpu":
            # A signature does not show the watchers of a NumPy array.
            is_valid = (lambda: not watcher_tokens and is_current()) if is_plain else is_current
            self._direct.add(signature, plan.program, slots, options, args, is_valid)

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Returns every argument by position, defaults included."""
        try:
            bound = self._func.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._func.__name__}(): {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def _call_bound(self, args: tuple[Any, ...], key: tuple[Any, ...] | None, slots: Slots) -> Any:
        """Calls through a `Binding`, which later calls with `key` skip if `slots` match it."""
        binding, plan = self.bind(args)
        binding.check_writes(plan.writes)
        is_simple = binding.is_simple and not plan.assigned
        if key is not None and is_simple and len(slots) == len(binding.slots):
            if len(self._plans_by_key) >= _MOST_KEYS:
                self._plans_by_key = {}
            self._plans_by_key[key] = plan
        try:
            if not plan.assigned:
                return self._run(plan, binding.slots)
            targets = fields.owners(args, plan.assigned, binding.owners, plan.captures)
            result, *values = self._run(plan, binding.slots)
            fields.assign(targets, values)
            return result
        finally:
            binding.finish(plan.writes)

    def _run(self, plan: _Plan, slots: list[Any]) -> Any:
        """A kernel that writes no argument can start again, if an extent of 1 took it unawares."""
        try:
            return _run(plan, slots)
        except BroadcastError:
            if plan.writes:
                raise
        signature = plan.signature._replace(any_extent_broadcasts=True)
        return _run(self._plan_for_values(signature, plan.captured, slots), slots)

    def bind(self, args: tuple[Any, ...]) -> tuple[Binding, _Plan]:
        """Binds the arguments, with the captured arrays and attributes that tracing asks for."""
        extras = self._extras
        while True:
            binding = Binding(self._func, args, self._small_vectors, extras)
            signature, captured = binding.signature, tuple([x for _, x in extras.arrays])
            known = self._plans.get(signature)
            if captured and known and extras is self._extras and not known.captures.is_current():
                extras = extras._replace(arrays=())  # Their names may now hold other arrays.
                continue
            try:
                plan = self._plan_for_values(signature, captured, binding.slots)
                # Each more exact trace may take other paths, and so consult more.
                while (exact := _as_exact_as_needed(signature, plan, binding)) != signature:
                    signature, plan = exact, self._plan_for_values(exact, captured, binding.slots)
            except NeedsBinding as missing:
                extras = _extended(extras, missing)
            else:
                self._extras = extras
                return binding, plan

    def _plan_for_values(
        self, signature: Signature, captured: tuple[Any, ...], slots: Slots
    ) -> _Plan:
        """Returns a plan for `signature`, with as many inputs fixed as its traces ask for."""
        while True:
            if inputs := self._needs.get(signature):
                values = tuple([(source, _value_of(source, slots)) for source in inputs])
                signature = signature._replace(fixed=signature.fixed + values)
                continue
            try:
                return self._plan(signature, captured)
            except NeedsValues as missing:
                self._needs[signature] = missing.inputs

    def _plan(self, signature: Signature, captured: tuple[Any, ...]) -> _Plan:
        def suits(plan: _Plan) -> bool:
            return plan.captures.is_current() and all(map(operator.is_, plan.captured, captured))

        if (plan := self._plans.get(signature)) and suits(plan):
            return plan
        with compiler_lock:
            if (newer := self._plans.get(signature)) and newer is not plan and suits(newer):
                return newer
            try:
                traced = frontend.trace(self._func, signature, captured)
            except CompileError as error:
                _point_at_the_call(error)
                raise
            count = len(signature.slots)
            fills = range(count, len(traced.function.params))
            program = prepare(traced.function, self._func.__name__, fills)
            writes = tuple(k for k in program.writes if k < count)
            outputs = tuple(results.value_layouts(traced.returned))
            plan = _Plan(
                program,
                traced.captures,
                writes,
                traced.returned,
                outputs,
                traced.assigned,
                traced.arrays,
                traced.broadcasts,
                traced.reshapes,
                captured,
                signature,
            )
            self._plans[signature] = plan
            return plan

    def inspect(self, args: tuple[Any, ...], kwargs: dict[str, Any], stage: str, grad: bool) -> str:
        if stage not in _STAGES:
            raise ValueError(f"`stage` must be one of {list(_STAGES)}, not {stage!r}")
        binding, plan = self.bind(self._in_order(args, kwargs))
        layouts = [*plan.outputs, *results.array_layouts(plan.arrays, binding.slots)]
        program, slots = plan.program, split_complex([*binding.slots, *map(allocate, layouts)])
        if grad:
            derivatives = program.derivatives(program.floats)
            program = derivatives.reverse
            slots += [slots[k] for k in derivatives.shadows]
        if stage == "ir":
            return show(program.function)
        options = settings.options._replace(debug=False)
        target = program.target(options, [slots[k].layout.contiguity for k in program.arrays])
        views: list[Any] = [slot.view if type(slot) is Span else slot for slot in slots]
        with compiler_lock:
            if stage == "ptx":
                from undertow.backends.cuda import inspect_ptx

                return inspect_ptx(program.function, target, views)
            executable = importlib.import_module(BACKENDS["cpu"]).load(program.function, target)
            text: str = executable.text(stage, views, options.threads)
        return text


def _as_exact_as_needed(signature: Signature, plan: _Plan, binding: Binding) -> Signature:
    if plan.broadcasts:
        signature = signature._replace(unit_axes=binding.unit_axes())
    return signature._replace(strided=binding.strided_slots()) if plan.reshapes else signature


def _value_of(source: Input, slots: Slots) -> Any:
    slot, axis = source
    return slots[slot] if axis is None else slots[slot].shape[axis]


def _extended(extras: Extras, missing: NeedsBinding) -> Extras:
    if missing.attribute:
        return extras._replace(attributes=extras.attributes | {missing.attribute})
    if sum(name == missing.name for name, _ in extras.arrays) >= _MOST_ARRAYS_OF_ONE_NAME:
        raise CompileError(
            f"`{missing.name}` gives a new array each time that it is read; pass it as an argument"
        )
    return extras._replace(arrays=(*extras.arrays, (missing.name, missing.array)))


def _point_at_the_call(error: CompileError) -> None:
    """Makes an error that shows only undertow's own lines show the user's call instead."""
    message = str(error)
    frames = list(_FRAME.finditer(message))
    if frames and all(is_library_file(frame["file"]) for frame in frames):
        error.args = (f"{message[: frames[0].start()]}{users_line()}{message[frames[-1].end() :]}",)


def _run(plan: _Plan, slots: list[Any]) -> Any:
    device = device_among(slots)
    values = [allocate(layout, device) for layout in plan.outputs]
    if plan.arrays is None:
        launch(plan.program, slots + values)
        return results.build(plan.returned, iter(values), None)
    outputs = results.allocate_arrays(plan.program, plan.arrays, slots + values, device)
    launch(plan.program, slots + values + outputs)
    arrays = results.ReturnedArrays(plan.arrays, slots, outputs)
    return results.build(plan.returned, iter(values), arrays)


class Kernel(Func):
    """A compiled function. `py_func` is the function as it was written."""

    def __init__(self, py_func: Callable[..., Any], checked: bool = True) -> None:
        super().__init__(py_func, checked)
        self._launcher = Launcher(self, small_vectors=False)

    if not TYPE_CHECKING:  # A method would add a Python frame to each launch.
        __call__ = property(operator.attrgetter("_launcher.call"))

    def inspect(self, /, *args: Any, stage: str = "ir", grad: bool = False, **kwargs: Any) -> str:
        """Returns the code for these arguments, at the stage "ir", "llvm", "asm" or "ptx".

        With `grad`, it is the code of the reverse derivative with respect to every float array.
        Nothing runs.
        """
        return self._launcher.inspect(args, kwargs, stage, grad)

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
    return launcher.call(*args, **kwargs)


hooks.call_func = call_func
