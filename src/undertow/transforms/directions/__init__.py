"""Derivatives along many directions in one run, from which Jacobians are made.

A wide array has the shape of its value, and then an axis of directions. `forward` carries such
tangents beside a running function. `linear_maps` multiplies wide arrays by the Jacobian that a
launch tape holds, with the help of `traces`. Both launch the kernels of `programs`.
"""
