"""Linear algebra on the small matrices of kernels."""

from undertow.language.small_linalg.decompositions import eigh, polar, svd
from undertow.language.small_linalg.elimination import det, inverse, solve

__all__ = ["det", "eigh", "inverse", "polar", "solve", "svd"]
