"""The functions that the frontend needs from the runtime, which lies above it and sets them."""

from collections.abc import Callable
from typing import Any


class Hooks:
    # `call_func(func, args, kwargs)` runs a func that Python has called.
    call_func: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    # `call_builtin(builtin, args)` runs a builtin from Python, on arrays other than NumPy's.
    call_builtin: Callable[[Any, tuple[Any, ...]], Any]


hooks = Hooks()
