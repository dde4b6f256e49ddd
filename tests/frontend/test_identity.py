"""Random programs that share, rebind and change vectors: each is refused, or agrees with Python."""

import random
import runpy

import numpy as np

import undertow as ut
from tests.frontend.cases import as_python, assert_same

PROGRAMS = 300
HEADER = """
import undertow as ut

@ut.struct
class Box:
    v: ut.vec2
    k: float

@ut.func
def bump(v, by):
    v[0] += by
    return v

@ut.func
def either(p, q, first):
    if first:
        return p
    return q

def program(x, m):
    a, b, c, i = ut.vec(1.0, 2.0), ut.vec(x[0], 3.0), ut.vec(x[1], x[2]), 0
    box, grid, s = Box(a * 5, 1.0), ut.eye(2), 0.5
"""
SIMPLE = [
    *["{name} = {vector}", "{name} = {fresh}", "{name}[i % 2] = {number}", "s += {number}"] * 2,
    *("{name} += {vector}", "{name}, {other} = {other}, {name}", "bump({vector}, {number})"),
    *("box.v = {vector}", "box.k += {number}", "box.v[1] = {number}", "box = Box({vector}, s)"),
    *("grid[i % 2] = {vector}", "m[i % 3] = {vector}", "m[1, 0] += s", "t = {number}", "s -= t"),
]
VECTORS = ["a", "b", "c", "box.v", "grid[0]", "m[1]", "x[1:3]", "either(a, c, s > 2)"]
VECTORS += ["(b if x[i] > 0 else c)", "bump(b, 1.0)"]


def statements(rng, depth, in_loop):
    for _ in range(rng.randint(1, 3)):
        test = f"x[(i + {rng.randrange(5)}) % 5] > 0"
        if depth and rng.random() < 0.5:
            head = rng.choice([f"if {test}:", "for i in range(len(x) - 2):", "for i in range(2):"])
            yield head
            yield from indent(statements(rng, depth - 1, in_loop or head.startswith("for")))
            if rng.random() < 0.3:
                yield "else:"
                yield from indent(statements(rng, depth - 1, in_loop))
        elif rng.random() < 0.12:
            yield f"if {test}: " + rng.choice(["return s, a + 0"] + ["break", "continue"] * in_loop)
        else:
            yield rng.choice(SIMPLE).format(
                name=rng.choice("abc"),
                other=rng.choice("abc"),
                vector=rng.choice(VECTORS),
                fresh=f"{rng.choice(VECTORS)} * 0.5",
                number=rng.choice(["x[i]", f"{rng.choice(VECTORS)}[0]", "box.k"]),
            )


def indent(lines):
    return [f"    {line}" for line in lines]


def test_random_programs(tmp_path):
    agreed = 0
    for seed in range(PROGRAMS):
        rng = random.Random(seed)
        lines = [*statements(rng, 3, False), f"return s, {rng.choice(VECTORS[:5])} + 0"]
        path = tmp_path / f"program{seed}.py"
        path.write_text(HEADER + "\n".join(indent(lines)))
        program = runpy.run_path(str(path))["program"]
        ours = np.random.default_rng(seed).normal(size=5), np.arange(6.0).reshape(3, 2)
        theirs = [array.copy() for array in ours]
        try:
            expected = as_python(program, theirs)
        except NameError:
            continue
        try:
            assert_same((ut.kernel(program)(*ours), ours), (expected, theirs), dtypes=False)
            agreed += 1
        except Exception as error:
            if isinstance(error, UnboundLocalError) or not isinstance(error, ut.CompileError):
                error.add_note(f"seed {seed}:\n" + "\n".join(lines))
                raise
    assert agreed > PROGRAMS / 2
