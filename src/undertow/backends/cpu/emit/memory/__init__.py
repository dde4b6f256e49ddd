"""Loads, stores, accumulates and their indices, across SIMD lanes."""
