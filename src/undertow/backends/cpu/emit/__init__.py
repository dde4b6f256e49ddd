"""Turns scheduled IR into LLVM text, with explicit SIMD."""
