"""The compiler's pipeline, and the programs that it makes.

frontend.trace      turns Python source into IR, for one set of argument types
split_kernel        turns its complex numbers into pairs of floats
autodiff.prepare    resolves the transforms inside the kernel, and simplifies
autodiff.forward    makes a derivative, which is again a program, when one is needed
autodiff.reverse    does the same for reverse mode
backends.*.load     compiles, at the first launch with each set of contiguities and options
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from undertow.analysis.cost import Shapes, count_runs
from undertow.analysis.effects import is_idle
from undertow.analysis.footprint import Footprint
from undertow.autodiff import kernels as autodiff
from undertow.autodiff.linearity import is_linear
from undertow.autodiff.saving_plan import Saving, may_gain
from undertow.backends.interface import Contiguity, Executable, Target
from undertow.backends.locks import compiler_lock
from undertow.errors import Location
from undertow.ir.nodes import Function, Op, is_separate_call
from undertow.passes.assume_zero_or_dead import assume
from undertow.passes.batch import batch
from undertow.passes.loops import stages
from undertow.passes.relocate import relocate
from undertow.passes.split_complex import split_kernel
from undertow.passes.watch_writes import watch_writes
from undertow.runtime.options import BACKENDS, Options

Slots = Sequence[Any]  # A launch has a span for each array, and a Python number for each scalar.
T = TypeVar("T")

_MOST_CHEAP_OPS = 1000


class _compiled(Generic[T]):
    """A cached property that is computed under the compiler's lock, and under no other."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name = compute, compute.__name__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        with compiler_lock:
            if self._name not in vars(instance):
                setattr(instance, self._name, self._compute(instance))
        value: T = vars(instance)[self._name]
        return value


class Program:
    """A kernel for one set of argument types. A launch gives it a slot for each parameter.

    `arrays`, `floats`, `reads`, `writes` and `fills` hold positions of parameters. `fills` are the
    arrays that it overwrites entirely and never reads.
    """

    def __init__(
        self, function: Function, name: str, phase: str = "forward", fills: Sequence[int] = ()
    ) -> None:
        self.function, self.name, self.phase, self.fills = function, name, phase, fills
        params = function.params
        self.arrays = tuple(k for k, param in enumerate(params) if param.is_array)
        self.floats = tuple(k for k in self.arrays if params[k].dtype.is_float)
        self.reads, writes = function.effects()
        self.writes = tuple(sorted(writes))
        self.has_zero_tests = True  # False if they were omitted. Its tangents then omit them too.
        self.is_idle = is_idle(function)
        self.executables: dict[tuple[Any, ...], Executable] = {}
        self._derivatives: dict[tuple[int, ...], Derivatives] = {}
        self._assuming: dict[tuple[tuple[int, ...], ...], Program] = {}
        self._batched: dict[tuple[int, ...], Program] = {}
        self._is_linear: dict[tuple[int, ...], bool] = {}
        self._relocated: dict[Location, Program] = {}
        self._stages: dict[Function, Program] = {}
        self.direct: Any = None  # It gets `DirectLaunches` at its first run on the CPU backend.
        # Without an integer argument, every launch touches the same elements.
        self.takes_integers = any(not p.is_array and p.dtype.is_integer for p in params)
        self.takes_complex = False  # If so, its slots must pass through `split_complex`.
        self.is_builtin = False  # True if users know nothing of its parameters.

    def describe(self, position: int) -> str:
        """Names one of its arrays in a message."""
        name = self.function.params[position].name
        if self.is_builtin or not name:
            return "an operand of an array operation" if self.is_builtin else "an array"
        return f"`{name}` of `{self.name}`"

    def executable(self, options: Options, contiguities: Sequence[Contiguity]) -> Executable:
        """Returns the compiled code. `contiguities` has one entry for each array."""
        with compiler_lock:
            key = (options._replace(threads=1), *contiguities)
            if key not in self.executables:
                backend = BACKENDS["python" if options.debug else options.backend]
                load = importlib.import_module(backend).load
                self.executables[key] = load(self.function, self.target(options, contiguities))
            self.executables[(options, *contiguities)] = self.executables[key]
            return self.executables[key]

    def target(self, options: Options, contiguities: Sequence[Contiguity]) -> Target:
        known = dict(zip(self.arrays, contiguities, strict=True))
        each = tuple(known.get(k) for k in range(len(self.function.params)))
        return Target(each, options.deterministic, options.debug, options.lanes)

    def derivatives(self, active: tuple[int, ...]) -> "Derivatives":
        """Returns its derivatives with respect to the arrays at these sorted positions."""
        if known := self._derivatives.get(active):
            return known
        with compiler_lock:
            shadows = autodiff.activity(self.function, frozenset(active))
            if shadows not in self._derivatives:
                self._derivatives[shadows] = Derivatives(self, shadows)
            return self._derivatives.setdefault(active, self._derivatives[shadows])

    def is_linear(self, active: tuple[int, ...]) -> bool:
        """Whether it only adds, scales and moves the values of the arrays at these positions."""
        if active not in self._is_linear:
            with compiler_lock:
                self._is_linear[active] = is_linear(self.function, active)
        return self._is_linear[active]

    @_compiled
    def read_footprint(self) -> Footprint:
        return Footprint(self.function, written=False)

    @_compiled
    def write_footprint(self) -> Footprint:
        return Footprint(self.function, written=True)

    @_compiled
    def with_serial_atomics(self) -> "Program":
        """The variant whose atomics run in a fixed order, so that its derivative can repeat it."""
        return self._rewritten(autodiff.with_serial_atomics(self.function))

    @_compiled
    def without_prints(self) -> "Program":
        """The variant for a replay, which must not print again."""
        if not any(op.code == "print" for op in self._operations()):
            return self
        return self._rewritten(autodiff.without_prints(self.function))

    def called_from(self, line: Location) -> "Program":
        """Returns a copy whose reports name `line`, if it has no line of the user's to name."""
        if line not in self._relocated:
            with compiler_lock:
                self._relocated.setdefault(line, self._rewritten(relocate(self.function, line)))
        return self._relocated[line]

    def _rewritten(self, function: Function) -> "Program":
        return self if function is self.function else self.variant(function)

    def variant(self, function: Function, more_fills: Sequence[int] = ()) -> "Program":
        """Returns a program like this one, for a function that was made from its own."""
        program = Program(function, self.name, self.phase, (*self.fills, *more_fills))
        program.has_zero_tests, program.is_builtin = self.has_zero_tests, self.is_builtin
        return program

    def assuming(
        self, zeroed: tuple[int, ...], discarded: tuple[int, ...], watched: tuple[int, ...] = ()
    ) -> "Program":
        """Returns a variant that takes `zeroed` for zeros, and need not write `discarded`.

        For each of `watched` it takes one more array, of rank 0, for the greatest value written.
        """
        if (key := (zeroed, discarded, watched)) not in self._assuming:
            with compiler_lock:
                function = watch_writes(self.function, watched) if watched else self.function
                function = assume(function, frozenset(zeroed), frozenset(discarded))
                program = Program(function, self.name, self.phase, (*self.fills, *zeroed))
                self._assuming.setdefault(key, program)
        return self._assuming[key]

    def batched(self, positions: tuple[int, ...]) -> "Program":
        """Returns a variant for `ut.vmap`, whose arrays at `positions` have an axis of samples."""
        if positions not in self._batched:
            with compiler_lock:
                function = autodiff.prepare(batch(self.function, positions, self.fills))
                self._batched.setdefault(positions, self._rewritten(function))
        return self._batched[positions]

    @_compiled
    def is_copy(self) -> bool:
        """Whether it is the array operation that copies its first row of numbers to its second."""
        params = self.function.params
        if not (self.is_builtin and len(params) == len(self.arrays) == 2 and self.writes == (1,)):
            return False
        ops = [op for op in self.function.body.walk() if op.code not in ("dim", "parallel")]
        is_alike = params[0].type == params[1].type and len(params[0].shape) <= 1
        if not (is_alike and [op.code for op in ops] == ["load", "store"]):
            return False
        load, store = ops
        return store.args[1].op is load and load.indices == store.indices

    @_compiled
    def is_cheap_to_compile(self) -> bool:
        """Whether it is short, and calls no separate function."""
        ops = list(self.function.body.walk())
        return len(ops) <= _MOST_CHEAP_OPS and not any(map(is_separate_call, ops))

    @_compiled
    def has_time_loop(self) -> bool:
        return any(map(stages.is_time_loop, self.function.body.ops))

    @_compiled
    def may_gain_by_saving(self) -> bool:
        return may_gain(self.function)

    @_compiled
    def sections(self) -> list[stages.Section] | None:
        return stages.cut(self.function)

    def stage(self, stage: stages.Stage) -> "Program":
        """Returns the program for one stage of its `sections`."""
        if stage.function not in self._stages:
            fills = range(len(stage.inputs), len(stage.function.params))
            program = prepare(stage.function, self.name, fills)
            program.phase = self.phase
            self._stages.setdefault(stage.function, program)
        return self._stages[stage.function]

    @_compiled
    def has_reverse_rules(self) -> bool:
        return any(op.code == "call" and op.attr.vjp for op in self._operations())

    def _operations(self) -> Iterator[Op]:
        """Yields its own operations, and those of the functions that it calls."""
        functions = [self.function]
        for function in functions:
            for op in function.body.walk():
                yield op
                if op.code == "call" and op.attr.function not in functions:
                    functions.append(op.attr.function)


class Derivatives:
    """The derivatives of `program`. Each takes the program's slots, and then a shadow for some.

    `shadows` has the positions of the arrays that need a shadow, and `outputs` those of them that
    are written. `written_shadows` gives the outputs again, as indices into `shadows`.
    """

    def __init__(self, program: Program, shadows: tuple[int, ...], saving: Saving = ()) -> None:
        self.program, self.shadows, self._saving = program, shadows, saving
        self.outputs = tuple(k for k in shadows if k in program.writes)
        self.written_shadows = tuple(map(shadows.index, self.outputs))
        self._touches: dict[tuple[int, object], float] = {}

    def count_touches(self, position: int, slots: Slots) -> float:
        """Estimates the reads of an array in one launch, or the writes if there are fewer."""
        key = position, slots[position].layout
        if (count := self._touches.get(key)) is None:
            program = self.program
            count = program.read_footprint.count(position, slots)
            if position in program.writes:
                count = min(count, program.write_footprint.count(position, slots))
            if len(self._touches) >= 256:
                self._touches = {}
            self._touches[key] = count
        return count

    @_compiled
    def forward(self) -> Program:
        program, count = self.program, len(self.program.function.params)
        derivative = autodiff.forward(
            program.function, frozenset(self.shadows), program.has_zero_tests
        )
        tangents = [count + n for n, k in enumerate(self.shadows) if k in program.fills]
        return program.variant(derivative.function, tangents)

    @_compiled
    def reverse(self) -> Program:
        return self._reversed(zero_tests=True)

    @_compiled
    def fast_reverse(self) -> Program:
        """A `reverse` without zero tests, which gives NaN where a zero meets NaN or infinity."""
        program = self._reversed(zero_tests=False)
        count = len(self.program.function.params)
        return program if all(k in self.needs for k in program.reads if k < count) else self.reverse

    @_compiled
    def count_zero_tests(self) -> Callable[[Shapes], int]:
        """A function of the shapes, which estimates how many zero tests `fast_reverse` omits."""
        return count_runs(self.reverse.function, "mul0")

    @_compiled
    def needs(self) -> tuple[int, ...]:
        """The positions of the arrays that `reverse` reads, as they were before the launch."""
        return tuple(k for k in self.program.arrays if k in self.reverse.reads)

    def _reversed(self, zero_tests: bool) -> Program:
        function, active = self.program.function, frozenset(self.shadows)
        derivative = autodiff.reverse(function, active, zero_tests, self._saving)
        made = Program(derivative.function, self.program.name, "backward")
        made.has_zero_tests, made.is_builtin = zero_tests, self.program.is_builtin
        return made


def prepare(
    function: Function, name: str, fills: Sequence[int] = (), is_builtin: bool = False
) -> Program:
    """Returns the program for a function that the frontend or a `Builder` has just made."""
    with compiler_lock:
        program = Program(autodiff.prepare(split_kernel(function)), name, fills=fills)
    program.takes_complex = any(param.dtype.is_complex for param in function.params)
    program.is_builtin = is_builtin
    return program
