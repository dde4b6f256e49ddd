"""Scheduled IR to LLVM text, for the host and for the device."""
