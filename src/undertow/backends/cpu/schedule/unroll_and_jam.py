"""Runs a few iterations of an outer loop side by side, through the same inner loops.

    for i in range(n):                  for i in range(0, n, 2):
        for j in range(m):      ->          for j in range(m):
            y[j] += a[i] * x[j]                 y[j] += a[i] * x[j] + a[i + 1] * x[j]

The copies share the loads and accumulates that do not depend on `i`, and their sums are independent
chains. Where the inner loops are short, that also hides the latency of each reduction across lanes.
The iterations that are left over run one by one.
"""

from collections.abc import Sequence

from undertow.analysis.independence import is_independent
from undertow.backends.cpu.lanes import varying_values
from undertow.backends.cpu.schedule.axes import Axes, scalar_cost
from undertow.ir.attributes import Loop
from undertow.ir.builder import Values
from undertow.ir.nodes import Block, Function, Op, Value
from undertow.ir.operations import ACCESSES, LOOPS
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass

_LEAST_TRIPS = 32  # The outer loop must run this often.
_LEAST_SHARE = 0.15  # The shared accesses must make up this part of an innermost loop's cost.
_SHORT_TRIPS = 32  # An inner loop of at most this many trips counts as short.
_COPIES = ((16, 4), (100, 2))  # Each pair is a limit on operations, and a number of copies.
_MOST_OPS = 500  # This limits the operations in all copies together.


@compiler_pass
def unroll_and_jam(function: Function, axes: Axes) -> Function:
    """Unrolls and jams the loops of a scheduled function, which `axes` describes."""
    chosen: dict[Op, int] = {}
    nest = axes.dependence.nest
    for op in reversed(nest.order):
        is_candidate = op.code == "for" and not op.attr.lanes and not op.results
        if is_candidate and not any(nest.is_inside(inner, op) for inner in chosen):
            if (copies := _copies(axes, op)) > 1:
                chosen[op] = copies
    return _Jammer(axes, chosen).function(function) if chosen else function


def _is_common(axes: Axes, region: Op, loop: Op) -> bool:
    """Returns whether all iterations of `loop` take the same path through `region`."""
    nest = axes.dependence.nest
    return region.code in ("for", "if") and not nest.is_defined_in(region.args[0], loop)


def _is_a_sum(axes: Axes, loop: Op) -> bool:
    """Returns whether `loop` is a reduction worth overlapping, unlike one over tasks' copies."""
    ranges = axes.dependence.ranges
    is_given = all(map(ranges.is_launch_constant, ranges[loop.args[0]].atoms()))
    return bool(loop.results) and (loop.attr.lanes > 0 or is_given)


def _copies(axes: Axes, loop: Op) -> int:
    """Returns how many iterations of `loop` should run side by side."""
    nest, ops = axes.dependence.nest, list(loop.body.walk())
    inner = [op for op in ops if op.code in LOOPS]
    if not any(op.code == "for" and op.attr.lanes for op in inner):
        return 1
    depth = len(nest.path[loop]) + 1
    around = {region for op in inner for region, _ in nest.path[op][depth:]}
    if not all(_is_common(axes, region, loop) for region in {*inner, *around}):
        return 1
    deepest = max(len(nest.loops(op)) for op in inner)
    hot = [o for op in inner if len(nest.loops(op)) == deepest for o in op.body.walk()]
    own = varying_values(loop.body, loop.body.params)
    shared = [op for op in hot if op.code in ACCESSES and own.isdisjoint((op.args[0], *op.indices))]
    if sum(map(scalar_cost, shared)) >= _LEAST_SHARE * sum(map(scalar_cost, hot)):
        options = [n for most, n in _COPIES if len(hot) <= most]
    elif any(_is_a_sum(axes, op) for op in inner) and all(
        axes.trips(op.args[0]) <= _SHORT_TRIPS for op in inner
    ):
        options = [n for _, n in _COPIES]
    else:
        return 1
    copies = next((n for n in options if n * len(ops) <= _MOST_OPS), 1)
    if loop.attr.independent:  # Its count is a task's size, which is not known here.
        return copies
    is_long = axes.trips(loop.args[0]) >= _LEAST_TRIPS
    return copies if is_long and is_independent(axes.dependence, loop) else 1


class _Jammer(Rewriter):
    def __init__(self, axes: Axes, chosen: dict[Op, int]) -> None:
        super().__init__()
        self.axes, self.chosen = axes, chosen

    def visit(self, op: Op) -> Values:
        if op not in self.chosen:
            return self.copy(op)
        b, count, self.loop = self.b, self[op.args[0]], op
        copies = [Rewriter(b) for _ in range(self.chosen[op])]
        groups = b("floordiv", b("max", count, 0), len(copies))
        done = b("mul", groups, len(copies))

        def group(g: Value) -> None:
            first = b("mul", g, len(copies))
            for k, copy in enumerate(copies):
                copy.env = self.env | {op.body.params[0]: b("add", first, k)}
            self.interleave(op.body, copies)

        attr = Loop(independent=op.attr.independent)
        b.loop(groups, (), group, attr)
        b.loop(b("sub", count, done), (), lambda k: self.inline(op.body, [b("add", done, k)]), attr)
        return ()

    def interleave(self, block: Block, copies: Sequence[Rewriter]) -> Values:
        """Emits a block once for each copy, and returns what the copies yield, in order."""
        for op in block.ops:
            if op.blocks and _is_common(self.axes, op, self.loop):
                _bind_in_copies(copies, op.results, self.region(op, copies))
                continue
            for copy in copies:  # Interleaving the copies keeps independent work close together.
                copy.run([op])
        return [value for copy in copies for value in copy.all(block.yields)]

    def region(self, op: Op, copies: Sequence[Rewriter]) -> Values:
        def body(k: Value, *state: Value) -> Values:
            _bind_in_copies(copies, op.body.params[:1], [k] * len(copies))
            _bind_in_copies(copies, op.body.params[1:], state)
            return self.interleave(op.body, copies)

        if op.code == "if":
            then, otherwise = (lambda arm=arm: self.interleave(arm, copies) for arm in op.blocks)
            return self.b.branch(self[op.args[0]], then, otherwise)
        inits = [value for copy in copies for value in copy.all(op.args[1:])]
        return self.b.loop(self[op.args[0]], inits, body, op.attr)


def _bind_in_copies(copies: Sequence[Rewriter], olds: Values, news: Values) -> None:
    """Binds `olds` in each copy to that copy's part of `news`."""
    for k, copy in enumerate(copies):
        copy.env.update(zip(olds, news[k * len(olds) :], strict=False))
