"""Turns scheduled IR into LLVM text for the host and for the device."""
