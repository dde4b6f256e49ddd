"""Linear algebra on the small matrices of kernels."""

from undertow.language.small_linalg.decompositions import eigh, polar, svd
from undertow.language.small_linalg.elimination import det, inverse, solve
from undertow.language.small_linalg.projection import project_psd
from undertow.language.small_linalg.spectral import spectral_map

__all__ = ["det", "eigh", "inverse", "polar", "project_psd", "solve", "spectral_map", "svd"]
