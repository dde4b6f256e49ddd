"""Random numbers as pure functions of a seed and any number of integer counters.

They are the same on every backend and thread count. The generator is not cryptographic.
"""

from undertow.language.random import bits, normal, randint, uniform
from undertow.pickles import publish

__all__ = ["bits", "normal", "randint", "uniform"]
publish(__name__)
