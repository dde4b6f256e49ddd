"""Random host programs give the same results and side effects under `ut.jit` as eagerly.

Set `UNDERTOW_FUZZ_PROGRAMS` to try more than the default number.
"""

import os
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut
from undertow.transforms.tape import sweep, tallies

SIZE = 12
# Setting these to 0 lets small arrays take the paths of large ones.
THRESHOLDS = [
    (sweep, "_WORTH_SPECIALISING"),
    (tallies, "_WORTH_OMITTING_TESTS"),
    (tallies, "_SEARCH_COST"),
]


@ut.kernel
def smooth(x, out):
    n = len(x)
    for i in ut.parallel(n):
        out[i] = 0.5 * x[i - 1] + 0.25 * x[(i + 1) % n]


@ut.kernel
def nudge(x, k, position):
    x[position] = ut.sin(x[position - 1]) * k


@ut.kernel
def add_into(x, out):
    for i in ut.parallel(len(x)):
        out[i] += 0.5 * x[i]


@ut.custom
def running_sum(x):
    return np.cumsum(x) / SIZE


@ut.vjp_of(running_sum)
def _(x, g):
    return np.cumsum(g[::-1])[::-1] / SIZE


# `{t}` may be rebound or written. `{a}` and `{b}` are only read, and may be captured arrays.
STATEMENTS = [
    "{t} = ut.sin({a}) * {b}",
    "{t} = ut.tanh({a} + k * {b})",
    "{t} = ut.where({a} > 0.123, {b}, -0.5 * {a})",
    "{t} = {a}.copy()",
    "{t} = {u}",
    "{t} = {u}[::-1]",
    "{t} = ut.zeros(SIZE)",
    "{t} = ut.full(SIZE, k)",
    "{t} = {a} - ut.mean({b})",
    "{t} = ({a}.reshape(3, 4) * {b}[:4]).T.reshape(-1)",
    "{t} = {a}.astype(ut.f32).astype(ut.f64)",
    "{t} *= 0.7",
    "{t} -= ut.cos({a})",
    "{t}[1:] = {a}[:-1]",
    "{t}[:6] += 0.5 * {a}[6:]",
    "{t}[::2] = k",
    "{t}[...] = {a}",
    "new = ut.empty(SIZE); smooth({a}, new); {t} = new",
    "nudge({t}, k, {n})",
    "add_into({a} * 1.0, {t})",
    "made = np.ones(SIZE); add_into(ut.detach({a}), made); {t} = {t} * made * 0.5",
    "k = ut.tanh(ut.sum({a}) * k)",
    "{t} = ut.sqrt(ut.where({a} > 0.0, {a}, 0.0) * 0.0 + {b} * {b} + 1.0)",
    "{t} = ut.where({a} > 0.5, ut.log({a}), {b})",
    "{t} = ut.jit(lambda a, b: ut.sin(a) * b)({u}, {a})",
]
# A program that has none of these can be run again, so it may be recorded for usual values.
WITH_EFFECTS = [
    "add_into(ut.detach({a}), plain); {t} = {t} * ut.sin(ut.asarray(plain) * 0.1)",
    "state[...] = ut.detach(ut.tanh({a}))",
    "{t} = running_sum({u})",
]
LOSSES = ["ut.sum(x * z) + ut.sum(y) * k", "ut.sum(ut.sin(x) * z)", "ut.log(ut.sum(z * z + 1) * 2)"]
VARIABLES = ["x", "y", "z"]


def generate(seed):
    """Returns the source of a function `f`."""
    rng = random.Random(seed)
    statements = STATEMENTS + WITH_EFFECTS * rng.choice([0, 2])
    lines = ["def f(x, y, k):", "    z = x * y"]
    for _ in range(rng.randint(1, 4)):
        lines.append(f"    for _ in range({rng.choice([1, 1, 2, 5, 20])}):")
        for template in rng.choices(statements, k=rng.randint(1, 6)):
            names = {name: rng.choice(VARIABLES) for name in "tu"}
            names |= {name: rng.choice([*VARIABLES, *VARIABLES, "state"]) for name in "ab"}
            lines.append("        " + template.format(**names, n=rng.randrange(SIZE)))
    lines.append(f"    return {rng.choice(LOSSES)}, {rng.choice(VARIABLES)}")
    return "\n".join(lines)


def observe(source, wrap, seed):
    """Returns all that three calls give or change."""
    rng = np.random.default_rng(seed)
    captured = {"state": ut.asarray(rng.normal(size=SIZE)).copy(), "plain": rng.normal(size=SIZE)}
    exec(source, scope := globals() | captured)
    f, seen = wrap(scope["f"]), []
    for _ in range(3):
        memory = ut.asarray(rng.normal(size=3 * SIZE))
        start = [SIZE, SIZE, 0, 5][seed % 4]
        result = f(memory[:SIZE], memory[start : start + SIZE], rng.uniform())
        seen += [np.array(x).ravel() for x in (*flatten(result), memory, *captured.values())]
    return np.concatenate(seen)


def flatten(tree):
    return [x for item in tree for x in flatten(item)] if isinstance(tree, tuple) else [tree]


def gradient(f):
    return ut.value_and_grad(f, (0, 1, 2), has_aux=True)


def hidden(f):
    return lambda *args: f(*args)


@pytest.mark.parametrize("seed", range(int(os.environ.get("UNDERTOW_FUZZ_PROGRAMS", 6))))
def test_jit_changes_nothing(seed, monkeypatch):
    for module, name in THRESHOLDS if seed % 3 else ():
        monkeypatch.setattr(module, name, 0)
    print(source := generate(seed))
    plain = observe(source, hidden, seed)
    assert_allclose(observe(source, ut.jit, seed), plain, rtol=1e-6, atol=1e-6)
    derivative = observe(source, gradient, seed)
    for wrap in (
        lambda f: ut.jit(gradient(f)),
        lambda f: ut.jit(hidden(gradient(f))),
        lambda f: gradient(ut.jit(f)),
    ):
        assert_allclose(observe(source, wrap, seed), derivative, rtol=1e-6, atol=1e-6)
