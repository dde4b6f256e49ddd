"""The machinery behind `undertow.torch`, `undertow.jax`, `undertow.mpi` and operators on tensors.

Start with `functions`, which turns a user's call into a function from spans to spans, and
`derivatives`, which differentiates such functions. `tracing` lists a function's launches without
running them. `captures` finds the arrays that a function uses but was not passed. `seeds` and
`residuals` let a derivative run a function a second time. `staging` records a call with its
pullback, for functions that `purity` accepts. The `torch` and `jax` packages connect all this to
each framework.
"""
