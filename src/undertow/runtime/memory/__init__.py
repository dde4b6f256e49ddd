"""Host and device memory, and typed views of it."""
