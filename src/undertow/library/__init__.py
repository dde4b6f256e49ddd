"""What undertow ships that is itself written as kernels."""
