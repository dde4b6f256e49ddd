"""Prints the versions, devices and settings that undertow finds on this machine."""

import argparse
import platform
from importlib import metadata
from itertools import count

from undertow.backends.cuda.driver import Nvidia
from undertow.backends.llvm import cache, jit
from undertow.runtime.options import settings
from undertow.version import __version__

_PACKAGES = ("numpy", "llvmlite", "cuda-bindings", "torch", "jax", "mpi4py")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _gpus() -> str:
    found: list[str] = []
    for index in count():
        try:
            gpu = Nvidia(index)
        except (RuntimeError, ValueError) as error:
            found = found or [f"none: {error}"]
            break
        found.append(f"cuda:{index} (sm_{gpu.architecture}, {gpu.multiprocessors} multiprocessors)")
    return ", ".join(found)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m undertow", description=__doc__)
    parser.add_argument("command", choices=["info"])
    parser.parse_args()
    machine, usage = jit.host(), cache.usage()
    facts = {
        "undertow": __version__,
        "Python": platform.python_version(),
        **{package: _version(package) for package in _PACKAGES},
        "CPU": f"{machine.cpu} ({machine.triple})",
        "SIMD": f"{machine.vector_bits} bits, {machine.vector_bits // 32} float32 lanes",
        "threads": settings.options.threads,
        "backend": settings.options.backend,
        "GPU": _gpus(),
        "cache": f"{usage.place}, {usage.size / 2**20:.1f} of {cache.LIMIT >> 20} MiB",
    }
    print("\n".join(f"{name:14}{value}" for name, value in facts.items()))


if __name__ == "__main__":
    main()
