"""Derivatives whose forward launch saves values, so that the reverse one need not replay it."""

from collections.abc import Hashable
from typing import Any

from undertow.autodiff import kernels as autodiff
from undertow.autodiff.saving_plan import Saving
from undertow.backends.locks import compiler_lock
from undertow.caching import cached_property
from undertow.ir.nodes import Function, per_function
from undertow.runtime.launch.program import Derivatives, Program, Slots
from undertow.runtime.memory.layout import Layout, dense

_MOST_REMEMBERED = 256


class SavingDerivatives(Derivatives):
    """Run `saver` in place of the program, with a new array after its slots for each layout.

    The reverse derivatives take the program's slots as they were before the launch, then the
    saver's slots at the positions `kept` as they are after it, and then the shadows.
    """

    def __init__(self, program: Program, shadows: tuple[int, ...], saving: Saving) -> None:
        super().__init__(program, shadows, saving)
        params = program.function.params
        function = autodiff.with_saving(program.function, shadows, saving)
        self.saver = program if function is program.function else program.variant(function)
        added = iter(range(len(params), len(function.params)))
        self.kept = [params.index(s.value) if s.is_argument else next(added) for s in saving]

    @cached_property
    def needs(self) -> tuple[int, ...]:
        count = len(self.program.function.params)
        before = [k for k in self.program.arrays if k in self.reverse.reads]
        return *before, *range(count, count + len(self.kept))

    def count_touches(self, position: int, slots: Slots) -> float:
        count = len(self.program.function.params)
        position = position if position < count else self.kept[position - count]
        return super().count_touches(position, slots) if position < count else float("inf")


Choice = tuple[SavingDerivatives, list[Layout]]


def choose_saving(derivatives: Derivatives, slots: Slots) -> Choice | None:
    """Returns the derivatives for a launch that gains by saving, and the layouts of its arrays."""
    return _chooser(derivatives.program.function, derivatives).choose(slots)


@per_function
def _chooser(function: Function, derivatives: Derivatives) -> "_Chooser":
    with compiler_lock:
        return _Chooser(derivatives)


class _Chooser:
    def __init__(self, derivatives: Derivatives) -> None:
        self._program, self._shadows = program, shadows = derivatives.program, derivatives.shadows
        self._planner = autodiff.saving_planner(program.function, shadows)
        params = enumerate(program.function.params)
        self._integers = [k for k, p in params if not (p.is_array or p.dtype.is_float)]
        self._variants: dict[Saving, SavingDerivatives] = {}
        self._choices: dict[Hashable, Choice | None] = {}

    def choose(self, slots: Slots) -> Choice | None:
        key = *[slots[k].layout for k in self._program.arrays], *[slots[k] for k in self._integers]
        choice: Any = self._choices.get(key, self)
        if choice is self:
            with compiler_lock:
                if len(self._choices) >= _MOST_REMEMBERED:
                    self._choices = {}
                choice = self._choices[key] = self._choose(slots)
        return choice  # type: ignore[no-any-return]

    def _choose(self, slots: Slots) -> Choice | None:
        saving, shapes = self._planner.plan(slots)
        if not saving:
            return None
        if saving not in self._variants:
            self._variants[saving] = SavingDerivatives(self._program, self._shadows, saving)
        variant = self._variants[saving]
        added = variant.saver.function.params[len(slots) :]
        return variant, [dense(p.dtype, shape) for p, shape in zip(added, shapes, strict=True)]
