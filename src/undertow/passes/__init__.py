"""Rewrites of IR that know nothing of a backend."""
