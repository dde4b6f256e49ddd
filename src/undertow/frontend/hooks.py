"""The functions that the frontend needs from the layers above it, which set them."""

from collections.abc import Callable
from typing import Any


class Hooks:
    # `call_func(func, args, kwargs)` runs a func that Python has called.
    call_func: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    # `call_builtin(builtin, args)` runs a builtin from Python, on arrays other than NumPy's.
    call_builtin: Callable[[Any, tuple[Any, ...]], Any]
    # `is_recording()` says whether `ut.jit` is recording the launches of this thread.
    is_recording: Callable[[], bool]
    # `find_definition(function)` gives the kernel-language form of a NumPy function, or None.
    find_definition: Callable[[Any], Any]
    # `split_complex(function)` gives an IR function without its complex numbers.
    split_complex: Callable[[Any], Any]
    # This is `ut.zeros`.
    zeros: Callable[..., Any]


hooks = Hooks()
