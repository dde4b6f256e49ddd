"""Derivatives of IR, as IR. `kernels` has the interface."""
