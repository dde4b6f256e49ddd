"""Calls of C functions from each backend that runs on the host."""

import ctypes

import numpy as np
import pytest

from undertow.backends import cpu, interpreter
from undertow.backends.interface import Target, View
from undertow.ir.attributes import External
from undertow.ir.builder import Builder
from undertow.ir.nodes import Function, Value
from undertow.ir.types import I8, I16, I32, U8, ArrayType
from undertow.system import c_library


def address_of_abs():
    return ctypes.cast(c_library.abs, ctypes.c_void_p).value


@pytest.mark.parametrize("backend", [cpu, interpreter])
@pytest.mark.parametrize(("dtype", "number"), [(I8, -5), (I16, -300), (U8, 200)])
def test_a_small_integer_is_widened_as_in_c(backend, dtype, number):
    b = Builder([x := Value(dtype), out := Value(ArrayType(I32, ()))])
    external = External("abs", address_of_abs, frozenset(), frozenset())
    b.store(out, b.emit("external", (x,), (I32,), attr=external).result)
    result = np.zeros((), np.int32)
    executable = backend.load(Function("magnitude", b.root), Target((None, "dense")))
    executable.run([number, View(result.ctypes.data, (), ())], 1)
    assert result == abs(number)
