"""The verifier refuses each kind of malformed IR, and says which pass made it."""

import pytest

from tests.ir.building import MATRIX, VECTOR, ir
from undertow.errors import InternalError
from undertow.ir.attributes import Loop
from undertow.ir.nodes import TRUE, ZERO, Block, Callee, Value, const
from undertow.ir.types import F32, F64, I64
from undertow.ir.verify import compiler_pass


@ir(VECTOR, VECTOR)
def copy(b, source, target):
    b.copy(target, source)


@ir(VECTOR, VECTOR)
def compare(b, first, second):
    return b("eq", b.load(first, [ZERO]), b.load(second, [ZERO]))


def escape_from_a_loop(b, x, m, s):
    inside = []
    b.loop(const(3), (), lambda k: inside.append(b.load(x, [k])))
    b.store(x, inside[0], [ZERO])


def loop_of(params, yields):
    block = Block(tuple(map(Value, params)), [], yields)
    return lambda b, x, m, s: b.emit("for", [ZERO, s], [F64], [block], Loop())


FAULTS = {
    "not in the table": [lambda b, x, m, s: b.emit("teleport", [x])],
    "attribute .* wrong type": [
        lambda b, x, m, s: b.emit("dim", [x], [I64], attr="rows"),
        lambda b, x, m, s: b.emit("add", [s, s], [F64], attr=1),
        lambda b, x, m, s: b.emit("accumulate", [x, s, ZERO]),
        lambda b, x, m, s: b.emit("call", [x, x], attr=copy),
    ],
    "wrong operands": [
        lambda b, x, m, s: b.load(s),
        lambda b, x, m, s: b.load(x, [s]),
        lambda b, x, m, s: b.store(x, const(1, F32), [ZERO]),
        lambda b, x, m, s: b.emit("check", [s]),
        lambda b, x, m, s: b.emit("clone", [x, x], [VECTOR]),
        lambda b, x, m, s: b.emit("print", [x], attr="{}"),
    ],
    "wrong results": [
        lambda b, x, m, s: b.emit("load", [x, ZERO], [F32]),
        lambda b, x, m, s: b.emit("store", [x, s, ZERO], [F64]),
    ],
    "1 blocks, not 2": [lambda b, x, m, s: b.emit("if", [TRUE], (), [Block()])],
    "ill-typed": [
        lambda b, x, m, s: b.emit("add", [s, ZERO], [F64]),
        lambda b, x, m, s: b.emit("add", [x, x], [F64]),
        lambda b, x, m, s: b.emit("sin", [ZERO], [I64]),
        lambda b, x, m, s: b.emit("lt", [s, s], [F64]),
        lambda b, x, m, s: b.load(m, [ZERO]),
        lambda b, x, m, s: b.emit("dim", [x], [I64], attr=1),
        lambda b, x, m, s: b.accumulate(x, s, [ZERO], "xor"),
        lambda b, x, m, s: b.emit("if", [TRUE], [F64], [Block(yields=(s,)), Block()]),
        loop_of([I64, F64], (ZERO,)),
        loop_of([I64], ()),
        lambda b, x, m, s: b.call(Callee(copy), [x, m]),
        lambda b, x, m, s: b.call(Callee(copy), [x, x]),  # A written array has no alias.
    ],
    "uses a value that is out of scope": [
        escape_from_a_loop,
        lambda b, x, m, s: b("add", s, Value(F64)),
    ],
}


@pytest.mark.parametrize(
    ("message", "fault"), [(message, f) for message, faults in FAULTS.items() for f in faults]
)
def test_malformed_ir_is_refused(message, fault):
    def body(b, x, m, s):
        fault(b, x, m, s)

    with pytest.raises(InternalError, match=message):
        ir(VECTOR, MATRIX, F64)(body)


def test_a_result_must_be_in_scope():
    with pytest.raises(InternalError, match="yields a value that is out of scope"):
        ir(F64)(lambda b, s: Value(F64))


def test_an_array_that_is_only_read_may_be_passed_twice():
    ir(VECTOR)(lambda b, x: b.call(Callee(compare), [x, x]))


@pytest.mark.parametrize("is_in_place", [True, False])
def test_the_pass_that_breaks_the_ir_is_named(is_in_place):
    @compiler_pass
    def drop_the_first(function):
        del function.body.ops[0]
        return None if is_in_place else function

    with pytest.raises(InternalError, match="after the pass `drop_the_first`"):
        drop_the_first(ir(F64)(lambda b, s: b("sin", b("cos", s))))
