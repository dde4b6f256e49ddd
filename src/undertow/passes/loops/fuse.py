"""Makes one loop of two that have the same count, and work on the same data.

    for j in range(n):
        tape[j] = r = f(x[j])               for j in range(n):
    for j in reversed(range(n)):    ->          r = f(x[j])
        y[j] += g(x[j], tape[j])                y[j] += g(x[j], r)

Derivatives are full of such pairs. Simplification then shares their work, and drops the tape.
"""

from itertools import pairwise

from undertow.analysis.dependence import Dependence
from undertow.analysis.effects import is_observable
from undertow.analysis.independence import is_independent
from undertow.analysis.ranges import ShapeFacts
from undertow.ir.nodes import ACCESSES, LOOPS, WRITES, Block, Function, Loop, Op, Value

_MOST_OPS = 200  # in the merged loop


def merge_loops(function: Function, shape_facts: ShapeFacts) -> None:
    """Works in place, after bounds checks have been removed."""
    while True:
        dependence = Dependence(function.body, shape_facts)
        blocks = [function.body, *(block for op in dependence.nest.order for block in op.blocks)]
        if not [block for block in blocks if _merge_a_pair(dependence, block)]:
            return


def _all(op: Op) -> list[Op]:
    return [op, *(inner for block in op.blocks for inner in block.walk())]


class _Footprint:
    def __init__(self, op: Op) -> None:
        ops = _all(op)
        self.used = {v for o in ops if o.code != "dim" for v in o.args}
        self.used.update(v for o in ops for block in o.blocks for v in block.yields)
        self.needed = self.used | {o.args[0] for o in ops if o.code == "dim"}
        self.written = {o.args[0] for o in ops if o.code in (*WRITES, "reserve")}
        self.defined = set(op.results)
        self.may_stop = any(is_observable(o) and o.code not in WRITES for o in ops)

    def must_follow(self, earlier: "_Footprint") -> bool:
        return bool(
            self.needed & earlier.defined
            or self.used & earlier.written
            or self.written & earlier.used
            or self.may_stop
            or earlier.may_stop
        )


def _merge_a_pair(dependence: Dependence, block: Block) -> bool:
    loops = [op for op in block.ops if op.code == "for"]
    for first, second in pairwise(loops):
        if _can_merge(dependence, first, second) and (around := _around(block, first, second)):
            block.ops = [*around[0], first, *around[1]]
            _absorb(first, second)
            return True
    return False


def _can_merge(dependence: Dependence, first: Op, second: Op) -> bool:
    ops = [*first.body.walk(), *second.body.walk()]
    if len(ops) > _MOST_OPS or any(op.code in LOOPS for op in ops):
        return False
    one, other = _Footprint(first), _Footprint(second)
    shared = [v for v in one.used & other.used if v.is_array]
    if not shared or other.needed & one.defined or one.may_stop or other.may_stop:
        return False
    for array in shared:
        if array in one.written or array in other.written:
            if not _meet_in_step(dependence, array, first, second):
                return False
    if not (is_independent(dependence, first) and is_independent(dependence, second)):
        return False
    return dependence.ranges.equal(
        dependence.ranges[first.args[0]], dependence.ranges[second.args[0]]
    )


def _meet_in_step(dependence: Dependence, array: Value, *loops: Op) -> bool:
    """Whether an element that both loops touch is touched at the same count."""
    nest, ranges = dependence.nest, dependence.ranges
    uses = [(op, loop) for loop in loops for op in nest.uses_in(array, loop)]
    if any(op.code not in ACCESSES for op, _ in uses):
        return False
    for axis in range(len(array.shape)):
        start, *others = {
            ranges[op.indices[axis]] - ranges[loop.body.params[0]] for op, loop in uses
        }
        if not others and not any(nest.is_defined_in(v, x) for v in start.atoms() for x in loops):
            return True
    return False


def _around(block: Block, first: Op, second: Op) -> tuple[list[Op], list[Op]] | None:
    """The other operations, as those before the merged loop and those after it."""
    start, stop = block.ops.index(first), block.ops.index(second)
    before, after, late = block.ops[:start], [], [_Footprint(first)]
    for op in block.ops[start + 1 : stop]:
        footprint = _Footprint(op)
        if any(map(footprint.must_follow, late)):
            after.append(op)
            late.append(footprint)
        else:
            before.append(op)
    if any(map(_Footprint(second).must_follow, late[1:])):
        return None
    return before, after + block.ops[stop + 1 :]


def _absorb(first: Op, second: Op) -> None:
    body, other = first.body, second.body

    def renamed(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple([body.params[0] if v is other.params[0] else v for v in values])

    for op in other.walk():
        op.args = renamed(op.args)
        for block in op.blocks:
            block.yields = renamed(block.yields)
    body.params += other.params[1:]
    body.ops += other.ops
    body.yields += renamed(other.yields)
    first.args += second.args[1:]
    first.results += second.results
    first.attr = Loop()
    for result in second.results:
        result.op = first
