"""Functions to wrap, each with its twin in a framework's own operations."""

import gc
import os
from pathlib import Path

import numpy as np

import undertow as ut


@ut.kernel
def swirl(x, k):
    for i in ut.parallel(x.shape[0]):
        for _ in range(3):
            x[i] = ut.sin(x[i]) * k[i]


def swirled(x, k):
    swirl(x, k)
    return x


def twin(library, x, k):
    for _ in range(3):
        x = library.sin(x) * k
    return x


def swirled_until_small(x, k):
    """Its host code needs a value."""
    while ut.amax(ut.abs(x)) > 0.3:
        swirl(x, k)
    return x


def leak(step, count=2000):
    """The bytes by which a step grows the process, as the median of five runs of `count` steps.

    A leak shows in every run, whereas the allocator takes a new block from the system only once.
    """

    def resident_after(steps):
        for _ in range(steps):
            step()
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    return np.median(np.diff([resident_after(count) for _ in range(6)])) / count
