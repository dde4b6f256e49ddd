"""Makes a parallel loop raise where its indices show that iterations conflict on an element.

    for i in parallel(n):                   for i in parallel(n):
        y[0] = 2 * y[0] + x[i]      ->          check(n <= 1)
                                                y[0] = 2 * y[0] + x[i]

The checks fail only if the conflict really happens, so a loop of one iteration still runs. Where
a branch decides which iterations reach a fixed element, the loop records which did, and the check
follows it. Indices that depend on data are left to `debug=True`.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from undertow.errors import VisibleRaceError
from undertow.frontend.arrays.access import escape, linear_terms
from undertow.frontend.values.context import Context
from undertow.ir.attributes import Failure
from undertow.ir.nodes import FALSE, ONE, TRUE, Block, Op, Value, const
from undertow.ir.operations import ACCESSES, WRITES
from undertow.ir.scalar import SCALAR, identity
from undertow.ir.types import BOOL, DTYPES, I64, U8

_UNSIGNED = {dtype.size: dtype for dtype in DTYPES if dtype.kind == "u"}
_ADVICE = (
    "give each iteration its own elements, or update a shared one in only one way (`+=` and `-=`, "
    "`*=`, `ut.atomic_min` or `ut.atomic_max`), or loop over a `range`"
)


class _Access(NamedTuple):
    op: Op
    path: tuple[tuple[Op, Block], ...]  # the regions around it, from the parallel loop inwards
    axes: list[Counter[Value]]  # the `linear_terms` of each index

    @property
    def kind(self) -> str:
        """Either "load", "store" or the operator of an accumulate."""
        return str(self.op.attr or self.op.code)


def emit_checked(context: Context, extents: Sequence[Value], body: Block) -> None:
    """Emits the parallel loop with this body, and the checks of its visible races."""
    checker = _Checker(context, extents, body)
    for accesses in checker.accesses.values():
        checker.check_array(accesses)
    context.b.emit("parallel", extents, (), (body,))
    for check in checker.checks_after:
        check()


class _Checker:
    def __init__(self, context: Context, extents: Sequence[Value], body: Block) -> None:
        self.context, self.b = context, context.b
        self.extents = dict(zip(body.params, extents, strict=True))  # of each counter
        self.written = {op.args[0] for op in body.walk() if op.code in WRITES}
        self.inside = {*body.params, *(v for op in body.walk() for v in op.results)}
        self.inside.update(v for op in body.walk() for block in op.blocks for v in block.params)
        self.varying = set(body.params)  # the values that may differ between iterations
        self.inner_counters: set[Value] = set()  # and the values that are computed from them
        self.accesses: dict[Value, list[_Access]] = defaultdict(list)  # of each shared array
        self.checks_after: list[Callable[[], None]] = []
        self._visit(body, ((Op("parallel", extents), body),))

    def _visit(self, block: Block, path: tuple[tuple[Op, Block], ...]) -> None:
        for op in block.ops:
            if op.code in ACCESSES and self._is_shared(op.args[0]):
                raws = (i.op.args[0] if i.op and i.op.code == "index" else i for i in op.indices)
                self.accesses[op.args[0]].append(_Access(op, path, [*map(linear_terms, raws)]))
            is_pure = op.code in SCALAR or op.code in ("dim", "index", "complex", "parts")
            is_pure |= op.code == "load" and op.args[0] not in self.written
            if not is_pure or not self.varying.isdisjoint(op.args):
                self.varying.update(op.results)
            elif not self.inner_counters.isdisjoint(op.args):
                self.inner_counters.update(op.results)
            for inner in op.blocks:
                counters = inner.params[: None if op.code == "parallel" else 1]
                self.inner_counters.update(counters)
                self.varying.update(inner.params[len(counters) * self._is_uniform(op) :])
                self._visit(inner, (*path, (op, inner)))

    def _is_shared(self, array: Value) -> bool:
        """Returns whether the loop writes `array`, which is neither private nor a reduction."""
        is_outer = array in self.context.memories and array not in self.varying
        return is_outer and array in self.written

    def _is_uniform(self, region: Op) -> bool:
        """Returns whether all iterations take the same way through a branch or an inner loop."""
        controls = region.args[: None if region.code == "parallel" else 1]
        return region.code != "while" and self.varying.isdisjoint(controls)

    def _is_reached_by_all(self, access: _Access) -> bool:
        return all(self._is_uniform(region) for region, _ in access.path[1:])

    def _conflict(self, write: _Access, other: _Access) -> bool:
        """Returns whether two iterations may not use one element in these two ways.

        A program may poll a flag, a running extreme or a counter that other iterations update.
        """
        if write.kind in ("load", other.kind):
            return False
        if other.kind != "load":
            return True
        if write.kind == "store":
            return write.op.args[1] in self.varying
        return write.kind in ("add", "mul") and not write.op.results

    def check_array(self, accesses: list[_Access]) -> None:
        self._check_array_updates(accesses)
        self._check_repeated_indices(accesses)
        by_terms: dict[object, list[_Access]] = defaultdict(list)
        for access in accesses:
            if (key := self._fixed_terms(access)) is not None:
                by_terms[key].append(access)
        for group in by_terms.values():
            self._check_offsets(group)
            by_element: dict[object, list[_Access]] = defaultdict(list)
            for access in filter(self._has_fixed_elements, group):
                by_element[tuple(terms[ONE] for terms in access.axes)].append(access)
            for same in by_element.values():
                self._check_by_recording(same)

    def _check_array_updates(self, accesses: list[_Access]) -> None:
        """Checks for `y[:] = f(y)` in every iteration, whose load and store are in two loops."""
        swept = [
            access
            for access in accesses
            if len(access.path) > 1 and self._is_reached_by_all(access)
            if all(region.code == "for" for region, _ in access.path[1:])
        ]
        earlier: dict[object, _Access] = {}
        for access in swept:
            counters = {block.params[0] for _, block in access.path[1:]}
            first = [{v: n for v, n in terms.items() if v not in counters} for terms in access.axes]
            if any(not self.varying.isdisjoint(terms) for terms in first):
                continue
            counts = frozenset(region.args[0] for region, _ in access.path[1:])
            key = counts, tuple(frozenset(terms.items()) for terms in first)
            if access.kind == "load":
                earlier.setdefault(key, access)
            elif (load := earlier.get(key)) and self._conflict(access, load):
                several = self._any(self.b("lt", 1, n) for n in self.extents.values())
                check = Op("check", [self.b("not", several)], attr=self._failure(access, load))
                check.loc, ops = access.op.loc, access.path[-1][1].ops
                ops.insert(ops.index(access.op), check)

    def _check_repeated_indices(self, accesses: list[_Access]) -> None:
        """Checks for `y[e] = f(y[e])`, where an index such as `i // 2` or `i % m` repeats."""
        certain = list(filter(self._is_reached_by_all, accesses))
        loads = {access.op.indices: access for access in certain if access.kind == "load"}
        for store in (access for access in certain if access.kind == "store"):
            load = loads.get(store.op.indices)
            terms = {v for axis in store.axes for v, n in axis.items() if n and v in self.varying}
            derived = terms - self.extents.keys()
            if load and self._conflict(store, load) and len(derived) == 1:
                repeats = self._repeats(derived.pop(), terms)
                check = Op("check", [self.b("not", repeats)], attr=self._failure(store, load))
                check.loc, ops = store.op.loc, store.path[-1][1].ops
                ops.insert(ops.index(store.op), check)

    def _repeats(self, value: Value, others: set[Value]) -> Value:
        """Returns whether two iterations certainly agree in `value`, and in the `others`."""
        op, b = value.op, self.b
        if not op or op.code not in ("floordiv", "shr", "mod", "and") or op.args[1] in self.inside:
            return FALSE
        moving = [(v, n) for v, n in linear_terms(op.args[0]).items() if n and v in self.varying]
        if len(moving) != 1 or moving[0][0] not in self.extents or moving[0][0] in others:
            return FALSE
        (counter, step), by = moving[0], b.cast(op.args[1], I64)
        count = self.extents[counter]
        if op.code in ("mod", "and"):  # There are more iterations than results.
            return b("and", b("lt", 0, by), b("lt", by, b("sub", count, int(op.code == "and"))))
        # Of three neighbouring integers, two have the same quotient.
        is_coarse = b("lt", int(op.code == "floordiv"), by) if abs(step) == 1 else FALSE
        return b("and", is_coarse, b("lt", 2, count))

    def _fixed_terms(self, access: _Access) -> object:
        """Returns the index without its constants and counters, or None if the rest varies."""
        axes = [
            frozenset((v, n) for v, n in terms.items() if v is not ONE and v not in self.extents)
            for terms in access.axes
        ]
        return None if any(v in self.varying for axis in axes for v, _ in axis) else tuple(axes)

    def _check_offsets(self, group: list[_Access]) -> None:
        """Checks the accesses that all iterations make, whose conflicts the extents decide."""
        certain = list(filter(self._is_reached_by_all, group))
        checked = set()
        for write in (access for access in certain if access.kind != "load"):
            for other in (access for access in certain if self._conflict(write, access)):
                outer, inner = sorted((write, other), key=lambda access: len(access.path))
                if inner.path[: len(outer.path)] != outer.path:
                    continue
                meet, block = self._meet(write, other), inner.path[-1][1]
                if meet is not FALSE and (meet, block) not in checked:
                    checked.add((meet, block))
                    check = Op("check", [self.b("not", meet)], attr=self._failure(write, other))
                    check.loc = write.op.loc
                    block.ops.insert(block.ops.index(inner.op), check)

    def _meet(self, first: _Access, second: _Access) -> Value:
        """Returns whether two different iterations certainly give the accesses one index."""
        least: dict[Value, int] = {}  # the value that a counter must be able to reach
        tied: set[Value] = set()  # the counters whose two values are a fixed distance apart
        for p, q in zip(first.axes, second.axes, strict=True):
            gap, used = q[ONE] - p[ONE], [k for k in self.extents if p[k] or q[k]]
            if not used and not gap:
                continue
            if len(used) != 1 or used[0] in least:
                return FALSE
            k = used[0]
            steps, remainder = divmod(gap, p[k] or -q[k])
            if p[k] == q[k]:
                tied.add(k)
            elif (p[k] and q[k]) or steps < 0:
                return FALSE
            if remainder or abs(steps) >= 2**62:
                return FALSE
            least[k] = abs(steps)
        b = self.b
        reach = [b("lt", steps, self.extents[k]) for k, steps in least.items() if steps]
        if not any(least[k] for k in tied):
            free = (b("lt", 1, n) for k, n in self.extents.items() if k not in tied)
            reach.append(self._any(free))
        return functools.reduce(functools.partial(b, "and"), reach, TRUE)

    def _any(self, conditions: Iterable[Value]) -> Value:
        return functools.reduce(functools.partial(self.b, "or"), conditions, FALSE)

    def _has_fixed_elements(self, access: _Access) -> bool:
        """Returns whether all iterations that reach the access touch the same elements."""
        used = {v for terms in access.axes for v in terms}
        if not used.isdisjoint(self.extents):
            return False
        if used.isdisjoint(self.inner_counters):
            return True
        inside = itertools.dropwhile(lambda step: step[0].code == "if", access.path[1:])
        return all(region.code != "if" and self._is_uniform(region) for region, _ in inside)

    def _check_by_recording(self, accesses: list[_Access]) -> None:
        """Checks accesses of the same elements, by recording which iterations make them."""
        b = self.b
        pairs = [
            pair
            for pair in itertools.permutations(accesses, 2)
            if self._conflict(*pair) and not all(map(self._is_reached_by_all, pair))
        ]
        involved = {access.op: access for pair in pairs for access in pair}
        spans = {op: [self._record(a, k) for k in self.extents] for op, a in involved.items()}

        def differ(first: Op, second: Op) -> Value:
            return self._any(
                b("lt", b.load(own[0]), b.load(other[1]))
                for both in zip(spans[first], spans[second], strict=True)
                for own, other in (both, both[::-1])
            )

        for write, other in pairs:
            self._check_after(write, other, functools.partial(differ, write.op, other.op))
        for access in accesses:
            self._check_one_value(access)

    def _check_one_value(self, access: _Access) -> None:
        """Checks that a store which every iteration makes to one element stores one value."""
        b, op = self.b, access.op
        if op.code != "store" or len(access.path) > 1 or op.args[1] not in self.varying:
            return
        value = op.args[1]
        if value.dtype.is_complex:  # Its parts are not values yet, so `debug=True` must find this.
            return
        to = U8 if value.dtype is BOOL else _UNSIGNED[value.dtype.size]
        bits = Op("bitcast" if value.dtype.is_float else "cast", [value], [to], attr=to, loc=op.loc)
        ops = access.path[-1][1].ops
        ops.insert(ops.index(op), bits)
        least, greatest = self._record(access, bits.result)
        self._check_after(access, access, lambda: b("lt", b.load(least), b.load(greatest)))

    def _record(self, access: _Access, value: Value) -> list[Value]:
        """Returns scratch cells for the least and the greatest `value` at which the access runs."""
        ops, cells = access.path[-1][1].ops, []
        for kind in ("min", "max"):
            cells.append(cell := self.b.alloc(value.dtype, zeroed=False))
            self.b.store(cell, const(identity(kind, value.dtype), value.dtype))
            update = Op("accumulate", [cell, value], attr=kind, loc=access.op.loc)
            ops.insert(ops.index(access.op), update)
        return cells

    def _check_after(self, write: _Access, other: _Access, raced: Callable[[], Value]) -> None:
        def check() -> None:
            ok = self.b("not", raced())
            self.b.emit("check", [ok], attr=self._failure(write, other)).loc = write.op.loc

        self.checks_after.append(check)

    def _failure(self, write: _Access, other: _Access) -> Failure:
        memory = self.context.memories[write.op.args[0]]
        use = {"load": "reads", "store": "assigns"}.get(other.kind, "updates in another way")
        return Failure(
            VisibleRaceError,
            f"this is a race: one iteration of a parallel loop writes an element of "
            f"{escape(memory.label)} that another {use}; {_ADVICE}",
        )
