"""Arrays, vectors and matrices inside kernels."""
