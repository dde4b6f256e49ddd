"""JAX: `functions` are what `primitive` computes, and `ffi` runs their launches inside XLA."""
