"""Builds and runs small IR functions, for the tests of analyses, passes and derivatives."""

import inspect

import numpy as np
from numpy.testing import assert_allclose

import undertow as ut
from undertow.ir.attributes import Bounds, Failure
from undertow.ir.builder import Builder
from undertow.ir.nodes import Function, Value
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import F64, I64, ArrayType
from undertow.ir.verify import verify
from undertow.runtime.launch import dispatch
from undertow.runtime.launch.program import Program

BACKENDS = ["python", "cpu", "cuda-sim"]
CELL, VECTOR, MATRIX = (ArrayType(F64, (None,) * rank) for rank in range(3))
INDICES = ArrayType(I64, (None,))


def ir(*types):
    """Turns `body(b, *params)` into a verified function, which yields what `body` returns."""

    def build(body):
        names = list(inspect.signature(body).parameters)[1:]
        b = Builder([Value(*pair) for pair in zip(types, names, strict=True)])
        results = body(b, *b.root.params) or ()
        b.root.yields = (results,) if isinstance(results, Value) else tuple(results)
        return verify(Function(body.__name__, b.root), "building")

    return build


def fill(b, target, compute, over=None):
    """Builds a parallel loop that stores `compute(index)` into each element of `target`."""
    b.parallel(b.dims(over or target), lambda i: b.store(target, compute(i), i))


def checked(b, array, raw):
    """Returns `raw` as a wrapped and tested index into a vector."""
    bounds = Bounds(Failure(IndexError, "index {} is outside {}"))
    return [b.index(raw, b.dim(array, 0), (), bounds)]


def require(b, condition, message="the check failed"):
    b.emit("check", [condition], attr=Failure(ValueError, message))


def copied(function):
    """Returns a copy, for a pass that works in place."""
    return Rewriter().function(function)


def find(function, *codes):
    """Returns the operations with these codes, at any depth and in order."""
    return [op for op in function.body.walk() if op.code in codes]


def count(function, *codes):
    return len(find(function, *codes))


def outline(function):
    """Returns the codes at the top level, without those that only ask for an extent."""
    return [op.code for op in function.body.ops if op.code != "dim"]


def launch(program, *args):
    """Launches a program on `ut.Array`s and numbers, so that `ut.grad` can see it."""
    dispatch.launch(program, [x._span if isinstance(x, ut.Array) else x for x in args])


def run(function, *args, backend="python"):
    """Runs a function in place on NumPy arrays and numbers, and returns what it yields."""
    verify(function, "the test")
    cells = [Value(ArrayType(v.dtype, ())) for v in function.body.yields]
    b = Builder([*function.params, *cells])
    for cell, value in zip(cells, Rewriter(b).inline(function.body, function.params), strict=True):
        b.store(cell, value)
    results = [np.zeros((), cell.dtype.numpy) for cell in cells]
    arguments = [ut.asarray(x) if isinstance(x, np.ndarray) else x for x in (*args, *results)]
    with ut.config(backend=backend):
        launch(Program(Function(function.name, b.root), function.name), *arguments)
    return [result[()] for result in results]


def outcome(function, *args, backend="python"):
    """Runs a function on copies of its arguments, and returns those followed by its results."""
    args = [x.copy() if isinstance(x, np.ndarray) else x for x in args]
    results = run(function, *args, backend=backend)
    return [*args, *results]


def assert_same(before, after, *args):
    """Asserts that two functions give the same results and leave the same arrays."""
    for expected, actual in zip(outcome(before, *args), outcome(after, *args), strict=True):
        assert_allclose(actual, expected, rtol=1e-13)


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.3, 1.2, shape)


def differences(f, x, step=1e-6):
    """Returns the gradient of a function with one result, by central differences."""
    x = np.asarray(x, float)
    moves = np.eye(x.size).reshape(x.size, *x.shape) * step
    return np.reshape([(f(x + move) - f(x - move)) / (2 * step) for move in moves], x.shape)
