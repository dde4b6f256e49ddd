"""What the backends that compile through LLVM share."""
