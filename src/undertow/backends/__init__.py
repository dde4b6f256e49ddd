"""The backends, which turn IR into running code. `interface` says what they have in common."""
