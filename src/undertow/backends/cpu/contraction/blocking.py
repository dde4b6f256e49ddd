"""Cuts a parallel loop into blocks, and distributes its body so that sums can leave their loops.

    for i in parallel(n):               for block in parallel(blocks):
        row = zeros(d)                      rows = zeros((len(block), d))
        fill(row)               ->          for i in block: fill(rows[i])
        for t in range(steps):              for t in range(steps):
            update(row)                         for i in block: update(rows[i])

The iterations are independent, so this is always allowed. What passes from one piece of the body
to another gets an element for each iteration of the block, unless it is cheap to compute again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

from undertow.analysis.nest import Nest
from undertow.backends.cpu.contraction.contractions import Contraction, as_contraction, merge_taps
from undertow.backends.cpu.contraction.costs import CACHE, MOST_SCRATCH, Planner
from undertow.backends.cpu.contraction.operands import Formula, Window
from undertow.backends.cpu.contraction.terms import Term
from undertow.ir.attributes import Loop
from undertow.ir.builder import Values
from undertow.ir.nodes import Block, Op, Value, carried, free_values
from undertow.ir.operations import ACCESSES
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR
from undertow.ir.types import I64

_ROWS = 32  # A block that moves inside a serial loop has this many iterations, if it can.


@dataclass
class Blocking:
    axis: int = 0  # Earlier axes stay parallel, and later ones lie whole within a block.
    size: int = 1  # This is the greatest length of a block along that axis.
    apart: set[Op] = field(default_factory=set)  # Each of these loops is a piece of its own.
    entered: set[Op] = field(default_factory=set)  # The block's loops move inside these.


def plan_blocking(planner: Planner, loop: Op, terms: Sequence[Term]) -> Blocking | None:
    """Returns how to cut `loop`, or None if none of the terms in it could move."""
    blocking, nest = Blocking(), planner.nest
    found: list[Contraction] = []
    for term in terms:
        regions = [region for region, _ in nest.path[term.place][len(nest.path[loop]) :]]
        for n, root in enumerate(regions):
            if root.code == "if" or root.code == "while":
                break
            contraction = as_contraction(planner.dependence, term, root)
            if contraction and _shares_work(planner, contraction, loop):
                if n == 0 or _can_distribute(planner, loop, regions[:n]):
                    found.append(contraction)
                    blocking.entered.update(regions[1:n])
                    blocking.apart.update(regions[1 : n + 1])
                break
    found = merge_taps(found)
    counts = [planner.size(planner.ranges[n]) or 0 for n in loop.args]
    if not found or not all(counts) or _grows_tape_twice(planner.nest, loop, blocking):
        return None
    for axis, count in enumerate(counts):
        each = sum(_operand_bytes(planner, c, loop, axis, counts) for c in found)
        each += _scratch_bytes(planner, loop, blocking) * prod(counts[axis + 1 :])
        if axis + 1 == len(counts) or (count > 1 and each <= 4 * CACHE):
            wanted = max(CACHE // max(each, 1), _ROWS if blocking.entered else 1)
            most = min(MOST_SCRATCH // max(each, 1), -(-count // 2))
            blocking.axis, blocking.size = axis, min(wanted, most)
            if blocking.apart and any(op.code == "tape" for op in loop.walk()):
                blocking.size = min(blocking.size, _ROWS)  # The size of a tape is unknown.
            break
    return blocking if blocking.size else None


def _grows_tape_twice(nest: Nest, loop: Op, blocking: Blocking) -> bool:
    """Whether a tape grows in several pieces, so that an iteration's rows would not be together."""
    for region in (loop, *blocking.entered):
        pieces = {op: n for n, piece in enumerate(_pieces(region.body, blocking)) for op in piece}
        depth = len(nest.path[region]) + 1
        for tape in [op.result for op in region.body.ops if op.code == "tape"]:
            sizers = [op for op in nest.uses[tape] if op.code not in ACCESSES]
            if any(op.code not in ("reserve", "length") for op in sizers):
                return True
            users = {[*(r for r, _ in nest.path[op]), op][depth] for op in sizers}
            if len({pieces[op] for op in users}) > 1 or not users.isdisjoint(blocking.entered):
                return True
    return False


def _pieces(body: Block, blocking: Blocking) -> list[list[Op]]:
    pieces: list[list[Op]] = [[]]
    for op in body.ops:
        if op in blocking.apart:
            pieces += [[op], []]
        else:
            pieces[-1].append(op)
    return pieces


def _shares_work(planner: Planner, c: Contraction, loop: Op) -> bool:
    """Whether an operand serves many iterations of `loop`, or the factors many of its own."""
    if all(len(factor.counters) < len(c.extents) for factor in c.factors):
        return True
    given = [each for each in c.operands if isinstance(each, Window | Formula)]
    shared = [each for each in given if not any(_is_private(planner, v, loop) for v in each.inputs)]
    own = set(loop.body.params)
    return c.root is not loop and any(not each.inputs >= own for each in shared)


def _is_private(planner: Planner, value: Value, loop: Op) -> bool:
    return value.is_array and planner.nest.is_defined_in(value, loop)


def _allocations(regions: Sequence[Op]) -> list[Op]:
    return [op for region in regions for op in region.body.ops if op.code == "alloc"]


def _can_distribute(planner: Planner, loop: Op, regions: Sequence[Op]) -> bool:
    """Whether the bodies of `loop` and of the loops that follow it in `regions` can be cut up."""
    nest, allocations = planner.nest, _allocations(regions)
    if any(op.code != "for" for op in regions[1:]):
        return False
    if any(op.code == "clone" for region in regions for op in region.body.ops):
        return False
    if any(use.code not in ACCESSES for op in allocations for use in nest.uses[op.result]):
        return False
    counts = [*(op.args[0] for op in regions[1:]), *(n for op in allocations for n in op.args)]
    return not any(
        nest.is_defined_in(n, loop) or not planner.size(planner.ranges[n]) for n in counts
    )


def _operand_bytes(planner: Planner, c: Contraction, loop: Op, axis: int, counts: list[int]) -> int:
    """Estimates what each further index along an axis of `loop` adds to the operands."""
    sizes, counters, total = planner.sizes(c), loop.body.params, 0
    if sizes is None:
        return 0
    for operand in c.operands:
        is_given = isinstance(operand, Window | Formula)
        is_own = any(_is_private(planner, v, loop) for v in operand.inputs)
        is_own |= c.root is not loop and not is_given
        if is_own or counters[axis] in operand.counters | operand.inputs:
            later = list(zip(counters, counts, strict=True))[axis + 1 :]
            copies = prod(n for k, n in later if is_own or k in operand.inputs)
            total += copies * planner.elements(
                operand, sizes | dict.fromkeys(counters[: axis + 1], 1)
            )
    return total * c.terms[0].dtype.size


def _scratch_bytes(planner: Planner, loop: Op, blocking: Blocking) -> int:
    allocations = _allocations([loop, *blocking.entered]) if blocking.apart else []
    return sum(
        op.result.dtype.size * prod(planner.size(planner.ranges[n]) or 1 for n in op.args)
        for op in allocations
    )


class Blocker(Rewriter):
    """Cuts parallel loops into blocks. `blocked` then has the new loop for each old one."""

    def __init__(self, blockings: dict[Op, Blocking], workers: Value) -> None:
        super().__init__()
        self.blockings, self.workers = blockings, workers
        self.blocked: dict[Op, Op] = {}

    def visit(self, op: Op) -> Values:
        if op not in self.blockings:
            return self.copy(op)
        b, blocking, counts = self.b, self.blockings[op], self.all(op.args)
        axis, most = blocking.axis, blocking.size

        def ceiling(n: Value, divisor: Value) -> Value:
            return b("add", b("floordiv", b("add", n, -1), divisor), 1)

        # Every worker gets as many blocks. The bounds that change nothing help later proofs.
        length, workers = counts[axis], b("max", self.workers, 1)
        even = b("mul", ceiling(length, b("mul", workers, most)), workers)
        size = b("max", b("min", ceiling(length, b("max", even, 1)), most), 1)
        blocks = b("max", b("min", ceiling(length, size), length), 1)

        def run(outer: Values) -> None:
            start = b("mul", outer[-1], size)
            shape = [b("min", size, b("sub", length, start)), *counts[axis + 1 :]]
            block = _Block(self, op, blocking, outer[:-1], start, shape)
            block.distribute(op.body, [])

        b.parallel([*counts[:axis], blocks], run)
        self.blocked[op] = b.last
        return ()


class _Block:
    """Builds the code for one block of a parallel loop."""

    def __init__(
        self,
        outer: Rewriter,
        loop: Op,
        blocking: Blocking,
        fixed: Values,
        start: Value,
        shape: Values,
    ) -> None:
        self.outer, self.b, self.loop, self.blocking = outer, outer.b, loop, blocking
        self.fixed, self.start, self.shape = fixed, start, shape
        self.written = {array for op in loop.walk() for array in op.writes}
        self.inner = {v for op in loop.walk() for v in (*op.results, *_params(op))}
        self.counters: dict[Value, Value] = {}  # These belong to the entered loops.
        self.expanded: dict[Value, Value] = {}  # The keys are numbers and scratch arrays.
        self.starts: dict[Value, Value] = {}  # These have each iteration's first row of a tape.

    def is_cheap(self, value: Value) -> bool:
        op = value.op
        if value not in self.inner or value in self.counters or value in self.loop.body.params:
            return True
        if op is None:
            return False
        if op.code == "load":
            is_pure = op.args[0] not in self.written
        else:
            is_pure = op.code in SCALAR and not value.dtype.is_float
        return is_pure and all(map(self.is_cheap, op.args))

    def expand(self, value: Value) -> Value:
        if value.op and value.op.code == "tape":  # The iterations use one tape in turn.
            self.expanded[value] = self.b.emit("tape", (), [value.type]).result
            self.starts[value] = self.b.alloc(I64, self.shape)
        elif value not in self.expanded:
            own = self.outer.all(value.op.args) if value.op and value.is_array else []
            zeroed = bool(value.op and value.is_array and value.op.attr)
            self.expanded[value] = self.b.alloc(value.dtype, [*self.shape, *own], zeroed)
        return self.expanded[value]

    def distribute(self, body: Block, updates: list[tuple[Value, Value]]) -> None:
        """Builds a body in pieces. The last one sets each variable in `updates` to its value."""
        pieces = _pieces(body, self.blocking)
        needs = [_used(piece) for piece in pieces]
        needs[-1] += [value for _, value in updates]
        for n, piece in enumerate(pieces):
            later = {v for used in needs[n + 1 :] for v in used}
            if piece and piece[0] in self.blocking.entered:
                self.enter(piece[0])
                continue
            passed = [v for op in piece for v in op.results if v in later and not self.is_cheap(v)]
            for value in passed:
                self.expand(value)
            stores = [(v, v) for v in passed if not v.is_array] + updates * (piece is pieces[-1])
            self.piece(piece, needs[n], stores)

    def enter(self, loop: Op) -> None:
        columns = carried(loop)
        for _, param, _, result in columns:
            self.expanded[result] = self.expand(param)
        self.piece([], loop.args[1:], [(param, first) for first, param, _, _ in columns])

        def body(counter: Value) -> None:
            self.counters[loop.body.params[0]] = counter
            self.distribute(loop.body, [(param, following) for _, param, following, _ in columns])

        self.b.loop(self.outer[loop.args[0]], (), body, loop.attr)

    def piece(self, ops: list[Op], needs: Values, stores: list[tuple[Value, Value]]) -> None:
        """Builds loops over the block that run `ops`, and then store values in expanded ones."""
        b, defined = self.b, {v for op in ops for v in op.results}
        sizers = (op for top in ops for op in top.walk() if op.code in ("reserve", "length"))
        grown = dict.fromkeys(op.args[0] for op in sizers if op.args[0] in self.starts)

        def nest(index: list[Value]) -> None:
            if len(index) < len(self.shape):
                b.loop(
                    self.shape[len(index)], (), lambda k: nest([*index, k]), Loop(independent=True)
                )
                return
            for tape in grown:
                b.store(self.starts[tape], b.length(self.expanded[tape]), index)
            iteration = _Iteration(self, index)
            for value in needs:
                if value not in defined:
                    iteration.bring(value)
            iteration.run(ops)
            for variable, value in stores:
                b.store(self.expanded[variable], iteration[value], index)

        if ops or stores:
            nest([])


class _Iteration(Rewriter):
    def __init__(self, block: _Block, index: Values) -> None:
        super().__init__(block.b)
        self.block, self.index = block, index
        own = [*block.fixed, block.b("add", block.start, index[0]), *index[1:]]
        self.env = block.outer.env | block.counters
        self.env.update(zip(block.loop.body.params, own, strict=True))

    def bring(self, value: Value) -> None:
        """Makes a value from another piece available."""
        if value in self.env or value not in self.block.inner:
            return
        if array := self.block.expanded.get(value):
            self.env[value] = value if value.is_array else self.b.load(array, self.index)
        elif value.op:
            for arg in value.op.args:
                self.bring(arg)
            self.run([value.op])

    def visit(self, op: Op) -> Values:
        expanded = self.block.expanded
        if op.code in ("alloc", "tape") and op.result in expanded:
            return op.results
        if op.args and op.args[0] in self.block.starts:
            b, tape = self.b, expanded[op.args[0]]
            start = b.load(self.block.starts[op.args[0]], self.index)
            if op.code == "length":
                return (b("sub", b.length(tape), start),)
            *rest, row = self.all(op.args[1:])
            return self.copy(op, [tape, *rest, b("add", start, row)])
        if op.code in ACCESSES and op.args[0] in expanded:
            value = self.all(op.args[1 : len(op.args) - len(op.indices)])
            return self.copy(op, [expanded[op.args[0]], *value, *self.index, *self.all(op.indices)])
        return self.copy(op)


def _params(op: Op) -> list[Value]:
    return [param for block in op.blocks for param in block.params]


def _used(ops: Sequence[Op]) -> list[Value]:
    return [v for op in ops for v in (*op.args, *free_values(op))]
