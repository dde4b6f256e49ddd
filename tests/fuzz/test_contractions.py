"""Random sums of products, forced into matrix products, against the same text run by CPython.

`python -m tests.fuzz.test_contractions FIRST COUNT` runs more seeds.
"""

import random
import sys
from unittest import mock

import numpy as np

import undertow as ut
from tests.fuzz.checks import load
from undertow.backends.cpu.contraction import extract

SIDE = 20  # Every axis of every array has this length.


def program(rng):
    """Returns a kernel with three to five loops, each of which indexes two or three arrays."""
    names = "ijklm"[: rng.randint(3, 5)]
    roles = ["oa", "ob", "ab", *rng.choices(["oa", "ob", "ab", "oab"], k=len(names) - 3)]
    roles = dict(zip(names, sorted(roles, key=lambda role: "o" not in role), strict=True))
    kept, tests = [k for k in names if "o" in roles[k]], []
    summed = [k for k in names if k not in kept]

    def element(array):
        own = [k for k in names if array in roles[k]]
        rng.shuffle(own)
        if array != "o" and len(own) > 2 and rng.random() < 0.6:
            window = f"{own.pop()} {rng.choice('+-')} {rng.choice(['', '2 * '])}{own.pop()} - 1"
            tests.append(f"0 <= {window} < {array}.shape[0]")
            own.insert(rng.randint(0, len(own)), window)
        elif array != "o" and rng.random() < 0.2:
            own[0] = rng.choice([f"({own[0]} + 3) % 7", f"max({own[0]} - 2, 0)"])
        return f"{array}[{', '.join(own)}]", len(own)

    (out, a, b), ranks = zip(*map(element, "oab"), strict=True)
    left = rng.choice([a, a, f"0.5 * {a}", f"ut.sin({a})"])
    if rng.random() < 0.2:
        tests.append(f"{a} > -0.5")
    if rng.random() < 0.2:
        tests.append(f"{rng.choice(kept)} != {rng.choice(summed)}")
    bounds = {k: rng.choice(["n", "n - 2", "3", "5", "n // 2"]) for k in names}
    if rng.random() < 0.3:
        bounds[summed[0]] = rng.choice([f"{kept[-1]} + 1", f"{kept[-1]}, n"])
    is_parallel, is_carried = rng.random() < 0.7, rng.random() < 0.6
    lines = [f"for {k} in range({bounds[k]}):" for k in kept]
    if is_parallel:
        lines = [f"for {', '.join(kept)} in ut.parallel({', '.join(bounds[k] for k in kept)}):"]
    inner = [f"for {k} in range({bounds[k]}):" for k in summed]
    inner += [f"if {' and '.join(tests)}:"] * bool(tests)
    inner += [f"{'total' if is_carried else out} {rng.choice('+-')}= {left} * {b}"]
    text = ["    " * n + line for n, line in enumerate(lines + inner, 1)]
    if is_carried:
        text.insert(len(lines), "    " * (len(lines) + 1) + "total = 0.25")
        text.append("    " * (len(lines) + 1) + f"{out} = ut.tanh(total)")
    return "@ut.kernel\ndef f(o, a, b, n):\n" + "\n".join(text) + "\n", ranks


def check(seed):
    """Returns how many of the kernel and its reverse derivative had a matrix product."""
    rng, normal = random.Random(seed), np.random.default_rng(seed).normal
    text, ranks = program(rng)
    f, n = load(text, ut).f, rng.choice([4, 9, 11, 17][: 8 - max(ranks) - text.count(" in ") // 3])
    o, a, b, weights, da, db = (normal(0, 0.4, (SIDE,) * r) for r in ranks * 2)

    def run(kernel, a, b):
        out = ut.asarray(o).copy() if kernel is f else o.copy()
        kernel(out, a, b, n)
        return out

    with (
        mock.patch("undertow.backends.cpu.contraction.extract._LEAST_PRODUCTS", 0),
        mock.patch("undertow.backends.cpu.contraction.costs._LEAST_GAIN", 0),
        mock.patch.object(extract, "lower_contractions", wraps=extract.lower_contractions) as lower,
        mock.patch("undertow.backends.llvm.cache.add"),
        ut.config(threads=rng.randint(1, 3)),
    ):
        value, pullback = ut.vjp(lambda a, b: run(f, a, b), a, b)
        slope = sum(map(np.vdot, pullback(weights), (da, db)))
    np.testing.assert_allclose(value, run(f.py_func, a, b), atol=1e-12, err_msg=text)
    with mock.patch("undertow.backends.cpu.contraction.extract._LEAST_PRODUCTS", 1 << 60):
        _, tangent = ut.jvp(lambda a, b: run(f, a, b), (a, b), (da, db))
    np.testing.assert_allclose(slope, np.vdot(tangent, weights), atol=1e-10, err_msg=text)
    return lower.call_count


def test_random_sums_of_products():
    assert sum(map(check, range(4))) >= 4


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        print(seed, check(seed), flush=True)
