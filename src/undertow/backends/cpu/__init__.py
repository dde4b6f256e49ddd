"""The CPU backend, which runs explicit SIMD code on a thread pool. `pipeline` lists its passes."""

from undertow.backends.cpu.executable import load

__all__ = ["load"]
