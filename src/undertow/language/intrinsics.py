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
# Returns a factor that keeps in range the squares of an array with the given greatest magnitude.
# It is used on `ut.Array`s, and plain Python does not scale.
array_scale = Builtin("array_scale", lambda largest: 1.0, elementwise=True)
# A product that is rounded by itself, never fused into a sum.
rounded_product = Builtin("rounded_product", np.multiply, elementwise=True)
# The bits of `x`, read as another dtype of the same size.
bitcast = Builtin("bitcast", lambda x, dtype: np.asarray(x).view(dtype)[()])
# `x` widened to 64 bits and weak, as a Python number is.
weak = Builtin("weak", lambda x: np.asarray(x).item())
# Whether `x` is weak; known when compiling.
is_weak = Builtin("is_weak", lambda x: type(x) in (bool, int, float))
# A constant `range` whose loop is always unrolled.
unrolled = Builtin("unrolled", range)


def _require(condition: bool, error: type[Exception], message: str) -> None:
    """Raises unless `condition` holds: when compiling, if it is known by then."""
    if not condition:
        raise error(message)


require = Builtin("require", _require)
