"""Analyses and rewrites of IR that know nothing of a backend."""
