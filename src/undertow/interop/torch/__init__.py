"""The PyTorch side of `wrap`.

`calling` turns a call into a `Computation`, and `autograd` makes that a node of PyTorch's graph.
`eager` runs it on tensors that have memory, and `graphs` stands for it under `torch.compile`.
`replaying` is a faster route for small calls of pure functions.
"""
