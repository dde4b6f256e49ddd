"""What expressions evaluate to while a kernel is traced, and the state of the trace."""
