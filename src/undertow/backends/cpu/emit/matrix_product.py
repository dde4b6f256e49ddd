"""Emits the register-tiled loops of a `matrix_product`, once for each tiling.

A gap is stored as a zero, which leaves a sum as it is unless the other factor is infinite or NaN.
So a tile that comes out as NaN is computed again, with a test for gaps at each step.
"""

from collections.abc import Sequence
from functools import partial, reduce

from undertow.backends.cpu.emit.unit import KernelUnit
from undertow.backends.llvm.arithmetic import arithmetic
from undertow.backends.llvm.text import (
    FunctionBuilder,
    Operand,
    i64,
    literal,
    type_of,
    vector,
    zero,
)
from undertow.ir.attributes import Gaps, Tiling
from undertow.ir.types import DType

_PANEL_BYTES = 36 << 10  # The vectors that all rows use in turn must fit in the first cache.
_MOST_STEPS = 256  # Longer sums are added up in blocks, which also limits their rounding error.
_PARAMETERS = [
    *(Operand("ptr", f"%{name}") for name in ("c", "a", "b", "rows", "columns", "steps")),
    *(Operand("i64", f"%{name}") for name in "mnk"),
]
_C, _A, _B, _ROWS, _COLUMNS, _STEPS, _M, _N, _K = _PARAMETERS


def product_routine(unit: KernelUnit, dtype: DType, tiling: Tiling) -> str:
    """Names a function of the three operands, the three tables, and the tables' lengths."""
    kind = tiling.rows, tiling.vectors, tiling.broadcast_gaps.name, tiling.vector_gaps.name
    name = "_".join(map(str, ("matrix_product", dtype, *kind, tiling.overwrites)))
    unit.add_routine(name, _PARAMETERS, lambda out: _Kernel(out, dtype, tiling).emit())
    return name


class _Kernel:
    def __init__(self, out: FunctionBuilder, dtype: DType, tiling: Tiling) -> None:
        self.out, self.dtype, self.tiling = out, dtype, tiling
        self.element, self.vector = type_of(dtype), type_of(dtype, tiling.lanes)

    def emit(self) -> None:
        out, tiling = self.out, self.tiling
        most = min(_MOST_STEPS, _PANEL_BYTES // (tiling.vectors * tiling.lanes * self.dtype.size))
        blocks = out.binary("udiv", out.binary("add", _K, i64(most - 1)), i64(most))
        blocks = out.intrinsic("umax", blocks, i64(1))
        self.zeros = out.alloca(self.vector, zero(self.vector), align=64)

        def block(n: Operand) -> Sequence[Operand]:
            ends = (out.binary("mul", v, _K) for v in (n, out.binary("add", n, i64(1))))
            self.is_first = out.compare("icmp eq", n, i64(0))
            self.start, self.stop = (out.binary("udiv", end, blocks) for end in ends)
            return out.counted_loop(i64(0), _N, tiling.vectors, (), self.panel)

        out.counted_loop(i64(0), blocks, 1, (), block)

    def entry(self, table: Operand, row: Operand, column: int) -> Operand:
        out = self.out
        return out.load(
            "i64", out.offset("i64", out.offset("[2 x i64]", table, row), i64(column)), 8
        )

    def at(self, base: Operand, offset: Operand) -> Operand:
        return self.out.offset(self.element, base, offset)

    def clamped(self, first: Operand, count: int, limit: Operand) -> list[Operand]:
        """Returns the next `count` numbers. The last one below `limit` stands for later ones."""
        out = self.out
        last = out.binary("sub", limit, i64(1))
        return [out.intrinsic("smin", out.binary("add", first, i64(n)), last) for n in range(count)]

    def panel(self, column: Operand) -> Sequence[Operand]:
        columns = self.clamped(column, self.tiling.vectors, _N)
        bases = [self.at(_B, self.entry(_COLUMNS, n, 1)) for n in columns]
        tile = partial(self.tile, column=column, columns=columns, bases=bases)
        return self.out.counted_loop(i64(0), _M, self.tiling.rows, (), tile)

    def tile(
        self, row: Operand, column: Operand, columns: list[Operand], bases: list[Operand]
    ) -> Sequence[Operand]:
        out, tiling = self.out, self.tiling
        rows = self.clamped(row, tiling.rows, _M)
        sums = self.sums([self.at(_A, self.entry(_ROWS, m, 1)) for m in rows], bases, False)

        def add_all() -> None:
            offsets = [self.entry(_COLUMNS, n, 0) for n in columns]
            exist = [self.exists(column, n, _N) for n in range(len(columns))]
            for m, number in enumerate(rows):
                target, is_row = self.at(_C, self.entry(_ROWS, number, 0)), self.exists(row, m, _M)
                for n, offset in enumerate(offsets):
                    add = partial(self.add, self.at(target, offset), sums[m * len(columns) + n])
                    out.branch(out.binary("and", is_row, exist[n]), add)

        def add_carefully(m: Operand, n: Operand) -> Sequence[Operand]:
            a, b = self.at(_A, self.entry(_ROWS, m, 1)), self.at(_B, self.entry(_COLUMNS, n, 1))
            (total,) = self.sums([a], [b], True)
            self.add(
                self.at(self.at(_C, self.entry(_ROWS, m, 0)), self.entry(_COLUMNS, n, 0)), total
            )
            return ()

        def repeat() -> None:
            m, n = (out.binary("add", numbers[-1], i64(1)) for numbers in (rows, columns))
            out.counted_loop(
                row,
                m,
                1,
                (),
                lambda r: out.counted_loop(column, n, 1, (), partial(add_carefully, r)),
            )

        if tiling.broadcast_gaps is tiling.vector_gaps is Gaps.NONE:
            add_all()
            return ()
        pairs = zip(sums, reversed(sums[len(sums) // 2 :]), strict=False)
        nans = reduce(partial(out.binary, "or"), [out.compare("fcmp uno", *p) for p in pairs])
        mask = out.bits(nans)
        return out.branch(
            out.compare("icmp eq", mask, zero(mask.type)), add_all, repeat, likely=True
        )

    def exists(self, first: Operand, offset: int, limit: Operand) -> Operand:
        return self.out.compare("icmp slt", self.out.binary("add", first, i64(offset)), limit)

    def add(self, pointer: Operand, total: Operand) -> None:
        source = (
            self.out.select(self.is_first, self.zeros, pointer)
            if self.tiling.overwrites
            else pointer
        )
        old = self.out.load(self.vector, source, self.dtype.size)
        self.out.store(self.out.binary("fadd", old, total), pointer, self.dtype.size)

    def sums(self, rows: list[Operand], columns: list[Operand], skips_gaps: bool) -> list[Operand]:
        """Returns the sum over the present block of steps, for each row and each vector."""
        out, dtype, tiling = self.out, self.dtype, self.tiling

        def step(k: Operand, *sums: Operand) -> list[Operand]:
            across, along = self.entry(_STEPS, k, 0), self.entry(_STEPS, k, 1)
            vectors = [out.load(self.vector, self.at(b, along), dtype.size) for b in columns]
            following: list[Operand] = []
            for base in rows:
                a = out.splat(
                    out.load(self.element, self.at(base, across), dtype.size), tiling.lanes
                )
                for b in vectors:
                    old = sums[len(following)]
                    new = arithmetic(out, "fma", dtype, [a, b, old], dtype)
                    for factor, gaps in ((a, tiling.broadcast_gaps), (b, tiling.vector_gaps)):
                        if skips_gaps and gaps is not Gaps.NONE:
                            new = out.select(self.is_gap(factor, gaps), old, new)
                    following.append(new)
            return following

        zeros = [literal(0, dtype, tiling.lanes)] * (len(rows) * len(columns))
        return out.counted_loop(self.start, self.stop, 1, zeros, step)

    def is_gap(self, factor: Operand, gaps: Gaps) -> Operand:
        if gaps is Gaps.ZEROS:
            return self.out.compare("fcmp oeq", factor, zero(factor.type))
        bits = self.out.convert("bitcast", factor, vector(f"i{8 * self.dtype.size}", factor.lanes))
        return self.out.compare("icmp eq", bits, zero(bits.type))
