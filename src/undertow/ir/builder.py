"""Builds IR, and folds, shares and hoists elementwise operations as it goes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from undertow.errors import Location
from undertow.ir.attributes import Loop
from undertow.ir.fold import fold
from undertow.ir.nodes import Block, Callee, Chosen, Const, Op, Value, const
from undertow.ir.scalar import COMMUTATIVE, COMPARISONS, SCALAR
from undertow.ir.types import BOOL, C64, C128, F32, I64, ArrayType, DType, Type

Values = Sequence[Value]
_IN_ORDER = Loop()


class _Frame(NamedTuple):
    block: Block
    is_loop: bool
    known: dict[Any, Value]


class Builder:
    """Appends operations to the innermost open block; `root` is the outermost.

    A value that this builder did not make counts as defined before `root`.
    """

    def __init__(self, params: Values = (), loc: Location | None = None) -> None:
        self.root = Block(tuple(params))
        self.loc = loc
        self._frames = [_Frame(self.root, False, {})]
        self._depths: dict[Value, int] = {}

    @property
    def depth(self) -> int:
        return len(self._frames) - 1

    def depth_of(self, value: Value) -> int:
        """Returns the depth of the block that defines `value`."""
        return self._depths.get(value, 0)

    @property
    def open_block(self) -> Block:
        return self._frames[-1].block

    @property
    def is_in_loop(self) -> bool:
        return self.loop_depth > 0

    @property
    def loop_depth(self) -> int:
        return sum(frame.is_loop for frame in self._frames)

    @property
    def last(self) -> Op:
        return self._frames[-1].block.ops[-1]

    @contextmanager
    def block(self, params: Values = (), is_loop: bool = False) -> Iterator[Block]:
        """Opens a block. The caller sets its `yields`, and passes it to `emit`."""
        block = Block(tuple(params))
        self._frames.append(_Frame(block, is_loop, {}))
        self._depths.update(dict.fromkeys(params, self.depth))
        try:
            yield block
        finally:
            self._frames.pop()

    @contextmanager
    def at(self, depth: int) -> Iterator[None]:
        """Builds in an enclosing block, ahead of the operation whose blocks are still open."""
        frames, self._frames = self._frames, self._frames[: depth + 1]
        try:
            yield
        finally:
            self._frames = frames

    def emit(
        self,
        code: str,
        args: Values,
        types: Sequence[Type] = (),
        blocks: Sequence[Block] = (),
        attr: Any = None,
    ) -> Op:
        """Appends an operation exactly as given, or one for each array that may be `Chosen`."""
        if Chosen in map(type, args):
            return self._emit_each(code, args, types, attr)
        op = Op(code, args, types, blocks, attr, self.loc)
        self._frames[-1].block.ops.append(op)
        depth = self.depth
        for result in op.results:
            self._depths[result] = depth
        return op

    def _emit_each(self, code: str, args: Values, types: Sequence[Type], attr: Any) -> Op:
        chosen = next(array for array in args if isinstance(array, Chosen))

        def option(array: Value, k: int) -> Value:
            is_alike = isinstance(array, Chosen) and array.selector is chosen.selector
            return array.options[k] if is_alike else array  # type: ignore[attr-defined]

        def search(low: int, high: int) -> Values:
            if high - low == 1:
                return self.emit(code, [option(a, low) for a in args], types, attr=attr).results
            middle = (low + high) // 2
            is_low = self("lt", chosen.selector, middle)
            return self.branch(is_low, lambda: search(low, middle), lambda: search(middle, high))

        search(0, len(chosen.options))
        return self.last

    def pick(self, selector: Value, numbers: Values) -> Value:
        """Returns `numbers[selector]`."""
        picked = numbers[0]
        for k, number in enumerate(numbers[1:], 1):
            picked = self("select", self("eq", selector, k), number, picked)
        return picked

    def retract(self, op: Op) -> None:
        """Removes from the open block an operation that has no results."""
        self._frames[-1].block.ops.remove(op)

    def __call__(self, code: str, *operands: Value | float, attr: Any = None) -> Value:
        """Builds an elementwise operation. Python numbers take the type of the other operands."""
        for last in reversed(operands[code == "select" :]):
            if isinstance(last, Value):
                dtype = last.dtype
                break
        else:
            dtype = I64
        args = tuple([a if isinstance(a, Value) else const(a, dtype) for a in operands])
        if code in COMMUTATIVE and isinstance(args[0], Const):
            args = args[::-1]
        type = BOOL if code in COMPARISONS else attr if isinstance(attr, DType) else dtype
        return fold(self, code, args, attr, type) or self._pure(code, args, type, attr)

    def _pure(self, code: str, args: tuple[Value, ...], type: DType, attr: Any) -> Value:
        key = (code, frozenset(args) if code in COMMUTATIVE else args, attr)
        for frame in self._frames:
            if known := frame.known.get(key):
                return known
        # The operation is hoisted out of every loop that it does not depend on. Only cheap integer
        # arithmetic is hoisted past a branch.
        needed = max([self._depths.get(a, 0) for a in args])
        cheap = code == "dim" or (not args[-1].dtype.is_inexact and SCALAR[code].cost < 3)
        depth = level = self.depth
        while level > needed and (cheap or self._frames[level].is_loop):
            level -= 1
            if self._frames[level + 1].is_loop:
                depth = level
        op = Op(code, args, (type,), (), attr, self.loc)
        frame = self._frames[depth]
        frame.block.ops.append(op)
        frame.known[key] = op.result
        self._depths[op.result] = depth
        return op.result

    def cast(self, value: Value, dtype: DType) -> Value:
        return self("cast", value, attr=dtype)

    def complex(self, real: Value, imag: Value) -> Value:
        dtype = C64 if real.dtype is F32 else C128
        if isinstance(real, Const) and isinstance(imag, Const):
            return const(complex(real.value, imag.value), dtype)
        return self.emit("complex", (real, imag), (dtype,)).result

    def parts(self, z: Value) -> Values:
        """Returns the real and the imaginary part of any number."""
        if not z.dtype.is_complex:
            return z, const(0, z.dtype)
        if isinstance(z, Const):
            return const(z.value.real, z.dtype.part), const(z.value.imag, z.dtype.part)
        if z.op and z.op.code == "complex":
            return z.op.args
        return self.emit("parts", (z,), (z.dtype.part,) * 2).results

    def dim(self, array: Value, axis: int) -> Value:
        if (extent := array.shape[axis]) is not None:
            return const(extent)
        if isinstance(array, Chosen):
            return self.pick(array.selector, [self.dim(option, axis) for option in array.options])
        if array.op and array.op.code == "alloc":
            return array.op.args[axis]
        if array.op and array.op.code == "tape":
            return self.length(array)
        if array.op and array.op.code == "clone":
            return self.dim(array.op.args[0], axis)
        return self._pure("dim", (array,), I64, axis)

    def dims(self, array: Value) -> list[Value]:
        return [self.dim(array, axis) for axis in range(len(array.shape))]

    def index(self, raw: Value, extent: Value, shape: Values, bounds: Any) -> Value:
        """Returns `raw` wrapped into `extent` and tested. An earlier test of it is reused."""
        if isinstance(raw, Const) and isinstance(extent, Const):
            if -extent.value <= raw.value < extent.value:
                return const(raw.value % extent.value)
        key = ("index", raw, extent, bounds.failure is None, bounds.required)
        for frame in self._frames:
            if known := frame.known.get(key):
                return known
        result = self.emit("index", (raw, extent, *shape), (I64,), attr=bounds).result
        self._frames[-1].known[key] = result
        return result

    def alloc(self, dtype: DType, shape: Values = (), zeroed: bool = True) -> Value:
        extents = tuple(n.value if isinstance(n, Const) else None for n in shape)
        return self.emit("alloc", shape, (ArrayType(dtype, extents),), attr=zeroed).result

    def clone(self, array: Value) -> Value:
        if array.op and array.op.code == "tape":  # Its length may change after this.
            self.copy(copy := self.alloc(array.dtype, self.dims(array), zeroed=False), array)
            return copy
        return self.emit("clone", (array,), (array.type,)).result

    def length(self, tape: Value) -> Value:
        return self.emit("length", (tape,), (I64,)).result

    def load(self, array: Value, index: Values = ()) -> Value:
        """Loads an element. For a complex array, one more index picks a part of the element."""
        dtype = array.dtype.part if len(index) > len(array.shape) else array.dtype
        return self.emit("load", (array, *index), (dtype,)).result

    def store(self, array: Value, value: Value, index: Values = ()) -> None:
        self.emit("store", (array, value, *index))

    def accumulate(self, array: Value, value: Value, index: Values = (), kind: str = "add") -> None:
        self.emit("accumulate", (array, value, *index), attr=kind)

    def call(self, callee: Callee, args: Values) -> Values:
        types = [v.type for v in callee.function.body.yields]
        return self.emit("call", args, types, attr=callee).results

    def copy(self, target: Value, source: Value) -> None:
        """Copies one whole array into another of its shape."""
        self.parallel(self.dims(source), lambda i: self.store(target, self.load(source, i), i))

    def branch(
        self,
        condition: Value,
        then: Callable[[], Values | None],
        otherwise: Callable[[], Values | None] = tuple,
    ) -> Values:
        """Builds an `if`. Each function builds one arm, and returns what that arm yields."""
        if isinstance(condition, Const):
            return (then if condition.value else otherwise)() or ()
        loc, blocks = self.loc, []
        for arm in (then, otherwise):
            with self.block() as block:
                block.yields = tuple(arm() or ())
            blocks.append(block)
        self.loc = loc
        return self.emit("if", (condition,), [v.type for v in blocks[0].yields], blocks).results

    def loop(
        self,
        count: Value,
        inits: Values,
        body: Callable[..., Values | None],
        attr: Loop = _IN_ORDER,
    ) -> Values:
        """Builds a `for`. `body(k, *carried)` builds its block, and returns the next values."""
        loc, types = self.loc, [v.type for v in inits]
        with self.block([Value(type) for type in (I64, *types)], is_loop=True) as block:
            block.yields = tuple(body(*block.params) or ())
        self.loc = loc
        return self.emit("for", (count, *inits), types, (block,), attr).results

    def parallel(self, extents: Values, body: Callable[[Values], object]) -> None:
        """Builds a `parallel` with `body(indices)`. With no extents, the body runs once."""
        if not extents:
            body(())
            return
        loc = self.loc
        with self.block([Value(I64) for _ in extents], is_loop=True) as block:
            body(block.params)
        self.loc = loc
        self.emit("parallel", extents, (), (block,))
