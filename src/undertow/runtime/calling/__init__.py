"""Turns a Python call of a kernel or func into a launch."""
