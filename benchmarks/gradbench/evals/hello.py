"""A square, and its derivative."""

from typing import Any

import undertow as ut


@ut.kernel
def square(x: float) -> float:
    return x * x


def arguments(given: Any) -> tuple[Any, ...]:
    return (float(given),)


FUNCTIONS = {"square": square, "double": ut.grad(square)}
