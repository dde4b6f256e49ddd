"""`ut.Array` and the operations on it."""
