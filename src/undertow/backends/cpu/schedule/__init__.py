"""Passes that assign iterations to threads and SIMD lanes."""
