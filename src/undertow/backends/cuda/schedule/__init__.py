"""Passes that divide a kernel between host and device, and assign iterations to threads."""
