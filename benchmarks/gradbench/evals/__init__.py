"""One module for each eval.

A module has `arguments(given)`, which turns a message's input into a tuple, untimed, and
`FUNCTIONS`, which maps the eval's function names to callables of those arguments.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

NAMES = (
    *("hello", "lse", "llsq", "det", "ode", "gmm"),
    *("kmeans", "lstm", "ba", "ht", "particle", "saddle"),
)


def load(name: str) -> ModuleType:
    if name not in NAMES:
        raise ValueError(f"there is no eval {name!r}; there are {', '.join(NAMES)}")
    return import_module(f"{__name__}.{name}")


def bind(name: str, function: str, given: Any) -> Callable[[], Any]:
    """One of an eval's functions, ready to run on a message's input."""
    module = load(name)
    if function not in module.FUNCTIONS:
        raise ValueError(f"{name} has no function {function!r}, only {', '.join(module.FUNCTIONS)}")
    return partial(module.FUNCTIONS[function], *module.arguments(given))
