"""Questions about IR: nests, ranges, dependence, effects, liveness and cost. Nothing is changed."""
