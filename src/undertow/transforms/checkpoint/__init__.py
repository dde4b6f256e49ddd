"""Reverse mode within a memory budget, by running launches again from checkpoints."""
