"""Python source to typed IR. `trace` does it for a kernel."""
