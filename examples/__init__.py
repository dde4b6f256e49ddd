"""Programs that use undertow. Run one as `python -m examples.walker`."""
