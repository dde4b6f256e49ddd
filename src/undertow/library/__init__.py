"""The parts of undertow that are themselves written as kernels."""
