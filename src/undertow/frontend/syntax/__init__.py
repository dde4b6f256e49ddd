"""The walk over Python's syntax tree."""
