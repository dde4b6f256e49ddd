"""The table of operations is complete, and gives each operation its effects."""

import ast
from pathlib import Path

import undertow
from tests.ir.building import CELL, VECTOR, find, ir
from undertow.ir.nodes import ZERO, Callee
from undertow.ir.operations import OPERATIONS
from undertow.ir.scalar import SCALAR


def strings_in(node):
    if isinstance(node, ast.IfExp):
        return strings_in(node.body) | strings_in(node.orelse)
    return {node.value} if isinstance(node, ast.Constant) and type(node.value) is str else set()


def codes_made_by(call):
    """Returns the literal codes in a call of `Op`, of a builder, or of a builder's `emit`."""
    *owner, name = ast.unparse(call.func).split(".")
    is_emit = name == "emit" and owner and len(call.args) > 1
    return strings_in(call.args[0]) if name in ("Op", "b") or is_emit else set()


def test_every_code_that_the_source_makes_is_in_the_table():
    made, spelt = set(), set()
    for path in Path(undertow.__file__).parent.rglob("*.py"):
        if path.parent.name != "ir" or path.name != "operations.py":
            for node in ast.walk(ast.parse(path.read_text())):
                spelt |= strings_in(node)
                if isinstance(node, ast.Call) and node.args:
                    made |= codes_made_by(node)
    assert {"add", "prefetch", "launch", "tape"} <= made
    assert made - set(OPERATIONS) == set()
    assert set(OPERATIONS) - set(SCALAR) - spelt == set()


@ir(VECTOR, VECTOR, CELL, VECTOR)
def four_uses(b, source, target, total, measured):
    b.store(target, value := b.load(source, [ZERO]), [b.dim(measured, 0)])
    b.accumulate(total, value)
    b.store(b.clone(source), value, [ZERO])


def test_a_function_reads_and_writes_what_its_operations_do():
    assert four_uses.effects() == ({0, 2}, {1, 2})


def test_a_call_has_the_effects_of_its_callee():
    @ir(VECTOR, CELL, VECTOR, VECTOR)
    def caller(b, measured, total, target, source):
        b.call(Callee(four_uses), [source, target, total, measured])

    (call,), (_, total, target, source) = find(caller, "call"), caller.params
    assert (set(call.reads), set(call.writes)) == ({source, total}, {target, total})
    assert caller.effects() == ({1, 3}, {1, 2})
