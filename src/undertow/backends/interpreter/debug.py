"""The interpreter under `debug=True`: it finds races, and where a derivative became NaN.

A NaN is reported only if the kernel leaves it in a shadow array: one that is masked, multiplied by
a strong zero or overwritten does no harm.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from undertow.backends.interpreter.evaluate import Interpreter, Memory, Registers, Step, evaluator
from undertow.backends.interpreter.origins import Origin, origin_of, traced
from undertow.errors import DifferentiationError, Location, RaceError
from undertow.ir.nodes import Function, Op, Value

Index = tuple[Any, ...]

_VERBS = {
    "load": "reads it",
    "store": "writes it",
    "add": "adds to it",
    "mul": "multiplies it",
    "min": "takes its minimum",
    "max": "takes its maximum",
}


class _Touch(NamedTuple):
    iteration: Index
    loc: Location | None


def _element(array: Value, index: Index) -> str:
    name = array.name or "an unnamed array"
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def _iteration(index: Index) -> str:
    return f"iteration {index[0] if len(index) == 1 else tuple(map(int, index))}"


class _Races:
    """The first access of each kind to each element, in the outermost running parallel loop."""

    def __init__(self) -> None:
        self.iteration: Index | None = None
        self.touches: dict[Memory, dict[Index, dict[str, _Touch]]] = defaultdict(dict)

    def touch(self, op: Op, array: Memory, index: Index) -> None:
        if self.iteration is None:
            return
        kind = op.attr if op.code == "accumulate" else op.code
        touches = self.touches[array].setdefault(index, {})
        for other, earlier in touches.items():
            if earlier.iteration is not self.iteration and (other != kind or kind == "store"):
                raise RaceError(
                    f"race on {_element(op.args[0], index)}: "
                    f"{_iteration(earlier.iteration)} {_VERBS[other]}\n{earlier.loc}\n"
                    f"and {_iteration(self.iteration)} {_VERBS[kind]}",
                    op.loc,
                    "an element that several iterations touch must be only read, or only updated "
                    "by one kind of update (+=, *=, atomic_min or atomic_max)",
                )
        touches.setdefault(kind, _Touch(self.iteration, op.loc))


class _Nans:
    """Reads and writes memory, and remembers which elements were last given a NaN."""

    def __init__(self) -> None:
        self._stored: dict[Memory, dict[Index, Origin]] = defaultdict(dict)

    def load(self, op: Op, array: Memory, index: Index) -> Any:
        value = array.data[index]
        if value == value:
            return value
        return traced(value, [value], f"{_element(op.args[0], index)} is NaN when read", op.loc)

    def store(self, op: Op, array: Memory, index: Index, value: Any) -> None:
        array.data[index] = value
        if value != value:
            self._stored[array][index] = origin_of(value) or Origin(0, "a NaN is stored", op.loc)
        elif array in self._stored:
            self._stored[array].pop(index, None)

    def report(self, function: Function, args: Sequence[Any]) -> None:
        names = {param.name for param in function.params}
        found = [
            (origin, _element(param, index))
            for param, array in zip(function.params, args, strict=True)
            if param.is_array and param.name.endswith(("_tan", "_adj")) and param.name[:-4] in names
            for index, origin in self._stored[array].items()
        ]
        if found:
            origin, element = min(found, key=lambda pair: pair[0].order)
            message = f"the derivative {element} in `{function.name}` is NaN, as {origin.cause}"
            raise DifferentiationError(message, origin.loc)


class DebugInterpreter(Interpreter):
    """What it has seen of one run lives in two registers, so runs are independent."""

    def __init__(self, function: Function) -> None:
        self._function = function
        super().__init__(function)

    def run(self, args: Sequence[Any]) -> tuple[Any, ...]:
        nans = _Nans()
        races_at, nans_at = self.position(_Races), self.position(_Nans)
        registers = self._initial.copy()
        registers[races_at], registers[nans_at] = _Races(), nans
        results = self._body(registers, args)
        nans.report(self._function, args)
        return results

    def elementwise(self, op: Op) -> Step:
        plain = super().elementwise(op)
        if not op.result.dtype.is_float or op.code == "select":
            return plain
        result, read = self.position(op.result), self.reader(op.args)

        def step(registers: Registers) -> None:
            plain(registers)
            value = registers[result]
            if value != value:
                operands = read(registers)
                cause = f"{op.code}({', '.join(map(str, operands))}) is computed"
                registers[result] = traced(value, operands, cause, op.loc)

        return step

    def visit_load(self, op: Op) -> Step:
        races, nans = self.position(_Races), self.position(_Nans)

        def load(registers: Registers, array: Memory, *index: Any) -> list[Any]:
            registers[races].touch(op, array, index)
            return [registers[nans].load(op, array, index)]

        return self.effect(op, load)

    def visit_store(self, op: Op) -> Step:
        races, nans = self.position(_Races), self.position(_Nans)

        def store(registers: Registers, array: Memory, value: Any, *index: Any) -> None:
            registers[races].touch(op, array, index)
            registers[nans].store(op, array, index, value)

        return self.effect(op, store)

    def visit_accumulate(self, op: Op) -> Step:
        races, nans, combine = self.position(_Races), self.position(_Nans), evaluator(op.attr)

        def accumulate(registers: Registers, array: Memory, value: Any, *index: Any) -> list[Any]:
            registers[races].touch(op, array, index)
            old = registers[nans].load(op, array, index)
            new = combine(old, value)
            if new != new:
                cause = f"{op.attr}({old}, {value}) is computed"
                new = traced(new, (old, value), cause, op.loc)
            registers[nans].store(op, array, index, new)
            return [old]

        return self.effect(op, accumulate)

    def iterations(self, registers: Registers, extents: Sequence[Any]) -> Iterator[Index]:
        races = registers[self.position(_Races)]
        indices = super().iterations(registers, extents)
        if races.iteration is not None:  # an inner parallel loop runs serially
            yield from indices
            return
        for index in indices:
            races.iteration = index
            yield index
        races.iteration = None
        races.touches.clear()
