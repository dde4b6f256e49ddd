"""Makes one loop of several that have the same extents and work on the same data.

    for i, j in parallel(n, m):
        t[i, j] = 2 * x[i, j]                   for i, j in parallel(n, m):
    for i, j in parallel(n, m):         ->          t[i, j] = 2 * x[i, j]
        y[i, j] = t[i, j] + 1                       y[i, j] = t[i, j] + 1

Simplification then forwards the values, and the temporary disappears. A loop with more axes than
the other, such as one that feeds a sum along rows, keeps the rest in an inner loop. Serial loops
are fused if their iterations are independent, and nests are fused one level in each round.

Array expressions are full of such loops, so this runs before differentiation. Derivatives are too,
with tapes for temporaries, so each backend runs it again once it knows the sizes of a launch.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from undertow.analysis.dependence import Dependence
from undertow.analysis.effects import is_observable, may_stop_or_print
from undertow.analysis.independence import is_independent
from undertow.analysis.nest import counters, extents
from undertow.analysis.ranges import ShapeFacts
from undertow.caching import cached_property
from undertow.ir.attributes import Loop
from undertow.ir.nodes import Block, Const, Function, Op, Value
from undertow.ir.operations import ACCESSES, ALLOCATIONS, LOOPS
from undertow.ir.scalar import SCALAR
from undertow.ir.verify import compiler_pass

_MOST_OPS = 200  # in a fused loop that only shares loads
_MOST_OPS_WITH_TEMPORARY = 2000  # Most of these are loads and stores that will be forwarded.
_MOST_SERIAL_COST = 40  # A parallel loop this light is bound by memory, and may become serial.
_MOST_PASSED = 8  # This many loops may stand between two that are fused.


@compiler_pass
def fuse_loops(function: Function, shape_facts: ShapeFacts | None = None) -> bool:
    """Works in place, and returns whether it fused any loops."""
    rounds = 0
    while blocks := [b for b in _blocks(function.body) if sum(map(_is_counted, b.ops)) > 1]:
        dependence = Dependence(function.body, shape_facts)
        plans = [(block, _plan(dependence, block)) for block in blocks]
        plans = [(block, groups) for block, groups in plans if len(groups) < len(block.ops)]
        if not plans:
            break
        for block, groups in reversed(plans):  # Inner blocks change before they are moved.
            block.ops = [_fused(group.members) for group in groups]
        rounds += 1
    return rounds > 0


def has_temporary(function: Function) -> bool:
    """Whether two loops of one block use the same scratch array. It is a quick test."""
    for block in _blocks(function.body):
        seen: set[Value] = set()
        for loop in filter(_is_counted, block.ops):
            if any(array in seen for op in loop.walk() for array in op.reads):
                return True
            seen.update(a for op in loop.walk() for a in op.writes if _is_scratch(a))
    return False


def _blocks(root: Block) -> Iterator[Block]:
    yield root
    yield from (block for op in root.walk() for block in op.blocks)


def _is_counted(op: Op) -> bool:
    return op.code in ("for", "parallel")


def _is_scratch(array: Value) -> bool:
    return array.op is not None and array.op.code in ALLOCATIONS


def _raises_index_error(op: Op) -> bool:
    return op.code == "index" and op.attr.failure.error is IndexError


class _Group:
    """One operation of a block, or the loops that will become one, with all that they use."""

    def __init__(self, members: list[Op]) -> None:
        self.members, self.last = members, members[-1]
        self.ops = ops = [op for member in members for op in member.walk()]
        self.used = {v for op in ops if op.code != "dim" for v in op.args}
        self.used.update(v for op in ops for block in op.blocks for v in block.yields)
        self.needed = self.used | {op.args[0] for op in ops if op.code == "dim"}
        self.read = {array for op in ops for array in op.reads}
        self.written = {array for op in ops for array in op.writes}
        self.written.update(op.args[0] for op in ops if op.code == "reserve")
        self.defined = {result for member in members for result in member.results}
        self.may_stop = any(map(may_stop_or_print, ops))
        observable = [op for op in ops if is_observable(op)]
        self.is_observable = bool(observable)
        self.only_tests_indices = all(map(_raises_index_error, observable))

    @cached_property
    def depth(self) -> int:
        """The number of counters around its innermost operations."""
        return max(map(_depth, self.members))

    def must_follow(self, earlier: "_Group") -> bool:
        shares_writes = self.used & earlier.written or self.written & earlier.used
        return bool(shares_writes) or self.must_start_after(earlier)

    def must_start_after(self, earlier: "_Group") -> bool:
        """Nothing runs ahead of a check, and a check runs ahead only of what cannot be noticed.

        Gathers into temporaries are the exception, since in any order they raise an `IndexError`.
        """
        stops = earlier.may_stop or (self.may_stop and earlier.is_observable)
        if _is_counted(earlier.last) and earlier.only_tests_indices and self.only_tests_indices:
            stops = False
        return stops or not self.needed.isdisjoint(earlier.defined)


def _depth(op: Op) -> int:
    inner = max((_depth(each) for block in op.blocks for each in block.ops), default=0)
    return inner + (len(counters(op)) if op.code in LOOPS else 0)


def _plan(dependence: Dependence, block: Block) -> list[_Group]:
    """Returns the operations of the block in groups, in an order in which those can run."""
    groups: list[_Group] = []
    for op in block.ops:
        groups.append(_Group([op]))
        while _is_counted(op) and (joined := _join(dependence, groups, op)):
            groups = joined
    return groups


def _join(dependence: Dependence, groups: list[_Group], loop: Op) -> list[_Group] | None:
    """Joins the group that ends with `loop` to an earlier one, if there is one that suits."""
    stop = next(k for k in reversed(range(len(groups))) if groups[k].last is loop)
    second = groups[stop]
    starts = [k for k in range(stop) if _is_counted(groups[k].last)][-_MOST_PASSED:]
    for start in reversed(starts):
        first = groups[start]
        if not (_pays(dependence, first, second) and _is_legal(dependence, first, second)):
            continue
        before, after = _split(first, groups[start + 1 : stop])
        if not any(map(second.must_follow, after)):
            joined = _Group(first.members + second.members)
            return [*groups[:start], *before, joined, *after, *groups[stop + 1 :]]
    return None


def _split(first: _Group, between: list[_Group]) -> tuple[list[_Group], list[_Group]]:
    """Divides what follows `first` into what can run before it, and what cannot."""
    before, after, stops = list[_Group](), list[_Group](), [first]
    used, written, defined = set(first.used), set(first.written), set(first.defined)
    for group in between:
        depends = group.used & written or group.written & used or group.needed & defined
        if not (depends or any(map(group.must_start_after, stops))):
            before.append(group)
            continue
        after.append(group)
        used |= group.used
        written |= group.written
        defined |= group.defined
        if group.may_stop or group.is_observable:
            stops.append(group)
    return before, after


def _pays(dependence: Dependence, first: _Group, second: _Group) -> bool:
    if not any(v.is_array for v in first.used & second.used) or first.depth != second.depth:
        return False
    has_temporary = any(map(_is_scratch, first.written & second.read))
    size = len(first.ops) + len(second.ops)
    if size > (_MOST_OPS_WITH_TEMPORARY if has_temporary else _MOST_OPS):
        return False
    if first.last.code != second.last.code:
        return has_temporary and first.last.code == "parallel" and _is_light(first)
    loops = first.members + second.members
    is_nest = first.depth > _shared_axes(loops)
    if first.last.code == "for" and not is_nest:
        return True
    # A scatter decides how the whole of its loop is divided among threads and lanes.
    scatters = [any(_scatters(dependence, x) for x in each.members) for each in (first, second)]
    is_affordable = not scatters[0] and (not scatters[1] or (has_temporary and _is_light(first)))
    return (has_temporary or not is_nest) and is_affordable


def _shared_axes(loops: list[Op]) -> int:
    """The fused loop has this many axes. The others become inner loops."""
    return min(len(counters(loop)) for loop in loops)


def _is_light(group: _Group) -> bool:
    if group.is_observable or any(op.code == "accumulate" for op in group.ops):
        return False
    cost = sum(SCALAR[op.code].cost for op in group.ops if op.code in SCALAR)
    return group.depth == len(counters(group.last)) and cost <= _MOST_SERIAL_COST


def _scatters(dependence: Dependence, loop: Op) -> bool:
    """Whether iterations collide in anything but sums into a single number."""
    nest = dependence.nest
    updates = (op for op in loop.walk() if op.code == "accumulate")
    return any(
        (op.indices or op.attr != "add") and not dependence.is_owned(op, loop)
        for op in updates
        if not nest.is_defined_in(op.args[0], loop)
    )


def _is_legal(dependence: Dependence, first: _Group, second: _Group) -> bool:
    ranges, loops = dependence.ranges, first.members + second.members
    if second.must_start_after(first):
        return False
    axes = _shared_axes(loops)
    for array in (first.used & second.written) | (first.written & second.used):
        if not all(_meet_in_step(dependence, array, loops, axis) for axis in range(axes)):
            return False
    if not all(loop.code == "parallel" or is_independent(dependence, loop) for loop in loops):
        return False
    # This comes last, since each question about sizes becomes a guard.
    pairs = zip(extents(first.last)[:axes], extents(second.last), strict=False)
    return all(ranges.equal(ranges[n], ranges[m]) for n, m in pairs)


def _meet_in_step(dependence: Dependence, array: Value, loops: list[Op], axis: int) -> bool:
    """Whether the loops touch an element of `array` only at equal values of their counter."""
    nest, ranges = dependence.nest, dependence.ranges
    uses = [(op, counters(loop)[axis]) for loop in loops for op in nest.uses_in(array, loop)]
    if any(op.code not in ACCESSES for op, _ in uses):
        return False
    has_extrema = array.dtype.is_float and any(op.attr in ("min", "max") for op, _ in uses)
    if has_extrema and ranges.shape_facts is None:
        return False  # Its derivative, which is yet to be taken, would share ties differently.

    def is_in_step(part: list[tuple[Op, Value]], position: int) -> bool:
        start, *others = {ranges[op.indices[position]] - ranges[counter] for op, counter in part}
        return not (others or any(nest.is_defined_in(v, x) for v in start.atoms() for x in loops))

    # Rows at different constant indices are like different arrays.
    positions = range(len(array.shape))
    fixed = [k for k in positions if all(isinstance(op.indices[k], Const) for op, _ in uses)]
    parts = defaultdict(list)
    for op, counter in uses:
        parts[*(op.indices[k] for k in fixed)].append((op, counter))
    return all(
        not any(op.writes for op, _ in part) or any(is_in_step(part, k) for k in positions)
        for part in parts.values()
    )


def _fused(loops: list[Op]) -> Op:
    """Moves the bodies of the other loops into the last, whose extents are in scope here."""
    *others, last = loops
    if not others:
        return last
    shared, ops = _shared_axes(loops), list[Op]()
    if last.code == "parallel":
        body = Block(last.body.params[:shared], _inner_loops(last, shared, last.code))
        last.args, last.blocks = last.args[:shared], (body,)
    for loop in others:
        _rename(loop.body, dict(zip(counters(loop), counters(last), strict=False)))
        ops += _inner_loops(loop, shared, last.code)
        if loop.code == "for":
            last.args += loop.args[1:]
            last.body.params += loop.body.params[1:]
            last.body.yields += loop.body.yields
            last.results += loop.results
    last.body.ops[:0] = ops
    for result in last.results:
        result.op = last
    if last.code == "for":
        last.attr = Loop()
    return last


def _inner_loops(loop: Op, shared: int, code: str) -> list[Op]:
    """Returns the body of a loop, inside loops of this code for all but its first axes."""
    ops = loop.body.ops
    if code == "parallel" and (rest := counters(loop)[shared:]):
        return [Op(code, loop.args[shared:], (), (Block(tuple(rest), ops),), None, loop.loc)]
    for counter, extent in reversed(list(zip(counters(loop), extents(loop), strict=True))[shared:]):
        ops = [Op("for", (extent,), (), (Block((counter,), ops),), Loop(), loop.loc)]
    return ops


def _rename(body: Block, names: dict[Value, Value]) -> None:
    def renamed(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple([names.get(v, v) for v in values])

    for op in body.walk():
        op.args = renamed(op.args)
    for block in _blocks(body):
        block.yields = renamed(block.yields)
