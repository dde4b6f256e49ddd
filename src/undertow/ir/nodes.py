"""The IR: scalars in SSA form, explicit memory, and structured control flow.

Every operation is an `Op`, told apart by its `code`. `operations` lists them all.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from undertow.errors import Location
from undertow.ir.attributes import DeclaresEffects
from undertow.ir.operations import Effect, codes_with
from undertow.ir.scalar import SCALAR
from undertow.ir.types import BOOL, I64, ArrayType, DType, Type

Derivation = TypeVar("Derivation", bound=Callable[..., Any])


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
        return f"{self.dtype}({_spell(self.value)})"


class Chosen(Value):
    """The array `options[selector]`. It is never in IR: the builder turns a use into an `if`."""

    __slots__ = ("options", "selector")

    def __init__(self, selector: Value, options: Sequence[Value]) -> None:
        columns = zip(*(array.shape for array in options), strict=True)
        shape = tuple(extents[0] if len(set(extents)) == 1 else None for extents in columns)
        super().__init__(ArrayType(options[0].dtype, shape))
        self.selector, self.options = selector, tuple(options)


def _spell(number: Any) -> str:
    """Like `repr`, but it shows the sign of a NaN, which `copysign` can tell."""
    if isinstance(number, complex):
        return f"{_spell(number.real)}, {_spell(number.imag)}"
    return "-nan" if number != number and math.copysign(1, number) < 0 else repr(number)


_constants: dict[tuple[DType, str], Const] = {}


def const(value: Any, dtype: DType = I64) -> Value:
    """Returns the constant for `value`, rounded or wrapped to `dtype`."""
    if dtype.is_complex:
        with np.errstate(over="ignore"):
            value = complex(dtype.numpy.type(value))
    elif dtype.is_float:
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
    key = (dtype, _spell(value))
    return _constants.get(key) or _constants.setdefault(key, Const(value, dtype))


TRUE, FALSE, ZERO, ONE = const(True, BOOL), const(False, BOOL), const(0), const(1)


class Op:
    """One operation. `operations` gives the meaning of its fields for each code."""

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
        return self.args[1 if self.code == "load" else 3 if self.attr == "cas" else 2 :]

    @property
    def operands(self) -> tuple[Value, ...]:
        """The numbers that a store or an accumulate has before its index."""
        return self.args[1 : len(self.args) - len(self.indices)]

    @property
    def reads(self) -> Sequence[Value]:
        """The arrays whose contents it uses, apart from those that its blocks use."""
        if self.code in _DECLARERS:
            return [self.args[k] for k in self.attr.reads]
        return self.args[:1] if self.code in _READERS else ()

    @property
    def writes(self) -> Sequence[Value]:
        """The arrays whose contents it may change, apart from those that its blocks change."""
        if self.code in _DECLARERS:
            return [self.args[k] for k in self.attr.writes]
        return self.args[:1] if self.code in _WRITERS else ()

    def walk(self) -> Iterator["Op"]:
        """Yields this operation, and then every operation inside it."""
        yield self
        for block in self.blocks:
            yield from block.walk()

    def __repr__(self) -> str:
        return f"<{self.code} {self.args}>"


@dataclass(eq=False, slots=True)
class Block:
    params: tuple[Value, ...] = ()
    ops: list[Op] = field(default_factory=list)
    yields: tuple[Value, ...] = ()

    def walk(self) -> Iterator[Op]:
        """Yields every operation at any depth, each before those inside it."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(eq=False)
class Function:
    """A block that uses nothing from outside. A kernel yields nothing: it writes arrays."""

    name: str
    body: Block
    derived: dict[Hashable, Any] = field(default_factory=dict, repr=False)  # See `per_function`.

    @property
    def params(self) -> tuple[Value, ...]:
        return self.body.params

    def effects(self) -> "Effects":
        positions = {param: k for k, param in enumerate(self.params) if param.is_array}
        ops = [op for op in self.body.walk() if op.code not in SCALAR] if positions else []
        return Effects(
            frozenset(positions[a] for op in ops for a in op.reads if a in positions),
            frozenset(positions[a] for op in ops for a in op.writes if a in positions),
        )


def per_function(derive: Derivation) -> Derivation:
    """Caches what is derived from a finished function, for as long as that function lives."""

    @functools.wraps(derive)
    def cached(function: Function, *args: Hashable) -> Any:
        key = (derive, *args)
        if key not in function.derived:
            function.derived[key] = derive(function, *args)
        return function.derived[key]

    return cast(Derivation, cached)


class Effects(NamedTuple):
    """The positions of the arrays that a function reads and writes. An accumulate does both."""

    reads: frozenset[int]
    writes: frozenset[int]


# A function that is called at up to this many places is inlined at each.
MOST_INLINED = 4

_READERS, _WRITERS, _DECLARERS = map(codes_with, (Effect.READS, Effect.WRITES, Effect.DECLARED))


@dataclass(eq=False)
class Callee(DeclaresEffects):
    """The function of a `call`. It may write the arrays that it is given.

    Its rules are made on demand, since a rule usually calls the function itself. `jvp` maps
    (*params, *tangents) to (*results, *tangents), with a tangent for each float. `vjp` maps
    (*params, *results, *cotangents) to a cotangent for each float parameter that is a number.

    If the function writes an array, or with `takes_adjoints`, `vjp` instead takes (*params,
    *adjoints, *cotangents), with an adjoint for each float array. It is given the arrays as they
    were before the call, and turns each adjoint from that after the call to that before it.
    """

    function: Function
    jvp: Callable[[], Function] | None = None
    vjp: Callable[[], Function] | None = None
    outline: bool = False  # Backends keep it as a helper function. It takes only numbers.
    separate: bool = False  # It is differentiated, compiled and cached apart from its callers.
    is_replay: bool = False  # It has run already on the same arguments, so it cannot fail.
    portable: Callable[[], Function] | None = None  # It is `function` without external calls.
    takes_adjoints: bool = False  # Its `vjp` gives adjoints to the arrays that it only reads.

    def __post_init__(self) -> None:
        self.reads, self.writes = self.function.effects()
        if self.has_rules:  # A rule may read what the function itself does not.
            arrays = {k for k, param in enumerate(self.function.params) if param.is_array}
            self.reads |= arrays - self.writes

    @property
    def has_rules(self) -> bool:
        return bool(self.jvp or self.vjp)


@dataclass(eq=False)
class Differentiate(DeclaresEffects):
    """A transform inside a kernel, with respect to the float scalar parameters at `wrt`."""

    function: Function
    wrt: tuple[int, ...]

    def __post_init__(self) -> None:
        self.reads, self.writes = self.function.effects()


def free_values(op: Op) -> list[Value]:
    """Returns what the blocks of `op` use from outside, but for constants, in order of use."""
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


def is_separate_call(op: Op) -> bool:
    return op.code == "call" and op.attr.separate


def carried(op: Op) -> list[tuple[Value, Value, Value, Value]]:
    """Returns (initial value, parameter, next value, result) for each variable of a loop."""
    if op.code not in ("for", "while"):
        return []
    skip = op.code == "while"
    body = op.body
    columns = op.args[1:], body.params[1:], body.yields[skip:], op.results[skip:]
    return list(zip(*columns, strict=True))
