"""Serial loops.

The body is traced with a parameter for each number that the loop carries. If the body widens one,
or changes something that syntax did not show (through an inout parameter, say), it is traced again.
The types that were settled on are remembered, for when an enclosing loop is traced again.
"""

import ast
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any

from undertow.errors import InternalError, Location
from undertow.frontend.control import merging
from undertow.frontend.control.branches import branch
from undertow.frontend.control.merging import fill, holes, join, join_in, snapshot, supply
from undertow.frontend.control.sequences import Items, constant_count
from undertow.frontend.definitions.source import (
    assigned_first,
    breaks,
    facts,
    jumps,
    names_in,
    repeated_reads,
)
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Changes, Context, Frame, OpenLoop, Region
from undertow.frontend.values.traced import (
    DEAD,
    UNASSIGNED,
    Cell,
    Maybe,
    Number,
    Tensor,
    Unassigned,
    Unusable,
    View,
    known,
    mutables,
    number,
    tick,
)
from undertow.ir.nodes import FALSE, TRUE, Block, Loop, Value
from undertow.ir.types import I64

Forms = dict[Cell, Any]
_MOST_TRACES = 200
_CARRIED = "give it a value before the loop"


def resume(context: Context) -> None:
    """Records what is known on a path that has not jumped."""
    frame = context.frame
    context.write(frame.running, True)
    context.write(frame.returned, False)
    context.write(frame.result, DEAD)
    if frame.loop:
        context.write(frame.loop.going, True)


def trace_while(context: Context, node: ast.While, condition: Callable[[], Value]) -> None:
    def test(_: Value | None = None) -> Value:
        context.move_to(node.lineno)
        return condition()

    go = test()
    if go is not FALSE:
        _SerialLoop(context, node, go, lambda k: None, test).trace()
    if isinstance(node.test, ast.Constant) and go is TRUE and not breaks(node):
        context.write(context.frame.running, False)  # only a `return` leaves it
        context.write(context.frame.returned, True)
        if context.frame.loop:
            context.write(context.frame.loop.going, False)


def trace_for(context: Context, node: ast.For, items: Items) -> None:
    if items.unrolled or _is_worth_unrolling(context, node, items):
        return _unroll(context, node, items)
    b = context.b
    count = numbers.value_of(b, items.count)

    def enter(k: Value) -> None:
        context.assign(node.target, items.item(Number(k, weak=True)))

    def test(k: Value) -> Value:
        return b("lt", b("add", k, 1), count)

    stops = breaks(node) or facts(node).returns
    _SerialLoop(context, node, b("lt", 0, count), enter, test, None if stops else count).trace()


def _is_worth_unrolling(context: Context, node: ast.For, items: Items) -> bool:
    """Unrolling pays if it makes the indices of vectors constant, or if the loop is tiny."""
    count, inside = known(items.count), facts(node)
    if count is None or count <= 1:
        return count is not None
    indexed = {root for name in names_in(node.target) for root in inside.indexed.get(name, ())}
    held = [_peek(context, root) for root in indexed if root]
    if count <= 32 and any(isinstance(value, tuple) for value in held):
        return True
    copies = count * context.unrolled
    if count <= 16 and copies <= 256 and any(isinstance(value, Tensor) for value in held):
        return True
    if count > 4 or copies > 27 or breaks(node) or inside.returns:
        return False
    return all(_has_literal_range(inner) for inner in inside.loops)


def _peek(context: Context, name: str) -> Any:
    cell = context.frame.find(name)
    return cell.value if cell else context.captures.variable(context.frame.func.py_func, name)


def _has_literal_range(loop: ast.AST) -> bool:
    match loop:
        case ast.For(iter=ast.Call(func=ast.Name("range"), args=bounds)):
            return not any(map(names_in, bounds))
    return False


def _unroll(context: Context, node: ast.For, items: Items) -> None:
    frame, count, copies = context.frame, constant_count(items), context.unrolled
    outer = frame.loop
    loop = OpenLoop()
    if any(jumps(node.body)) or facts(node).returns:
        frame.loop = loop

    def iteration(k: int) -> None:
        resume(context)
        context.move_to(node.lineno)
        context.assign(node.target, items.item(k))
        with context.within(k):
            context.run(node.body)

    context.unrolled *= count
    for k in range(count):
        going = numbers.truth(context.b, loop.going.value)
        branch(context, going, partial(iteration, k), lambda: None)
    context.unrolled, frame.loop = copies, outer
    _leave(context)


def _leave(context: Context) -> None:
    """After a loop, only a `return` in it still has an effect."""
    frame, b = context.frame, context.b
    running = number(b("not", numbers.truth(b, frame.returned.value)), weak=True)
    context.write(frame.running, running)
    if frame.loop:
        context.write(frame.loop.going, running)


def changed_cells(frame: Frame, node: ast.For | ast.While) -> Iterator[Cell]:
    """The cells that, going by syntax, the loop writes."""
    inside = facts(node)
    for name in inside.bound | inside.updated | inside.changed:
        cell = frame.variables.get(name)
        if cell is None:
            continue
        if name in inside.bound:
            yield cell
        elif isinstance(cell.value, Tensor):
            yield cell.value.cells[0]
        elif name in inside.updated and not isinstance(cell.value, View):
            yield cell


def labels(frame: Frame) -> dict[Hashable, Cell]:
    """Names, which hold from one trace of a func to the next, for the cells that it can reach."""
    found: dict[Hashable, Cell] = {}
    for name, variable in frame.variables.items():
        inner = (cell for part in mutables(variable.value) for cell in part.cells)
        found.update(((name, k), cell) for k, cell in enumerate((variable, *inner)))
    return found


def lasting(region: Region, start: int, frame: Frame) -> Changes:
    """What a loop's body changed, but for its own flags and what a discarded trace of it made."""
    return {
        cell: value
        for cell, value in region.changes.items()
        if cell.born < start and cell is not frame.running
    }


def attempts(at: Location | None) -> Iterator[None]:
    """Bounds the traces of a body. Each widens a type or finds a variable, so few are needed."""
    yield from itertools.repeat(None, _MOST_TRACES)
    raise InternalError("the types of this loop's variables did not settle", at)


def _params(forms: Iterable[Any]) -> tuple[Value, ...]:
    return tuple(Value(dtype) for form in forms for hole in holes(form) for dtype in hole.dtypes)


class _SerialLoop:
    """A `for` if it has a `count`; else a `while` that goes on as long as `test(k)` says."""

    def __init__(
        self,
        context: Context,
        node: ast.For | ast.While,
        go: Value,
        enter: Callable[[Value], None],
        test: Callable[[Value], Value],
        count: Value | None = None,
    ) -> None:
        self.context, self.node, self.frame = context, node, context.frame
        self.go, self.enter, self.test, self.count = go, enter, test, count
        self.start = tick()
        self.fresh = Unassigned("may be read before this iteration has assigned it", _CARRIED)
        self.carried: Forms = {}
        self.params: dict[Cell, tuple[Value, ...]] = {}  # of the body, for each carried cell
        self.outputs: list[Cell] = []  # variables that only flow out of the loop
        self.labels = labels(self.frame)
        self.key = (context.path, node)

    def trace(self) -> None:
        context, b, loc = self.context, self.context.b, self.context.b.loc
        self._predict()
        for _ in attempts(loc):
            self.params = {cell: _params([form]) for cell, form in self.carried.items()}
            params = [Value(I64), *itertools.chain(*self.params.values())]
            with b.block(params, is_loop=True) as block:
                loop, mutations = OpenLoop(fresh=self.fresh), context.mutations
                changes, go = self._trace_body(block, loop)
                b.loc = loc
                if self._settle(loop, changes, context.mutations > mutations):
                    entries, forms = self._close(block, loop, changes, go)
                    break
        context.loop_types[self.key] = {
            label: list(holes(self.carried[cell]))
            for label, cell in self.labels.items()
            if cell in self.carried
        }
        inits = [v for cell, form in forms.items() for v in supply(b, form, entries[cell])]
        types = [v.type for v in inits]
        if self.count is None:
            results = b.emit("while", (self.go, *inits), (I64, *types), (block,)).results[1:]
        else:
            results = b.emit("for", (self.count, *inits), types, (block,), Loop()).results
        finals = iter(results)
        for cell, form in forms.items():
            context.write(cell, fill(form, finals, cell.name))
        _leave(context)

    def _predict(self) -> None:
        first = {self.frame.variables[name] for name in assigned_first(self.node)}
        for cell in changed_cells(self.frame, self.node):
            if cell in first:
                self.outputs.append(cell)
            elif not getattr(cell.value, "is_shared", False):
                self._add(cell)
        for label, wider in self.context.loop_types.get(self.key, {}).items():
            if found := self.labels.get(label):
                self._add(found)
                if len(list(holes(self.carried.get(found)))) == len(wider) > 0:
                    self.carried[found] = merging.widen(self.carried[found], iter(wider))

    def _add(self, cell: Cell) -> None:
        if cell in self.carried or cell in self.outputs:
            return
        if isinstance(cell.value, Unusable) and cell in self.frame.variables.values():
            self.outputs.append(cell)
        else:
            entry = snapshot(cell.value, {})
            self.carried[cell] = merging.loosen(entry, self.start, constants=True)

    def _trace_body(self, block: Block, loop: OpenLoop) -> tuple[Changes, Value]:
        """Returns what the body changed, and whether to go round again."""
        context, frame, b = self.context, self.frame, self.context.b
        k, *params = block.params
        outer, frame.loop = frame.loop, loop
        with context.region() as region:
            values = iter(params)
            for cell, form in self.carried.items():
                context.write(cell, fill(form, values, cell.name))
            for cell in self.outputs:
                context.write(cell, self.fresh)
            self.enter(k)
            context.run(self.node.body)
            going = numbers.truth(b, loop.going.value)
            context.write(frame.running, True)
            if isinstance(self.node, ast.For):
                go = b("and", going, self.test(k)) if self.count is None else TRUE
            else:  # the condition must not be evaluated after a `break`
                again = branch(context, going, lambda: Number(self.test(k)), lambda: False)
                go = numbers.truth(b, again)
        frame.loop = outer
        return lasting(region, self.start, frame), go

    def _settle(self, loop: OpenLoop, changes: Changes, mutated: bool) -> bool:
        """Widens what is carried to cover `changes`. True if the trace of the body stands."""
        before = self._summary(mutated)
        for cell in changes:
            if cell not in (self.frame.returned, self.frame.result):
                self._add(cell)
        for cell in [cell for cell in self.outputs if self._outlives(cell, loop, changes)]:
            self.outputs.remove(cell)
            self.carried[cell] = merging.loosen(
                join(UNASSIGNED, snapshot(changes[cell], changes), self.start), self.start, True
            )
        for cell, form in self.carried.items():
            if not isinstance(form, Unusable):
                last = snapshot(changes.get(cell, cell.value), changes)
                own = frozenset(self.params.get(cell, ()))
                self.carried[cell] = join_in(cell, form, last, self.start, own)
        return bool(before == self._summary(mutated))

    def _outlives(self, cell: Cell, loop: OpenLoop, changes: Changes) -> bool:
        """Whether a variable with no value before the loop may be read after a later iteration."""
        last = changes.get(cell, cell.value)
        if isinstance(last, Unusable) or not isinstance(cell.value, Unusable):
            return False
        skipped = cell in loop.lost or isinstance(last, Maybe)
        return cell in self.context.doubtful or (skipped and self._is_read_outside(cell))

    def _is_read_outside(self, cell: Cell) -> bool:
        return facts(self.frame.node).reads[cell.name] > repeated_reads(self.node)[cell.name]

    def _summary(self, mutated: bool) -> Any:
        """All that the trace of the body depends on. Sharing matters only if it changes things."""
        forms = self.carried.values()
        nodes = [node for form in forms for node in merging.nodes(form)] if mutated else []
        roots = [{root for source in node.sources for root in source.roots} for node in nodes]
        return (
            [merging.outline(form) for form in forms],
            len(self.outputs),
            [{root for root in own if root.born < self.start} for own in roots],
            [bool(p & q) for p, q in itertools.combinations(roots, 2)],
        )

    def _close(
        self, block: Block, loop: OpenLoop, changes: Changes, go: Value
    ) -> tuple[Forms, Forms]:
        """Finishes the block. Returns each cell's snapshot before the loop, and its form after."""
        b, frame, forms = self.context.b, self.frame, dict(self.carried)
        cells = [*forms, *self.outputs, frame.returned, frame.result]
        entries = {cell: snapshot(cell.value, {}) for cell in cells}
        lasts = {cell: snapshot(changes.get(cell, cell.value), changes) for cell in cells}
        entries |= {cell: UNASSIGNED for cell in forms if isinstance(cell.value, Unusable)}
        for cell in cells[len(forms) :]:
            if cell in loop.lost or (cell.name and not self._is_read_outside(cell)):
                forms[cell] = Unusable("may not have been assigned by the loop", _CARRIED)
                continue
            if cell.name and self.go is TRUE:
                entries[cell] = DEAD
            elif cell.name and isinstance(cell.value, Unusable):
                entries[cell] = UNASSIGNED
            forms[cell] = join(entries[cell], lasts[cell], self.start)
            block.params += _params([forms[cell]])
        nexts = [v for cell, form in forms.items() for v in supply(b, form, lasts[cell])]
        block.yields = (go, *nexts) if self.count is None else tuple(nexts)
        return entries, forms
