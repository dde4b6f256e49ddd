"""Calls: their arguments and results, custom rules, and transforms inside kernels."""
