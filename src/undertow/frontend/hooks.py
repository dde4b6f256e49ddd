"""What the language needs of the runtime, which lies above it and fills these in."""

from collections.abc import Callable
from typing import Any


class Hooks:
    # (func, args, kwargs): a func called from Python.
    call_func: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    # (builtin, args): a builtin called from Python on an array that is not NumPy's.
    call_builtin: Callable[[Any, tuple[Any, ...]], Any]


hooks = Hooks()
