"""What each builtin does inside a kernel, and which of Python's and NumPy's names mean one."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from undertow.frontend.arrays import scratch, tensors, vector_builtins, whole_arrays
from undertow.frontend.control import sequences
from undertow.frontend.definitions.builtin import Builtin, define
from undertow.frontend.functions import calls, derivatives
from undertow.frontend.syntax import formatting, subscripts
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Kind,
    List,
    Number,
    Scalar,
    View,
    kind_of,
    known,
    map_leaves,
    number,
)
from undertow.ir.builder import Builder
from undertow.ir.nodes import FALSE, const
from undertow.ir.scalar import SCALAR, TRANSCENDENTAL
from undertow.ir.types import BOOL, DTYPES, F64, I64, DType

Meaning = Callable[..., Any]
OnNumbers = Callable[..., Scalar]  # takes the builder first


def _rounding(code: str, b: Builder, x: Scalar) -> Scalar:
    """An operation that leaves integers as they are."""
    return numbers.float_operation(b, code, x) if kind_of(x).dtype.is_float else x


def _sign(b: Builder, x: Scalar) -> Scalar:
    x = numbers.unary(b, "pos", x)
    return number(b("sign", numbers.value_of(b, x)), kind_of(x).weak)


def _clamp(b: Builder, x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return numbers.binary(b, "min", numbers.binary(b, "max", x, low), high)


def _lerp(b: Builder, x: Scalar, y: Scalar, t: Scalar) -> Scalar:
    apply = partial(numbers.binary, b)
    return apply("add", x, apply("mul", apply("sub", y, x), t))


def _smoothstep(b: Builder, low: Scalar, high: Scalar, x: Scalar) -> Scalar:
    apply = partial(numbers.binary, b)
    t = _clamp(b, apply("div", apply("sub", x, low), apply("sub", high, low)), 0, 1)
    return apply("mul", apply("mul", t, t), apply("sub", 3, apply("mul", 2, t)))


def _classify(code: str, b: Builder, x: Scalar) -> Scalar:
    """Compares the magnitude of `x` with infinity."""
    dtype, weak = kind_of(x)
    size = b("abs", numbers.value_of(b, x)) if dtype.is_float else const(0, F64)
    return number(b(code, size, math.inf), weak)


def _where(b: Builder, condition: Scalar, x: Scalar, y: Scalar) -> Scalar:
    return numbers.select(b, numbers.truth(b, condition), x, y)


def _binary(code: str, b: Builder, x: Scalar, y: Scalar) -> Scalar:
    return numbers.binary(b, code, x, y)


def _on_floats(code: str, b: Builder, *xs: Scalar) -> Scalar:
    return numbers.float_operation(b, code, *xs)


def _remainder(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """C's `fmod`, which has the sign of `x`."""
    size = numbers.unary(b, "abs", y)
    negative = numbers.truth(b, numbers.compare(b, "lt", x, 0))
    return numbers.binary(
        b, "mod", x, numbers.select(b, negative, numbers.unary(b, "neg", size), size)
    )


def _connective(code: str, b: Builder, *xs: Scalar) -> Scalar:
    return Number(b(code, *(numbers.truth(b, x) for x in xs)))


_FLOAT_CODES = (*TRANSCENDENTAL, "sqrt", "rsqrt", "fma", "copysign", "mul0", "graft")
_ELEMENTWISE: dict[str, tuple[int, OnNumbers]] = {
    **{code: (SCALAR[code].arity, partial(_on_floats, code)) for code in _FLOAT_CODES},
    **{c: (1, partial(_rounding, c)) for c in ("floor", "ceil", "round", "trunc", "detach")},
    **{code: (2, partial(_binary, code)) for code in ("min", "max", "pow")},
    **{c: (2, partial(_binary, c)) for c in ("add", "sub", "mul", "div", "floordiv", "mod")},
    **{f"logical_{c}": (2, partial(_connective, c)) for c in ("and", "or", "xor")},
    "logical_not": (1, partial(_connective, "not")),
    "negative": (1, lambda b, x: numbers.unary(b, "neg", x)),
    "radians": (1, lambda b, x: numbers.binary(b, "mul", x, math.pi / 180)),
    "degrees": (1, lambda b, x: numbers.binary(b, "mul", x, 180 / math.pi)),
    "remainder": (2, _remainder),
    "abs": (1, lambda b, x: numbers.unary(b, "abs", x)),
    "sign": (1, _sign),
    "square": (1, lambda b, x: numbers.binary(b, "mul", x, x)),
    "clamp": (3, _clamp),
    "lerp": (3, _lerp),
    "smoothstep": (3, _smoothstep),
    "where": (3, _where),
    "isnan": (1, lambda b, x: numbers.compare(b, "ne", x, x)),
    "isinf": (1, partial(_classify, "eq")),
    "isfinite": (1, partial(_classify, "lt")),
    "rounded_product": (2, lambda b, x, y: numbers.float_operation(b, "mul", x, y, attr=True)),
}


def _elementwise(name: str, context: Context, *args: Any) -> Any:
    arity, f = _ELEMENTWISE[name]
    if len(args) != arity:
        raise mistyped(f"`{name}` takes {arity} operand{'s' * (arity > 1)}, not {len(args)}")
    return whole_arrays.each(context, partial(f, context.b), *args)


def _rekind(b: Builder, value: Any, weak: bool) -> Any:
    """`value` made strong, or widened to 64 bits and made weak."""

    def change(x: Scalar) -> Scalar:
        dtype = kind_of(x).dtype
        if weak and dtype is not BOOL:
            dtype = F64 if dtype.is_float else I64
        return numbers.as_kind(b, x, Kind(dtype, weak))

    return tensors.each(b, change, value)


def _numpy(name: str, context: Context, *args: Any, **kwargs: Any) -> Any:
    """NumPy's functions never give a weak result."""
    if kwargs.keys() - {"axis"} or (kwargs and name not in vector_builtins.REDUCTIONS):
        raise mistyped(f"NumPy's `{name}` does not take `{next(iter(kwargs))}` in a kernel")
    result = context.call(Builtin(name, id), args, kwargs)
    return result if isinstance(result, View) else _rekind(context.b, result, weak=False)


def _math(name: str, context: Context, *args: Any) -> Any:
    """The `math` module works on Python floats."""
    b = context.b
    xs = [tensors.scalar(b, x, f"an argument of `math.{name}`") for x in args]
    if name in ("floor", "ceil", "trunc"):
        return _to_python(I64, context, _elementwise(name, context, *xs))
    xs = [numbers.as_kind(b, x, Kind(F64, weak=True)) for x in xs]
    if name == "log" and len(xs) == 2:
        return numbers.binary(b, "div", *(_on_floats("log", b, x) for x in xs))
    if name == "hypot" and len(xs) > 2:
        return reduce(partial(_on_floats, "hypot", b), xs)
    return _elementwise(name, context, *xs)


def _cast(dtype: DType, context: Context, x: Any) -> Any:
    def cast(x: Scalar) -> Scalar:
        wraps = isinstance(x, int) and dtype.is_integer
        return Number(const(x, dtype) if wraps else numbers.cast(context, x, dtype))

    return whole_arrays.each(context, cast, x)


def _to_python(dtype: DType, context: Context, x: Any) -> Scalar:
    if isinstance(x, str) and dtype is F64 and x.lower().lstrip("+-") in ("inf", "infinity", "nan"):
        return float(x)
    if dtype is BOOL:
        return number(tensors.truth(context.b, x), weak=True)
    x = tensors.scalar(context.b, x, f"the argument of `{'float' if dtype is F64 else 'int'}`")
    if dtype is I64 and isinstance(known(x), int):
        return int(known(x))
    return number(numbers.cast(context, x, dtype), weak=True)


def _python_round(context: Context, number: Any) -> Scalar:
    return _to_python(I64, context, _elementwise("round", context, number))


def _python_extreme(code: str, context: Context, first: Any, *rest: Any) -> Any:
    if not rest and whole_arrays.are_vectors(first):
        return vector_builtins.reduction(f"a{code}", context, first)
    items = (first, *rest) if rest else sequences.unpack(context, first)
    if not items or any(isinstance(x, tuple) for x in items):
        raise mistyped(f"`{code}` takes one or more numbers")
    return reduce(partial(tensors.binary, context.b, code), items)


def _python_sum(context: Context, items: Any, start: Any = 0) -> Any:
    if whole_arrays.are_vectors(items):
        return tensors.binary(
            context.b, "add", start, vector_builtins.reduction("sum", context, items)
        )
    return reduce(
        partial(subscripts.combine, context, "add"), sequences.unpack(context, items), start
    )


def _product(context: Context, items: Any, start: Any = 1) -> Any:
    return reduce(
        partial(tensors.binary, context.b, "mul"), sequences.unpack(context, items), start
    )


def _logical(code: str, context: Context, items: Any) -> Any:
    b = context.b
    if whole_arrays.is_long(items):
        return vector_builtins.reduction("any" if code == "or" else "all", context, items)
    items = items if isinstance(items, tuple) else tensors.items_of(tensors.operand(b, items))
    tests = [number(tensors.truth(b, x), weak=True) for x in items]
    return tensors.combine(b, code, [code == "and", *tests])


def _divmod(context: Context, x: Any, y: Any) -> Any:
    return tuple(tensors.binary(context.b, code, x, y) for code in ("floordiv", "mod"))


def _copy(context: Context, value: Any) -> Any:
    if isinstance(value, View):
        return scratch.copy(context, value)
    return map_leaves(value, lambda leaf: leaf)


def _astype(context: Context, value: Any, dtype: Any) -> Any:
    return _cast(scratch.dtype_of(dtype), context, value)


def _array(context: Context, object: Any, dtype: Any = None) -> Any:
    if dtype is not None:
        return _astype(context, object, dtype)
    if isinstance(object, View):
        return scratch.copy(context, object)
    return _rekind(context.b, object, weak=False)


def _bitcast(context: Context, x: Any, dtype: Any) -> Any:
    b, to = context.b, scratch.dtype_of(dtype)
    return tensors.each(b, lambda x: Number(b("bitcast", numbers.value_of(b, x), attr=to)), x)


def _singular(context: Context, value: Any, probe: Scalar, point: str) -> Any:
    b = context.b

    def mark(x: Scalar) -> Scalar:
        dtype, weak = kind_of(x)
        detached = b("detach", numbers.convert(b, probe, dtype))
        return Number(b("singular", numbers.value_of(b, x), detached, attr=point), weak)

    return tensors.each(b, mark, value)


def _require(context: Context, condition: Any, error: type[Exception], message: Any) -> None:
    ok, shown = tensors.truth(context.b, condition), formatting.show(context, message)
    if ok is FALSE and all(known(Number(v)) is not None for v in shown.values):
        message = shown.template.format(*(known(Number(v)) for v in shown.values))
        raise mistyped(message) if error is TypeError else Unsupported(message, error=error)
    numbers.check(context.b, ok, error, shown.template, *shown.values)


def _unrolled(context: Context, *bounds: Any) -> Any:
    return sequences.unpack(context, sequences.make_range(context, *bounds))


def _limits(kind: type, context: Context, dtype: Any) -> Any:
    found = scratch.dtype_of(dtype)
    if found.is_float != (kind is np.finfo) or found is BOOL:
        raise mistyped(f"`{kind.__name__}` does not describe {found}")
    if found.name == "bf16":
        import ml_dtypes

        return ml_dtypes.finfo(found.numpy)
    return kind(found.numpy)


_PYTHON: dict[Any, Meaning] = {
    range: sequences.make_range,
    len: sequences.length,
    reversed: sequences.reverse,
    enumerate: sequences.number_items,
    zip: sequences.zip_items,
    tuple: sequences.unpack,
    list: lambda context, items: List(sequences.unpack(context, items)),
    int: partial(_to_python, I64),
    float: partial(_to_python, F64),
    bool: partial(_to_python, BOOL),
    abs: partial(_elementwise, "abs"),
    pow: partial(_elementwise, "pow"),
    round: _python_round,
    min: partial(_python_extreme, "min"),
    max: partial(_python_extreme, "max"),
    sum: _python_sum,
    any: partial(_logical, "or"),
    all: partial(_logical, "and"),
    divmod: _divmod,
    print: formatting.print_values,
    math.prod: _product,
    dataclasses.replace: calls.replace_fields,
}
_SAME_EVERYWHERE = (
    "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt hypot "
    "floor ceil trunc copysign isnan isinf isfinite radians degrees"
).split()
_MATH = {name: name for name in _SAME_EVERYWHERE + "asin acos atan atan2 pow erf lgamma".split()}
_MATH |= {"fabs": "abs", "fmod": "remainder"}
_NUMPY = {name: name for name in _SAME_EVERYWHERE}
_NUMPY |= {name: name for name in "abs sign square round where dot cross outer trace".split()}
_NUMPY |= {name: name for name in "sum mean amin amax any all eye matmul".split()}
_NUMPY |= {"arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2"}
_NUMPY |= {"power": "pow", "minimum": "min", "maximum": "max", "clip": "clamp", "rint": "round"}
_NUMPY |= {"min": "amin", "max": "amax", "fabs": "abs", "fmod": "remainder", "mod": "mod"}
_NUMPY |= {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
_NUMPY |= {"floor_divide": "floordiv", "deg2rad": "radians", "rad2deg": "degrees"}
_NUMPY |= {name: name for name in ("negative", *(n for n in _ELEMENTWISE if "logical" in n))}

MEANINGS: dict[str, Meaning] = {
    **{name: partial(_elementwise, name) for name in _ELEMENTWISE},
    **{dtype.name: partial(_cast, dtype) for dtype in DTYPES},
    **{f"python_{f.__name__}": meaning for f, meaning in _PYTHON.items()},
    **{f"math_{name}": partial(_math, name) for name in _MATH.values()},
    **{f"numpy_{name}": partial(_numpy, name) for name in (*_NUMPY.values(), "norm")},
    **{
        f"atomic_{code}": partial(subscripts.atomic, f"atomic_{code}")
        for code in ("add", "mul", "min", "max")
    },
    **{
        name: partial(derivatives.transform, name)
        for name in ("grad", "value_and_grad", "jacobian", "hessian")
    },
    **vector_builtins.MEANINGS,
    **scratch.MEANINGS,
    "jvp": derivatives.jvp,
    "vjp": derivatives.vjp,
    "hvp": derivatives.hvp,
    "parallel": sequences.make_parallel,
    "any": partial(_logical, "or"),
    "all": partial(_logical, "and"),
    "copy": _copy,
    "astype": _astype,
    "array": _array,
    "finfo": partial(_limits, np.finfo),
    "iinfo": partial(_limits, np.iinfo),
    "bitcast": _bitcast,
    "weak": lambda context, x: _rekind(context.b, x, weak=True),
    "is_weak": lambda context, x: kind_of(tensors.items_of(tensors.operand(context.b, x))[0]).weak,
    "unrolled": _unrolled,
    "unroll_if_short": sequences.unroll_if_short,
    "require": _require,
    "singular": _singular,
}

for _function in _PYTHON:
    define(_function, f"python_{_function.__name__}")
for _name, _meaning in _MATH.items():
    define(getattr(math, _name), f"math_{_meaning}")
for _name, _meaning in _NUMPY.items():
    define(getattr(np, _name), f"numpy_{_meaning}")
for _name in (*scratch.MEANINGS, "array", "finfo", "iinfo"):
    define(getattr(np, _name), _name)
define(np.linalg.norm, "numpy_norm")
