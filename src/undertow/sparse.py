"""Sparse matrices, and conjugate gradients. Both have derivatives of any order."""

from undertow.library.sparse.conjugate_gradients import cg
from undertow.library.sparse.matrices import Matrix, matrix
from undertow.pickles import publish

__all__ = ["Matrix", "cg", "matrix"]
publish(__name__)
