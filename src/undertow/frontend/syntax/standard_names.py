"""Gives Python's builtins and the functions of `math` and NumPy their meanings inside kernels."""

import cmath
import dataclasses
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from undertow.frontend.arrays import scratch, tensors, vector_builtins, whole_arrays
from undertow.frontend.control import sequences
from undertow.frontend.definitions.builtin import Builtin, define
from undertow.frontend.functions import calls
from undertow.frontend.syntax import (
    elementwise,
    formatting,
    methods,
    operators,
    standard_library,
)
from undertow.frontend.unsupported import mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Kind,
    LocalList,
    Scalar,
    View,
    kind_of,
    known,
    number,
)
from undertow.ir.types import BOOL, C128, F64, I64, DType


def _numpy(name: str, context: Context, *args: Any, **kwargs: Any) -> Any:
    """Traces a function of NumPy's, whose result is never weak."""
    result = context.call(Builtin(name, id), args, kwargs)
    if name in ("real", "imag"):  # These only read an attribute.
        return result
    return (
        result
        if isinstance(result, View)
        else elementwise.with_weakness(context.b, result, weak=False)
    )


def _angle(context: Context, z: Any, deg: Any = False) -> Any:
    if known(deg) is None:
        raise mistyped("`deg` must be known when compiling", unknowns=(deg,))
    radians = _numpy("phase", context, z)
    return _numpy("degrees", context, radians) if known(deg) else radians


def _math(name: str, context: Context, *args: Any) -> Any:
    """Traces a function of the `math` module, which works on Python floats."""
    b = context.b
    xs = [tensors.scalar(b, x, f"an argument of `math.{name}`") for x in args]
    if name in ("floor", "ceil", "trunc"):
        return _to_python(I64, context, elementwise.apply(name, context, *xs))
    xs = [numbers.as_kind(b, x, Kind(F64, weak=True)) for x in xs]
    if name == "log" and len(xs) == 2:
        return numbers.binary(b, "div", *(elementwise.on_floats("log", b, x) for x in xs))
    if name == "hypot" and len(xs) > 2:
        return reduce(partial(elementwise.on_floats, "hypot", b), xs)
    return elementwise.apply(name, context, *xs)


def _cmath(name: str, context: Context, z: Any, *base: Any) -> Any:
    """Traces a function of the `cmath` module, which works on Python's complex numbers."""
    if base and name == "log":
        return numbers.binary(context.b, "div", *(_cmath(name, context, x) for x in (z, *base)))
    return elementwise.apply(name, context, _complex(context, z), *base)


def _complex(context: Context, real: Any = 0, imag: Any = None) -> Scalar:
    b = context.b
    given = (real,) if imag is None else (real, imag)
    x, *y = (tensors.scalar(b, x, "an argument of `complex`") for x in given)
    if y and not any(map(numbers.is_complex, (x, *y))):
        return numbers.from_parts(b, *(_to_python(F64, context, part) for part in (x, *y)))
    x, *y = (numbers.as_kind(b, z, Kind(C128, weak=True)) for z in (x, *y))
    return numbers.binary(b, "add", x, numbers.binary(b, "mul", y[0], 1j)) if y else x


def _polar(context: Context, z: Any) -> tuple[Any, Any]:
    return _cmath("abs", context, z), _cmath("phase", context, z)


def _rect(context: Context, r: Any, phi: Any) -> Scalar:
    parts = (_math(name, context, phi) for name in ("cos", "sin"))
    return _complex(context, *(tensors.binary(context.b, "mul", r, x) for x in parts))


def _to_python(dtype: DType, context: Context, x: Any) -> Scalar:
    """Traces `int`, `float` or `bool`, whose result is weak."""
    if isinstance(x, str) and dtype is F64 and x.lower().lstrip("+-") in ("inf", "infinity", "nan"):
        return float(x)
    if dtype is BOOL:
        return number(tensors.truth(context.b, x), weak=True)
    x = tensors.scalar(context.b, x, f"the argument of `{'float' if dtype is F64 else 'int'}`")
    if dtype is I64 and isinstance(known(x), int):
        return int(known(x))
    return number(numbers.cast(context, x, dtype), weak=True)


def _python_round(context: Context, number: Any, ndigits: Any = None) -> Any:
    if ndigits is not None:
        x = tensors.scalar(context.b, number, "the argument of `round`")
        if kind_of(x).weak:  # Python rounds the exact decimal value.
            raise mistyped("a kernel cannot round a Python number to digits", "use `np.round`")
        return context.call(np.round, (x, ndigits), {})
    return _to_python(I64, context, elementwise.apply("round", context, number))


def _python_extreme(code: str, context: Context, first: Any, *rest: Any, **options: Any) -> Any:
    if options:
        items = (first, *rest) if rest else first
        return context.call(standard_library.extreme, (code == "max", items), options)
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
    if not sequences.has_constant_length(context, items):
        return context.call(standard_library.total, (items, start), {})
    return reduce(
        partial(operators.combine, context, "add"), sequences.unpack(context, items), start
    )


def _product(context: Context, items: Any, start: Any = 1) -> Any:
    return reduce(
        partial(tensors.binary, context.b, "mul"), sequences.unpack(context, items), start
    )


def _any_or_all(code: str, context: Context, items: Any) -> Any:
    b = context.b
    if whole_arrays.is_long(items):
        return vector_builtins.reduction("any" if code == "or" else "all", context, items)
    items = items if isinstance(items, tuple) else tensors.items_of(tensors.operand(b, items))
    tests = [number(tensors.truth(b, x), weak=True) for x in items]
    return tensors.combine(b, code, [code == "and", *tests])


def _list(context: Context, items: Any = ()) -> Any:
    if sequences.has_constant_length(context, items) or sequences.is_map_of_tuples(items):
        return LocalList(sequences.unpack(context, items))
    return context.call(standard_library.collected, (items,), {})


def _divmod(context: Context, x: Any, y: Any) -> Any:
    return tuple(whole_arrays.binary(context, code, x, y) for code in ("floordiv", "mod"))


def _ndindex(context: Context, *shape: Any) -> sequences.Items:
    b = context.b
    extents = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    counts = [numbers.as_index(b, n, "an extent of `np.ndindex`") for n in extents]
    for n in counts:
        numbers.check(b, b("le", 0, n), ValueError, "an array cannot have the extent {}", n)

    def item(position: Scalar) -> tuple[Scalar, ...]:
        rest, index = numbers.value_of(b, position), list[Scalar]()
        for n in reversed(counts):
            index.insert(0, number(b("mod", rest, b("max", n, 1)), weak=True))
            rest = b("floordiv", rest, b("max", n, 1))
        return tuple(index)

    total = tensors.combine(b, "mul", [1, *(number(n, weak=True) for n in counts)])
    return sequences.Items(total, item, is_iterator=True)


_PYTHON: dict[Any, Callable[..., Any]] = {
    range: sequences.make_range,
    len: sequences.length,
    reversed: sequences.reverse,
    enumerate: sequences.number_items,
    zip: sequences.zip_items,
    tuple: sequences.unpack,
    list: _list,
    int: partial(_to_python, I64),
    float: partial(_to_python, F64),
    bool: partial(_to_python, BOOL),
    complex: _complex,
    cmath.polar: _polar,
    cmath.rect: _rect,
    abs: partial(elementwise.apply, "abs"),
    pow: partial(elementwise.apply, "pow"),
    round: _python_round,
    min: partial(_python_extreme, "min"),
    max: partial(_python_extreme, "max"),
    sum: _python_sum,
    any: partial(_any_or_all, "or"),
    all: partial(_any_or_all, "and"),
    divmod: _divmod,
    super: methods.make_super,
    hasattr: methods.has_attribute,
    callable: lambda context, x, /: (
        isinstance(x, calls.Closure | methods.Method)
        or (callable(x) or bool(methods.special(context, x, "__call__")))
    ),
    str: lambda context, x, /: formatting.show(context, x),
    np.issubdtype: lambda context, x, y: bool(np.issubdtype(x, y)),
    isinstance: methods.is_instance,
    type: lambda context, value, /: context.captures.constant(methods.class_of(value), "type"),
    print: formatting.print_values,
    math.prod: _product,
    np.angle: _angle,
    np.ndindex: _ndindex,
    dataclasses.replace: calls.replace_fields,
}

# The tables below map a name in `math` or NumPy to the name of the builtin that it means.
_SHARED_NAMES = (
    "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt hypot "
    "floor ceil trunc copysign isnan isinf isfinite radians degrees"
).split()
_MATH = {name: name for name in _SHARED_NAMES + "asin acos atan atan2 pow erf lgamma".split()}
_MATH |= {"fabs": "abs", "fmod": "remainder"}
_CMATH = "sin cos tan asin acos atan sinh cosh tanh exp log log10 sqrt".split()
_CMATH += "isnan isinf isfinite phase".split()

_NUMPY = {name: name for name in (*_SHARED_NAMES, "real", "imag", "conjugate")}
_NUMPY |= {name: name for name in "abs sign square round where dot cross outer trace".split()}
_NUMPY |= {name: name for name in "sum mean amin amax any all eye matmul".split()}
_NUMPY |= {"arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2"}
_NUMPY |= {"power": "pow", "minimum": "min", "maximum": "max", "clip": "clamp", "rint": "round"}
_NUMPY |= {"min": "amin", "max": "amax", "fabs": "abs", "fmod": "remainder", "mod": "mod"}
_NUMPY |= {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
_NUMPY |= {"floor_divide": "floordiv", "deg2rad": "radians", "rad2deg": "degrees"}
_NUMPY |= {
    name: name for name in ("negative", *(n for n in elementwise.MEANINGS if "logical" in n))
}

MEANINGS: dict[str, Callable[..., Any]] = {
    **{f"python_{f.__name__}": meaning for f, meaning in _PYTHON.items()},
    **{f"math_{name}": partial(_math, name) for name in _MATH.values()},
    **{f"cmath_{name}": partial(_cmath, name) for name in _CMATH},
    **{f"numpy_{name}": partial(_numpy, name) for name in (*_NUMPY.values(), "norm")},
    "any": partial(_any_or_all, "or"),
    "all": partial(_any_or_all, "and"),
}

for _function in _PYTHON:
    define(_function, f"python_{_function.__name__}")
for _name, _meaning in _MATH.items():
    define(getattr(math, _name), f"math_{_meaning}")
for _name in _CMATH:
    define(getattr(cmath, _name), f"cmath_{_name}")
for _name, _meaning in _NUMPY.items():
    define(getattr(np, _name), f"numpy_{_meaning}")
for _name in (*scratch.MEANINGS, "array", "finfo", "iinfo"):
    define(getattr(np, _name), _name)
define(np.linalg.norm, "numpy_norm")
