"""Passes that remove or move loads, stores and scratch arrays."""
