"""Kinds of function that only undertow's own library defines."""

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class CompileTime:
    """A function that Python itself runs while a kernel is traced. Its arguments are constants."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


class Routine:
    """A function of whole arrays that calls another library, and so needs derivative rules.

    It takes arrays by position and constants by keyword, and adds its results to arrays among its
    arguments, or stores them in new ones. Each rule takes the arrays, then a shadow for each, then
    the constants. The forward rule does the function's work too. The reverse rule adds to the
    adjoints of the inputs.
    """

    forward: Function
    reverse: Function
    portable: Function | None = None  # It does the same in plain loops, which a GPU runs instead.

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, *arrays: Any, **constants: Any) -> None:
        raise TypeError(f"`{self.function.__name__}` runs only in kernels")

    def forward_rule(self, rule: Function) -> None:
        self.forward = rule

    def reverse_rule(self, rule: Function) -> None:
        self.reverse = rule

    def portable_form(self, function: Function) -> None:
        self.portable = function


class PythonRoutine(Routine):
    """A routine whose function is not traced. A running kernel calls it on NumPy arrays.

    It writes only the last of them.
    """
