"""Makes one launch of neighbouring launches that each work element by element.

    t = a * b                   for i in parallel(n):
    u = sin(t)          ->          u[i] = sin(a[i] * b[i])

Runs of launches that differ only in their memory and numbers share a kernel, so the steps of a time
loop are compiled once however many there are.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from undertow.analysis.effects import may_stop_or_print
from undertow.backends.locks import compiler_lock
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Function, Op, Value, const, per_function
from undertow.ir.operations import ACCESSES
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR
from undertow.passes.simplify import simplify
from undertow.runtime.launch.program import Program, prepare
from undertow.runtime.memory.layout import Shape
from undertow.transforms.tracing.trace import Buffer, Launch, Step, Trace, View

_FEWEST, _MOST = 16, 64  # A run with more launches than the most is cut somewhere between these.
_NAME = "fused"
_MOST_KERNELS = 48  # One trace compiles at most this many, for its most frequent runs.

# A variable of a fused kernel is a parameter, or a parameter that the kernel must first clear, or a
# temporary that needs no memory.
Role = Literal["parameter", "cleared", "temporary"]


class _Pattern(NamedTuple):
    """A run of launches. Each names a variable for each of its slots."""

    launches: tuple[tuple[Program, tuple[int, ...]], ...]
    roles: tuple[Role, ...]


def fuse_launches(trace: Trace) -> Trace:
    steps, first_uses, last_uses = trace.steps, trace.first_uses, trace.last_uses
    runs = [(run, *_describe(steps, run, first_uses, last_uses)) for run in _runs(steps)]
    counts = Counter(pattern for _, pattern, _ in runs)
    programs = {pattern: _program(pattern) for pattern, _ in counts.most_common(_MOST_KERNELS)}
    fused: list[Step] = []
    done = 0
    for run, pattern, variables in runs:
        if program := programs.get(pattern):
            slots = []
            for variable, role in zip(variables, pattern.roles, strict=True):
                if role == "cleared":
                    variable.buffer.is_zeroed = False
                if role != "temporary":
                    slots.append(variable)
            fused += [*steps[done : run.start], Launch(program, slots)]
            done = run.stop
    return replace(trace, steps=fused + steps[done:]) if done else trace


@per_function
def _is_elementwise(function: Function) -> bool:
    """Whether it is one loop that cannot fail, and in which iteration i touches only elements i."""
    loops = [op for op in function.body.ops if op.blocks]
    if len(loops) != 1 or loops[0].code != "parallel" or len(loops[0].args) != 1:
        return False
    (loop,), params = loops, set(function.params)
    if not (extent := loop.args[0].op) or extent.code != "dim" or extent.args[0] not in params:
        return False
    if any(op.code not in (*SCALAR, "dim", "load", "parallel") for op in function.body.ops):
        return False

    def is_in_step(op: Op) -> bool:
        arrays = [arg for arg in op.args if arg.is_array and arg in params]
        if not arrays or (op.code == "dim" and len(arrays[0].shape) == 1):
            return not may_stop_or_print(op)
        if not arrays[0].shape:
            return op.code == "load"
        return op.code in ACCESSES and op.indices == loop.body.params

    return all(map(is_in_step, function.body.walk()))


def _domain(step: Step) -> tuple[Shape, str | None] | None:
    """Returns the shape and the device of an elementwise launch, and None for any other step."""
    if not (type(step) is Launch and _is_elementwise(step.program.function)):
        return None
    if step.program.name == _NAME:  # Fusing it or its derivative again would compile for minutes.
        return None
    shape, device = Shape(), None
    for k in step.program.arrays:
        slot = step.slots[k]
        if own := slot.layout.shape:
            if own != (shape := shape or own):
                return None
            if type(slot) is View and slot.buffer.device != (
                device := device or slot.buffer.device
            ):
                return None
    return (shape, device) if len(shape) == 1 else None


def _runs(steps: Sequence[Any]) -> Iterator[range]:
    """Yields the positions of each run of launches that can share one loop."""
    start, domain = 0, None
    views: dict[Buffer, View] = {}
    written, aliased = set[Buffer](), set[Buffer]()

    def add(step: Launch) -> bool:
        """Returns False if some written buffer is now seen through two different views."""
        program, slots = step
        for k in program.writes:
            written.add(slots[k].buffer)
        for slot in slots:
            if type(slot) is View and views.setdefault(slot.buffer, slot) != slot:
                aliased.add(slot.buffer)
        return aliased.isdisjoint(written)

    for position, step in enumerate(steps):
        own = _domain(step)
        if own is None or own != domain or not add(step):
            yield from _pieces(steps, range(start, position))
            for each in views, written, aliased:
                each.clear()
            start, domain = position, own if own is not None and add(step) else None
    yield from _pieces(steps, range(start, len(steps)))


def _pieces(steps: Sequence[Any], run: range) -> Iterator[range]:
    """Cuts a long run. The launches around a cut choose it, so a loop is cut alike in each step."""
    numbers: dict[Program, int] = {}
    for position in run if len(run) > _MOST else ():
        numbers.setdefault(steps[position].program, len(numbers))

    def signature(cut: int) -> list[int]:
        return [numbers[steps[position].program] for position in run[cut : cut + _FEWEST]]

    while len(run) > _MOST + _FEWEST:
        cut = min(range(_MOST, _FEWEST, -1), key=signature)
        yield run[:cut]
        run = run[cut:]
    if len(run) > 1:
        yield run


def _describe(
    steps: Sequence[Any], run: range, first_uses: dict[Buffer, int], last_uses: dict[Buffer, int]
) -> tuple[_Pattern, list[Any]]:
    """Returns the pattern of a run, and the slot of each of its variables."""
    variables: list[Any] = []
    numbers: dict[View, int] = {}
    launches, written = [], set[int]()
    for program, slots in steps[run.start : run.stop]:
        named = []
        for slot in slots:
            number = len(variables)
            if type(slot) is View:
                number = numbers.setdefault(slot, number)
            if number == len(variables):
                variables.append(slot)
            named.append(number)
        launches.append((program, tuple(named)))
        for k in program.writes:
            written.add(named[k])

    def role(slot: View) -> Role:
        buffer = slot.buffer
        if buffer.kind != "local" or buffer.contents or first_uses[buffer] < run.start:
            return "parameter"
        if last_uses[buffer] < run.stop:
            return "temporary"
        return "cleared" if buffer.is_zeroed and slot.is_whole else "parameter"

    roles = [role(x) if n in written else "parameter" for n, x in enumerate(variables)]
    return _Pattern(tuple(launches), tuple(roles)), variables


@functools.lru_cache(1024)
def _program(pattern: _Pattern) -> Program | None:
    """Returns the fused kernel, or None if the run leaves nothing behind."""
    examples, is_filled = dict[int, Value](), dict[int, bool]()
    for program, named in pattern.launches:
        for k, (param, number) in enumerate(zip(program.function.params, named, strict=True)):
            examples.setdefault(number, param)
            is_filled.setdefault(number, k in program.fills and named.count(number) == 1)
    kept = [number for number, role in enumerate(pattern.roles) if role != "temporary"]
    params = {number: Value(examples[number].type, f"operand{number + 1}") for number in kept}
    if not (rows := [param for param in params.values() if param.shape]):
        return None
    b = Builder(list(params.values()))
    length = b.dim(rows[0], 0)

    def body(index: Values) -> None:
        variables = dict(params)
        for number, role in enumerate(pattern.roles):
            if role == "temporary":
                variables[number] = b.alloc(examples[number].dtype)
            elif role == "cleared":
                b.store(params[number], const(0, params[number].dtype), index)
        for program, named in pattern.launches:
            args = [variables[number] for number in named]
            _Iteration(b, index, length).inline(program.function.body, args)

    with compiler_lock:
        b.parallel([length], body)
        fused = prepare(simplify(Function(_NAME, b.root)), _NAME, is_builtin=True)
    fused.fills = tuple(
        k
        for k, number in enumerate(kept)
        if (is_filled[number] or pattern.roles[number] == "cleared") and k not in fused.reads
    )
    fused.phase = pattern.launches[-1][0].phase
    fused.has_zero_tests = all(program.has_zero_tests for program, _ in pattern.launches)
    return fused


class _Iteration(Rewriter):
    """Copies one iteration of an elementwise kernel. Some of its arrays are now single numbers."""

    def __init__(self, b: Builder, index: Values, length: Value) -> None:
        super().__init__(b)
        self._index, self._length = index, length
        self._is_in_loop = False

    def visit(self, op: Op) -> Values:
        is_of_parameter = bool(op.args) and op.args[0].is_array and op.args[0].op is None
        if op.code == "parallel" and not self._is_in_loop:
            self._is_in_loop = True
            return self.inline(op.body, self._index)
        if op.code == "dim" and is_of_parameter:
            return (self._length,)
        if op.code in ACCESSES and is_of_parameter and op.indices and not self[op.args[0]].shape:
            return self.copy(op, self.all(op.args[:-1]))
        return self.copy(op)
