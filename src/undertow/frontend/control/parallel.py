"""Parallel loops, and the reductions among their variables.

    total = 0.0                          cell = alloc(); cell[()] = 0.0
    for i in ut.parallel(n):      ->     for i in parallel(n):
        total += x[i]                        cell[()] += x[i]
                                         total = cell[()]

At the top of the body, each variable from before the loop that the body writes holds a `Shared`.
Updating that is a reduction, replacing it makes the variable private, and reading it is refused.
"""

import ast
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from undertow.frontend.arrays import tensors
from undertow.frontend.control import races
from undertow.frontend.control.retracing import (
    changed_cells,
    outer_changes,
    reachable_cells,
    traces,
)
from undertow.frontend.control.sequences import Parallel
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context, OpenLoop
from undertow.frontend.values.holes import Hole
from undertow.frontend.values.traced import (
    Cell,
    Kind,
    Number,
    Scalar,
    Tensor,
    Unusable,
    describe,
    kind_of,
    number,
    quoted,
    timestamp,
)
from undertow.ir.nodes import Value
from undertow.ir.types import BOOL, F32, I64

_UPDATES = "`+=`, `-=`, `*=`, `m = max(m, v)` or `m = min(m, v)`"
_PRIVATE = Unusable(
    "is private to each iteration of a parallel loop, and cannot be read after it",
    f"store it in an array, or set it before the loop and only update it by {_UPDATES}",
)


class Shared(Unusable):
    """A variable from before a parallel loop, which becomes a reduction once it is updated.

    `initial` is what its cell held before the loop. If `is_contents`, the cell is the contents of a
    vector or matrix that changes in place, and `initial` is the tuple of its items.
    """

    is_shared = True

    def __init__(self, context: Context, cell: Cell, is_contents: bool) -> None:
        super().__init__(
            "is carried from one iteration of a parallel loop to another",
            f"assign it before reading it, or only update it by {_UPDATES}, or use `range`",
        )
        self.cell, self.initial, self.depth = cell, cell.value, context.b.depth
        self.shape = self.initial.shape if isinstance(self.initial, Tensor) else ()
        self.is_contents = is_contents and isinstance(self.initial, tuple)
        self.label = quoted(cell.name)
        self.code: str | None = None  # the operator of the reduction
        self.kind: Kind | None = None
        self.totals: dict[int, Value] = {}  # the scratch cell for each item
        self.was_widened = False  # If so, the body must be traced again.

    def _items(self) -> Sequence[Scalar]:
        if isinstance(self.initial, Unusable):
            raise self.initial.error(self.label)
        if self.is_contents:
            return self.initial  # type: ignore[no-any-return]
        if not isinstance(self.initial, Scalar | Tensor):
            raise mistyped(
                f"{self.label} must be a number, a vector or a matrix on every path to a "
                f"parallel loop that updates it, not {describe(self.initial)}"
            )
        return tensors.items_of(self.initial)

    def update(
        self, context: Context, code: str, found: Sequence[tensors.Choice], values: Sequence[Scalar]
    ) -> None:
        """Combines `values` into the items that `found` picks."""
        b, items = context.b, self._items()
        operator = "add" if code == "sub" else code
        if all(kind_of(x).dtype is BOOL for x in (*items, *values)):
            operator = {"or": "max", "and": "min"}.get(code, operator)
        if operator not in ("add", "mul", "min", "max"):
            raise self.error(self.label)
        if self.code not in (None, operator):
            raise Unsupported(
                f"{self.label} is updated in two ways in a parallel loop, "
                f"by {self.code} and by {operator}",
                "use one variable for each",
            )
        kind = numbers.promote({self.kind or kind_of(items[0]), *map(kind_of, values)})
        to_dtype = numbers.convert_exactly if operator in ("min", "max") else numbers.convert
        if operator in ("min", "max"):  # These choose an operand, which must keep its value.
            start = [Hole(self.kind)] if self.kind else []
            hole = reduce(Hole.join, map(Hole.of, (*start, *items, *values)))
            kind = Kind(I64) if hole.is_mixed else hole.kind
        if kind == Kind(BOOL, weak=True) and operator in ("add", "mul"):
            kind = Kind(I64, weak=True)
        self.code, self.kind = operator, kind
        dtype = kind.dtype
        numbers.require_defined(operator, dtype)
        dtype = dtype.widest if operator == "add" else F32 if dtype.is_half else dtype
        if dtype is BOOL:
            operator = {"add": "max", "mul": "min"}.get(operator, operator)
        if any(total.dtype is not dtype for total in self.totals.values()):
            self.was_widened, self.totals = True, {}
        for condition, positions in found:
            for k, x in zip(positions, values, strict=True):
                if k not in self.totals:
                    with b.at(self.depth):
                        self.totals[k] = b.alloc(dtype, zeroed=False)
                        self.totals[k].name = self.cell.name
                        b.store(self.totals[k], numbers.convert_exactly(b, items[k], dtype))
                value = to_dtype(b, x, dtype)
                if code == "sub":
                    value = numbers.value_of(b, numbers.unary(b, "neg", Number(value)))
                b.branch(condition, partial(b.accumulate, self.totals[k], value, (), operator))

    def result(self, context: Context) -> Any:
        """Returns the variable's value after the loop."""
        b, kind = context.b, self.kind
        if kind is None:
            return self.initial
        items = tuple(
            number(b.cast(b.load(self.totals[k]), kind.dtype), kind.weak)
            if k in self.totals
            else numbers.as_kind(b, x, kind)
            for k, x in enumerate(self._items())
        )
        return items if self.is_contents else tensors.make(b, self.shape, items)


def trace_parallel(context: Context, node: ast.For, space: Parallel) -> None:
    b, frame, loc = context.b, context.frame, context.b.loc
    extents = [numbers.value_of(b, axis.count) for axis in space.axes]
    cells = dict.fromkeys(changed_cells(frame, node))
    contents = {*reachable_cells(frame, node).values()} - {*frame.variables.values()}
    kinds: dict[Cell, Kind | None] = {}
    outer = frame.loop, context.in_parallel
    start = timestamp()
    for _ in traces(loc):
        shared = {
            cell: Shared(context, cell, cell in contents)
            for cell in cells
            if not isinstance(cell.value, Shared)  # That belongs to an enclosing parallel loop.
        }
        frame.loop, context.in_parallel = OpenLoop(), True
        indices = [Value(I64) for _ in extents]
        with b.block(indices, is_loop=True) as block, context.region() as region:
            for cell, variable in shared.items():
                variable.kind = kinds.get(cell)
                context.write(cell, variable)
            pairs = zip(space.axes, indices, strict=True)
            index = tuple(axis.item(Number(k, weak=True)) for axis, k in pairs)
            context.assign(node.target, index if len(index) > 1 else index[0])
            context.run(node.body)
        b.loc = loc
        frame.loop, context.in_parallel = outer
        changes = outer_changes(region, start, frame)
        kinds = {cell: variable.kind for cell, variable in shared.items()}
        if changes.keys() <= cells.keys() and not any(v.was_widened for v in shared.values()):
            break
        cells |= dict.fromkeys(changes)
    if context.in_parallel:  # This loop runs serially, so it has no races of its operator.
        b.emit("parallel", extents, (), (block,))
    else:
        races.emit_checked(context, extents, block)
    for cell, last in changes.items():
        _finish(context, cell, shared.get(cell), last)


def _finish(context: Context, cell: Cell, variable: Shared | None, last: Any) -> None:
    if variable and last is variable:
        context.write(cell, variable.result(context))
    elif variable and variable.code:
        raise Unsupported(
            f"{variable.label} is both updated and assigned in a parallel loop",
            "use two variables, or `range`",
        )
    else:
        context.write(cell, _PRIVATE)
