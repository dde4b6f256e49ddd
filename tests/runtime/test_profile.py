import linecache
import re

import numpy as np

import undertow as ut


@ut.kernel
def relax(x, order, counts, out):
    for i in ut.parallel(len(x)):
        out[i] = ut.sin(x[order[i]]) * ut.exp(x[i])
    for i in ut.parallel(len(x)):
        counts[order[i]] = ut.atomic_add(counts, 0, int(ut.lgamma(ut.lgamma(abs(x[i]) + 9))))
    level = 0.0
    while level < 5:
        level = level + ut.exp(out[0] * level) + 1
    for i in range(len(x)):
        level = ut.tanh(level + out[i])
    return level


def remarks(profile):
    """Returns pairs of a line of source and what is said of it."""
    found = re.findall(r"  (.+):(\d+): (.+)", profile.explain())
    return {(linecache.getline(file, int(n)).strip(), text) for file, n, text in found}


def test_a_profile_names_the_lines_that_are_slow():
    x, order, counts = np.zeros(200_000), np.arange(1, 200_001) % 199_999, np.zeros(200_000, int)
    with ut.config(threads=8), ut.profile() as eager:
        relax(x, order, counts, x.copy())
    with ut.config(threads=2), ut.profile() as few:
        relax(x, order, counts, x.copy())
    assert any("has one thread" in text for _, text in remarks(few))
    gradient = ut.jit(
        ut.grad(lambda x: relax(x, order, ut.asarray(counts).copy(), ut.empty_like(x)))
    )
    with ut.profile() as jitted:
        gradient(x)
    said = {line: text for line, text in remarks(eager) if "scattered" not in text}
    assert said["out[i] = ut.sin(x[order[i]]) * ut.exp(x[i])"] == "`x` is gathered lane by lane"
    assert "its length is not known" in said["while level < 5:"]
    assert "needs `level` from the last" in said["for i in range(len(x)):"]
    assert any("`counts` is atomic" in text for text in said.values())
    taped = {line for line, text in remarks(jitted) if "from a tape" in text}
    assert "level = level + ut.exp(out[0] * level) + 1" in taped
