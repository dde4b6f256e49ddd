"""Lets compiled code call a `PythonRoutine`, as if it were a C function."""

import ctypes
import functools
import itertools
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from undertow.frontend.values import numbers
from undertow.ir.attributes import External
from undertow.ir.builder import Builder
from undertow.ir.nodes import Value
from undertow.ir.types import I64, DType

# An exception cannot cross compiled code, so the kernel raises the first of these that it is.
_ERRORS: dict[Any, str] = {KeyboardInterrupt: "was interrupted", MemoryError: "ran out of memory"}
_OTHER = len(_ERRORS) + 1


def emit(
    b: Builder, function: Callable[..., Any], arrays: Sequence[Value], constants: dict[str, Any]
) -> None:
    types, options = tuple((x.dtype, len(x.shape)) for x in arrays), tuple(constants.items())
    external = External(
        f"{function.__module__}.{function.__name__}{[(t.name, n) for t, n in types]}{options}",
        lambda: ctypes.cast(_c_function(function, types, options), ctypes.c_void_p).value or 0,
        reads=frozenset(range(len(arrays))),
        writes=frozenset([len(arrays) - 1]),
    )
    extents = [n for array in arrays for n in b.dims(array)]
    status = b.emit("external", [*arrays, *extents], [I64], attr=external).result
    for code, (error, fault) in enumerate([*_ERRORS.items(), (RuntimeError, "failed")], 1):
        numbers.check(b, b("ne", status, code), error, f"a call of NumPy or SciPy {fault}")


@functools.cache
def _c_function(
    function: Callable[..., Any], types: tuple[tuple[DType, int], ...], options: Any
) -> Any:
    """Returns a C function of the arrays' addresses and then all their extents."""

    def call(*words: int) -> int:
        try:
            extents = iter(words[len(types) :])
            arrays = [
                _array_at(address, dtype.numpy, tuple(itertools.islice(extents, rank)))
                for address, (dtype, rank) in zip(words, types, strict=False)
            ]
            with np.errstate(all="ignore"):
                function(*arrays, **dict(options))
        except tuple(_ERRORS) as error:
            return 1 + [isinstance(error, kind) for kind in _ERRORS].index(True)
        except BaseException:
            traceback.print_exc()
            return _OTHER
        return 0

    counts = [ctypes.c_int64] * sum(rank for _, rank in types)
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * len(types), *counts)(call)


def _array_at(address: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
    if size := math.prod(shape) * dtype.itemsize:
        return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)))
    return np.empty(shape, dtype)
