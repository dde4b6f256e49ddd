"""The IR of a vector's length and direction, which are exact however short the vector is."""

from functools import cache, reduce

from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Callee, Function, Value, const
from undertow.ir.types import F32, F64, DType

# A sum of squares or a length below the first number is taken again, scaled by the second.
_RESCALING = {F32: (2.0**-100, 2.0**100), F64: (2.0**-900, 2.0**600)}


def length(b: Builder, components: Values) -> Value:
    return _call(b, _length(components[0].dtype, len(components)), components)


def direction(b: Builder, components: Values, size: Value) -> Values:
    """The components over their length `size`; zeros if that is zero."""
    least, factor = _RESCALING[size.dtype]
    up = b("select", b("lt", size, least), const(factor, size.dtype), 1.0)
    inverse = b("select", b("eq", size, 0), 0.0, b("div", 1.0, b("mul", size, up)))
    return [b("mul", b("mul", x, up), inverse) for x in components]


def _call(b: Builder, callee: Callee, args: Values) -> Value:
    return b.emit("call", args, [args[0].type], attr=callee).result


def _squares(b: Builder, values: Values) -> Value:
    first = b("mul", values[0], values[0], attr=True)
    return reduce(lambda total, x: b("fma", x, x, total), values[1:], first)


def _function(name: str, b: Builder, *results: Value) -> Function:
    b.root.yields = results
    return Function(name, b.root)


@cache
def _length(dtype: DType, count: int) -> Callee:
    least, factor = _RESCALING[dtype]

    def start(parameters: int) -> tuple[Builder, Values]:
        b = Builder([Value(dtype) for _ in range(parameters)])
        return b, b.root.params

    def short() -> Callee:
        b, xs = start(count)
        scaled = b("sqrt", _squares(b, [b("mul", x, factor) for x in xs]))
        return Callee(_function("short_norm", b, b("mul", scaled, 1 / factor)), outline=True)

    @cache
    def jvp() -> Function:
        b, params = start(2 * count)
        size = length(b, params[:count])
        pairs = zip(params[count:], direction(b, params[:count], size), strict=True)
        terms = [b("mul", tangent, unit) for tangent, unit in pairs]
        return _function("norm_jvp", b, size, reduce(lambda p, q: b("add", p, q), terms))

    b, xs = start(count)
    squares = _squares(b, xs)
    root = b("sqrt", squares)
    (size,) = b.branch(b("lt", squares, least), lambda: [_call(b, short(), xs)], lambda: [root])
    return Callee(_function("norm", b, size), jvp)
