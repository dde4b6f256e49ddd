"""The launch tape: what reverse mode records, and the backward sweep over it."""
