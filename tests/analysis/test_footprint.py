"""A footprint holds every index that random integer expressions can reach."""

import operator
import random

import numpy as np
import pytest

from undertow.analysis.footprint import Footprint
from undertow.ir.builder import Builder
from undertow.ir.nodes import Function, Value, const
from undertow.ir.types import F64, I64, ArrayType

OPERATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "shl": operator.lshift,
    "shr": operator.rshift,
}
LENGTH = 90


def expression(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(["i", "j", "t", "t", rng.randint(-3, 7)])
    return rng.choice(list(OPERATIONS)), expression(rng, depth - 1), expression(rng, depth - 1)


def evaluate(tree, names, apply, number):
    if isinstance(tree, tuple):
        return apply(tree[0], *(evaluate(x, names, apply, number) for x in tree[1:]))
    return names[tree] if isinstance(tree, str) else number(tree)


def footprint_of(trees):
    array, t = Value(ArrayType(F64, (None,))), Value(I64)
    b = Builder((array, t))

    def body(indices):
        for tree in trees:
            index = evaluate(tree, {"i": indices[0], "j": indices[1], "t": t}, b, const)
            b.accumulate(array, const(1, F64), [index])

    b.parallel([const(5), const(3)], body)
    return Footprint(Function("random", b.root), written=True)


@pytest.mark.parametrize("seed", range(4))
def test_the_box_holds_every_valid_index(seed):
    rng, (i, j) = random.Random(seed), np.indices((5, 3))
    for _ in range(300):
        trees = [expression(rng, 3) for _ in range(rng.randint(1, 2))]
        footprint = footprint_of(trees)
        for t in (0, 1, 6, -4, 29, 2**62, -(2**63)):
            names = {"i": i, "j": j, "t": np.int64(t)}
            try:
                with np.errstate(over="ignore", divide="raise"):
                    found = [
                        evaluate(x, names, lambda f, *a: OPERATIONS[f](*a), np.int64) for x in trees
                    ]
            except FloatingPointError:  # The IR leaves division by zero unspecified.
                continue
            (box,) = footprint.box(0, [np.zeros(LENGTH), t]) or [range(LENGTH)]
            valid = {k for each in found for k in np.ravel(each).tolist() if 0 <= k < LENGTH}
            assert valid <= set(box), (trees, t)


def test_a_strided_index_gives_a_strided_box():
    footprint = footprint_of([("add", ("mul", "i", 18), "t")])
    assert footprint.box(0, [np.zeros(LENGTH), 4]) == (range(4, 77, 18),)
