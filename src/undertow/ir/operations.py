"""The table of operations. Each is declared here once, with its operands, attribute and effects.

The comment above an entry gives its form, as `code(operands) -> results`. The verifier checks IR
against this table, and analyses learn from it what an operation reads and writes. The elementwise
operations come from `scalar`, which also gives their meaning.

Distinct array values never overlap where either is written. Arrays do not flow through block
parameters or results. The indices of loads, stores and accumulates are within bounds.
"""

from enum import Enum, Flag, auto
from types import NoneType, UnionType
from typing import NamedTuple

from undertow.ir.attributes import (
    Access,
    Bounds,
    DeclaresEffects,
    External,
    Failure,
    Loop,
    SliceCopy,
    TeamReduction,
    Tiling,
    While,
    Window,
)
from undertow.ir.scalar import SCALAR
from undertow.ir.types import DType


class Operand(Enum):
    """What an operand or a result must be."""

    ARRAY = "an array"
    INDEX = "an i64"
    FLAG = "a bool"
    ELEMENT = "a number of the first operand's dtype"
    NUMBER = "a number"
    ANY = "a number or an array"


class Effect(Flag):
    """What an operation does apart from giving results. The first three concern operand 0."""

    NONE = 0
    READS = auto()
    WRITES = auto()
    RESIZES = auto()
    ALLOCATES = auto()  # Its result is a scratch array, which lives to the end of its block.
    DECLARED = auto()  # Its attribute says which operands it reads and writes.
    STOPS = auto()  # It may raise, or never end.
    ORDERED = auto()  # It prints, or talks to other threads or to a device.


class Signature(NamedTuple):
    """A list of values: one for each of `first`, and then any number like `rest`."""

    first: tuple[Operand, ...] = ()
    rest: Operand | None = None


class Operation(NamedTuple):
    operands: Signature = Signature()
    results: Signature = Signature()
    attr: type | UnionType = NoneType
    effects: Effect = Effect.NONE
    blocks: int = 0


def _of(*first: Operand, rest: Operand | None = None) -> Signature:
    return Signature(first, rest)


ARRAY, INDEX, FLAG, ELEMENT, NUMBER, ANY = Operand
_NOTHING, _NUMBERS, _ANYTHING = _of(), _of(rest=NUMBER), _of(rest=ANY)
_UPDATES = Effect.READS | Effect.WRITES

# The attribute of `mul` is True once its rounding is fixed, so that it is never made an `fma`.
# That of `mul0` is True if it scales an adjoint, so that its zero test may be omitted.
_SCALAR_ATTRS: dict[str, type | UnionType] = {
    "cast": DType,
    "bitcast": DType,
    "mul": bool | None,
    "mul0": bool | None,
    "singular": str,
}
_ELEMENTWISE = {
    code: Operation(_of(*[NUMBER] * scalar.arity), _of(NUMBER), _SCALAR_ATTRS.get(code, NoneType))
    for code, scalar in SCALAR.items()
}

_MEMORY = {
    # dim(a) -> n. The attribute is the axis.
    "dim": Operation(_of(ARRAY), _of(INDEX), int),
    # index(i, n, *shape) -> j. It wraps `i` as Python does, and tests it.
    "index": Operation(_of(INDEX, INDEX, rest=INDEX), _of(INDEX), Bounds, Effect.STOPS),
    # alloc(*shape) -> a. The attribute says whether it starts as zeros.
    "alloc": Operation(_of(rest=INDEX), _of(ARRAY), bool, Effect.ALLOCATES),
    # clone(a) -> b. The result has the shape and present contents of `a`.
    "clone": Operation(_of(ARRAY), _of(ARRAY), effects=Effect.ALLOCATES | Effect.READS),
    # load(a, *index) -> v
    "load": Operation(_of(ARRAY, rest=INDEX), _of(ELEMENT), effects=Effect.READS),
    # store(a, v, *index)
    "store": Operation(_of(ARRAY, ELEMENT, rest=INDEX), effects=Effect.WRITES),
    # accumulate(a, v, *index) -> perhaps the old value. The attribute is "add", "mul", "min" or
    # "max", or one of `SWAPS`. Iterations of a parallel loop may accumulate into the same element.
    "accumulate": Operation(_of(ARRAY, ELEMENT, rest=NUMBER), _of(rest=ELEMENT), str, _UPDATES),
    # tape() -> t. The result is an empty array of rank 1 that can grow.
    "tape": Operation(_NOTHING, _of(ARRAY), effects=Effect.ALLOCATES),
    # reserve(t, n). It makes `length(t)` at least `n`. New elements are undefined.
    "reserve": Operation(_of(ARRAY, INDEX), effects=Effect.RESIZES),
    # length(t) -> n. The result may exceed what was reserved, and never falls short of it.
    "length": Operation(_of(ARRAY), _of(INDEX)),
}

_CONTROL = {
    # if(c) -> results. Each of its two blocks yields the results.
    "if": Operation(_of(FLAG), _NUMBERS, blocks=2),
    # for(n, *inits) -> finals. For k from 0 to n - 1, the block (k, *carried) yields the next
    # carried values.
    "for": Operation(_of(INDEX, rest=NUMBER), _NUMBERS, Loop, blocks=1),
    # while(go, *inits) -> (count, *finals). The block (k, *carried) yields (go, *carried).
    "while": Operation(
        _of(FLAG, rest=NUMBER), _of(INDEX, rest=NUMBER), While | None, Effect.STOPS, blocks=1
    ),
    # parallel(*extents). The block (*indices) runs for every index, in any order. A reduction is
    # an accumulate into a scratch array of rank 0.
    "parallel": Operation(_of(INDEX, rest=INDEX), blocks=1),
    # check(ok, *values). It raises its failure unless `ok`. One without a failure only ends a GPU
    # thread's `attempt`.
    "check": Operation(_of(FLAG, rest=NUMBER), _NOTHING, Failure | None, Effect.STOPS),
    # print(*values). The attribute is a `str.format` template.
    "print": Operation(_NUMBERS, _NOTHING, str, Effect.ORDERED),
}

_CALLS = {
    # call(*args) -> results. The attribute is a `Callee`.
    "call": Operation(_ANYTHING, _NUMBERS, DeclaresEffects, Effect.DECLARED | Effect.STOPS),
    # external(*args) -> perhaps one result. It calls a C function.
    "external": Operation(_ANYTHING, _NUMBERS, External, Effect.DECLARED),
    # jvp(*args, *tangents) -> (*results, *tangents). The attribute is a `Differentiate`.
    "jvp": Operation(_ANYTHING, _NUMBERS, DeclaresEffects, Effect.DECLARED),
    # vjp(*args, *cotangents) -> (*results, *cotangents). The attribute is a `Differentiate`.
    "vjp": Operation(_ANYTHING, _NUMBERS, DeclaresEffects, Effect.DECLARED),
    # saved(a, v, *index). It says that the element holds the number `v`, or that `a` holds the
    # array `v` as it is at the end. It exists only while a kernel is being linearized.
    "saved": Operation(_of(ARRAY, ANY, rest=INDEX)),
    # linear_call(*primals, *tangents) -> tangents. It is the linear part of a call, and exists only
    # between linearizing and transposing. The attribute is a `LinearCall`.
    "linear_call": Operation(_ANYTHING, _NUMBERS, DeclaresEffects, Effect.DECLARED),
}

# These last only until complex numbers are split into floats. Until then, elementwise operations
# take complex numbers too, and an access with one more index touches one part of an element.
_COMPLEX = {
    # complex(real, imag) -> z
    "complex": Operation(_of(NUMBER, ELEMENT), _of(NUMBER)),
    # parts(z) -> (real, imag)
    "parts": Operation(_of(NUMBER), _of(NUMBER, NUMBER)),
}

# These appear only once the CPU backend has scheduled a kernel.
_CPU = {
    # access(a, *values, *index) -> values. It is a load, store or accumulate of a whole small row,
    # whose own axes `index` leaves out, or a store that bypasses the caches.
    "access": Operation(_of(ARRAY, rest=NUMBER), _of(rest=ELEMENT), Access, _UPDATES),
    # accumulate_window(a, *values, *index). It adds each value that many elements past `index` as
    # the attribute lists.
    "accumulate_window": Operation(_of(ARRAY, rest=NUMBER), _NOTHING, Window, _UPDATES),
    # append(a, v, c, *index). The lanes in which `c` holds store their `v` side by side, starting
    # at `index`, which they share.
    "append": Operation(_of(ARRAY, ELEMENT, FLAG, rest=INDEX), effects=_UPDATES),
    # copy_slice(copy, a, *leading). It moves each lane's dense slice `a[*leading]`, which is at
    # least a register long, into or out of a scratch array of rank 1.
    "copy_slice": Operation(_of(ARRAY, ARRAY, rest=INDEX), _NOTHING, SliceCopy, Effect.DECLARED),
    # count_lanes(c) -> n. All lanes get the number of those in which `c` holds.
    "count_lanes": Operation(_of(FLAG), _of(INDEX)),
    # estimate(x) -> y. The result is 1 / sqrt(x), to about 14 bits.
    "estimate": Operation(_of(NUMBER), _of(ELEMENT)),
    # lane(k) -> l. The result is the SIMD lane that runs iteration `k`, for use as a last index.
    "lane": Operation(_of(INDEX), _of(INDEX)),
    # matrix_product(c, a, b, rows, columns, steps, c0, a0, b0). The arrays are dense, and indexed
    # here as if flat. For each (cm, am) in `rows`, (cn, bn) in `columns` and (ak, bk) in `steps`,
    # it adds a[a0 + am + ak] times the vector at b[b0 + bn + bk] to the vector at c[c0 + cm + cn].
    "matrix_product": Operation(_of(*[ARRAY] * 6, *[INDEX] * 3), _NOTHING, Tiling, Effect.DECLARED),
    # position(a, *index) -> p. The result is the address of an element, divided by its size.
    "position": Operation(_of(ARRAY, rest=INDEX), _of(INDEX)),
    # prefetch(a, *index). The attribute counts cache lines. The index need not be within bounds.
    "prefetch": Operation(_of(ARRAY, rest=INDEX), _NOTHING, int),
    # read_ahead(a). Later vector loads from `a` also prefetch what lies further on.
    "read_ahead": Operation(_of(ARRAY)),
    # share(a, copies, task) -> b. The result is `a` for task 0, and else that task's private copy.
    "share": Operation(_of(ARRAY, ARRAY, INDEX), _of(ARRAY), effects=_UPDATES),
    # skew(n). The vector loop that it opens starts `n` iterations before 0, with those lanes off.
    "skew": Operation(_of(INDEX)),
}

# These appear only once the GPU backend has scheduled a kernel.
_GPU = {
    # launch(blocks). The block (thread) runs once for each thread. The attribute is the number of
    # threads in a block.
    "launch": Operation(_of(INDEX), _NOTHING, int, Effect.ORDERED, blocks=1),
    # attempt() -> results. A failure inside ends only this block, so that the thread can still
    # meet the others. The attribute is the size of the team that then gives up together, or 0.
    "attempt": Operation(_NOTHING, _NUMBERS, int, blocks=1),
    # stride(first, stop, step, *inits) -> finals. It is a `for` over range(first, stop, step).
    "stride": Operation(_of(NUMBER, ELEMENT, ELEMENT, rest=NUMBER), _NUMBERS, blocks=1),
    # combine(v) -> total. It reduces over a team of threads.
    "combine": Operation(_of(NUMBER), _of(ELEMENT), TeamReduction, Effect.ORDERED),
    # scale(n, m, s) -> (n * m) >> s. The product has 64 bits, and the rest have 32.
    "scale": Operation(_of(NUMBER, ELEMENT, ELEMENT), _of(ELEMENT)),
    # barrier(). The attribute is the size of the team that waits.
    "barrier": Operation(attr=int, effects=Effect.ORDERED),
    # healthy(). The thread gives up if an earlier launch has failed.
    "healthy": Operation(effects=Effect.STOPS),
    # fetch(cell) -> v. It brings a number to the host. The attribute says whether it also raises
    # the failure of an earlier launch.
    "fetch": Operation(_of(ARRAY), _of(ELEMENT), bool, Effect.READS | Effect.STOPS),
    # settle(). It raises the failure that a `fetch` has passed over.
    "settle": Operation(effects=Effect.STOPS),
    # recall() -> n and remember(n) keep a number between launches. The attribute names it.
    "recall": Operation(_NOTHING, _of(INDEX), int, Effect.ORDERED),
    "remember": Operation(_of(INDEX), _NOTHING, int, Effect.ORDERED),
    # print_log(log, n). It prints what threads have logged. The attribute holds their `print`s.
    "print_log": Operation(_of(ARRAY, INDEX), _NOTHING, tuple, Effect.READS | Effect.ORDERED),
}

OPERATIONS: dict[str, Operation] = (
    _ELEMENTWISE | _MEMORY | _CONTROL | _CALLS | _COMPLEX | _CPU | _GPU
)


def codes_with(effect: Effect, among: dict[str, Operation] = OPERATIONS) -> frozenset[str]:
    return frozenset(code for code, operation in among.items() if effect & operation.effects)


LOOPS = frozenset({"for", "while", "parallel"})
ALLOCATIONS = codes_with(Effect.ALLOCATES)
# These touch one element, which their last operands index.
WRITES = codes_with(Effect.WRITES, _MEMORY)
ACCESSES = WRITES | {"load"}
# These kinds of accumulate replace an integer with `v`. A "cas" has the operands (a, v, expected,
# *index), and only `expected` is replaced. They always have a result, so no pass reorders them.
SWAPS = frozenset({"exchange", "cas"})
