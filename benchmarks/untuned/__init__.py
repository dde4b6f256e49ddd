"""Ten programs, each written plainly in undertow and in idiomatic JAX, and some in PyTorch.

A module has `inputs(rng)`, the functions `in_undertow`, `in_jax` and perhaps `in_torch`, which give
one number, and `WRT`, the positions of the inputs to differentiate.
"""
