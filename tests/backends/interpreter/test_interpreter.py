"""The interpreter on IR built by hand, so that no other stage is involved."""

import numpy as np
import pytest

from undertow.backends.interface import Target, View
from undertow.backends.interpreter import load
from undertow.errors import DifferentiationError, Location, RaceError
from undertow.ir.attributes import Bounds, Failure, Loop
from undertow.ir.builder import Builder
from undertow.ir.nodes import ONE, ZERO, Callee, Function, Value, const
from undertow.ir.types import BF16, F64, FROM_NUMPY, I64, ArrayType


def run(build, debug=False, **arrays):
    params = [
        Value(ArrayType(FROM_NUMPY[a.dtype], (None,) * a.ndim), name) for name, a in arrays.items()
    ]
    b = Builder(params, Location("user.py", 1))
    build(b, *params)
    views = [
        View(a.ctypes.data, a.shape, tuple(s // a.itemsize for s in a.strides))
        for a in arrays.values()
    ]
    target = Target(("strided",) * len(params), debug=debug)
    load(Function("kernel", b.root), target).run(views, 1)


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("dtype", [np.int8, np.uint64, np.float16, BF16.numpy, np.float64])
def test_strided_arrays_are_written_in_place(dtype, debug):
    def square(b, x):
        b.parallel(b.dims(x), lambda i: b.store(x, b("mul", b.load(x, i), b.load(x, i)), i))

    whole = np.arange(24).reshape(4, 6).astype(dtype)
    expected = whole.copy()
    expected[::-2, 1::2] *= expected[::-2, 1::2]
    run(square, debug, x=whole[::-2, 1::2])
    assert (whole == expected).all()


def test_a_tape_is_written_by_a_while_loop_and_read_backwards():
    def digits(b, x):
        tape = b.emit("tape", (), (ArrayType(I64, (None,)),)).result
        with b.block([Value(I64), Value(I64)], is_loop=True) as body:
            k, rest = body.params
            b.emit("reserve", (tape, b("add", k, 1)))
            b.store(tape, b("mod", rest, 10), [k])
            rest = b("floordiv", rest, 10)
            body.yields = (b("ne", rest, 0), rest)
        start = b.load(x, [ZERO])
        count = b.emit("while", (b("ne", start, 0), start), (I64, I64), (body,)).result

        def shift(k, number):
            return [b("add", b("mul", number, 100), b.load(tape, [k]))]

        b.store(x, b.loop(count, [ZERO], shift, Loop(reverse=True))[0], [ZERO])

    x = np.array([12345])
    run(digits, x=x)
    assert x[0] == 102030405


def test_calls_inside_deeply_nested_loops():
    inner = Builder([Value(F64)])
    inner.root.yields = (inner("add", inner.root.params[0], 1.5),)
    callee = Callee(Function("increment", inner.root))

    def nest(b, x, depth=60):
        if depth:
            b.loop(ONE, [], lambda k: nest(b, x, depth - 1))
        else:
            b.store(x, b.emit("call", [b.load(x, [ZERO])], [F64], attr=callee).result, [ZERO])

    x = np.ones(1)
    run(nest, x=x)
    assert x[0] == 2.5


@pytest.mark.parametrize("index", [-4, 3])
def test_an_index_out_of_bounds_is_reported(index):
    def read(b, x):
        b.index(const(index), b.dim(x, 0), (), Bounds(Failure(IndexError, "{} is not in {}")))

    with pytest.raises(IndexError, match=f"{index} is not in 3"):
        run(read, x=np.ones(3))


KINDS = ["load", "store", "add", "mul", "min", "max"]


def touch(b, x, kind, line):
    b.loc = Location("user.py", line)
    if kind == "load":
        b.load(x, [ONE])
    elif kind == "store":
        b.store(x, const(1, F64), [ONE])
    else:
        b.accumulate(x, const(1, F64), [ONE], kind)


@pytest.mark.parametrize("first", KINDS)
@pytest.mark.parametrize("second", KINDS)
def test_only_reads_or_updates_of_one_kind_may_collide(first, second):
    def collide(b, x):
        arms = lambda: touch(b, x, first, 10), lambda: touch(b, x, second, 20)
        b.parallel([const(2)], lambda i: b.branch(b("eq", i[0], 0), *arms))

    if first == second != "store":
        run(collide, debug=True, x=np.ones(2))
    else:
        with pytest.raises(RaceError, match=r"(?s)x\[1\].*line 10.*line 20"):
            run(collide, debug=True, x=np.ones(2))


def test_inner_and_successive_parallel_loops_do_not_race():
    def rewrite(b, x):
        for _ in range(2):
            b.parallel([ONE], lambda i: b.parallel([const(3)], lambda j: touch(b, x, "store", 5)))

    run(rewrite, debug=True, x=np.ones(2))


def nan_kernel(finish):
    def build(b, x, shadow):
        b.loc = Location("user.py", 7)
        root = b("sqrt", b.load(x, [ZERO]))
        b.loc = Location("user.py", 8)
        scratch = b.alloc(F64)
        b.store(scratch, b.loop(const(3), [root], lambda k, v: [b("mul", v, 2.0)])[0])
        finish(b, b.load(b.clone(scratch)), shadow)

    return build


def test_a_nan_in_a_derivative_is_traced_to_the_line_that_made_it():
    build = nan_kernel(lambda b, nan, shadow: b.accumulate(shadow, nan, [ZERO]))
    with pytest.raises(DifferentiationError, match=r"(?s)x_adj\[0\].*sqrt\(-1.0\).*line 7"):
        run(build, debug=True, x=-np.ones(1), x_adj=np.zeros(1))
    run(build, debug=True, x=-np.ones(1), graph_adj=np.zeros(1))


def test_a_nan_that_is_discarded_is_not_reported():
    def discard(b, nan, shadow):
        zero = b.load(shadow, [ZERO])
        b.store(shadow, nan, [ZERO])
        b.store(shadow, b("mul0", nan, zero), [ZERO])

    run(nan_kernel(discard), debug=True, x=-np.ones(1), x_adj=np.zeros(1))


def test_a_float32_fma_rounds_once():
    def fused(b, x):
        b.store(x, b("fma", *(b.load(x, [const(k)]) for k in range(3))), [ZERO])

    # The exact sum is just short of a tie, and float64 would round it up to one.
    x = np.float32([1 + 2.0**-23, 2.0**-24 - 2.0**-47, 1 + 2.0**-23])
    run(fused, x=x)
    assert x[0] == np.float32(1 + 2.0**-23)
