"""Makes a derivative kernel carry several directions, along a new last axis of its shadows.

    for i in parallel(n):               for i in parallel(n):
        c = cos(x[i])           ->          c = cos(x[i])
        y_tan[i] = c * x_tan[i]             for k in range(count):
                                                y_tan[i, k] = c * x_tan[i, k]

What is the same in all directions runs once, the kernel's branches and loops included. Each stretch
of the rest gets a loop over the directions, and a number that outlives its stretch is kept in a row
of scratch memory. A few directions are unrolled, so that those rows become registers and the SIMD
lanes stay on the kernel's own loops.
"""

from collections import ChainMap, Counter
from collections.abc import Collection, Sequence
from typing import Any

from undertow.analysis.directions import wide_values
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Block, Function, Op, Value, carried, const
from undertow.ir.operations import ACCESSES, ALLOCATIONS
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import ArrayType, DType
from undertow.ir.verify import compiler_pass
from undertow.passes.inline import inline
from undertow.passes.simplify import simplify

MOST_UNROLLED = 8  # Up to this many directions, a kernel is compiled for their exact number.
_MOST_UNROLLED_OPS = 1500

_Moves = Sequence[tuple[Value, Value]]  # Each has a row of scratch, and the old value to put in it.


class Direction(Rewriter):
    """Builds operations for the direction `k`."""

    def __init__(self, widener: "_Widener", k: Value) -> None:
        super().__init__(widener.b)
        self.widener, self.k = widener, k
        env: Any = ChainMap({}, widener.env)
        self.env = env

    @staticmethod
    def dtype(old: DType) -> DType:
        """Returns the type that a value which differs between directions gets."""
        return old

    @staticmethod
    def opened(function: Function, positions: Collection[int]) -> Function:
        """Inlines the calls that need not run once for each direction."""
        while True:
            wide = wide_values(function.body, [function.params[k] for k in positions])
            calls = {op for op in wide.opaque if op.code == "call" and not op.attr.has_rules}
            if not calls:
                return function
            function = inline(function, calls.__contains__)

    def operand(self, old: Value) -> Value:
        """Returns what to write in wide memory for `old`."""
        return self[old]

    def index(self, array: Value, index: Values) -> list[Value]:
        """Returns the place of this direction's element in what was `array`."""
        if array.op and array.op.code == "tape":
            return [self.b("add", self.b("mul", index[0], self.widener.count), self.k)]
        return [*index, self.k]

    def visit(self, op: Op) -> Values:
        arrays = [arg for arg in op.args if arg in self.widener.arrays]
        if not arrays:
            return self.copy(op)
        if op.code in ("dim", "length", "reserve"):
            return self.widener.measure(op, self.all(op.args))
        if op.code in ACCESSES:
            head = self.all(op.args[: len(op.args) - len(op.indices)])
            return self.copy(op, head + self.index(arrays[0], self.all(op.indices)))
        # The IR has no views, so an operation on a whole array is given a copy of its part.
        b = self.b
        parts = {a: b.alloc(a.dtype, b.dims(self[a])[:-1], zeroed=False) for a in arrays}
        for array, part in parts.items():
            self._move(array, part, is_back=False)
        results = self.copy(op, [parts.get(arg) or self[arg] for arg in op.args])
        for array in (array for array in op.writes if array in parts):
            self._move(array, parts[array], is_back=True)
        return results

    def _move(self, array: Value, part: Value, is_back: bool) -> None:
        b, wide = self.b, self[array]

        def move(index: Values) -> None:
            if is_back:
                b.store(wide, b.load(part, index), [*index, self.k])
            else:
                b.store(part, b.load(wide, [*index, self.k]), index)

        b.parallel(b.dims(part), move)


class StrongDirection(Direction):
    """Gives products the zero tests that a forward derivative omits. See Note [Strong zeros]."""

    def visit(self, op: Op) -> Values:
        if op.code not in ("mul", "fma") or not op.result.dtype.is_float:
            return super().visit(op)
        left, right, *addend = self.all(op.args)
        code = "mul" if self.widener.wide.isdisjoint(op.args[:2]) else "mul0"
        product = self.b(code, left, right)
        return (self.b("add", product, *addend) if addend else product,)


def widened_parameters(
    function: Function, positions: Collection[int], kind: type[Direction] = Direction
) -> tuple[int, ...]:
    """Returns `positions`, and those of the arrays that get a value from them."""
    function = kind.opened(function, positions)
    wide = wide_values(function.body, [function.params[k] for k in positions])
    return tuple(k for k, param in enumerate(function.params) if param in wide.values)


@compiler_pass
def widen(
    function: Function,
    positions: Collection[int],
    count: int | None,
    kind: type[Direction] = Direction,
) -> Function:
    """Gives an axis of `count` directions, or of any number, to the `widened_parameters`."""
    function = kind.opened(function, positions)
    widener = _Widener(function, positions, count, kind)
    widener.block(function.body, widener.b.root.params)
    return simplify(Function(function.name, widener.b.root))


class _Widener(Rewriter):
    """Copies what all directions share, and holds the rest back until `flush`."""

    def __init__(
        self,
        function: Function,
        positions: Collection[int],
        count: int | None,
        kind: type[Direction],
    ) -> None:
        olds, body = function.params, function.body
        params = [
            Value(ArrayType(kind.dtype(p.dtype), (*p.shape, count)), p.name)
            if k in positions
            else p
            for k, p in enumerate(olds)
        ]
        super().__init__(Builder(params))
        self.kind, first = kind, params[min(positions)]
        self.count = self.b.dim(first, len(first.shape) - 1)
        self.arrays = {olds[k] for k in positions}  # These have been given their new axis.
        self.wide, self.opaque = wide_values(body, self.arrays)
        self.unrolled = count if count and count * len(self.wide) <= _MOST_UNROLLED_OPS else 0
        self.rows: dict[Value, Value] = {}
        self.pending: list[Op] = []
        self.uses, self.last_users = _count_uses(body.ops), _last_users(body)

    def visit(self, op: Op) -> Values:
        if all(self.wide.isdisjoint((*each.args, *each.results)) for each in op.walk()):
            return self.copy(op)
        if op in self.opaque:
            self.pending.append(op)
            self.flush()  # It may read an array that the next shared operation writes.
        elif op.blocks:
            return self.region(op)
        elif op.code in ALLOCATIONS:
            return (self.allocation(op),)
        elif op.code in ("dim", "length", "reserve"):
            return self.measure(op, self.all(op.args))
        else:
            self.pending.append(op)
        return op.results

    def measure(self, op: Op, args: Values) -> Values:
        """Builds a `dim`, `length` or `reserve`. A tape keeps its directions side by side."""
        if op.code == "length":
            return (self.b("floordiv", self.b.length(args[0]), self.count),)
        if op.code == "reserve":
            args = [args[0], self.b("mul", args[1], self.count)]
        return self.copy(op, args)

    def allocation(self, op: Op) -> Value:
        b, dtype, args = self.b, self.kind.dtype(op.result.dtype), self.all(op.args)
        self.arrays.add(op.result)
        if op.code == "tape":
            return b.emit("tape", (), [ArrayType(dtype, (None,))]).result
        if op.code == "alloc":
            return b.alloc(dtype, [*args, self.count], op.attr)
        self.flush()
        if op.args[0] in self.arrays:
            return b.clone(args[0])
        copier = Builder()
        copier.copy(op.result, op.args[0])
        self.env[op.result] = b.alloc(dtype, [*b.dims(args[0]), self.count], zeroed=False)
        self.run(copier.root.ops)
        self.flush()
        return self[op.result]

    def row(self, old: Value, region: Op | None = None, sources: Values = ()) -> Value:
        """Finds scratch for a number. It takes that of a source which `region` is last to use."""
        spare = [v for v in sources if v in self.rows and self.last_users.get(v) is region]
        if spare:
            del self.last_users[spare[0]]
            self.rows[old] = self.rows[spare[0]]
        else:
            self.rows[old] = self.b.alloc(self.kind.dtype(old.dtype), [self.count], zeroed=False)
        return self.rows[old]

    def shared(self, olds: Values, keys: Values) -> list[Value]:
        """Returns those of `olds` whose `keys` are the same in all directions."""
        return [old for old, key in zip(olds, keys, strict=True) if key not in self.wide]

    def block(self, block: Block, args: Values, moves: _Moves = ()) -> None:
        self.env.update(zip(self.shared_parameters(block), args, strict=True))
        self.run(block.ops)
        self.flush(moves)

    def shared_parameters(self, block: Block) -> list[Value]:
        return [p for p in block.params if p.is_array or p not in self.wide]

    def region(self, op: Op) -> Values:
        results = iter(self.branch(op) if op.code == "if" else self.loop(op))
        return [old if old in self.wide else next(results) for old in op.results]

    def branch(self, op: Op) -> Values:
        self.flush()
        rows = {
            k: self.row(result, op, [block.yields[k] for block in op.blocks])
            for k, result in enumerate(op.results)
            if result in self.wide
        }

        def arm(block: Block) -> Values:
            self.block(block, (), [(row, block.yields[k]) for k, row in rows.items()])
            return self.all(self.shared(block.yields, op.results))

        then, otherwise = op.blocks
        return self.b.branch(self[op.args[0]], lambda: arm(then), lambda: arm(otherwise))

    def loop(self, op: Op) -> Values:
        b, old = self.b, op.body
        columns = [column for column in carried(op) if column[1] in self.wide]
        uses, rows = _count_uses([op]), []
        for initial, param, _, result in columns:
            rows.append(self.row(param, op, [initial] if uses[initial] == 1 else []))
            self.rows[result] = rows[-1]
        self.flush([(row, column[0]) for row, column in zip(rows, columns, strict=True)])
        params = [Value(p.type, p.name) for p in self.shared_parameters(old)]
        with b.block(params, is_loop=True) as body:
            self.block(old, params, [(row, c[2]) for row, c in zip(rows, columns, strict=True)])
            body.yields = tuple(self.all(self.shared(old.yields, op.results)))
        b.loc = op.loc
        args = self.all(self.shared(op.args, old.params))
        types = [v.type for v in self.shared(op.results, op.results)]
        return b.emit(op.code, args, types, (body,), op.attr).results

    def flush(self, moves: _Moves = ()) -> None:
        """Builds the operations that were held back, and then `moves`, for each direction."""
        b, ops, self.pending = self.b, self.pending, []
        moves = [(row, old) for row, old in moves if self.rows.get(old) is not row]
        uses = _count_uses(ops) + Counter(old for _, old in moves)
        given = [old for old in uses if old in self.rows]
        kept = [old for op in ops for old in op.results if uses[old] < self.uses[old]]
        moves = [*moves, *((self.row(old), old) for old in kept)]

        def build(k: Value) -> None:
            direction = self.kind(self, k)
            direction.env.update({old: b.load(self.rows[old], [k]) for old in given})
            direction.run(ops)
            for row, old in moves:
                b.store(row, direction.operand(old), [k])

        if (ops or moves) and not self.unrolled:
            b.loop(self.count, (), build)
        for k in range(self.unrolled):
            build(const(k))


def _last_users(block: Block) -> dict[Value, Op]:
    """Returns the last operation of its own block that uses each value, unless that is yielded."""
    found, own = {}, {*block.params, *(result for op in block.ops for result in op.results)}
    for op in block.ops:
        found.update(dict.fromkeys(own.intersection(_count_uses([op])), op))
        for inner in op.blocks:
            found.update(_last_users(inner))
    for value in own.intersection(block.yields):
        found.pop(value, None)
    return found


def _count_uses(ops: Sequence[Op]) -> Counter[Value]:
    inner = [each for op in ops for each in op.walk()]
    uses = Counter(arg for op in inner for arg in op.args)
    uses.update(old for op in inner for block in op.blocks for old in block.yields)
    return uses
