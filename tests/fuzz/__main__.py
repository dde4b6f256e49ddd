"""Checks random kernels against CPython, and prints a small reproduction of each kind of fault."""

import argparse
import os
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from tests.fuzz.arrays import array_programs
from tests.fuzz.integers import integer_programs
from tests.fuzz.programs import program, programs
from tests.fuzz.shrinking import shrink
from tests.fuzz.worker import Worker


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="programs to check")
    parser.add_argument("--seed", type=int, default=0, help="the series to draw them from")
    parser.add_argument("--start", type=int, default=0, help="the number of the first")
    parser.add_argument("--integers", action="store_true", help="draw integer kernels instead")
    parser.add_argument("--arrays", action="store_true", help="draw NumPy programs instead")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--shrink", type=int, default=1, help="failures of each kind to shrink")
    parser.add_argument("--replay", type=Path, nargs="+", help="check these printed programs")
    return parser.parse_args()


def _programs(options):
    if options.replay:
        return ((path, path.read_text()) for path in options.replay)
    numbers = range(options.start, options.start + options.count)
    strategy = (
        integer_programs if options.integers else array_programs if options.arrays else programs
    )
    return (
        (f"--seed {options.seed} --start {k}", program(options.seed, k, strategy)) for k in numbers
    )


def _campaign(options, worker):
    verdicts, kinds = Counter(), Counter()
    for label, text in _programs(options):
        outcome = worker(text)
        verdicts[outcome.verdict] += 1
        if outcome.verdict == "failed":
            kinds[outcome.kind] += 1
            print(f"# {label}: {outcome.kind}", flush=True)
            if kinds[outcome.kind] <= options.shrink:
                text = shrink(text, lambda smaller, kind=outcome.kind: worker(smaller).kind == kind)
                detail = "".join(f"# {line}\n" for line in worker(text).detail.splitlines())
                print(text + detail, flush=True)
        if verdicts.total() % 100 == 0:
            print(dict(verdicts), file=sys.stderr, flush=True)
    return verdicts


def main():
    options = _arguments()
    with tempfile.TemporaryDirectory() as cache, closing(Worker(options.backend)) as worker:
        os.environ["UNDERTOW_CACHE_DIR"] = cache
        os.environ["MALLOC_PERTURB_"] = "63"  # glibc then fills fresh memory with something
        verdicts = _campaign(options, worker)
    print("#", ", ".join(f"{verdicts[v]} {v}" for v in ("passed", "unsuitable", "failed")))
    return 1 if verdicts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
