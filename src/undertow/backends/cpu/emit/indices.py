"""Wraps and tests indices in SIMD code."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from undertow.analysis.nest import Nest
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.backends.cpu.emit.simd import Register, Simd, Wide, held
from undertow.backends.llvm.text import V, i32, i64, integers, vector, zero
from undertow.ir.nodes import Block, Bounds, Function, Value
from undertow.ir.types import BOOL, I32, I64, U64
from undertow.ir.verify import compiler_pass

_LARGEST = 2**31 - 1


def loaded_indices(block: Block) -> set[Value]:
    """The loaded values that are used as indices as they are."""
    found = set()
    for op in block.walk():
        if op.code == "index":
            value = op.args[0]
            if value.op and value.op.code == "cast":
                value = value.op.args[0]
            if value.op and value.op.code in ("load", "access") and value.dtype in (I32, I64):
                found.add(value)
    return found


class _Short(Bounds):
    """Of an extent that fits in 31 bits."""


@compiler_pass
def mark_short_extents(function: Function, shape_facts: ShapeFacts) -> None:
    """Works in place."""
    if loaded_indices(function.body):
        ranges = Ranges(Nest(function.body), shape_facts)
        for op in ranges.nest.order:
            if op.code == "index" and ranges.nonnegative(-ranges[op.args[1]] + _LARGEST):
                op.attr = _Short(*op.attr)


def perhaps_ramps(simd: Simd, columns: Sequence[V], firsts: Sequence[V]) -> list[Wide]:
    """Indices from memory often run in order, as a mesh's do, and testing for that is cheap.

    The columns of one row share a test, so that the accesses that they lead to can share a branch.
    """
    out, element = simd.out, columns[0].element
    astray, is_plain = zero(columns[0].type), V("i1", "true")
    for column, first in zip(columns, firsts, strict=True):
        ramp = out.binary("add", simd.wide(first), integers(range(simd.lanes), element))
        astray = out.binary("or", astray, out.binary("xor", column, ramp))
        is_plain = out.binary("and", is_plain, out.compare("icmp ult", first, i32(_LARGEST - 64)))
    differs = simd.narrowed(out.compare("icmp ne", astray, zero(astray.type)))
    when = out.binary("and", is_plain, simd.negated(simd.any(differs)))
    return [
        Wide(lambda c=column: c, out.convert("zext", first, "i64"), 1, when, column)  # type: ignore[misc]
        for column, first in zip(columns, firsts, strict=True)
    ]


def checked(
    simd: Simd,
    raw: Register,
    extent: Register,
    bounds: Bounds,
    require: Callable[[Register], None],
) -> Register:
    """The common case, in bounds and not negative, costs one unsigned comparison."""
    out = simd.out

    def wrapped() -> Register:
        negative = simd.compute("lt", I64, [held(simd.whole(raw)), i64(0)], BOOL)
        shift = simd.compute("select", I64, [negative, extent, i64(0)], I64)
        return simd.compute("add", I64, [held(simd.whole(raw)), shift], I64)

    def inside(index: Register) -> Register:
        return simd.compute("lt", U64, [index, extent], BOOL)

    def tested() -> Register:
        index = wrapped()
        if bounds.failure:
            require(inside(index))
        return index

    def check() -> None:
        tested()

    if isinstance(raw, Wide) and raw.base and isinstance(extent, V):
        last = simd.whole(inside(out.binary("add", raw.base, i64(raw.step * (simd.lanes - 1)))))
        if raw.source and raw.when:
            column = raw if isinstance(bounds, _Short) else replace(raw, source=raw.build())
            return _checked_column(simd, column, extent, last, lambda: simd.whole(tested()))
        plain = out.binary("and", simd.whole(inside(raw.base)), last)
        plain = out.binary("and", plain, raw.when) if raw.when else plain
        out.branch(plain, tuple, check, likely=True)
        return Wide(lambda: simd.wide(wrapped()), raw.base, raw.step, plain)
    if not bounds.failure:
        return wrapped()
    raw = held(simd.wide(raw) if isinstance(extent, Wide) else simd.whole(raw))
    plain = simd.negated(simd.failing(inside(raw))[0])
    fast, slow = lambda: [simd.whole(raw)], lambda: [simd.whole(tested())]
    return held(out.branch(plain, fast, slow, likely=True)[0])


def _checked_column(
    simd: Simd, raw: Wide, extent: V, is_inside: V, tested: Callable[[], V]
) -> Wide:
    """One from `perhaps_ramps`. It stays as narrow as its source."""
    out, column = simd.out, raw.source
    assert column and raw.when

    def one_by_one() -> list[V]:
        limit = simd.wide(out.convert("trunc", extent, column.element))
        outside = simd.any(simd.narrowed(out.compare("icmp uge", column, limit)))
        slow = lambda: [out.convert("trunc", tested(), column.type)]  # noqa: E731
        return out.branch(simd.negated(outside), lambda: [column], slow, likely=True)

    (index,) = out.branch(out.binary("and", raw.when, is_inside), lambda: [column], one_by_one)
    return replace(
        raw, build=lambda: out.convert("zext", index, vector("i64", simd.lanes)), source=index
    )
