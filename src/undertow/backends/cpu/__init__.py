"""The CPU backend: explicit SIMD, on a pool of threads. `pipeline` lists its passes."""

from undertow.backends.cpu.executable import load

__all__ = ["load"]
