"""What `undertow.torch`, `undertow.jax` and the operators on tensors are made of.

Reading order: `flat` turns a call into a function from arrays to arrays, and derives such functions
from one another; `tracing` finds the launches that one makes, without running them; `seeds` lets
one be run again. `torch` and `jax` give those functions to each framework.
"""
