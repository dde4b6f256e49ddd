"""A tool for GradBench (https://github.com/gradbench/gradbench), with all twelve of its evals.

`python -m benchmarks.gradbench` speaks the protocol on standard input and output, and
`python -m benchmarks.gradbench.compare` times the derivatives beside JAX's.
"""
