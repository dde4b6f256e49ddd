"""The elementwise math functions as plain Python runs them, on numbers and NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from undertow.frontend.definitions.builtin import Builtin
from undertow.ir.scalar import SCALAR


def _builtin(name: str, f: Callable[..., Any]) -> Builtin:
    arity = getattr(f, "nin", None)

    def python(*args: Any) -> Any:
        if arity not in (None, len(args)):  # NumPy would write into the extra one
            raise TypeError(f"ut.{name} takes {arity} operands, not {len(args)}")
        with np.errstate(all="ignore"):
            result = f(*args)
        # Math of Python numbers stays weak, as it does in a kernel.
        weak = all(type(x) in (bool, int, float, complex) for x in args)
        return np.asarray(result).item() if weak else result

    return Builtin(name, python, elementwise=True)


def _from_scalar_reference(code: str) -> Builtin:
    """Returns a builtin that NumPy lacks, made from the IR's definition of it on one number."""

    def apply(x: Any) -> Any:
        values = np.asanyarray(x)
        dtype = np.exp(np.zeros(0, values.dtype)).dtype
        return np.vectorize(SCALAR[code].reference, [dtype])(values.astype(float))[()]

    return _builtin(code, apply)


def _sigmoid(x: Any) -> Any:
    small = np.exp(-np.abs(x * 1.0))
    return np.where(x >= 0, 1, small)[()] / (1 + small)


def _smoothstep(low: Any, high: Any, x: Any) -> Any:
    t = np.clip(np.divide(x - low, high - low), 0, 1)
    return t * t * (3 - 2 * t)


sin = _builtin("sin", np.sin)
cos = _builtin("cos", np.cos)
tan = _builtin("tan", np.tan)
asin = _builtin("asin", np.arcsin)
acos = _builtin("acos", np.arccos)
atan = _builtin("atan", np.arctan)
atan2 = _builtin("atan2", np.arctan2)
sinh = _builtin("sinh", np.sinh)
cosh = _builtin("cosh", np.cosh)
tanh = _builtin("tanh", np.tanh)
exp = _builtin("exp", np.exp)
exp2 = _builtin("exp2", np.exp2)
expm1 = _builtin("expm1", np.expm1)
log = _builtin("log", np.log)
log2 = _builtin("log2", np.log2)
log10 = _builtin("log10", np.log10)
log1p = _builtin("log1p", np.log1p)
sqrt = _builtin("sqrt", np.sqrt)
rsqrt = _builtin("rsqrt", lambda x: 1 / np.sqrt(x))
cbrt = _builtin("cbrt", np.cbrt)
pow = _builtin("pow", np.power)
hypot = _builtin("hypot", np.hypot)
erf = _from_scalar_reference("erf")
lgamma = _from_scalar_reference("lgamma")
sigmoid = _builtin("sigmoid", _sigmoid)
abs = _builtin("abs", np.abs)
sign = _builtin("sign", np.sign)
floor = _builtin("floor", np.floor)
ceil = _builtin("ceil", np.ceil)
round = _builtin("round", lambda x: np.round(x))
min = minimum = _builtin("min", np.minimum)
max = maximum = _builtin("max", np.maximum)
clamp = _builtin("clamp", lambda x, low, high: np.minimum(np.maximum(x, low), high))
lerp = _builtin("lerp", lambda a, b, t: a + (b - a) * t)
smoothstep = _builtin("smoothstep", _smoothstep)
where = _builtin("where", lambda condition, a, b: np.asanyarray(np.where(condition, a, b))[()])
isnan = _builtin("isnan", np.isnan)
isinf = _builtin("isinf", np.isinf)
isfinite = _builtin("isfinite", np.isfinite)
detach = _builtin("detach", lambda x: x.copy() if isinstance(x, np.ndarray) else x)
