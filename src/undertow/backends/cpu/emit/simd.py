"""Values across SIMD lanes, and the mask of the lanes that are running.

Wherever code with an effect runs, at least one lane is on. So a uniform address is safe to use,
and so is the first element of any array that the code touches.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.llvm.arithmetic import arithmetic
from undertow.backends.llvm.text import V, i32, i64, integers, literal, vector
from undertow.ir.scalar import identity
from undertow.ir.types import I64, DType


@dataclass(frozen=True)
class Wide:
    """A value for each lane. `build` emits the vector, at each place that needs it whole.

    With a `base`, lane `k` holds `base + k * step`: always, or whenever `when` is true.
    An index from memory has a `source`, the same lanes, perhaps in 32 bits; `when` then also says
    that they are not negative.
    """

    build: Callable[[], V]
    base: V | None = None
    step: int = 0
    when: V | None = None
    source: V | None = None


Register = V | Wide  # a plain V is uniform
Combine = Callable[[V, V], V]


def held(value: V) -> Register:
    return Wide(lambda: value) if value.lanes else value


class Simd:
    def __init__(self, out: Frame) -> None:
        self.out = out
        self.lanes = 0  # outside vector loops
        self.mask: V | None = None  # None: all are on
        self.span: tuple[V, V] | None = None  # the range of lanes in a vector loop's partial group
        self.head: tuple[V, V] | None = None  # its mask and end, if that range starts at 0

    @contextmanager
    def under(self, mask: V | None) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    def wide(self, value: Register) -> V:
        return value.build() if isinstance(value, Wide) else self.out.splat(value, self.lanes)

    def whole(self, value: Register) -> V:
        return value.build() if isinstance(value, Wide) else value

    def ramp(self, base: V, step: int) -> Wide:
        steps = integers([k * step for k in range(self.lanes)], "i64")
        return Wide(lambda: self.out.binary("add", self.wide(base), steps), base, step)

    def between(self, start: V, stop: V) -> V:
        """The mask of a range of lanes."""
        out, numbers = self.out, integers(range(self.lanes))
        before_stop = out.compare("icmp slt", numbers, self.wide(stop))
        return out.binary("and", out.compare("icmp sge", numbers, self.wide(start)), before_stop)

    def narrowed(self, condition: V) -> V:
        return self.out.binary("and", self.mask, condition) if self.mask else condition

    def bits(self, mask: V) -> V:
        return self.out.convert("bitcast", mask, f"i{mask.lanes}")

    def any(self, mask: V) -> V:
        return self.out.across("or", mask)

    def all(self, mask: V) -> V:
        return self.out.across("and", mask)

    def negated(self, mask: V) -> V:
        return self.out.binary(
            "xor", mask, V(mask.type, "splat (i1 true)" if mask.lanes else "true")
        )

    def failing(self, ok: Register) -> tuple[V, V | None]:
        """Whether a condition is false for any lane that is on, and the mask of such lanes."""
        if not isinstance(ok, Wide):
            return self.negated(ok), self.mask
        lanes = self.narrowed(self.negated(ok.build()))
        return self.any(lanes), lanes

    def first(self, mask: V | None) -> V:
        """The number of the first lane that is on."""
        return self.out.intrinsic("cttz", self.bits(mask), V("i1", "true")) if mask else i32(0)

    def at(self, value: Register, lane: V) -> V:
        return self.out.extract(self.whole(value), lane)

    def or_else(self, value: V, fallback: V) -> V:
        return self.out.select(self.mask, value, fallback) if self.mask else value

    def each_lane(self, inits: Sequence[V], body: Callable[..., Sequence[V]]) -> Sequence[V]:
        """Runs `body(lane, *state)`, which returns the next state, for each lane that is on."""
        out = self.out

        def step(lane: V, *state: V) -> Sequence[V]:
            on = out.extract(self.mask, lane) if self.mask else V("i1", "true")
            return out.branch(on, lambda: body(lane, *state), lambda: state)

        return (
            out.count(i32(0), i32(self.lanes), 1, inits, step)
            if self.lanes
            else body(i32(0), *inits)
        )

    def fold(self, value: V, kind: str, dtype: DType, combine: Combine, lanes: int) -> V:
        """Combines the lanes that are on, until only so many are left."""
        value = self.or_else(value, literal(identity(kind, dtype), dtype, value.lanes))
        while (half := value.lanes // 2) >= lanes:
            low, high = (self.out.shuffle(value, None, range(k, k + half)) for k in (0, half))
            value = combine(low, high)
        return value

    def reduce(self, value: V, kind: str, dtype: DType, combine: Combine) -> V:
        return self.out.extract(self.fold(value, kind, dtype, combine, 1), i32(0))

    def greatest(self, value: Register) -> V:
        if not isinstance(value, Wide):
            return value
        return self.reduce(value.build(), "max", I64, lambda a, b: self.out.intrinsic("smax", a, b))

    def pack(self, scalars: Sequence[V]) -> V:
        packed = V(vector(scalars[0].type, len(scalars)), "poison")
        for k, scalar in enumerate(scalars):
            packed = self.out(packed.type, f"insertelement {packed}, {scalar}, i32 {k}")
        return packed

    def compute(self, code: str, dtype: DType, args: Sequence[Register], to: DType) -> Register:
        """An elementwise operation, which keeps track of indices that rise evenly across lanes."""
        out = self.out
        if not any(isinstance(a, Wide) for a in args):
            return arithmetic(out, code, dtype, [self.whole(a) for a in args], to)

        def build() -> V:
            operands = [self.wide(a) for a in args]
            if code == "select":
                operands[0] = self.whole(args[0])
            return arithmetic(out, code, dtype, operands, to)

        if code == "cast" and to is I64 and isinstance(args[0], Wide) and args[0].source:
            return replace(args[0], build=build)
        linear = self._linear(code, *args) if dtype is I64 and len(args) == 2 else None
        if linear is None:
            return held(build())
        base, step, conditions = linear
        conditions += dict.fromkeys(a.when for a in args if isinstance(a, Wide) and a.when)
        if not conditions:
            return self.ramp(base, step) if step else base
        while len(conditions) > 1:
            conditions.append(out.binary("and", conditions.pop(), conditions.pop()))
        return Wide(build, base, step, conditions[0])

    def _linear(self, code: str, a: Register, b: Register) -> tuple[V, int, list[V]] | None:
        out = self.out
        if code in ("mul", "min", "max", "and") and isinstance(b, Wide):
            a, b = b, a
        (x, dx), (y, dy) = ((r.base, r.step) if isinstance(r, Wide) else (r, 0) for r in (a, b))
        if x is None or y is None:
            return None
        if code in ("add", "sub"):
            return out.binary(code, x, y), dx + dy if code == "add" else dx - dy, []
        number = None if not y.is_constant else int(y.text)
        if code == "mul" and number is not None and not dy and abs(dx * number) < 1 << 32:
            return out.binary(code, x, y), dx * number, []
        if dx != 1 or dy:
            return None
        if code == "max":
            return x, 1, [out.compare("icmp sge", x, y)]
        if code == "and" and number is not None and number > 0 and not number & (number + 1):
            x, code = out.binary("and", x, y), "min"
        elif code == "mod":
            x, y, code = (
                arithmetic(out, "mod", I64, [x, y], I64),
                out.binary("sub", y, i64(1)),
                "min",
            )
        if code == "min":
            last = out.intrinsic("sadd.sat", x, i64(self.lanes - 1))
            return x, 1, [out.compare("icmp sle", last, y)]
        return None
