"""NumPy's functions, written in the kernel language. They are imported when one is first needed."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from undertow.frontend.definitions.builtin import Builtin, meaning_of
from undertow.frontend.hooks import hooks

Definition = Callable[..., Any]
Defined = TypeVar("Defined", bound=Definition)

_SOURCES = """banded calculus contractions cosine_transforms creation decompositions derived_linalg
distances editing elementwise factorisations filters floats fourier integers least_squares norms
order polynomials products reductions shapes solvers sorting special statistics""".split()
_NAMESPACES = {
    "numpy": "np",
    "numpy.linalg": "np.linalg",
    "numpy.fft": "np.fft",
    "math": "math",
    "cmath": "cmath",
    "scipy.fft": "np.fft",
    "numpy.lib.stride_tricks": "np.lib.stride_tricks",
    **{
        f"numpy.polynomial.{name}": f"np.polynomial.{name}"
        for name in ("chebyshev", "legendre", "polynomial")
    },
    **{
        f"scipy.{name}": f"scipy.{name}"
        for name in "special linalg integrate ndimage signal spatial.distance".split()
    },
}
# These methods of arrays take the same arguments as the functions of the same name.
METHODS = """all any argmax argmin argsort clip cumprod cumsum diagonal dot max mean
min nonzero prod repeat round searchsorted squeeze std sum swapaxes take trace var""".split()

_definitions: dict[str, Definition] = {}


def implements(*names: str) -> Callable[[Defined], Defined]:
    """Makes a function the definition of each of `names`, such as "np.linalg.solve"."""

    def register(definition: Defined) -> Defined:
        _definitions.update(dict.fromkeys(names, definition))
        return definition

    return register


@functools.cache
def definitions() -> dict[str, Definition]:
    for source in _SOURCES:
        importlib.import_module(f"{__name__}.{source}")
    return _definitions | {f"ndarray.{name}": _definitions[f"np.{name}"] for name in METHODS}


def definition_of(name: str) -> Definition:
    return definitions()[name]


def name_of(function: Any) -> str | None:
    """Returns the name under which a function of NumPy, SciPy or `math` would be defined."""
    if function is np.mgrid or function is np.ogrid:
        return "np.mgrid" if function is np.mgrid else "np.ogrid"
    if isinstance(function, Builtin):
        return f"ut.{function.name}"
    name = getattr(function, "__name__", None)
    if not isinstance(name, str):
        return None
    if getattr(function, "__objclass__", None) is np.ndarray:
        return f"ndarray.{name}"
    if isinstance(getattr(function, "__self__", None), np.ufunc):
        return f"ufunc.{name}"
    if type(getattr(function, "__self__", None)).__name__ == "norm_gen":
        return f"scipy.stats.norm.{name}"
    for module, prefix in _NAMESPACES.items():
        if module in sys.modules and vars(sys.modules[module]).get(name) is function:
            is_scipy_only = module == "scipy.fft" and not hasattr(np.fft, name)
            return f"{module if is_scipy_only else prefix}.{name}"
    return None


def find_definition(function: Any) -> tuple[Definition, tuple[Any, ...]] | None:
    """Returns the definition of `function`, and the arguments that go before those of the call."""
    name = name_of(function)
    if name is None:
        return None
    table = definitions()
    if isinstance(function, np.ufunc) and function.signature is None and function.nout == 1:
        on_numbers = table.get(name) or (function if meaning_of(function) else None)
        return (table[f"ufunc.call{function.nin}"], (on_numbers,)) if on_numbers else None
    if definition := table.get(name):
        return definition, ((function.__self__,) if name.startswith("ufunc.") else ())
    return None


hooks.find_definition = find_definition
