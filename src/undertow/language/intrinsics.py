"""Builtins for the library's own funcs. Only `bitcast` is public."""

from typing import Any

import numpy as np

from undertow.frontend.definitions.builtin import Builtin
from undertow.frontend.definitions.func import Func
from undertow.frontend.hooks import hooks
from undertow.ir.scalar import SCALAR


def _operation(code: str) -> Builtin:
    def python(*args: Any) -> Any:
        return SCALAR[code].reference(*map(np.result_type(*args).type, args))

    return Builtin(code, python, elementwise=True)


fma = _operation("fma")
copysign = _operation("copysign")
trunc = _operation("trunc")
mul0 = _operation("mul0")
graft = _operation("graft")
polygamma = _operation("polygamma")

# `singular(value, probe, point)` returns `value`, a part of a derivative that is only a convention
# where `probe` is 0. The string `point` describes that place in the warning of `debug=True`.
singular = Builtin("singular", lambda value, probe, point: value)
# `provable(test)` chooses between equivalent pieces of code when compiling. See `ir/scalar.py`.
provable = Builtin("provable", lambda test: test)
# `array_scale(largest)` returns a factor that keeps in range the squares of an array with that
# greatest magnitude. It serves kernels only, so its plain Python form does not scale.
array_scale = Builtin("array_scale", lambda largest: 1.0, elementwise=True)
# This product is rounded by itself, and is never fused into a sum.
rounded_product = Builtin("rounded_product", np.multiply, elementwise=True)


def _bitcast(x: Any, dtype: Any) -> Any:
    """Returns the bits of `x` as another dtype of the same size. The result has no derivative."""
    source, target = np.array(x, subok=True), np.dtype(dtype)
    if source.itemsize != target.itemsize:
        raise TypeError(f"ut.bitcast takes dtypes of one size, not {source.dtype} and {target}")
    return source.view(target)[()]


class _Bitcast(Builtin):
    def __call__(self, x: Any, dtype: Any) -> Any:
        is_plain = isinstance(x, int | float | np.generic | np.ndarray) and not hooks.is_recording()
        return self.python(x, dtype) if is_plain else _bits(x, dtype)


bitcast = _Bitcast("bitcast", _bitcast)


@Func
def _bits(x: Any, dtype: Any) -> Any:
    return bitcast(x, dtype)


# `weak(x)` widens `x` to 64 bits and makes it weak, as a Python number is.
weak = Builtin("weak", lambda x: np.asarray(x).item())
# The result of `is_weak(x)` is known when compiling.
is_weak = Builtin("is_weak", lambda x: type(x) in (bool, int, float, complex))
# `uninitialised(shape, dtype)` makes a scratch array and, unlike `ut.empty`, does not clear it.
uninitialised = Builtin("uninitialised", np.empty)
# This is a constant `range` whose loop is always unrolled.
unrolled = Builtin("unrolled", range)


def _require(condition: bool, error: type[Exception], message: str) -> None:
    """Raises unless `condition` holds. If that is known when compiling, it raises then."""
    if not condition:
        raise error(message)


require = Builtin("require", _require)
