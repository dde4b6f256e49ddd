"""`ut.vmap`. The rest of it is imported on first use, so that `import undertow` stays quick."""

from collections.abc import Callable
from typing import Any

from undertow.transforms.arguments import require_callable


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Returns `f` applied to each sample along an axis, with no more launches than for one sample.

    `in_axes` has an axis for each positional argument, or one for all; None leaves one unmapped.
    Keyword arguments are mapped along axis 0. Mapped arguments are written in place, and arrays
    that `f` makes are one for each sample. `f` may not write any other array.
    """
    from undertow.transforms.mapped import Mapped

    require_callable(f, "vmap")
    return Mapped(f, in_axes, out_axes)
