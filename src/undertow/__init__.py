"""Differentiable kernels: plain Python loops, compiled, with derivatives of any order."""
