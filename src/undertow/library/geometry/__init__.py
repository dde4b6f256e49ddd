"""The structures behind `ut.geometry`."""
