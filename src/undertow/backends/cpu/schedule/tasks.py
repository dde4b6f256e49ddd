"""The index arithmetic of tasks, and loops over whole arrays."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from math import prod

from undertow.ir.attributes import Loop
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import ONE, Const, Value, const

_LONGEST_ROW = 16


def product_of(b: Builder, values: Values) -> Value:
    return reduce(partial(b, "mul"), values, ONE)


def split(b: Builder, extent: Value, tasks: Value, least: int, unit: int) -> tuple[Value, Value]:
    """Returns the number of tasks, at most `tasks`, and their size, a multiple of `unit`."""

    def ceiling(a: Value, divisor: Value | int) -> Value:
        return b("add", b("floordiv", b("add", a, -1), divisor), 1)

    extent = b("max", extent, 1)
    size = b("mul", ceiling(b("max", ceiling(extent, b("max", tasks, 1)), least), unit), unit)
    return ceiling(extent, size), size


def each_row(
    b: Builder, shape: Values, lanes: int, body: Callable[[Sequence[Values]], object]
) -> None:
    """Loops over an array, and calls `body` with the indices of each small row.

    Short trailing axes, such as a vec3's, form the row. The axis before them is a vector loop.
    """
    looped, row = list(shape), list[int]()
    while len(looped) > 1 and isinstance(last := looped[-1], Const):
        if last.value == lanes or prod(row) * last.value > _LONGEST_ROW:
            break
        row.insert(0, last.value)
        looped.pop()

    def nest_from(index: Values) -> None:
        if len(index) == len(looped):
            body([[*index, *map(const, rest)] for rest in product(*map(range, row))])
            return
        is_vector = len(index) + 1 == len(looped) and lanes > 1
        attr = Loop(lanes=lanes if is_vector else 0)
        b.loop(looped[len(index)], (), lambda k: nest_from([*index, k]), attr)

    nest_from([])
