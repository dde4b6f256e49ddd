"""What `ut.jit`, `ut.vmap` and the frameworks' wrappers are made of.

`recorder` watches a run and makes a `trace`, which lists its launches. `shared_memory` and `decoys`
notice what NumPy does meanwhile, and `rehearsal` computes the values that callbacks need.
`pruning`, `fusing` and `losses` shorten the list. `replaying` runs it through the running
transforms, `native` as one table in the memory that `planning` lays out, and `graphs` as a CUDA
graph. `batching` runs it on a batch, for `ut.vmap`.
"""
