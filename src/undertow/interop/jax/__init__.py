"""The JAX side of `wrap`.

`calling` turns a call into a `Computation`, `primitive` gives JAX its rules for one, and `ffi`
runs its launches inside XLA.
"""
