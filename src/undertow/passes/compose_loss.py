"""Makes one kernel of several that hand arrays on, and end in a sum.

    for i in parallel(n):
        y[i] = f(x[i])                  for i in parallel(n):
    for i in parallel(n):       ->          total += g(f(x[i]))
        total += g(y[i])

The first kernel's loop becomes the only one. Each of its iterations owns a row of the arrays that
are handed on, and has that row as scratch. Later kernels run over the row.

Every term of the sum is multiplied by a last parameter, `scale`. The result is proportional to it,
so where it is 1, its adjoint is the result. The reverse derivative alone then gives the value too.
A derivative takes zero times infinity for zero, so the sum may be multiplied only by factors that
are known to be finite and not zero.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from undertow.analysis.effects import is_observable
from undertow.analysis.nest import Nest
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import ZERO, Const, Function, Op, Value, const
from undertow.ir.operations import ACCESSES, LOOPS, WRITES
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import F32, F64, ArrayType, Type
from undertow.passes.bounds import remove_bounds_checks

_MOST_UNROLLED = 4


@dataclass(eq=False)
class Composable:
    """A kernel that cannot fail, and has one output, which comes from one parallel `loop`.

    The `owned` parameters are used only there, each iteration keeping to its own row. In an
    `is_elementwise` loop those rows are single elements, and its counters have no other use.
    `total` is the cell of a sum, if the output is a multiple of that; else the output is owned.
    The float parameters at `factors` multiply that sum, and the caller must check `is_safe_factor`.
    """

    function: Function
    loop: Op
    output: int
    owned: frozenset[int]
    is_elementwise: bool
    total: Value | None
    factors: list[int]


def is_safe_factor(x: float) -> bool:
    return math.isfinite(x) and x != 0


def as_composable(function: Function, output: int, shape_facts: ShapeFacts) -> Composable | None:
    """`output` is the one parameter that `function` writes."""
    serial = [op for op in function.body.ops if op.code == "for"]
    if any(inner.code in LOOPS for op in serial for inner in op.body.walk()):
        return None  # A forward launch saves what such a nest needs more cheaply than a tape does.
    function = remove_bounds_checks(function, shape_facts)
    nest, out = Nest(function.body), function.params[output]
    if any(is_observable(op) and op.code not in (*WRITES, "while") for op in nest.order):
        return None
    if any(op.writes and op.code not in WRITES for op in nest.order):
        return None
    if out.dtype not in (F32, F64) or not nest.uses[out]:
        return None
    ranges, factors = Ranges(nest, shape_facts), list[Value]()
    total = None if out.shape else _total(ranges, out, factors)
    writes = [op for op in nest.uses[total] if op.code == "accumulate"] if total else nest.uses[out]
    loop, *others = {nest.path[op][0][0] if nest.path[op] else op for op in writes}
    if others or loop.code != "parallel":
        return None
    owned = frozenset(k for k, p in enumerate(function.params) if _is_owned(ranges, p, loop))
    if not total and output not in owned:
        return None
    arrays = {function.params[k] for k in owned}
    positions = [*map(function.params.index, factors)]
    is_elementwise = _is_elementwise(loop, arrays)
    return Composable(function, loop, output, owned, is_elementwise, total, positions)


def _total(ranges: Ranges, out: Value, factors: list[Value]) -> Value | None:
    """The cell that starts at zero, is only added to, and is then multiplied into `out`.

    The parameters that it is multiplied by are added to `factors`.
    """
    nest = ranges.nest
    store, *others = nest.uses[out]
    if others or store.code != "store" or nest.path[store]:
        return None
    value = store.args[1]
    while (op := value.op) and _is_multiple(ranges, op, factors):
        value = op.args[0]
    cell = op.args[0] if op and op.code == "load" else None
    if not cell or not cell.op or cell.op.code != "alloc" or cell.shape:
        return None
    *sums, load = nest.uses[cell]
    if sums and sums[0].code == "store" and not nest.path[sums[0]]:
        starts_at_zero = sums.pop(0).args[1] is const(0, cell.dtype)
    else:
        starts_at_zero = cell.op.attr
    is_sum = sums and all((s.code, s.attr) == ("accumulate", "add") for s in sums)
    return cell if starts_at_zero and is_sum and load is op else None


def _is_multiple(ranges: Ranges, op: Op, factors: list[Value]) -> bool:
    """Whether `op` is its first operand times a safe factor."""
    if op.code == "cast":
        return op.result.dtype in (F32, F64) and op.args[0].dtype in (F32, F64)
    return op.code == "neg" or (op.code in ("mul", "div") and _is_safe(ranges, op.args[1], factors))


def _is_safe(ranges: Ranges, value: Value, factors: list[Value]) -> bool:
    """Whether `value` is finite and not zero, if the parameters that it adds to `factors` are."""
    if isinstance(value, Const):
        return is_safe_factor(value.value)
    if not value.dtype.is_float:
        return value.dtype.is_integer and ranges.nonnegative(ranges[value] - 1)
    if (op := value.op) is None:
        factors.append(value)
        return True
    is_product = op.code in ("mul", "div", "neg", "cast")
    return is_product and all(_is_safe(ranges, arg, factors) for arg in op.args)


def _is_owned(ranges: Ranges, array: Value, loop: Op) -> bool:
    nest, counters = ranges.nest, loop.body.params
    if not array.is_array or len(array.shape) < len(counters) or not nest.uses[array]:
        return False
    for op in nest.uses[array]:
        if op.code not in ACCESSES or not nest.is_inside(op, loop):
            return False
        if op.indices[: len(counters)] != counters:
            return False
    return all(ranges.equal(ranges[n], ranges.extent(array, k)) for k, n in enumerate(loop.args))


def _is_elementwise(loop: Op, owned: set[Value]) -> bool:
    counters = set(loop.body.params)
    for op in loop.body.walk():
        is_owned = op.code in ACCESSES and op.args[0] in owned
        if is_owned and len(op.indices) > len(counters):
            return False
        uses = op.args[: -len(counters)] if is_owned else op.args
        if not counters.isdisjoint((*uses, *(v for block in op.blocks for v in block.yields))):
            return False
    return True


class Link(NamedTuple):
    """How a part joins those before it. Pairs start with the position of a parameter.

    A part either has the shape of what it is `handed`, or is elementwise, and then has `views` of
    its other arrays in that shape.
    """

    part: Composable
    sources: tuple[int, ...]  # for each of its parameters, one of the whole kernel's
    handed: tuple[tuple[int, int], ...]  # and the link whose output it is
    views: tuple[tuple[int, int], ...] | None  # and a parameter of the whole kernel


def compose(name: str, links: Sequence[Link], types: Sequence[Type]) -> Function:
    """The parameters have these `types`, and `scale` follows them."""
    params, scale = [Value(type) for type in types], Value(ArrayType(F64, ()), "scale")
    b = Builder([*params, scale])
    factor = b.load(scale)
    copiers = [_Copier(b, link, params, factor) for link in links]
    for copier in copiers:
        copier.run(copier.before)

    def iteration(counters: Values) -> None:
        rows: list[Value] = []
        for copier in copiers:
            rows += copier.iterate(counters, rows)

    b.parallel(copiers[0].all(links[0].part.loop.args), iteration)
    copiers[-1].run(copiers[-1].after)
    return Function(name, b.root)


class _Copier(Rewriter):
    def __init__(self, b: Builder, link: Link, params: Values, factor: Value) -> None:
        super().__init__(b)
        self.link, self.part, self.factor = link, link.part, factor
        own, ops = link.part.function.params, link.part.function.body.ops
        for param, source in zip(own, link.sources, strict=True):
            self.env[param] = params[source]
            params[source].name = params[source].name or param.name
        position = ops.index(link.part.loop)
        self.before, self.after = ops[:position], ops[position + 1 :]
        self.views = {own[k]: params[source] for k, source in link.views or ()}
        self.rows: dict[Value, Value] = {}
        self.index: Values = ()  # of the element, in the shape of what was handed
        self.depth = 0  # how many of its axes the outermost loop runs over

    def iterate(self, counters: Values, earlier: Values) -> Values:
        """Returns the row of its output, if it has one."""
        b, part, own = self.b, self.part, self.part.function.params
        self.depth = len(counters)
        self.rows = {own[k]: earlier[n] for k, n in self.link.handed}
        if self.link.views is None:
            extents = self.all(part.loop.args[self.depth :])
            shape = b.dims(self[own[part.output]])[self.depth :]
        else:
            extents = shape = b.dims(next(iter(self.rows.values())))
        row = [] if part.total else [b.alloc(own[part.output].dtype, shape)]
        self.rows.update(zip([own[part.output]], row, strict=False))

        def body(inner: Values) -> None:
            self.index = [*counters, *inner]
            unused = [ZERO] * len(part.loop.args)
            self.inline(part.loop.body, self.index if self.link.views is None else unused)

        _each(b, extents, [], body)
        return row

    def visit(self, op: Op) -> Values:
        array = op.args[0] if op.code in ACCESSES else None
        if array in self.rows or array in self.views:
            values = self.all(op.args[1 : len(op.args) - len(op.indices)])
            index = self.all(op.indices) if self.link.views is None else self.index
            if array in self.rows:
                return self.copy(op, [self.rows[array], *values, *index[self.depth :]])
            return self.copy(op, [self.views[array], *values, *index])
        if op.code == "accumulate" and array is self.part.total:
            term = self.b("mul", self.b.cast(self[op.args[1]], F64), self.factor)
            return self.copy(op, [self[op.args[0]], self.b.cast(term, op.args[0].dtype)])
        return self.copy(op)


def _each(b: Builder, extents: Values, index: Values, body: Callable[[Values], None]) -> None:
    if not extents:
        body(index)
    elif isinstance(extents[0], Const) and extents[0].value <= _MOST_UNROLLED:
        for k in range(extents[0].value):
            _each(b, extents[1:], [*index, const(k)], body)
    else:
        b.loop(extents[0], (), lambda k: _each(b, extents[1:], [*index, k], body))
