"""Sparse Jacobians, with no dense intermediate.

Columns that share no row can have one colour, and one product then gives them all. `patterns` finds
which entries there are, `colouring` chooses the colours, and `plans` keeps both between calls.
"""
