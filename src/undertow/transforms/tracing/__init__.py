"""What `ut.jit` and `ut.vmap` are made of.

`recorder` watches a run and makes a `trace`, which lists its launches. `pruning` and `fusing`
shorten that list. `replaying` runs it through the running transforms, and `native` runs it as one
table, in the memory that `planning` lays out. `batching` runs it on a batch, for `ut.vmap`.
"""
