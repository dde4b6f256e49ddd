"""Scheduled IR to LLVM text, with explicit SIMD."""
