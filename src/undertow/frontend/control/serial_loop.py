"""One serial loop of the IR.

The body is traced with a parameter for each number that the loop carries. If the body widens one,
or changes something that its syntax did not show (through an inout parameter, say), it is traced
again. The final types are remembered, in case an enclosing loop is traced again.
"""

import ast
import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from undertow.frontend.control import merging, rebinding
from undertow.frontend.control.branches import branch
from undertow.frontend.control.merging import fill, holes, join, join_in, snapshot, supply
from undertow.frontend.control.retracing import (
    changed_cells,
    is_read_outside,
    outer_changes,
    reachable_cells,
    scopes,
    traces,
)
from undertow.frontend.definitions.source import assigned_first
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Changes, Context, OpenLoop, Request
from undertow.frontend.values.traced import (
    DEAD,
    UNASSIGNED,
    Cell,
    MaybeAssigned,
    Number,
    Unassigned,
    Unusable,
    View,
    number,
    timestamp,
)
from undertow.ir.attributes import Loop
from undertow.ir.nodes import ONE, TRUE, Block, Value
from undertow.ir.types import I64

Forms = dict[Cell, Any]
_INITIALISE_HINT = "give it a value before the loop"
_LONGEST_PERIOD = 4  # A loop is unrolled at most this often to undo its swaps.


def resume(context: Context) -> None:
    """Sets the flags of the current func to what they are on a path that has not jumped."""
    frame = context.frame
    context.write(frame.running, True)
    context.write(frame.returned, False)
    context.write(frame.result, DEAD)
    if frame.loop:
        context.write(frame.loop.continues, True)


def after_loop(context: Context) -> None:
    """Clears the flags of `break` and `continue`, so that only a `return` still has an effect."""
    frame, b = context.frame, context.b
    running = number(b("not", numbers.truth(b, frame.returned.value)), weak=True)
    context.write(frame.running, running)
    if frame.loop:
        context.write(frame.loop.continues, running)


def _swap_period(before: Changes, after: Changes) -> int:
    """Returns after how many iterations variables that swap arrays have their own again, or 0."""

    def key(view: View) -> Any:
        return view.memory, view.prefix, view.window

    moves = {
        key(old): key(new)
        for cell, new in after.items()
        if isinstance(old := before.get(cell, cell.value), View) and isinstance(new, View)
        if old.memory is not new.memory
    }
    periods = []
    for start in moves:
        chain = list(
            itertools.accumulate(range(_LONGEST_PERIOD), lambda x, _: moves.get(x), initial=start)
        )
        periods += [chain.index(start, 1)] if start in chain[1:] else []
    return period if periods and (period := math.lcm(*periods)) <= _LONGEST_PERIOD else 0


def _params(forms: Iterable[Any]) -> tuple[Value, ...]:
    return tuple(Value(dtype) for form in forms for hole in holes(form) for dtype in hole.dtypes)


class SerialLoop:
    """The trace of one loop: an IR `for` if it has a `count`, and otherwise an IR `while`.

    `starts` says whether the first iteration runs. `enter(k)` assigns the loop variable, and
    `test(k)` says whether another iteration follows the kth. Arrays get room to grow `most` times.
    """

    def __init__(
        self,
        context: Context,
        node: ast.For | ast.While,
        starts: Value,
        enter: Callable[[Value], None],
        test: Callable[[Value], Value],
        count: Value | None = None,
        most: Value = ONE,
    ) -> None:
        self.most = most
        self.context, self.node, self.frame = context, node, context.frame
        self.starts, self.enter, self.test, self.count = starts, enter, test, count
        self.start = timestamp()
        self.unset = Unassigned(
            "may be read before this iteration has assigned it", _INITIALISE_HINT
        )
        self.carried: Forms = {}
        self.params: dict[Cell, tuple[Value, ...]] = {}  # of the body, for each carried cell
        self.outputs: list[Cell] = []  # variables that only flow out of the loop
        self.cells = reachable_cells(self.frame, node)
        # Each variable that the body can assign has its frame, and the loop as that frame sees it.
        self.variables = {
            cell: scope
            for scope in scopes(self.frame, node)
            for cell in scope[0].variables.values()
        }
        self.key = (context.path, node)
        self.depth = context.b.depth
        self.tops: Changes = {}  # what each carried cell holds at the top of the body

    def trace(self, finds_swaps: bool = False) -> int:
        """Emits the loop and returns 0, unless it `finds_swaps`. It then returns their period."""
        context, b, loc = self.context, self.context.b, self.context.b.loc
        self._guess_carried()
        for _ in traces(loc):
            self.params = {cell: _params([form]) for cell, form in self.carried.items()}
            params = [Value(I64), *itertools.chain(*self.params.values())]
            with b.block(params, is_loop=True) as block:
                loop, mutations = OpenLoop(unset=self.unset), context.mutations
                changes, repeats = self._trace_body(block, loop)
                b.loc = loc
                if finds_swaps and (period := _swap_period(self.tops, changes)):
                    return period
                finds_swaps = False
                is_settled = self._widen_carried(loop, changes, context.mutations > mutations)
                if not self._prepare_buffers(block, changes) and is_settled:
                    entries, forms = self._finish_body(block, loop, changes, repeats)
                    break
        context.loop_types[self.key] = {
            label: list(holes(self.carried[cell]))
            for label, cell in self.cells.items()
            if cell in self.carried
        }
        self._fill_buffers_on_entry(forms, entries)
        inits = [v for cell, form in forms.items() for v in supply(b, form, entries[cell])]
        types = [v.type for v in inits]
        if self.count is None:
            results = b.emit("while", (self.starts, *inits), (I64, *types), (block,)).results[1:]
        else:
            results = b.emit("for", (self.count, *inits), types, (block,), Loop()).results
        finals = iter(results)
        for cell, form in forms.items():
            context.write(cell, fill(b, form, finals, cell.name))
        after_loop(context)
        return 0

    def _prepare_buffers(self, block: Block, changes: Changes) -> bool:
        """Allocates and links the buffers of rebound arrays. Returns whether anything is new."""
        entry, last = (
            rebinding.sources_of(
                self.carried.values(), (snapshot(c.get(x, x.value), c) for x in self.carried)
            )
            for c in (Changes(), changes)
        )
        is_new = any(buffer.view is None for buffer in entry | last)
        with self.context.b.at(self.depth):
            is_new |= rebinding.make_room(self.context, last, block, self.node, self.most)
            rebinding.allocate(self.context, TRUE, entry, last, [block])
        is_new |= rebinding.allow_resizing(self.context.b, last, block)
        self._mark_buffers(entry, self.node)
        return rebinding.link(entry, self.start) | rebinding.link(last, self.start) | is_new

    def _mark_buffers(self, buffers: rebinding.Sources, loop: ast.AST | None) -> None:
        for buffer in buffers:
            if isinstance(buffer.view, View):
                buffer.view.memory.loop = loop

    def _fill_buffers_on_entry(self, forms: Forms, entries: Forms) -> None:
        context, b = self.context, self.context.b
        carried, outputs = self._sources(forms, entries)
        rebinding.fill_buffers(context, carried)
        if outputs:
            b.branch(b("not", self.starts), partial(rebinding.fill_buffers, context, outputs))

    def _sources(self, forms: Forms, path: Forms) -> list[rebinding.Sources]:
        """Returns what `path` has for the buffers that are carried, and for the others."""
        groups = self.carried, [cell for cell in forms if cell not in self.carried]
        return [
            rebinding.sources_of(map(forms.get, cells), map(path.get, cells)) for cells in groups
        ]

    def _guess_carried(self) -> None:
        """Finds the variables that the syntax, or an earlier trace, shows the loop to change."""
        first = {self.frame.variables[name] for name in assigned_first(self.node)}
        for cell in changed_cells(self.frame, self.node):
            if cell in first:
                self.outputs.append(cell)
            elif not getattr(cell.value, "is_shared", False):
                self._add(cell)
        for label, wider in self.context.loop_types.get(self.key, {}).items():
            if found := self.cells.get(label):
                self._add(found)
                if len(list(holes(self.carried.get(found)))) == len(wider) > 0:
                    self.carried[found] = merging.widen(self.carried[found], iter(wider))

    def _add(self, cell: Cell) -> None:
        if cell in self.carried or cell in self.outputs:
            return
        if isinstance(cell.value, Unusable) and cell in self.variables:
            self.outputs.append(cell)
        else:
            entry = snapshot(cell.value, {})
            self.carried[cell] = merging.with_holes(entry, self.start, constants=True)

    def _trace_body(self, block: Block, loop: OpenLoop) -> tuple[Changes, Value]:
        """Returns what the body changed, and whether another iteration follows."""
        context, frame, b = self.context, self.frame, self.context.b
        k, *params = block.params
        outer, frame.loop = frame.loop, loop
        with context.region() as region:
            values = iter(params)
            for cell, form in self.carried.items():
                context.write(cell, fill(b, form, values, cell.name))
                self.tops[cell] = cell.value
            for cell in self.outputs:
                context.write(cell, self.unset)
            self.enter(k)
            context.run(self.node.body)
            continues = numbers.truth(b, loop.continues.value)
            context.write(frame.running, True)
            if isinstance(self.node, ast.For):
                repeats = b("and", continues, self.test(k)) if self.count is None else TRUE
            else:  # The condition must not be evaluated after a `break`.
                again = branch(context, continues, lambda: Number(self.test(k)), lambda: False)
                repeats = numbers.truth(b, again)
        frame.loop = outer
        # A buffer is newer than the loop, and `snapshot` must see whether it has become stale.
        newer = {cell: x for cell, x in region.changes.items() if cell.created > self.start}
        return outer_changes(region, self.start, frame) | newer, repeats

    def _widen_carried(self, loop: OpenLoop, changes: Changes, mutated: bool) -> bool:
        """Widens what is carried to cover `changes`. Returns True if the trace is still valid."""
        before = self._summary(mutated)
        for cell in changes:
            if cell.created < self.start and cell not in (self.frame.returned, self.frame.result):
                self._add(cell)
        for cell in [cell for cell in self.outputs if self._must_be_carried(cell, loop, changes)]:
            self.outputs.remove(cell)
            self.carried[cell] = merging.with_holes(
                join(UNASSIGNED, snapshot(changes[cell], changes), self.start), self.start, True
            )
        for cell, form in self.carried.items():
            if not isinstance(form, Unusable):
                last = snapshot(changes.get(cell, cell.value), changes)
                own = frozenset(self.params.get(cell, ()))
                self.carried[cell] = self._join(cell, form, last, own)
        return bool(before == self._summary(mutated))

    def _join(self, cell: Cell, first: Any, last: Any, own: frozenset[Value] = frozenset()) -> Any:
        """If an iteration changes a variable's type, its refusal asks for peeling.

        If that does not help a vector or a matrix, it asks that it be carried as an array.
        """
        form, lessons = join_in(cell, first, last, self.start, own), self.context.lessons
        if not merging.is_conflict(form, first, last):
            return form
        requests = [Request(self.node, lessons.peeled)]
        if buffer := merging.as_buffer(first, cell.name):
            if self.node in lessons.resized:
                if isinstance(joined := join(buffer, last, self.start), merging.Buffer):
                    return joined
            requests.append(Request(self.node, lessons.resized))
        return Unusable(form.reason, form.hint, tuple(requests))

    def _must_be_carried(self, cell: Cell, loop: OpenLoop, changes: Changes) -> bool:
        """Returns whether a variable that is new in the loop may be read after later iterations."""
        last = changes.get(cell, cell.value)
        if isinstance(last, Unusable) or not isinstance(cell.value, Unusable):
            return False
        skipped = cell in loop.not_always_assigned or isinstance(last, MaybeAssigned)
        return cell in self.context.maybe_unassigned or (skipped and self._is_read_outside(cell))

    def _is_read_outside(self, cell: Cell) -> bool:
        return is_read_outside(*self.variables[cell], cell.name)

    def _summary(self, mutated: bool) -> Any:
        """Returns all that the trace depends on. Aliasing counts only if the body mutates."""
        forms = self.carried.values()
        nodes = [node for form in forms for node in merging.nodes(form)] if mutated else []
        roots = [{root for source in node.sources for root in source.roots} for node in nodes]
        return (
            [merging.fingerprint(form) for form in forms],
            len(self.outputs),
            [{root for root in own if root.created < self.start} for own in roots],
            [bool(p & q) for p, q in itertools.combinations(roots, 2)],
        )

    def _finish_body(
        self, block: Block, loop: OpenLoop, changes: Changes, repeats: Value
    ) -> tuple[Forms, Forms]:
        """Finishes the block. Returns each cell's snapshot before the loop, and its form after."""
        b, frame, forms = self.context.b, self.frame, dict(self.carried)
        cells = [*forms, *self.outputs, frame.returned, frame.result]
        entries = {cell: snapshot(cell.value, {}) for cell in cells}
        lasts = {cell: snapshot(changes.get(cell, cell.value), changes) for cell in cells}
        entries |= {cell: UNASSIGNED for cell in forms if isinstance(cell.value, Unusable)}
        for cell in cells[len(forms) :]:  # These only flow out. The last two have no name.
            if cell in loop.not_always_assigned or (cell.name and not self._is_read_outside(cell)):
                forms[cell] = Unusable("may not have been assigned by the loop", _INITIALISE_HINT)
                continue
            if cell.name and self.starts is TRUE:
                entries[cell] = DEAD
            elif cell.name and isinstance(cell.value, Unusable):
                entries[cell] = UNASSIGNED
            forms[cell] = self._join(cell, entries[cell], lasts[cell])
        self._fill_buffers_at_end(block, forms, entries, lasts)
        block.params += _params(form for cell, form in forms.items() if cell not in self.carried)
        nexts = [v for cell, form in forms.items() for v in supply(b, form, lasts[cell])]
        block.yields = (repeats, *nexts) if self.count is None else tuple(nexts)
        return entries, forms

    def _fill_buffers_at_end(
        self, block: Block, forms: Forms, entries: Forms, lasts: Forms
    ) -> None:
        context = self.context
        carried, outputs = self._sources(forms, lasts)
        carried_on_entry, outputs_on_entry = self._sources(forms, entries)
        with context.b.at(self.depth):
            rebinding.allocate(context, self.starts, outputs, outputs_on_entry, [block])
        rebinding.link(carried | outputs, self.start)
        rebinding.link(carried_on_entry | outputs_on_entry, self.start)
        rebinding.note_apart(self.starts, carried | outputs)
        self._mark_buffers(carried, None)
        rebinding.fill_buffers(context, outputs)
        rebinding.fill_buffers(context, carried, check_shapes=True)
