"""Passes that change the shape of loops."""
