"""Lets a Jacobian of complex results be taken as that of their real and imaginary parts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from undertow.runtime.array.host_array import as_span, wrap
from undertow.runtime.launch.dispatch import Transform
from undertow.runtime.memory.storage import Span
from undertow.transforms import trees
from undertow.transforms.arguments import Argnums, Inputs, is_complex


class RealResults(Inputs):
    """Calls a function so that each complex result has its two parts on a new first axis."""

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], argnums: Argnums, has_aux: bool
    ) -> None:
        super().__init__(f, args, argnums)
        self._has_aux = has_aux
        self._complex: list[int] = []  # These are positions among the leaves of the result.

    def call(self, transform: Transform, kwargs: dict[str, Any]) -> Any:
        result = super().call(transform, kwargs)
        if self._has_aux and isinstance(result, tuple | list) and len(result) == 2:
            return self._split(result[0]), result[1]
        return self._split(result)

    def _split(self, result: Any) -> Any:
        leaves = trees.leaves(result, deep=True)
        self._complex = [k for k, x in enumerate(leaves) if is_complex(x)]
        for k in self._complex:
            z = wrap(as_span(leaves[k]))
            leaves[k] = np.stack([z.real, z.imag])
        return trees.rebuild(result, leaves, deep=True) if self._complex else result

    def joined(self, blocks: list[list[Span]]) -> list[list[Span]]:
        """Takes the derivatives of each leaf, and makes those of the complex ones complex."""
        for k in self._complex:
            blocks[k] = [as_span(parts[0] + 1j * parts[1]) for parts in map(wrap, blocks[k])]
        return blocks
