"""Structures that find neighbours, closest points and hits. Their queries work in kernels."""

from undertow.library.geometry.bvh import Bvh
from undertow.library.geometry.grid import HashGrid
from undertow.library.geometry.mesh import Hit, Mesh
from undertow.pickles import publish

__all__ = ["Bvh", "HashGrid", "Hit", "Mesh"]
publish(__name__)
