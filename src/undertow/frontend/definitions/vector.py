"""Vectors and matrices as Python holds them."""

from typing import Any

import numpy as np

COMPONENTS = {"x": 0, "y": 1, "z": 2, "w": 3}


def _component(k: int) -> property:
    return property(lambda self: self[k], lambda self, value: self.__setitem__(k, value))


class Vector(np.ndarray[Any, Any]):
    """What `ut.vec`, `ut.mat` and `ut.eye` return. A kernel takes or captures one as a value."""

    of_python_numbers = False
    x, y, z, w = map(_component, COMPONENTS.values())

    @property
    def weak(self) -> bool:
        """Whether, like a Python number, it takes the precision of what it meets in a kernel."""
        return self.of_python_numbers and self.dtype in (np.float64, np.int64, np.bool_)

    def __array_finalize__(self, source: Any) -> None:
        self.of_python_numbers = getattr(source, "of_python_numbers", False)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array.ndim == 0:
            return array[()]
        # Only arithmetic among vectors and numbers gives a vector; with an array, it is an array.
        operands = context[1] if context else ()
        if any(type(x) is np.ndarray and x.ndim for x in operands):
            return array
        return super().__array_wrap__(array, context, return_scalar)


def vector(items: Any, weak: bool = False) -> Vector:
    result = np.array(items).view(Vector)
    result.of_python_numbers = weak
    return result
