"""Random operators without a seed, under JAX.

JAX runs Python once and then repeats what it recorded, so a seed drawn meanwhile would serve every
call, step or batch item. JAX's programs are pure, so the user is asked to pass the seed in.
"""

from undertow.interop import seeds


class CallSeed:
    """The seed of one call, which is drawn when it is first needed."""

    def __init__(self) -> None:
        self._value: int | None = None
        self._is_forbidden = seeds.jax_is_staging()

    def get(self) -> int:
        if self._is_forbidden:
            raise seeds.needs_seed()
        if self._value is None:
            self._value = seeds.from_numpy()
        return self._value

    def forbid(self) -> None:
        """Says that the call will be repeated. Raises if it has drawn a seed, or when it does."""
        if self._value is not None:
            raise seeds.needs_seed()
        self._is_forbidden = True
