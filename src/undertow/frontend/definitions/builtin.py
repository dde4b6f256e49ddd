"""Python objects that have a meaning inside kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from undertow.frontend.hooks import hooks
from undertow.ir.types import ALL_DTYPES, BF16, FROM_NUMPY, DType

_PLAIN = (int, float, complex, np.ndarray, np.generic, range, str, type, np.dtype, type(None))


class Builtin:
    """A function of the kernel language.

    In a kernel, the frontend looks up its meaning by `name`. Called from Python, it runs `python`.
    If it is `elementwise` it broadcasts over whole arrays, and otherwise it takes vectors and
    matrices.
    """

    def __init__(self, name: str, python: Callable[..., Any], elementwise: bool = False) -> None:
        self.name = self.__name__ = name
        self.python = python
        self.elementwise = elementwise
        self.__doc__ = python.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Under `ut.jit`, a launch reads a captured NumPy array afresh at each call.
        is_recorded = np.ndarray in map(type, args) and hooks.is_recording()
        if not kwargs and (is_recorded or _has_foreign_array(args)):
            return hooks.call_builtin(self, args)
        return self.python(*args, **kwargs)

    def __repr__(self) -> str:
        return f"ut.{self.name}"

    def __reduce__(self) -> str:
        """Pickles it by name, in the module that `pickles.publish` has given it."""
        return self.name


def _has_foreign_array(value: object) -> bool:
    """Returns whether `value` holds something that NumPy alone cannot be given, like a tensor."""
    if isinstance(value, tuple | list):
        return any(map(_has_foreign_array, value))
    return not isinstance(value, (*_PLAIN, Builtin))


class ScalarType(Builtin):
    """A dtype. It casts when called, and NumPy accepts it wherever it accepts a dtype."""

    def __init__(self, ir: DType) -> None:
        super().__init__(ir.name, self._cast, elementwise=True)
        self.ir = ir

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.ir.numpy

    def _cast(self, x: Any) -> Any:
        return x.astype(self.dtype) if isinstance(x, np.ndarray) else self.dtype.type(x)

    def __eq__(self, other: object) -> bool:
        return as_dtype(other) is self.ir

    def __hash__(self) -> int:
        return hash(self.dtype)


_SCALAR_TYPES = {dtype: ScalarType(dtype) for dtype in ALL_DTYPES}


def scalar_type(dtype: DType) -> ScalarType:
    return _SCALAR_TYPES[dtype]


def as_dtype(value: object) -> DType | None:
    """Returns the dtype that `value` names in any way that NumPy accepts, or else None."""
    if isinstance(value, ScalarType):
        return value.ir
    if not isinstance(value, type | str | np.dtype):
        return None
    if isinstance(value, str) and value == BF16.numpy_name:
        return BF16
    try:
        found: DType | None = FROM_NUMPY.get(np.dtype(value))
        return found
    except TypeError:
        return None


# This maps the id of a function to the function and its meaning. Holding it keeps the id unique.
_aliases: dict[int, tuple[object, object]] = {}


def define(function: object, meaning: object) -> None:
    """Makes `function` stand, inside kernels, for `meaning`: a func, or the name of a builtin."""
    _aliases[id(function)] = (function, meaning)


def meaning_of(function: object) -> object:
    """Returns the func or the builtin's name that `function` stands for, or else None."""
    if isinstance(function, Builtin):
        return function.name
    return _aliases.get(id(function), (None, None))[1]
