"""Python source to typed IR. `trace` does it for a kernel."""

from undertow.frontend.tracer import trace, trace_scalars

__all__ = ["trace", "trace_scalars"]
