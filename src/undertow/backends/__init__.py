"""Ways to run IR. `launch` is the interface that they share."""
