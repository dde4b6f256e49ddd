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
from undertow.backends.llvm import jit

SIDE = 20  # Every axis of every array has this length.


def nest(rng):
    """Returns a kernel with three to five loops, each of which indexes two or three arrays."""
    names = "ijklm"[: rng.randint(3, 5)]
    roles = ["oa", "ob", "ab", *rng.choices(["oa", "ob", "ab", "oab"], k=len(names) - 3)]
    roles = dict(zip(names, sorted(roles, key=lambda role: "o" not in role), strict=True))
    kept, tests = [k for k in names if "o" in roles[k]], []
    summed = [k for k in names if k not in kept]

    is_parallel, is_carried = rng.random() < 0.7, rng.random() < 0.5
    has_taps = rng.random() < 0.4

    def element(array):
        own = [k for k in names if array in roles[k]]
        rng.shuffle(own)
        is_free = array != "o" or not is_carried
        if is_free and len(own) > 2 and rng.random() < 0.6:
            own.insert(0, f"{own.pop()} {rng.choice('+-')} {rng.choice(['', '2 * '])}{own.pop()}")
        elif is_free and rng.random() < 0.2:
            own[0] = rng.choice([f"({own[0]} + 3) % 7", f"max({own[0]} - 2, 0)", f"n - {own[0]}"])
        if is_free and has_taps and rng.random() < 0.7:
            own[0] += rng.choice([" + tap", " - tap", " + 2 * tap"])
        if own[0] not in names:
            tests.append(f"0 <= {own[0]} < {array}.shape[0]")
        rng.shuffle(own)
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
    lines = [f"for {k} in range({bounds[k]}):" for k in kept]
    if is_parallel:
        lines = [f"for {', '.join(kept)} in ut.parallel({', '.join(bounds[k] for k in kept)}):"]
    inner = [f"for {k} in range({bounds[k]}):" for k in summed]
    inner += ["for tap in (0, 1, 2):"] * has_taps
    inner += [f"if {' and '.join(tests)}:"] * bool(tests)
    inner += [f"{'total' if is_carried else out} {rng.choice('+-')}= {left} * {b}"]
    text = ["    " * n + line for n, line in enumerate(lines + inner, 1)]
    if is_carried:
        text.insert(len(lines), "    " * (len(lines) + 1) + "total = 0.25")
        text.append("    " * (len(lines) + 1) + f"{out} = ut.tanh(total)")
    return "@ut.kernel\ndef f(o, a, b, n):\n" + "\n".join(text) + "\n", ranks


def recurrence(rng):
    """Returns a kernel in which each row takes some steps, with products on scratch rows."""
    width, steps = rng.choice(["n", "n - 2", "7"]), rng.choice(["n // 3", "n - 8", "i % 3"])
    stop, row = rng.choice(["d", "d", "j + 1"]), rng.choice(["h[k]", "h[k] * gain", "a[i, k + t]"])
    product = rng.choice([f"{row} * b[k, j]", f"b[j, k] * {row}", f"{row} * b[k + t, j]"])
    carried = f"""
                total = a[i, j]
                for k in range({stop}):
                    total += {product}
                new[j] = total"""
    accumulated = f"""
                for k in range({stop}):
                    new[j] += {product}"""
    update = rng.choice(["ut.tanh(new[j])", "ut.sin(new[j]) * h[j] + gain", "max(new[j], h[j])"])
    change = rng.choice(["gain = ut.cos(gain + h[0])", "gain, last = last, h[t] * gain", "pass"])
    text = f"""
@ut.kernel
def f(o, a, b, n):
    d = max({width}, 4)
    for i in {rng.choice(["ut.parallel", "ut.parallel", "range"])}(n):
        h, gain, last = {rng.choice(["a[i, :d].copy()", "a[i, :d] * 0.5"])}, a[i, 1], a[i, 2]
        {(early := rng.choice(["new = np.zeros(d, a.dtype)", "pass"]))}
        for t in range(min({steps}, 3)):
            {"pass" if "new" in early else "new = np.zeros(d, a.dtype)"}
            for j in range(d):{rng.choice([carried, accumulated])}
            for j in {rng.choice(["ut.parallel", "range"])}(d):
                h[j] = {update}
            {change}
        for j in range(d):
            o[i, j] += h[j] * gain + last
"""
    return text, (2, 2, 2)


def check(seed):
    """Returns how many of the kernels that it ran had a matrix product."""
    rng, normal = random.Random(seed), np.random.default_rng(seed).normal
    text, ranks = (recurrence if seed % 3 == 2 else nest)(rng)
    f, n = load(text, ut).f, rng.choice([4, 9, 11, 17][: 8 - max(ranks) - text.count(" in ") // 3])
    dtype, tolerance = rng.choice([(np.float64, 1e-11), (np.float32, 1e-4)])
    o, a, b, weights, da, db = (normal(0, 0.4, (SIDE,) * r).astype(dtype) for r in ranks * 2)
    a, b = (np.asarray(x, order=rng.choice("CCF")) for x in (a, b))
    odd = b.copy(order="K")
    odd[(1,) * b.ndim], odd[(2,) * b.ndim] = np.inf, np.nan

    def run(kernel, a, b, n=n):
        out = ut.asarray(o).copy() if kernel is f else o.copy()
        kernel(out, a, b, n)
        return out

    machine = jit.host()
    if not machine.is_arm and rng.random() < 0.3:
        machine = machine._replace(cpu="x86-64-v2", features="+sse4.2")
    with (
        mock.patch("undertow.backends.cpu.contraction.extract._LEAST_PRODUCTS", 0),
        mock.patch("undertow.backends.cpu.contraction.costs._LEAST_GAIN", 0),
        mock.patch("undertow.autodiff.saving_plan._LEAST_GAIN", rng.choice([0, 1 << 60])),
        mock.patch("undertow.autodiff.saving_plan._ARRAY_PRICE", 0),
        mock.patch.object(extract, "lower_contractions", wraps=extract.lower_contractions) as lower,
        mock.patch.object(jit, "host", lambda: machine),
        mock.patch("undertow.backends.llvm.cache.add"),
        ut.config(threads=rng.randint(1, 3), deterministic=rng.random() < 0.2),
        np.errstate(invalid="ignore"),
    ):
        value, pullback = ut.vjp(lambda a, b: run(f, a, b), a, b)
        slope = sum(map(np.vdot, pullback(weights), (da, db)))
        for args in (a, odd, n), (a, b, rng.choice([n - 1, 1, -3])):
            found, expected = run(f, *args), run(f.py_func, *args)
            if "max(new" not in text:  # Python's `max` drops a NaN.
                np.testing.assert_allclose(found, expected, atol=tolerance, err_msg=text)
    np.testing.assert_allclose(value, run(f.py_func, a, b), atol=tolerance, err_msg=text)
    with mock.patch("undertow.backends.cpu.contraction.extract._LEAST_PRODUCTS", 1 << 60):
        _, tangent = ut.jvp(lambda a, b: run(f, a, b), (a, b), (da, db))
    np.testing.assert_allclose(slope, np.vdot(tangent, weights), atol=30 * tolerance, err_msg=text)
    return lower.call_count


def test_random_sums_of_products():
    assert sum(map(check, range(4))) >= 4


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        print(seed, check(seed), flush=True)
