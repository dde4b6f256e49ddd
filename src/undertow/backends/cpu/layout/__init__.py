"""Passes that arrange data and accesses to suit vector registers and caches."""
