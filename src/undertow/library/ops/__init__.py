"""The operators behind `ut.ops`."""
