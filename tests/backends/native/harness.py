"""Runs the kernels of kernels.ll, in the tests' own process and in their subprocesses."""

import re
import struct
from functools import cache
from pathlib import Path

import numpy as np

from undertow.backends import native
from undertow.backends.llvm import jit

NEVER = 1 << 62  # a quorum that is not reached


class Failure(Exception):
    pass


@cache
def library():
    text = Path(__file__).with_name("kernels.ll").read_text()
    names = re.findall(r"define i32 @(\w+)", text)
    return jit.link(jit.compile_object(text, jit.host()), names, native.symbols())


def run(kernel, *args, threads=1, on_print=print):
    """A string stands for the address of that function, and an array for that of its data."""
    entry = native.Entry(library()[kernel], library(), Failure, on_print)
    return entry.call(struct.pack(f"{len(args)}q", *map(_word, args)), threads)


def words(count):
    return np.zeros(count, np.int64)


def meet(count):
    """The thread of each of `count` tasks that can end only if they all run at once."""
    threads = words(count)
    run("parallel", "meet", count, threads, words(1), count, threads=count)
    return threads.tolist()


def _word(argument):
    if isinstance(argument, str):
        return library()[argument]
    return argument.ctypes.data if isinstance(argument, np.ndarray) else argument
