"""Builds the IR for the length and the direction of a vector, however long or short it is.

The usual path takes the root of the sum of squares. If that sum is close to overflow or underflow,
a rare call scales the components by a power of two and sums them again.
"""

from functools import cache, partial, reduce

import numpy as np

from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Callee, Function, Value, const
from undertow.ir.types import F32, F64, I32, I64, DType

# The usual path takes a sum of squares between this number and its reciprocal.
_LEAST_SQUARES = {F32: 2.0**-100, F64: 2.0**-900}
_INTEGER_OF_SAME_WIDTH = {F32: I32, F64: I64}

# An f64 array is scaled if its greatest magnitude is beyond the first number or its reciprocal.
_USUAL_MAGNITUDE, _GREATEST_SCALE = 2.0**300, 2.0**1000


def length(b: Builder, components: Values) -> Value:
    """Returns the Euclidean length of components that are all f32 or all f64."""
    return _measure(b, components, "`norm(0)`")[0]


def direction(b: Builder, components: Values) -> Values:
    """Returns the components divided by their length, or zeros if that is zero."""
    _, scale, inverse = _measure(b, components, "`normalize(0)`")
    return _unit_vector(b, components, scale, inverse)


def reciprocal_or_zero(b: Builder, x: Value) -> Value:
    # The zero is `x` and not a literal, which `debug=True` would take to depend on nothing.
    return b("select", b("eq", x, 0), x, b("div", 1, x))


def array_scale(b: Builder, largest: Value) -> Value:
    """Returns a factor that keeps in range the squares of an array with this greatest magnitude."""
    is_small = b("and", b("lt", 0, largest), b("lt", largest, 1 / _USUAL_MAGNITUDE))
    is_large = b("lt", _USUAL_MAGNITUDE, largest)
    divisor = b("min", b("max", largest, 1 / _GREATEST_SCALE), _GREATEST_SCALE)
    return b("select", b("or", is_small, is_large), b("div", 1, divisor), 1)


def _measure(b: Builder, components: Values, point: str) -> Values:
    """Returns the length, a scale, and the reciprocal of the scaled vector's length.

    `point` names the zero vector in the warning of `debug=True`.
    """
    return _call(b, _measuring_callee(components[0].dtype, len(components), point), components)


def _unit_vector(b: Builder, components: Values, scale: Value, inverse: Value) -> Values:
    return [b("mul", b("mul", x, scale), inverse) for x in components]


@cache
def _measuring_callee(dtype: DType, count: int, point: str) -> Callee:
    b, components = _start_function(dtype, count)
    squares = _sum_of_squares(b, components)
    root = b("sqrt", squares)
    usual = [root, const(1, dtype), b("div", 1, root)]
    rare = partial(_call, b, _rescaling_callee(dtype, count), components)
    results = b.branch(_needs_rescaling(b, squares), rare, lambda: usual)
    return Callee(_finish_function("norm", b, *results), cache(partial(_jvp, dtype, count, point)))


def _needs_rescaling(b: Builder, squares: Value) -> Value:
    """Tests both limits with one comparison.

    The bits of a positive float rise with its value. They are shifted so that the upper limit
    becomes the greatest integer, and all that is above it wraps round to below the lower limit.
    """
    least = _LEAST_SQUARES[squares.dtype]
    low, high = (_bits(b, const(limit, squares.dtype)) for limit in (least, 1 / least))
    shift = b("sub", np.iinfo(high.dtype.numpy).max, high)
    return b("lt", b("add", _bits(b, squares), shift), b("add", low, shift))


@cache
def _rescaling_callee(dtype: DType, count: int) -> Callee:
    """Returns the rare path of `_measure`, which brings the largest component close to 1."""
    b, components = _start_function(dtype, count)
    largest = reduce(partial(b, "max"), [b("abs", x) for x in components])
    exponent_field = b("and", _bits(b, largest), _bits(b, const(np.inf, dtype)))
    tiny = float(np.finfo(dtype.numpy).tiny)
    power = b("min", b("max", b("bitcast", exponent_field, attr=dtype), tiny), 1 / tiny)
    power = b("select", b("eq", largest, 0), 1, power)  # a huge scale would overflow the tangents
    scale = b("div", 1, power)
    root = b("sqrt", _sum_of_squares(b, [b("mul", x, scale) for x in components]))
    results = b("mul", root, power), scale, reciprocal_or_zero(b, root)
    return Callee(_finish_function("rescaled_norm", b, *results), outline=True)


def _jvp(dtype: DType, count: int, point: str) -> Function:
    """Returns the forward rule of `_measure`. The scale counts as a constant."""
    b, params = _start_function(dtype, 2 * count)
    components, tangents = params[:count], params[count:]
    size, scale, inverse = _measure(b, components, point)

    def mark(factor: Value) -> Value:
        return b("singular", factor, b("detach", size), attr=point)

    unit = map(mark, _unit_vector(b, components, scale, inverse))
    size_tan = reduce(partial(b, "add"), map(partial(b, "mul"), tangents, unit))
    inverse_tan = b("neg", reduce(partial(b, "mul"), (size_tan, scale, inverse, inverse)))
    results = size, scale, mark(inverse), size_tan, const(0, dtype), inverse_tan
    return _finish_function("norm_jvp", b, *results)


def _sum_of_squares(b: Builder, values: Values) -> Value:
    first = b("mul", values[0], values[0], attr=True)
    return reduce(lambda total, x: b("fma", x, x, total), values[1:], first)


def _bits(b: Builder, x: Value) -> Value:
    return b("bitcast", x, attr=_INTEGER_OF_SAME_WIDTH[x.dtype])


def _call(b: Builder, callee: Callee, args: Values) -> Values:
    return b.emit("call", args, [v.type for v in callee.function.body.yields], attr=callee).results


def _start_function(dtype: DType, parameter_count: int) -> tuple[Builder, Values]:
    b = Builder([Value(dtype) for _ in range(parameter_count)])
    return b, b.root.params


def _finish_function(name: str, b: Builder, *results: Value) -> Function:
    b.root.yields = results
    return Function(name, b.root)
