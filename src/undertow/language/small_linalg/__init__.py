"""Linear algebra on the small matrices of kernels."""

import numpy as np

from undertow.frontend.definitions.builtin import define
from undertow.language.small_linalg.decompositions import eigh, polar, svd
from undertow.language.small_linalg.elimination import det, inverse, solve

__all__ = ["det", "eigh", "inverse", "polar", "solve", "svd"]

define(np.linalg.det, det)
define(np.linalg.inv, inverse)
define(np.linalg.solve, solve)
