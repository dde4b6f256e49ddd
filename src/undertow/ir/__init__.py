"""The intermediate representation that every stage shares. `nodes` defines it."""
