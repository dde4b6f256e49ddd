"""Removes what nothing observes: values, carried variables, regions, and writes to scratch."""

from collections.abc import Callable

from undertow.analysis.dependence import Dependence
from undertow.analysis.effects import is_observable
from undertow.analysis.liveness import liveness
from undertow.ir.nodes import Block, Op, Value, carried
from undertow.ir.operations import SWAPS


def keep_only(block: Block, keep: Callable[[Op | Value], bool]) -> None:
    """Drops in place the operations, results and carried variables that `keep` rejects."""
    block.ops = [op for op in block.ops if keep(op)]
    for op in block.ops:
        if op.code == "if":
            kept = [k for k, result in enumerate(op.results) if keep(result)]
            op.results = tuple(op.results[k] for k in kept)
            for arm in op.blocks:
                arm.yields = tuple(arm.yields[k] for k in kept)
        elif op.code in ("for", "while"):
            body, fixed = op.body, op.code == "while"
            columns = [column for column in carried(op) if keep(column[1])]
            inits, params, yields, results = zip(*columns, strict=True) if columns else [()] * 4
            op.args, body.params = op.args[:1] + inits, body.params[:1] + params
            body.yields, op.results = body.yields[:fixed] + yields, op.results[:fixed] + results
        elif op.code == "accumulate" and op.results and not keep(op.result):
            op.results = op.results if op.attr in SWAPS else ()
        for nested in op.blocks:
            keep_only(nested, keep)


def remove_dead_code(block: Block, is_root: Callable[[Op], bool] = is_observable) -> None:
    """Removes what no root depends on. It works in place, so `block` must be a fresh copy."""
    dependence = Dependence(block)
    live = liveness(dependence, [*filter(is_root, dependence.nest.order), *block.yields])
    keep_only(block, live.__contains__)
