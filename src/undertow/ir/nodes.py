"""The IR: scalars in SSA form, explicit memory, and structured control flow.

Every operation is an `Op`, told apart by its `code`. `scalar.py` lists the elementwise ones.
The others are below, as `code(args) -> results`; all extents and indices are i64.

Memory. Distinct array values never overlap where either is written. Arrays do not flow through
block parameters or results. Indices are non-negative and in bounds.
    dim(a) -> n                      attr: the axis
    index(i, n, *shape) -> j         `i` wrapped as Python does; attr: a `Bounds`
    alloc(*shape) -> a               scratch, alive to the end of its block; attr: whether zeroed
    clone(a) -> b                    scratch with the shape and present contents of `a`
    load(a, *index) -> v
    store(a, v, *index)
    accumulate(a, v, *index)         attr: "add", "mul", "min" or "max". Parallel iterations may
                                     collide. On integers it may have a result, the old value.
    tape() -> t                      an empty array of rank 1 that can grow
    reserve(t, n)                    makes `length(t)` at least `n`; new elements are undefined
    length(t) -> n                   may exceed what was reserved, never falls short of it

Control. A block takes `params` and ends by yielding values.
    if(c) -> results                 two blocks, which yield the results
    for(n, *inits) -> finals         block (k, *carried) yields the next carried values, for k from
                                     0 to n - 1; none if n <= 0. attr: a `Loop`
    while(go, *inits) -> (count, *finals)
                                     block (k, *carried) yields (go, *carried); k counts from 0
    parallel(*extents)               block (*indices) yields nothing, and runs in any order.
                                     A reduction is an accumulate into an `alloc` of rank 0.

Effects.
    check(ok, *values)               raises attr, a `Failure`, unless `ok`
    print(*values)                   attr: a `str.format` template for the values

Functions. These take scalars and arrays, write none of the arrays, and return scalars.
    call(*args) -> results           attr: a `Callee`
    jvp(*args, *tangents) -> (*results, *tangents)         attr: a `Differentiate`
    vjp(*args, *cotangents) -> (*results, *cotangents)     attr: a `Differentiate`
There is a tangent or cotangent for each parameter in `wrt`, and for each float result.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from undertow.errors import Location, located
from undertow.ir.types import BOOL, I64, ArrayType, DType, Type


class Value:
    """A result of `op`, or a block parameter, whose `op` is None. `name` is for display only."""

    __slots__ = ("dtype", "name", "op", "type")

    def __init__(self, type: Type, name: str = "", op: "Op | None" = None) -> None:
        self.type = type
        self.dtype: DType = type if isinstance(type, DType) else type.dtype
        self.name = name
        self.op = op

    @property
    def is_array(self) -> bool:
        return self.type is not self.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self.type.shape if isinstance(self.type, ArrayType) else ()

    def __repr__(self) -> str:
        return f"<{self.name or (self.op.code if self.op else 'param')}: {self.type}>"


class Const(Value):
    """A literal, usable in any block. `const` makes them, one per value, so compare with `is`."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, value: Any, dtype: DType) -> None:
        super().__init__(dtype)
        self.value = value

    def __repr__(self) -> str:
        return f"{self.dtype}({self.value!r})"


_constants: dict[tuple[DType, str], Const] = {}


def const(value: Any, dtype: DType = I64) -> Value:
    """`value` rounded or wrapped to `dtype`, and held as a Python bool, int or float."""
    if dtype.is_float:
        value = float(value)
        if dtype.size < 8:
            with np.errstate(over="ignore"):
                value = float(dtype.numpy.type(value))
    elif dtype is BOOL:
        value = bool(value)
    else:
        span = 1 << 8 * dtype.size
        low = -span // 2 if dtype.kind == "i" else 0
        value = (int(value) - low) % span + low
    key = (dtype, repr(value))
    return _constants.get(key) or _constants.setdefault(key, Const(value, dtype))


TRUE, FALSE, ZERO, ONE = const(True, BOOL), const(False, BOOL), const(0), const(1)


class Op:
    """One operation. The module's docstring gives the meaning of its fields for each code."""

    __slots__ = ("args", "attr", "blocks", "code", "loc", "results")

    def __init__(
        self,
        code: str,
        args: Sequence[Value],
        types: Sequence[Type] = (),
        blocks: Sequence["Block"] = (),
        attr: Any = None,
        loc: Location | None = None,
    ) -> None:
        self.code = code
        self.args = tuple(args)
        self.results = tuple([Value(type, "", self) for type in types])
        self.blocks = tuple(blocks)
        self.attr = attr
        self.loc = loc

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def body(self) -> "Block":
        return self.blocks[0]

    @property
    def indices(self) -> tuple[Value, ...]:
        """The index of a load, store or accumulate."""
        return self.args[1:] if self.code == "load" else self.args[2:]

    def __repr__(self) -> str:
        return f"<{self.code} {self.args}>"


@dataclass(eq=False, slots=True)
class Block:
    params: tuple[Value, ...] = ()
    ops: list[Op] = field(default_factory=list)
    yields: tuple[Value, ...] = ()

    def walk(self) -> Iterator[Op]:
        """Every operation at any depth, each before those inside it."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(eq=False)
class Function:
    """A block that uses nothing from outside. A kernel yields nothing: it writes arrays."""

    name: str
    body: Block

    @property
    def params(self) -> tuple[Value, ...]:
        return self.body.params


class Loop(NamedTuple):
    """How a `for` runs."""

    reverse: bool = False  # k falls from n - 1 to 0
    independent: bool = False  # it was parallel: iterations meet only in accumulates
    lanes: int = 0  # run as SIMD vectors of this many iterations


class Atomic(str):
    """The kind of an accumulate that a backend has found other threads may contend for."""


class Failure(NamedTuple):
    """An error that running code may raise. `template` is formatted with the values it reports."""

    error: type[Exception]
    template: str

    def at(self, loc: Location | None, values: Sequence[Any]) -> Exception:
        return self.error(located(self.template.format(*values), loc))


class Bounds(NamedTuple):
    """The test in an `index`, whose failure reports (i, n, *shape)."""

    failure: Failure | None  # None: wrap, but do not test
    required: bool = True  # test even if the result is unused


@dataclass(eq=False)
class Callee:
    """A func that was not inlined: it has custom rules, or is too rarely run to be worth it.

    Rules are traced on demand, since one usually calls the func itself. `jvp` maps (*params,
    *tangents) to (*results, *tangents); `vjp` maps (*params, *results, *cotangents) to the
    parameters' cotangents. Only float scalars have tangents and cotangents, except that `jvp` also
    takes a tangent for each float array.
    """

    function: Function
    jvp: Callable[[], Function] | None = None
    vjp: Callable[[], Function] | None = None
    outline: bool = False  # backends keep it a real call; it takes only scalars


class Differentiate(NamedTuple):
    """A transform inside a kernel, with respect to the float scalar parameters at `wrt`."""

    function: Function
    wrt: tuple[int, ...]


LOOPS = frozenset({"for", "while", "parallel"})
WRITES = frozenset({"store", "accumulate"})
ACCESSES = WRITES | {"load"}
ALLOCATIONS = frozenset({"alloc", "clone", "tape"})


def free_values(op: Op) -> list[Value]:
    """What the blocks of `op` use from outside, constants aside, in order of first use."""
    defined: set[Value] = set()
    free: dict[Value, None] = {}

    def visit(block: Block) -> None:
        defined.update(block.params)
        for inner in block.ops:
            free.update((v, None) for v in inner.args if v not in defined)
            for nested in inner.blocks:
                visit(nested)
            defined.update(inner.results)
        free.update((v, None) for v in block.yields if v not in defined)

    for block in op.blocks:
        visit(block)
    return [v for v in free if not isinstance(v, Const)]


def carried(op: Op) -> list[tuple[Value, Value, Value, Value]]:
    """(initial value, parameter, next value, result) for each variable that a loop carries."""
    if op.code not in ("for", "while"):
        return []
    skip = op.code == "while"
    body = op.body
    columns = op.args[1:], body.params[1:], body.yields[skip:], op.results[skip:]
    return list(zip(*columns, strict=True))
