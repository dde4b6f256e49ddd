"""Values across SIMD lanes, and the mask of the lanes that are enabled.

Wherever code with an effect runs, at least one lane is enabled. It is therefore safe to use a
uniform address, or the first element of any array that the code touches.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.llvm.arithmetic import arithmetic
from undertow.backends.llvm.text import Operand, i32, i64, integers, literal, vector
from undertow.ir.scalar import identity
from undertow.ir.types import I64, DType


@dataclass(frozen=True)
class Varying:
    """A value for each lane. `build` emits the vector at each place that needs all of it.

    If it has a `base`, lane `k` holds `base + k * step`, either always or whenever `linear_if` is
    true. An index that was loaded from memory has a `source`, which holds the same lanes, perhaps
    in 32 bits. Its `linear_if` also says that they are not negative.
    """

    build: Callable[[], Operand]
    base: Operand | None = None
    step: int = 0
    linear_if: Operand | None = None
    source: Operand | None = None


Register = Operand | Varying  # A plain operand is the same in all lanes.
Combine = Callable[[Operand, Operand], Operand]


def as_register(value: Operand) -> Register:
    return Varying(lambda: value) if value.lanes else value


class Simd:
    def __init__(self, out: Frame) -> None:
        self.out = out
        self.lanes = 0  # It is 0 outside vector loops.
        self.is_compact = False  # The loop is so long that compile time matters more than speed.
        self.mask: Operand | None = None  # With None, every lane is enabled.
        # This is the range of enabled lanes in a partial group.
        self.span: tuple[Operand, Operand] | None = None
        # If that range starts at 0, this is its mask and its end.
        self.head: tuple[Operand, Operand] | None = None

    @contextmanager
    def with_mask(self, mask: Operand | None) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    def as_vector(self, value: Register) -> Operand:
        """Returns the value as a vector, which repeats it if it is uniform."""
        return value.build() if isinstance(value, Varying) else self.out.splat(value, self.lanes)

    def as_operand(self, value: Register) -> Operand:
        """Returns a varying value as a vector, and a uniform one as a scalar."""
        return value.build() if isinstance(value, Varying) else value

    def in_lanes(self, value: Register) -> Operand:
        """Returns a vector inside a vector loop, and a scalar outside."""
        return self.as_vector(value) if self.lanes else self.as_operand(value)

    def ramp(self, base: Operand, step: int) -> Varying:
        steps = integers([k * step for k in range(self.lanes)], "i64")
        return Varying(lambda: self.out.binary("add", self.as_vector(base), steps), base, step)

    def between(self, start: Operand, stop: Operand) -> Operand:
        """Returns the mask of a range of lanes."""
        out, numbers = self.out, integers(range(self.lanes))
        before_stop = out.compare("icmp slt", numbers, self.as_vector(stop))
        return out.binary(
            "and", out.compare("icmp sge", numbers, self.as_vector(start)), before_stop
        )

    def enabled_where(self, condition: Operand) -> Operand:
        """Returns the mask of the enabled lanes in which `condition` holds."""
        return self.out.binary("and", self.mask, condition) if self.mask else condition

    def any(self, mask: Operand) -> Operand:
        return self.out.reduce_mask("or", mask)

    def all(self, mask: Operand) -> Operand:
        return self.out.reduce_mask("and", mask)

    def negated(self, mask: Operand) -> Operand:
        return self.out.binary(
            "xor", mask, Operand(mask.type, "splat (i1 true)" if mask.lanes else "true")
        )

    def failing(self, ok: Register) -> tuple[Operand, Operand | None]:
        """Returns whether a condition is false in any enabled lane, and the mask of those lanes."""
        if not isinstance(ok, Varying):
            return self.negated(ok), self.mask
        lanes = self.enabled_where(self.negated(ok.build()))
        return self.any(lanes), lanes

    def first(self, mask: Operand | None) -> Operand:
        """Returns the number of the first lane in the mask."""
        return (
            self.out.intrinsic("cttz", self.out.bits(mask), Operand("i1", "true"))
            if mask
            else i32(0)
        )

    def lane_value(self, value: Register, lane: Operand) -> Operand:
        return self.out.extract(self.as_operand(value), lane)

    def fill_disabled(self, value: Operand, fallback: Operand) -> Operand:
        return self.out.select(self.mask, value, fallback) if self.mask else value

    def each_lane(
        self, inits: Sequence[Operand], body: Callable[..., Sequence[Operand]]
    ) -> Sequence[Operand]:
        """Runs `body(lane, *state)`, which returns the next state, for each enabled lane."""
        out = self.out

        def step(lane: Operand, *state: Operand) -> Sequence[Operand]:
            enabled = out.extract(self.mask, lane) if self.mask else Operand("i1", "true")
            return out.branch(enabled, lambda: body(lane, *state), lambda: state)

        if not self.lanes:
            return body(i32(0), *inits)
        return out.counted_loop(i32(0), i32(self.lanes), 1, inits, step)

    def fold(
        self, value: Operand, kind: str, dtype: DType, combine: Combine, lanes: int
    ) -> Operand:
        """Combines the enabled lanes until only `lanes` are left."""
        value = self.fill_disabled(value, literal(identity(kind, dtype), dtype, value.lanes))
        while (half := value.lanes // 2) >= lanes:
            low, high = (self.out.shuffle(value, None, range(k, k + half)) for k in (0, half))
            value = combine(low, high)
        return value

    def reduce(self, value: Operand, kind: str, dtype: DType, combine: Combine) -> Operand:
        return self.out.extract(self.fold(value, kind, dtype, combine, 1), i32(0))

    def greatest(self, value: Register) -> Operand:
        if not isinstance(value, Varying):
            return value
        return self.reduce(value.build(), "max", I64, lambda a, b: self.out.intrinsic("smax", a, b))

    def pack(self, scalars: Sequence[Operand]) -> Operand:
        packed = Operand(vector(scalars[0].type, len(scalars)), "poison")
        for k, scalar in enumerate(scalars):
            packed = self.out(packed.type, f"insertelement {packed}, {scalar}, i32 {k}")
        return packed

    def compute(self, code: str, dtype: DType, args: Sequence[Register], to: DType) -> Register:
        """Emits an elementwise operation, and keeps track of values that are linear in the lane."""
        out = self.out
        if not any(isinstance(a, Varying) for a in args):
            return arithmetic(out, code, dtype, [self.as_operand(a) for a in args], to)

        def build() -> Operand:
            operands = [self.as_vector(a) for a in args]
            if code == "select":
                operands[0] = self.as_operand(args[0])
            return arithmetic(out, code, dtype, operands, to)

        if code == "cast" and to is I64 and isinstance(args[0], Varying) and args[0].source:
            return replace(args[0], build=build)
        linear = self._linear(code, *args) if dtype is I64 and len(args) == 2 else None
        if linear is None:
            return as_register(build())
        base, step, conditions = linear
        conditions += dict.fromkeys(
            a.linear_if for a in args if isinstance(a, Varying) and a.linear_if
        )
        if not conditions:
            return self.ramp(base, step) if step else base
        while len(conditions) > 1:
            conditions.append(out.binary("and", conditions.pop(), conditions.pop()))
        return Varying(build, base, step, conditions[0])

    def _linear(
        self, code: str, a: Register, b: Register
    ) -> tuple[Operand, int, list[Operand]] | None:
        """Returns the base and step of a linear result, and the conditions for its being linear."""
        out = self.out
        if code in ("mul", "min", "max", "and") and isinstance(b, Varying):
            a, b = b, a
        (x, x_step), (y, y_step) = (
            (r.base, r.step) if isinstance(r, Varying) else (r, 0) for r in (a, b)
        )
        if x is None or y is None:
            return None
        if code in ("add", "sub"):
            return out.binary(code, x, y), x_step + y_step if code == "add" else x_step - y_step, []
        number = None if not y.is_constant else int(y.text)
        if code == "mul" and number is not None and not y_step and abs(x_step * number) < 1 << 32:
            return out.binary(code, x, y), x_step * number, []
        if code in ("mul", "floordiv", "mod", "wrap") and not (x_step or y_step):
            return arithmetic(out, code, I64, [x, y], I64), 0, []
        if x_step != 1 or y_step:
            return None
        if code == "floordiv":  # A quotient is the same in all lanes, unless the remainder wraps.
            remainder = self._linear("mod", a, b)
            return remainder and (arithmetic(out, code, I64, [x, y], I64), 0, remainder[2])
        if code == "max":
            return x, 1, [out.compare("icmp sge", x, y)]
        # A mask of low bits, or a remainder, is linear as long as no lane wraps around.
        if code == "and" and number is not None and number > 0 and not number & (number + 1):
            x, code = out.binary("and", x, y), "min"
        elif code in ("mod", "wrap"):
            x = arithmetic(out, code, I64, [x, y], I64)
            y, code = out.binary("sub", y, i64(1)), "min"
        if code == "min":
            last = out.intrinsic("sadd.sat", x, i64(self.lanes - 1))
            return x, 1, [out.compare("icmp sle", last, y)]
        return None
