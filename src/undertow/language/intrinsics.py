"""Builtins for the library's own funcs. They are not public."""

from typing import Any

import numpy as np

from undertow.frontend.definitions.builtin import Builtin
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
# `array_scale(largest)` returns a factor that keeps in range the squares of an array with that
# greatest magnitude. It serves `ut.Array`s only, so its plain Python form does not scale.
array_scale = Builtin("array_scale", lambda largest: 1.0, elementwise=True)
# This product is rounded by itself, and is never fused into a sum.
rounded_product = Builtin("rounded_product", np.multiply, elementwise=True)
# `bitcast(x, dtype)` reads the bits of `x` as another dtype of the same size.
bitcast = Builtin("bitcast", lambda x, dtype: np.asarray(x).view(dtype)[()])
# `weak(x)` widens `x` to 64 bits and makes it weak, as a Python number is.
weak = Builtin("weak", lambda x: np.asarray(x).item())
# The result of `is_weak(x)` is known when compiling.
is_weak = Builtin("is_weak", lambda x: type(x) in (bool, int, float))
# This is a constant `range` whose loop is always unrolled.
unrolled = Builtin("unrolled", range)


def _require(condition: bool, error: type[Exception], message: str) -> None:
    """Raises unless `condition` holds. If that is known when compiling, it raises then."""
    if not condition:
        raise error(message)


require = Builtin("require", _require)
