"""Wraps and tests indices in SIMD code."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from undertow.analysis.nest import Nest
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.backends.cpu.emit.simd import Register, Simd, Varying, as_register
from undertow.backends.llvm.text import Operand, i32, i64, integers, vector, zero
from undertow.ir.attributes import Bounds
from undertow.ir.nodes import Block, Function, Value
from undertow.ir.types import BOOL, I32, I64, U64
from undertow.ir.verify import compiler_pass

_LARGEST_I32 = 2**31 - 1


def loaded_indices(block: Block) -> set[Value]:
    """Returns the loaded values that are used directly as indices."""
    found = set()
    for op in block.walk():
        if op.code == "index":
            value = op.args[0]
            if value.op and value.op.code == "cast":
                value = value.op.args[0]
            if value.op and value.op.code in ("load", "access") and value.dtype in (I32, I64):
                found.add(value)
    return found


class _ShortBounds(Bounds):
    """The bounds of an `index` whose extent fits in 31 bits."""


@compiler_pass
def mark_short_extents(function: Function, shape_facts: ShapeFacts) -> None:
    """Marks, in place, each `index` that can be tested in 32 bits."""
    if loaded_indices(function.body):
        ranges = Ranges(Nest(function.body), shape_facts)
        for op in ranges.nest.order:
            if op.code == "index" and ranges.nonnegative(-ranges[op.args[1]] + _LARGEST_I32):
                op.attr = _ShortBounds(*op.attr)


def detect_consecutive(
    simd: Simd, columns: Sequence[Operand], firsts: Sequence[Operand]
) -> list[Varying]:
    """Returns loaded indices, together with a run-time test of whether they are consecutive.

    Indices in memory are often consecutive, as a mesh's are, and the test is cheap. The columns of
    one row share a test, so that the accesses that use them can share a branch.
    """
    out, element = simd.out, columns[0].element
    mismatch, is_small = zero(columns[0].type), Operand("i1", "true")
    for column, first in zip(columns, firsts, strict=True):
        ramp = out.binary("add", simd.as_vector(first), integers(range(simd.lanes), element))
        mismatch = out.binary("or", mismatch, out.binary("xor", column, ramp))
        is_small = out.binary(
            "and", is_small, out.compare("icmp ult", first, i32(_LARGEST_I32 - 64))
        )
    differs = simd.enabled_where(out.compare("icmp ne", mismatch, zero(mismatch.type)))
    linear_if = out.binary("and", is_small, simd.negated(simd.any(differs)))
    return [
        Varying(lambda c=column: c, out.convert("zext", first, "i64"), 1, linear_if, column)  # type: ignore[misc]
        for column, first in zip(columns, firsts, strict=True)
    ]


def checked_index(
    simd: Simd,
    raw: Register,
    extent: Register,
    bounds: Bounds,
    require: Callable[[Register], None],
) -> Register:
    """Wraps and tests an index. The common case, in bounds and not negative, is one comparison."""
    out = simd.out

    def wrapped() -> Register:
        negative = simd.compute("lt", I64, [as_register(simd.as_operand(raw)), i64(0)], BOOL)
        shift = simd.compute("select", I64, [negative, extent, i64(0)], I64)
        return simd.compute("add", I64, [as_register(simd.as_operand(raw)), shift], I64)

    def inside(index: Register) -> Register:
        return simd.compute("lt", U64, [index, extent], BOOL)

    def tested() -> Register:
        index = wrapped()
        if bounds.failure:
            require(inside(index))
        return index

    def check() -> None:
        tested()

    if isinstance(raw, Varying) and raw.base and isinstance(extent, Operand):
        last = simd.as_operand(
            inside(out.binary("add", raw.base, i64(raw.step * (simd.lanes - 1))))
        )
        if raw.source and raw.linear_if:
            column = raw if isinstance(bounds, _ShortBounds) else replace(raw, source=raw.build())
            return _checked_column(simd, column, extent, last, lambda: simd.as_operand(tested()))
        is_in_bounds = out.binary("and", simd.as_operand(inside(raw.base)), last)
        is_in_bounds = (
            out.binary("and", is_in_bounds, raw.linear_if) if raw.linear_if else is_in_bounds
        )
        out.branch(is_in_bounds, tuple, check, likely=True)
        return Varying(lambda: simd.as_vector(wrapped()), raw.base, raw.step, is_in_bounds)
    if not bounds.failure:
        return wrapped()
    raw = as_register(simd.as_vector(raw) if isinstance(extent, Varying) else simd.as_operand(raw))
    is_in_bounds = simd.negated(simd.failing(inside(raw))[0])
    fast, slow = lambda: [simd.as_operand(raw)], lambda: [simd.as_operand(tested())]
    return as_register(out.branch(is_in_bounds, fast, slow, likely=True)[0])


def _checked_column(
    simd: Simd, raw: Varying, extent: Operand, is_inside: Operand, tested: Callable[[], Operand]
) -> Varying:
    """Wraps and tests an index from `detect_consecutive`, in the width in which it was loaded."""
    out, column = simd.out, raw.source
    assert column and raw.linear_if

    def one_by_one() -> list[Operand]:
        limit = simd.as_vector(out.convert("trunc", extent, column.element))
        outside = simd.any(simd.enabled_where(out.compare("icmp uge", column, limit)))
        slow = lambda: [out.convert("trunc", tested(), column.type)]  # noqa: E731
        return out.branch(simd.negated(outside), lambda: [column], slow, likely=True)

    (index,) = out.branch(out.binary("and", raw.linear_if, is_inside), lambda: [column], one_by_one)
    return replace(
        raw, build=lambda: out.convert("zext", index, vector("i64", simd.lanes)), source=index
    )
