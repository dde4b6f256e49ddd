"""Brings values of the forward sweep to the backward sweep, whose blocks mirror its own.

A value at the top level is simply still in scope. One inside a region is recomputed in the
matching backward block if that is possible and cheap, and otherwise goes on a tape:

    for k in range(n):                  reserve(tape, n)
        s = sin(s)              ->      for k in range(n):
                                            tape[k] = s
                                            s = sin(s)
                                        for k in reversed(range(n)):
                                            s = tape[k]

A tape has a row for each run of the innermost loop body around its value. Rows are addressed by
counters, not pushed and popped, so a tape is ordinary memory: it differentiates like any array,
and SIMD lanes whose loops differ in length still use the same row together. In a nest of known
shape it is simply an array with an axis for each loop.

A parallel loop keeps no tapes across its iterations. Its adjoint replays each iteration, from a
snapshot of those arrays that have changed since.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import TypeVar

from undertow.analysis.dependence import Dependence
from undertow.analysis.liveness import liveness
from undertow.analysis.nest import Path, is_from_memory
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import TRUE, ZERO, Block, Op, Value, const
from undertow.ir.operations import ACCESSES, LOOPS
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR
from undertow.ir.types import BOOL, ArrayType, DType

T = TypeVar("T")
Fixed = tuple[Value | None, ...]  # A slice has an index for some axes, and None for the others.

_WORTH_TAPING = 8  # This is the cost of a store and a load, in additions.
_MOST_RECOMPUTED_IN_BRANCH = 8  # This counts operations.


def _is_costly(op: Op) -> bool:
    return op.code in SCALAR and SCALAR[op.code].cost >= _WORTH_TAPING


class Residuals:
    """Gives the backward sweep, which `backward` is building, the values of the forward sweep.

    `finish` then adds the stores to tapes to the forward sweep.
    """

    def __init__(self, dependence: Dependence, backward: Builder, wanted: Iterable[Value]) -> None:
        self.dependence, self.nest, self.b = dependence, dependence.nest, backward
        self.depths: dict[Block, int] = {}  # This is the depth of each open backward block.
        self.found: dict[Value, Value] = {}
        # This code joins the forward sweep, ahead of an operation or at the end of a block.
        self.added: dict[Op | Block, Builder] = defaultdict(Builder)
        self.declarations = Builder()
        # This is where the added code defines each of its values.
        self.homes: dict[Value, Path] = {}
        self.rows: dict[Op, tuple[Value, Callable[[Value], object]]] = {}
        self.computed = liveness(dependence, self._sources(wanted))

    def _home(self, value: Value) -> Path:
        return self.homes[value] if value in self.homes else self.nest.home(value)

    def _can_recompute(self, value: Value) -> bool:
        op = value.op
        if op is None:
            return False
        if op.code == "load" and op in self.nest.order:
            return self.is_intact(op.args[0], [op])
        if op.code == "if":
            inner = self._parts(value)[0] - {value}
            return len(inner) <= _MOST_RECOMPUTED_IN_BRANCH and all(
                v.op and not _is_costly(v.op) and (v.op.code == "if" or self._can_recompute(v))
                for v in inner
            )
        return op.code in SCALAR or op.code in ("dim", "index")

    def _parts(self, value: Value) -> tuple[set[Value], list[Value]]:
        """Returns the values from which `value` is computed inside its operation, and outside.

        Of a branch, that leaves out the other results, which may be tangents.
        """
        region = value.op
        assert region
        inner, outer, pending = set[Value](), dict[Value, None](), [value]
        while pending:
            each = pending.pop()
            if each is not value and not (region.blocks and self.nest.is_defined_in(each, region)):
                outer[each] = None
            elif each not in inner and (op := each.op):
                inner.add(each)
                arms = op.blocks if op.code == "if" else ()
                pending += [*op.args, *(arm.yields[op.results.index(each)] for arm in arms)]
        return inner, list(outer)

    def _sources(self, wanted: Iterable[Value]) -> list[Value]:
        """Returns the values that the forward sweep must compute, if all others are recomputed."""
        seen, work, sources = set(), list(wanted), []
        while work:
            value = work.pop()
            if value in seen or value.is_array:
                continue
            seen.add(value)
            if value.op and self._home(value) and self._can_recompute(value):
                work += self._parts(value)[1]
            else:
                sources.append(value)
        return sources

    def is_intact(self, array: Value, reads: Iterable[Op]) -> bool:
        """Whether the backward sweep can still see in `array` what `reads` saw."""
        overwritten = any(self.dependence.is_overwritten(op, array) for op in reads)
        return not overwritten and not self._home(array)

    def enter(self, block: Block, counter: Value | None = None) -> None:
        """Records that the open block of the backward sweep corresponds to `block`."""
        self.depths[block] = self.b.depth
        if counter:
            self.found[block.params[0]] = counter

    def __getitem__(self, value: Value) -> Value:
        home = self._home(value)
        if not home:
            return value
        if value not in self.found:
            with self.b.at(self.depths[home[-1][1]]):
                self.found[value] = self._recover(value, home)
        return self.found[value]

    def all(self, values: Values) -> list[Value]:
        return [self[v] for v in values]

    def _recover(self, value: Value, home: Path) -> Value:
        op = value.op
        if op and self._can_recompute(value):
            if not _is_costly(op) or op not in self.computed:
                inner, outer = self._parts(value)
                again = _Recomputer(self.b, inner)
                again.env = {v: self[v] for v in reversed(outer)}
                loc, self.b.loc = self.b.loc, op.loc
                results = again.visit(op)
                self.b.loc = loc
                return results[op.results.index(value)]
        loops = [region for region, _ in home if region.code in LOOPS]
        if not loops:
            cell = self.declarations.alloc(value.dtype, zeroed=False)
            self.added[home[-1][1]].store(cell, value)
            return self.b.load(cell)
        if value.dtype.is_float and self._is_box(home, loops):
            ahead, counters = self.added[loops[0]], [loop.body.params[0] for loop in loops]
            shape = [ahead("max", loop.args[0], 0) for loop in loops]
            array = ahead.alloc(value.dtype, shape, zeroed=False)
            array.name = f"{value.name or 'saved'}_tape"
            self.added[home[-1][1]].store(array, value, counters)
            return self.b.load(array, self.all(counters))
        row, reserve = self._row(loops[-1])
        tape = self._tape(value.dtype, value.name)
        reserve(tape)
        self.added[home[-1][1]].store(tape, value, [row])
        return self.b.load(tape, [self[row]])

    def _is_box(self, home: Path, loops: list[Op]) -> bool:
        """Whether the loops always run, with counts that are known before they start."""
        return [region for region, _ in home[: len(loops)]] == loops and all(
            loop.code == "for"
            and not (self.nest.home(count := loop.args[0]) or is_from_memory(count))
            for loop in loops
        )

    def _tape(self, dtype: DType, name: str) -> Value:
        tape = self.declarations.emit("tape", (), [ArrayType(dtype, (None,))]).result
        tape.name = f"{name or 'saved'}_tape"
        return tape

    def _build(self, anchor: Op | Block, home: Path, build: Callable[[Builder], T]) -> T:
        """Adds forward code, whose values the backward sweep can then ask for."""
        builder = self.added[anchor]
        value = build(builder)
        self.homes.update((r, home) for op in builder.root.ops for r in op.results)
        return value

    def _row(self, loop: Op) -> tuple[Value, Callable[[Value], object]]:
        """Returns the row for the present iteration of `loop`, and a function that grows a tape."""
        if loop in self.rows:
            return self.rows[loop]
        outer, body, path = self.nest.loops(loop), loop.body, self.nest.path[loop]
        counted = loop.code == "for"
        numbering = None
        if not outer:
            first: Value = ZERO
        elif counted and not self.nest.is_defined_in(loop.args[0], outer[0]):
            above, _ = self._row(outer[-1])
            first = self._build(loop, path, lambda b: b("mul", above, loop.args[0]))
        else:
            # It holds nothing, and its length counts the rows in use.
            numbering = self._tape(BOOL, "rows")
            first = self._build(loop, path, lambda b: b.length(numbering))
        inside = (*path, (loop, body))
        start = body.ops[0]
        row = self._build(start, inside, lambda b: b("add", first, body.params[0]))

        def reserve(tape: Value) -> None:
            b = self.added[loop if counted else start]
            b.emit(
                "reserve", (tape, b("add", first, loop.args[0]) if counted else b("add", row, 1))
            )

        if numbering:
            reserve(numbering)
        self.rows[loop] = row, reserve
        return row, reserve

    def final_length(self, tape: Value) -> Value:
        home = self._home(tape)
        block = home[-1][1] if home else self.nest.root
        return self[self._build(block, home, lambda b: b.length(tape))]

    def snapshot(self, array: Value, before: Op) -> Value:
        """Returns an array for the backward sweep, with what `array` held ahead of `before`.

        Only the rows or columns that `before` reads are saved, and the rest is undefined.
        """
        path = self.nest.path[before]
        if not path:
            return self.added[before].clone(array)
        shape = self._build(before, path, lambda b: b.dims(array))
        copy = self.b.alloc(array.dtype, self.all(shape), zeroed=False)
        for fixed in self._slices_read(array, before):
            self._restore_slice(copy, array, before, shape, fixed)
        return copy

    def _slices_read(self, array: Value, region: Op) -> list[Fixed]:
        whole: Fixed = (None,) * len(array.shape)
        if region.code != "parallel":
            return [whole]

        def fixed_indices(op: Op) -> Fixed:
            if op.code not in ACCESSES:
                return whole
            # An axis of constant extent is taken whole, since the loop is likely to use all of it.
            pairs = zip(op.indices, array.shape, strict=True)
            return tuple(None if n or self.nest.is_defined_in(i, region) else i for i, n in pairs)

        reads = [op for op in self.nest.uses_in(array, region) if array in op.reads]
        slices = list(dict.fromkeys(map(fixed_indices, reads)))
        return [whole] if whole in slices else slices

    def _restore_slice(
        self, copy: Value, array: Value, before: Op, shape: Values, fixed: Fixed
    ) -> None:
        """Puts a slice of `array` on a tape, and in the backward sweep from there into `copy`."""
        ahead, tape = self.added[before], self._tape(array.dtype, array.name)
        first = self._build(before, self.nest.path[before], lambda b: b.length(tape))
        extents = [n for n, i in zip(shape, fixed, strict=True) if not i]
        size = reduce(partial(ahead, "mul"), extents, const(1))
        ahead.emit("reserve", (tape, ahead("add", first, size)))

        def save(index: Values, position: Value) -> None:
            ahead.store(tape, ahead.load(array, index), [position])

        def restore(index: Values, position: Value) -> None:
            self.b.store(copy, self.b.load(tape, [position]), index)

        _each_in_slice(ahead, shape, fixed, first, save)
        again = tuple(i and self[i] for i in fixed)
        _each_in_slice(self.b, self.all(shape), again, self[first], restore)

    def finish(self) -> None:
        """Splices the added code into the forward sweep, in place."""
        blocks = [self.nest.root, *(block for op in self.nest.order for block in op.blocks)]
        for block in blocks:
            spliced: list[Op] = []
            for anchor in (*block.ops, block):
                if anchor in self.added:
                    spliced += self.added[anchor].root.ops
                if isinstance(anchor, Op):
                    spliced.append(anchor)
            block.ops = spliced
        self.nest.root.ops[:0] = self.declarations.root.ops


class _Recomputer(Rewriter):
    """Copies only the operations, and the results of branches, that give `values`."""

    def __init__(self, b: Builder, values: set[Value]) -> None:
        super().__init__(b)
        self.values = values

    def visit(self, op: Op) -> Values:
        kept = [k for k, result in enumerate(op.results) if result in self.values]
        if not kept or op.code != "if":
            return self.copy(op) if kept else op.results

        def arm(block: Block) -> Values:
            yields = self.inline(block)
            return [yields[k] for k in kept]

        results = iter(self.b.branch(self[op.args[0]], *(partial(arm, x) for x in op.blocks)))
        return [next(results) if old in self.values else old for old in op.results]


def _each_in_slice(
    b: Builder, shape: Values, fixed: Fixed, first: Value, visit: Callable[[Values, Value], None]
) -> None:
    """Calls `visit` with the index of each element, and its position in a run from `first`."""
    pairs = list(zip(fixed, shape, strict=True))
    extents = [n for i, n in pairs if not i]

    def body(free: Values) -> None:
        rest = iter(free)
        visit([i or next(rest) for i in fixed], _flatten(b, first, free, extents))

    # A fixed index may be out of bounds if the loop never uses it.
    tests = [test for i, n in pairs if i for test in (b("le", 0, i), b("lt", i, n))]
    b.branch(reduce(partial(b, "and"), tests, TRUE), lambda: b.parallel(extents, body))


def _flatten(b: Builder, start: Value, index: Values, shape: Values) -> Value:
    flat: Value = ZERO
    for i, n in zip(index, shape, strict=True):
        flat = b("add", b("mul", flat, n), i)
    return b("add", start, flat)
