"""The compiler's pipeline, and the programs that it makes.

frontend.trace          Python source to IR, for one set of argument types
autodiff.prepare        resolves transforms inside the kernel, and simplifies
autodiff.forward or     on demand, and any number of times: each result is again a program
autodiff.reverse
backends.*.load         on the first launch with each set of contiguities and options
"""

import importlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from undertow.analysis.cost import Shapes, count_runs
from undertow.analysis.effects import effects, is_idle
from undertow.analysis.footprint import Footprint, footprint
from undertow.autodiff import kernels as autodiff
from undertow.backends.interface import Contiguity, Executable, Target
from undertow.ir.nodes import Function, Op
from undertow.passes.assume_zero_or_dead import assume
from undertow.passes.loops import stages
from undertow.runtime.options import BACKENDS, Options

T = TypeVar("T")


class _Compiler:
    """Passes change IR in place, and IR is shared, so one thread compiles at a time."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # A fork waits for the compiler, so that the child never inherits half a compilation.
        os.register_at_fork(
            before=lambda: self.lock.acquire(),
            after_in_parent=lambda: self.lock.release(),
            after_in_child=self._reset,
        )

    def _reset(self) -> None:
        self.lock = threading.RLock()


compiler = _Compiler()


class _compiled(Generic[T]):
    """A cached property that is computed under the compiler's lock, and under no other."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name = compute, compute.__name__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        with compiler.lock:
            if self._name not in vars(instance):
                setattr(instance, self._name, self._compute(instance))
        value: T = vars(instance)[self._name]
        return value


class Program:
    """A kernel for one set of argument types. A launch gives it a slot for each parameter.

    `fills` are the arrays that it overwrites entirely, and never reads.
    """

    def __init__(
        self, function: Function, name: str, phase: str = "forward", fills: Sequence[int] = ()
    ) -> None:
        self.function, self.name, self.phase, self.fills = function, name, phase, fills
        params = function.params
        self.arrays = tuple(k for k, param in enumerate(params) if param.is_array)
        self.floats = tuple(k for k in self.arrays if params[k].dtype.is_float)
        self.reads, writes = effects(function)
        self.writes = tuple(sorted(writes))
        self.has_zero_tests = True  # if not, its forward derivatives need not be either
        self.is_idle = is_idle(function)
        self.executables: dict[tuple[Any, ...], Executable] = {}
        self._derivatives: dict[tuple[int, ...], Derivatives] = {}
        self._assuming: dict[tuple[tuple[int, ...], tuple[int, ...]], Program] = {}
        self._stages: dict[Function, Program] = {}
        self.shortcuts: Any = None  # native ways to run it, once a launch has been repeated
        self.launches: dict[tuple[Any, ...], int] = {}  # that took no shortcut, by kind
        # Without an integer argument, every launch touches the same rows.
        indexed = any(not param.is_array and param.dtype.is_integer for param in params)
        self.banded = {k for k in self.arrays if indexed and params[k].shape}

    def executable(self, options: Options, contiguities: Sequence[Contiguity]) -> Executable:
        """`contiguities` has one entry for each array."""
        with compiler.lock:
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
        """With respect to the arrays at these positions, which rise."""
        if active not in self._derivatives:
            with compiler.lock:
                shadows = autodiff.activity(self.function, frozenset(active))
                if shadows not in self._derivatives:
                    self._derivatives[shadows] = Derivatives(self, shadows)
                self._derivatives[active] = self._derivatives[shadows]
        return self._derivatives[active]

    def rows(self, position: int, slots: Sequence[Any], written: bool) -> range | None:
        """The rows of an array in `banded` that a launch reads, or writes; None for any."""
        found = self._footprint.rows(position, slots)
        if found == (None, None):
            self.banded.discard(position)
        return found[written]

    @_compiled
    def _footprint(self) -> Footprint:
        return footprint(self.function)

    @_compiled
    def with_serial_atomics(self) -> "Program":
        """What to run in its place if its reverse derivative is to take the same path."""
        function = autodiff.with_serial_atomics(self.function)
        if function is self.function:
            return self
        return Program(function, self.name, self.phase, self.fills)

    @_compiled
    def without_prints(self) -> "Program":
        """What to run in its place the second time, so that it prints only once."""
        if not any(op.code == "print" for op in self._operations()):
            return self
        return Program(autodiff.without_prints(self.function), self.name, self.phase, self.fills)

    def assuming(self, zeroed: tuple[int, ...], discarded: tuple[int, ...]) -> "Program":
        """For a launch where arrays stand for zeros whatever they hold, or are never read again."""
        if (zeroed, discarded) not in self._assuming:
            with compiler.lock:
                function = assume(self.function, frozenset(zeroed), frozenset(discarded))
                program = Program(function, self.name, self.phase, (*self.fills, *zeroed))
                self._assuming.setdefault((zeroed, discarded), program)
        return self._assuming[zeroed, discarded]

    @_compiled
    def has_time_loop(self) -> bool:
        return any(map(stages.is_time_loop, self.function.body.ops))

    @_compiled
    def works_by_rows(self) -> bool:
        """Whether it is one parallel loop over several axes, whose iterations never meet."""
        regions = [op for op in self.function.body.ops if op.blocks]
        is_nest = len(regions) == 1 and regions[0].code == "parallel" and len(regions[0].args) > 1
        return is_nest and all(op.code != "accumulate" for op in self.function.body.walk())

    @_compiled
    def sections(self) -> list[stages.Section] | None:
        return stages.cut(self.function)

    def stage(self, stage: stages.Stage) -> "Program":
        """The program for a stage of one of its `sections`."""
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
        """Its own, and those of the funcs that it calls."""
        functions = [self.function]
        for function in functions:
            for op in function.body.walk():
                yield op
                if op.code == "call":
                    functions.append(op.attr.function)


class Derivatives:
    """The derivatives of `program`. Each takes its slots, then one for each of `shadows`."""

    def __init__(self, program: Program, shadows: tuple[int, ...]) -> None:
        self.program, self.shadows = program, shadows
        self.outputs = tuple(k for k in shadows if k in program.writes)
        self.written_shadows = tuple(map(shadows.index, self.outputs))
        self.needs_zero_tests = False  # the unguarded form has given a NaN
        self.shortcut_uses = 0  # of the last native way to record it, once that was done with

    @_compiled
    def forward(self) -> Program:
        program, count = self.program, len(self.program.function.params)
        derivative = autodiff.forward(
            program.function, frozenset(self.shadows), program.has_zero_tests
        )
        tangents = [count + n for n, k in enumerate(self.shadows) if k in program.fills]
        made = Program(
            derivative.function, program.name, program.phase, (*program.fills, *tangents)
        )
        made.has_zero_tests = program.has_zero_tests
        return made

    @_compiled
    def reverse(self) -> Program:
        return self._reversed(zero_tests=True)

    @_compiled
    def fast_reverse(self) -> Program:
        """A faster `reverse`, which gives NaN where a zero meets NaN or infinity."""
        program = self.reverse_without_zero_tests
        count = len(self.program.function.params)
        return program if all(k in self.needs for k in program.reads if k < count) else self.reverse

    @_compiled
    def reverse_without_zero_tests(self) -> Program:
        """As `fast_reverse`, but it may read arrays that are not among `needs`."""
        return self._reversed(zero_tests=False)

    @_compiled
    def count_zero_tests(self) -> Callable[[Shapes], int]:
        """About how many tests for zero `fast_reverse` spares."""
        return count_runs(self.reverse.function, "mul0")

    @_compiled
    def needs(self) -> tuple[int, ...]:
        """The arrays whose contents from before the launch `reverse` reads."""
        return tuple(k for k in self.program.arrays if k in self.reverse.reads)

    def _reversed(self, zero_tests: bool) -> Program:
        derivative = autodiff.reverse(self.program.function, frozenset(self.shadows), zero_tests)
        made = Program(derivative.function, self.program.name, "backward")
        made.has_zero_tests = zero_tests
        return made


def prepare(function: Function, name: str, fills: Sequence[int] = ()) -> Program:
    with compiler.lock:
        return Program(autodiff.prepare(function), name, fills=fills)
