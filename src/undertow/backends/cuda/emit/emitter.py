"""Emits the scalar operations that the host's code and a GPU thread's code have in common."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from undertow.backends.expand import expand, inline_calls
from undertow.backends.llvm.arithmetic import arithmetic, combining_code, to_word
from undertow.backends.llvm.sites import Sites, reported
from undertow.backends.llvm.text import FunctionBuilder, Module, Operand, i64, literal, type_of
from undertow.errors import InternalError
from undertow.ir.builder import Builder
from undertow.ir.nodes import Block, Const, Function, Op, Value
from undertow.ir.scalar import SCALAR, TRANSCENDENTAL
from undertow.ir.types import F32, DType

_EXPANDED = {*TRANSCENDENTAL, "ldexp", "mul0", "rsqrt"}


class Unit(Module):
    """A module, together with what the emitters of its functions share."""

    def __init__(self, sites: Sites) -> None:
        super().__init__()
        self.sites = sites
        self.helpers: dict[Function, str] = {}


class DeviceArray(NamedTuple):
    pointer: Operand
    shape: Sequence[Operand]
    strides: Sequence[Operand]
    narrow: bool = False  # Its offsets fit in 32 bits.


_inlined = cache(inline_calls)


@cache
def _definition(code: str, operands: tuple[DType, ...], result: DType) -> Function:
    """Returns an operation that has no instruction as a function of operations that do."""
    b = Builder([Value(dtype) for dtype in operands])
    b.root.yields = (b(code, *b.root.params, attr=result if code == "cast" else None),)
    return expand(Function(code, b.root))


class ScalarEmitter:
    """Emits one function. A method named `on_<code>` handles each operation that is not scalar."""

    def __init__(self, unit: Unit, header: str) -> None:
        self.unit, self.out = unit, FunctionBuilder(unit, header)
        self.values: dict[Value, Operand] = {}
        self.arrays: dict[Value, DeviceArray] = {}

    def __getitem__(self, value: Value) -> Operand:
        return literal(value.value, value.dtype) if isinstance(value, Const) else self.values[value]

    def all(self, values: Sequence[Value]) -> list[Operand]:
        return [self[v] for v in values]

    def run(self, block: Block, args: Sequence[Operand] = ()) -> list[Operand]:
        self.values.update(zip(block.params, args, strict=True))
        for op in block.ops:
            if op.code in SCALAR:
                dtypes = tuple([a.dtype for a in op.args])
                self.values[op.result] = self.compute(
                    op.code, self.all(op.args), dtypes, op.result.dtype
                )
            elif handler := getattr(self, f"on_{op.code}", None):
                self.values.update(zip(op.results, handler(op) or (), strict=False))
            else:
                raise InternalError(f"{type(self).__name__} cannot emit {op}", op.loc)
        return self.all(block.yields)

    def compute(
        self, code: str, args: Sequence[Operand], dtypes: tuple[DType, ...], to: DType
    ) -> Operand:
        source = dtypes[-1]
        if code in ("select", "bitcast"):
            return arithmetic(self.out, code, source, args, to)
        if source.is_half and (code, to) != ("cast", F32):
            args = [self.compute("cast", [x], (source,), F32) for x in args]
            if code == "cast" or not to.is_half:
                return self.compute(code, args, (F32,) * len(args), to)
            wide = self.compute(code, args, (F32,) * len(args), F32)
            return self.compute("cast", [wide], (F32,), to)
        if native := self.instruction(code, args, source, to):
            return native
        if source.is_half or to.is_half or code in _EXPANDED:
            return self.call(_definition(code, dtypes, to), args, "alwaysinline")[0]
        return arithmetic(self.out, code, source, args, to)

    def instruction(
        self, code: str, args: Sequence[Operand], source: DType, to: DType
    ) -> Operand | None:
        """Emits the target's own instruction for an operation, or returns None if it has none."""
        return None

    def combine(self, kind: str, dtype: DType, a: Operand, b: Operand) -> Operand:
        """Returns the result of accumulating `b` into `a`."""
        return self.compute(combining_code(kind, dtype), [a, b], (dtype, dtype), dtype)

    def call(self, function: Function, args: Sequence[Operand], attribute: str) -> list[Operand]:
        types = [type_of(v.dtype) for v in function.body.yields]
        returned = f"{{{', '.join(types)}}}"
        if function not in self.unit.helpers:
            name = self.unit.helpers[function] = f"helper{len(self.unit.helpers)}"
            params = [Operand(arg.type, f"%arg{k}") for k, arg in enumerate(args)]
            header = f"internal {returned} @{name}({', '.join(map(str, params))}) {attribute}"
            helper, results = self.helper(header), Operand(returned, "poison")
            for k, result in enumerate(helper.run(function.body, params)):
                results = helper.out(returned, f"insertvalue {results}, {result}, {k}")
            helper.out.append(f"ret {results}")
            helper.out.finish()
        results = self.out.call(returned, self.unit.helpers[function], *args, declare=False)
        return [self.out(type, f"extractvalue {results}, {k}") for k, type in enumerate(types)]

    def helper(self, header: str) -> "ScalarEmitter":
        """Returns an emitter for a function that has no effects."""
        return ScalarEmitter(self.unit, header)

    def on_call(self, op: Op) -> Sequence[Operand]:
        return self.call(_inlined(op.attr.function), self.all(op.args), "noinline")

    def on_dim(self, op: Op) -> Sequence[Operand]:
        return [self.arrays[op.args[0]].shape[op.attr]]

    def on_if(self, op: Op) -> Sequence[Operand]:
        then, otherwise = op.blocks
        return self.out.branch(
            self[op.args[0]], lambda: self.run(then), lambda: self.run(otherwise)
        )

    def on_for(self, op: Op) -> Sequence[Operand]:
        count, *inits = self.all(op.args)
        last = self.out.binary("add", count, i64(-1))
        span = (last, i64(-1), -1) if op.attr.reverse else (i64(0), count, 1)
        return self.out.counted_loop(*span, inits, lambda *params: self.run(op.body, params))

    def on_while(self, op: Op) -> Sequence[Operand]:
        def iteration(k: Operand, *state: Operand) -> Sequence[Operand]:
            again, *following = self.run(op.body, [k, *state])
            return [again, self.out.binary("add nsw", k, i64(1)), *following]

        enter, *inits = self.all(op.args)
        return self.out.loop(enter, [i64(0), *inits], iteration)

    def on_index(self, op: Op) -> Sequence[Operand]:
        """Wraps and tests an index. One in bounds and not negative costs one comparison."""
        out, (raw, extent) = self.out, self.all(op.args[:2])

        def wrapped() -> list[Operand]:
            shift = out.select(out.compare("icmp slt", raw, i64(0)), extent, i64(0))
            index = out.binary("add", raw, shift)
            if op.attr.failure:
                self.require(out.compare("icmp ult", index, extent), op)
            return [index]

        if not op.attr.failure:
            return wrapped()
        return out.branch(out.compare("icmp ult", raw, extent), lambda: [raw], wrapped, likely=True)

    def on_check(self, op: Op) -> None:
        self.require(self[op.args[0]], op)

    def require(self, ok: Operand, op: Op) -> None:
        self.out.branch(ok, tuple, lambda: self.fail(op), likely=True)

    def fail(self, op: Op) -> None:
        raise InternalError(f"{op} can fail, in a function that should only compute", op.loc)

    def words(self, op: Op) -> list[Operand]:
        """Returns the values that a failure or a print reports, as 64-bit words."""
        return [to_word(self.out, self[v], v.dtype) for v in reported(op)]

    def jump(self, label: str) -> None:
        self.out.append(f"br label %{label}")
        self.out.start_block(self.out.new_name("unreached"))
