"""Traces calls of the library's routines, and the calls of BLAS and LAPACK inside them."""

import ctypes
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from undertow.frontend.definitions.routine import PythonRoutine, Routine
from undertow.frontend.functions import callbacks
from undertow.frontend.unsupported import located_errors
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import View, kind_of
from undertow.ir.attributes import External
from undertow.ir.builder import Builder
from undertow.ir.nodes import Callee, Function, Value, const
from undertow.ir.types import C64, C128, F32, F64, I32, U8, DType


def call(
    context: Context, routine: Routine, views: Sequence[View], constants: dict[str, Any]
) -> None:
    assert all(view.is_whole for view in views)
    b, site = context.b, context.b.loc
    types = tuple(view.array.type for view in views)

    def trace(function: Callable[..., Any], has_shadows: bool = False) -> Function:
        params = [Value(each, "array") for each in types * (1 + has_shadows)]
        inner = context.spawn(Builder(params, site), site, checked=False)
        with located_errors(inner.b):
            if isinstance(routine, PythonRoutine) and function is routine.function:
                callbacks.emit(inner.b, function, params, constants)
            else:
                inner.call(function, [inner.view(param, "") for param in params], constants)
        return Function(routine.function.__name__.lstrip("_"), inner.b.root)

    def on_demand(function: Callable[..., Any], has_shadows: bool) -> Callable[[], Function]:
        return functools.cache(functools.partial(trace, function, has_shadows))

    key = (routine, types, site, *constants.items())
    if key not in context.callees:
        context.callees[key] = Callee(
            trace(routine.function),
            jvp=on_demand(routine.forward, has_shadows=True),
            vjp=on_demand(routine.reverse, has_shadows=True),
            portable=on_demand(routine.portable, has_shadows=False) if routine.portable else None,
        )
    b.call(context.callees[key], [view.array for view in views])


def call_fortran(context: Context, name: str, *args: Any, writes: tuple[View, ...]) -> None:
    """Calls a function such as "blas.gemm", in the precision of its first array."""
    dtype = next(x.dtype for x in args if isinstance(x, View))
    library, _, generic = name.partition(".")
    symbol = {F32: "s", F64: "d", C64: "c", C128: "z"}[dtype] + generic
    operands = [_by_reference(context.b, x, dtype) for x in args]
    external = External(
        f"{library}.{symbol}",
        functools.partial(_address, library, symbol),
        reads=frozenset(range(len(operands))),
        writes=frozenset(operands.index(view.array) for view in writes),
    )
    context.b.emit("external", operands, attr=external)


def _by_reference(b: Builder, x: Any, float_dtype: DType) -> Value:
    """Returns an array that holds `x`, since Fortran takes even letters and numbers by address."""
    if isinstance(x, View):
        assert x.is_whole
        return x.array
    if isinstance(x, str):
        value = const(ord(x), U8)
    else:
        value = numbers.convert_exactly(b, x, float_dtype if kind_of(x).dtype.is_inexact else I32)
    cell = b.alloc(value.dtype, zeroed=False)
    b.store(cell, value)
    return cell


@functools.cache
def _address(library: str, symbol: str) -> int:
    """Returns the address of a function that SciPy exports to Cython."""
    capsule = importlib.import_module(f"scipy.linalg.cython_{library}").__pyx_capi__[symbol]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return int(get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))
