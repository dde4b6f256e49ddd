"""`ut.jit`. The rest of it is imported on first use, so that `import undertow` stays quick."""

from collections.abc import Callable
from typing import Any

from undertow.transforms.arguments import require_callable
from undertow.transforms.derivatives import Gradient


def jit(f: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `f` as one compiled program, which is recorded once for each kind of call.

    Python's own side effects happen only while it is recorded. `f` receives its array and float
    arguments as `ut.Array`s, whose values its host code cannot read. Other arguments must be
    hashable. Arrays that it captures or writes are used in place.
    """
    from undertow.transforms.jitted import Jitted, JittedGradient

    require_callable(f, "jit")
    if isinstance(f, Jitted):
        return f
    return JittedGradient(f) if isinstance(f, Gradient) else Jitted(f)
