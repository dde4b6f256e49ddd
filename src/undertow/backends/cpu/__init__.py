"""The CPU backend: explicit SIMD code on a native thread pool."""
