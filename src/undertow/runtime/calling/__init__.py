"""From a Python call of a kernel or func to a launch."""
