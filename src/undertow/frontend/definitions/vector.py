"""The class of vectors and matrices in plain Python."""

from typing import Any

import numpy as np

COMPONENTS = {"x": 0, "y": 1, "z": 2, "w": 3}


def _component(k: int) -> property:
    return property(lambda self: self[k], lambda self, value: self.__setitem__(k, value))


class Vector(np.ndarray[Any, Any]):
    """A vector or matrix from `ut.vec`, `ut.mat` or `ut.eye`.

    It is a NumPy array that a kernel takes, or captures, by value.
    """

    of_python_numbers = False
    x, y, z, w = map(_component, COMPONENTS.values())

    @property
    def weak(self) -> bool:
        """Whether it takes the precision of the other operand in a kernel, as Python numbers do."""
        return self.of_python_numbers and self.dtype in (float, int, bool, complex)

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

    def __reduce__(self) -> Any:
        make, args, state = super().__reduce__()  # type: ignore[str-unpack]
        return make, args, (*state, self.of_python_numbers)

    def __setstate__(self, state: Any) -> None:
        """Pickles of the first release hold only NumPy's five items."""
        super().__setstate__(state[:5])
        self.of_python_numbers = any(state[5:])


def vector(items: Any, weak: bool = False) -> Vector:
    result = np.array(items).view(Vector)
    result.of_python_numbers = weak
    return result
