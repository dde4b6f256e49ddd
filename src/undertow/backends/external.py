"""What the backends need in order to call a C function."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from undertow.analysis.effects import codes_run
from undertow.backends.interface import Contiguity
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass


def external_calls(function: Function) -> dict[str, Op]:
    """Returns one `external` operation for each symbol that the function or its callees use."""
    found: dict[str, Op] = {}
    for op in function.body.walk():
        if op.code == "external":
            found[op.attr.symbol] = op
        elif op.code == "call" and "external" in codes_run(op.attr.function):
            found |= external_calls(op.attr.function)
    return found


@compiler_pass
def make_operands_dense(function: Function, contiguities: dict[Value, Contiguity]) -> Function:
    """Gives external functions a dense copy of each array that is not dense."""

    class Copier(Rewriter):
        def visit(self, op: Op) -> Values:
            if op.code != "external":
                return self.copy(op)
            b, strided = self.b, [v for v in op.args if contiguities.get(v, "dense") != "dense"]
            copies = {v: b.alloc(v.dtype, b.dims(v), zeroed=False) for v in strided}
            for array, copy in copies.items():
                b.copy(copy, array)
            results = self.copy(op, [copies.get(v) or self[v] for v in op.args])
            for array in op.writes:
                if array in copies:
                    b.copy(array, copies[array])
            return results

    has_any = any(op.code == "external" for op in function.body.walk())
    return Copier().function(function) if has_any else function


def call_from_python(op: Op, args: Sequence[Any]) -> list[Any]:
    """Runs an `external` operation on NumPy arrays and numbers, and returns its results."""
    types: list[Any] = [
        ctypes.c_void_p if v.is_array else np.ctypeslib.as_ctypes_type(v.dtype.numpy)
        for v in (*op.results, *op.args)
    ]
    for k, v in enumerate(op.args, len(op.results)):
        if not v.is_array and v.dtype.is_integer and v.dtype.size < 4:
            types[k] = ctypes.c_int  # On Windows, ctypes would not extend the sign.
    function = ctypes.CFUNCTYPE(*(types if op.results else [None, *types]))(op.attr.find())
    dense = {k: np.require(x, requirements="C") for k, x in enumerate(args) if op.args[k].is_array}
    result = function(*(dense[k].ctypes.data if k in dense else x for k, x in enumerate(args)))
    for k in op.attr.writes:
        args[k][...] = dense[k]
    return [v.dtype.numpy.type(result) for v in op.results]
