"""Compiled programs, and how a launch reaches a backend through the running transforms."""
