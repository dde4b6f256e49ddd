"""Lets a closure be called later with the values that its variables have now.

Python looks up a captured variable when a function runs. A function that is made in a time loop,
and called again by a backward sweep, would otherwise see the values of the last step.
"""

import dis
from collections.abc import Iterator
from functools import cache, partial
from types import CellType, CodeType, FunctionType
from typing import Any

from undertow.transforms import trees
from undertow.transforms.derivatives import Derived, Function

_UNSET = object()


def bound_now(*functions: Function) -> list[Function]:
    """Returns functions that ignore later assignments to the variables that these capture.

    A variable that one of them assigns itself, by `nonlocal`, is still shared.
    """
    reached: dict[int, FunctionType] = {}
    for f in functions:
        _reach(f, reached)
    cells = [(f.__code__, name, cell) for f in reached.values() for name, cell in _cells(f)]
    shared = {id(cell) for code, name, cell in cells if name in _assigned(code)}
    saved = {id(cell): (cell, _value(cell)) for _, _, cell in cells if id(cell) not in shared}
    saved = {key: pair for key, pair in saved.items() if pair[1] is not _UNSET}

    def call(f: Function, /, *args: Any) -> Any:
        if any(_value(cell) is not value for cell, value in saved.values()):
            copies = {key: CellType() for key in saved}
            for key, (_, value) in saved.items():
                copies[key].cell_contents = _with_cells(value, copies)
            f = _with_cells(f, copies)
        return f(*args)

    return [partial(call, f) for f in functions]


def _cells(f: FunctionType) -> Iterator[tuple[str, CellType]]:
    return zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)


def _value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


@cache
def _assigned(code: CodeType) -> frozenset[str]:
    """Returns the captured variables that the code, or a function in it, assigns."""
    own = frozenset(i.argval for i in dis.get_instructions(code) if i.opname == "STORE_DEREF")
    return own.union(*[_assigned(x) for x in code.co_consts if isinstance(x, CodeType)])


def _reach(f: Any, reached: dict[int, FunctionType]) -> None:
    if isinstance(f, Derived | partial):
        _reach(f.func if isinstance(f, partial) else f.function, reached)
    elif isinstance(f, FunctionType) and id(f) not in reached:
        reached[id(f)] = f
        for _, cell in _cells(f):
            _reach(_value(cell), reached)


def _with_cells(f: Any, copies: dict[int, CellType]) -> Any:
    if isinstance(f, Derived):
        return trees.with_fields(f, ["function"], [_with_cells(f.function, copies)])
    if isinstance(f, partial):
        return partial(_with_cells(f.func, copies), *f.args, **f.keywords)
    if not (isinstance(f, FunctionType) and f.__closure__):
        return f
    closure = tuple([copies.get(id(cell), cell) for cell in f.__closure__])
    copy = FunctionType(f.__code__, f.__globals__, f.__name__, f.__defaults__, closure)
    copy.__kwdefaults__, copy.__annotations__ = f.__kwdefaults__, f.__annotations__
    vars(copy).update(vars(f))
    return copy
