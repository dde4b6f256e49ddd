"""Removes what nothing observes: values, carried variables, regions, and writes to scratch."""

from collections.abc import Callable, Iterable

from undertow.ir.nodes import ALLOCATIONS, WRITES, Block, Op, Value, carried
from undertow.passes.dependence import Dependence, is_read


def is_observable(op: Op) -> bool:
    if op.code in WRITES:
        source = op.args[0].op
        return source is None or source.code not in ALLOCATIONS
    if op.code == "index":
        return bool(op.attr.required and op.attr.failure)
    if op.code == "while":  # it may never end; attr False says that it is known to
        return op.attr is not False
    if op.code == "call":
        return any(map(is_observable, _tests(op.attr.function.body)))
    return op.code in ("check", "print")


def _tests(block: Block) -> Iterable[Op]:
    return (op for op in block.walk() if op.code != "while")


def liveness(facts: Dependence, roots: Iterable[Op | Value]) -> set[Op | Value]:
    """The operations and values that `roots` depend on, through memory and control too."""
    nest = facts.nest
    live: set[Op | Value] = set()
    work = list(roots)
    sources: dict[Value, tuple[Value, ...]] = {}
    unseen = {a: [op for op in uses if op.code in WRITES] for a, uses in nest.uses.items()}

    def enter(op: Op) -> None:
        work.extend(op.args[:1] if op.code in ("for", "while") else op.args)
        if op.code == "while":
            work.append(op.body.yields[0])
        if op.code == "tape":
            work.extend(use for use in nest.uses[op.result] if use.code == "reserve")
        if path := nest.path[op]:
            work.append(path[-1][0])
        for array in op.args:
            if array in unseen and op.code != "dim" and is_read(op):
                seen = [w for w in unseen[array] if facts.may_precede(w, op, array)]
                unseen[array] = [w for w in unseen[array] if w not in seen]
                work.extend(seen)

    for op in nest.order:
        if op.code == "if":
            arms = zip(*(block.yields for block in op.blocks), strict=True)
            sources.update(zip(op.results, arms, strict=True))
        elif op.blocks:
            for initial, param, following, result in carried(op):
                sources[result], sources[param] = (param,), (initial, following)
    while work:
        item = work.pop()
        if item in live:
            continue
        live.add(item)
        if isinstance(item, Op):
            enter(item)
            continue
        work.extend(sources.get(item, ()))
        if item.op in nest.order:
            work.append(item.op)
    return live


def keep_only(block: Block, keep: Callable[[Op | Value], bool]) -> None:
    """Drops operations, and results and carried variables of regions, in place."""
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
            op.results = ()
        for nested in op.blocks:
            keep_only(nested, keep)


def remove_dead_code(block: Block, is_root: Callable[[Op], bool] = is_observable) -> None:
    """Works in place, so `block` must be a fresh copy."""
    facts = Dependence(block)
    live = liveness(facts, [*filter(is_root, facts.nest.order), *block.yields])
    keep_only(block, live.__contains__)
