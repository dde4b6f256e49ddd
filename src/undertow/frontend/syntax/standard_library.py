"""Functions of Python and its standard library, and NumPy's that take functions, as kernel code."""

import copy
import functools
import itertools
import operator
from typing import Any

import numpy as np

from undertow.frontend.definitions.builtin import Builtin, define

_NOTHING = object()
_map_elements, _require = Builtin("map_elements", id), Builtin("require", id)


def numbered(items: Any, start: Any = 0) -> Any:
    """Implements `enumerate` of a generator."""
    for item in items:
        yield start, item
        start = start + 1


def collected(items: Any) -> Any:
    return [item for item in items]  # noqa: C416


def joined(first: Any, second: Any) -> Any:
    """Implements `+` of lists."""
    result = list(first)
    for item in second:
        result.append(item)
    return result


def total(items: Any, start: Any) -> Any:
    return sum((item for item in items), start)


def to_list(a: Any) -> Any:
    if a.ndim == 0:
        return a.item()
    return [to_list(row) for row in a]


def replace_items(items: Any, /, **changes: Any) -> Any:
    """Implements `_replace` of a named tuple."""
    _require(all([name in items._fields for name in changes]), ValueError, "no such field")  # noqa: C419
    return type(items)(
        *[changes.get(*pair) for pair in zip(type(items)._fields, items, strict=True)]
    )


def get(mapping: Any, key: Any, default: Any = None) -> Any:
    return mapping[key] if key in mapping else default


def sparse_shape(matrix: Any) -> Any:
    return matrix._shape


def columns(rows: Any) -> Any:
    """Implements `zip(*rows)`, for a list of run-time length."""
    _require(len(rows) > 0, ValueError, "`zip(*rows)` in a kernel needs at least one row")
    return [[row[k] for row in rows] for k in range(len(rows[0]))]


def contains(items: Any, wanted: Any) -> Any:
    if isinstance(items, np.ndarray):
        return bool(np.any(items == wanted))
    return any(item == wanted for item in items)


def extreme(is_max: Any, items: Any, key: Any = None, default: Any = _NOTHING) -> Any:
    """Implements `min` and `max` with keyword arguments."""
    best = best_score = None
    for item in items:
        score = item if key is None else key(item)
        if best_score is None or (score > best_score if is_max else score < best_score):
            best, best_score = item, score
    if best_score is None:
        if default is _NOTHING:
            raise ValueError("an empty sequence has no least or greatest item")
        return default
    return best


def _sorted(items: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    values = list(items)
    scores = np.array(values if key is None else [key(x) for x in values])
    if scores.ndim != 1:
        raise TypeError("`sorted` in a kernel orders only by numbers")
    order = len(scores) - 1 - np.argsort(scores[::-1])[::-1] if reverse else np.argsort(scores)
    return [values[k] for k in order]


def _map(function: Any, first: Any, /, *rest: Any) -> Any:
    if rest:
        for items in zip(first, *rest, strict=False):
            yield function(*items)
    else:
        for item in first:
            yield function(item)


def _filter(function: Any, items: Any, /) -> Any:
    for item in items:
        if item if function is None else function(item):
            yield item


def _reduce(function: Any, items: Any, initial: Any = None, /) -> Any:
    result = initial
    for item in items:
        result = item if result is None else function(result, item)
    if result is None:
        raise TypeError("`reduce` of an empty sequence needs an initial value")
    return result


def _as_read_now(items: Any) -> Any:
    """`product` and `combinations` read all the numbers before they yield any."""
    return items.copy() if isinstance(items, np.ndarray) and items.ndim == 1 else items


def _product(*sequences: Any, repeat: Any = 1) -> Any:
    return _tuples(*[_as_read_now(items) for items in sequences] * repeat)


def _tuples(*sequences: Any) -> Any:
    if not sequences:
        yield ()
    else:
        for item in sequences[0]:
            for rest in _tuples(*sequences[1:]):
                yield (item, *rest)


def _combinations(items: Any, r: Any) -> Any:
    return _subsets(_as_read_now(items), r, 0)


def _subsets(items: Any, r: Any, start: Any) -> Any:
    if r == 0:
        yield ()
    else:
        for k in range(start, len(items)):
            for rest in _subsets(items, r - 1, k + 1):
                yield (items[k], *rest)


def _pairwise(items: Any, /) -> Any:
    previous = None
    for item in items:
        if previous is not None:
            yield previous, item
        previous = item


def _accumulate(items: Any, func: Any = operator.add) -> Any:
    result = None
    for item in items:
        result = item if result is None else func(result, item)
        yield result


def _count(start: Any = 0, step: Any = 1) -> Any:
    while True:
        yield start
        start = start + step


def _chain(*sequences: Any) -> Any:
    for items in sequences:
        yield from items


def _ndenumerate(a: Any) -> Any:
    for index in np.ndindex(a.shape):
        yield index, a[index]


def _apply_along_axis(func1d: Any, axis: Any, arr: Any, *args: Any) -> Any:
    lines = np.moveaxis(arr, axis, -1)
    found = np.array([func1d(lines[index], *args) for index in np.ndindex(lines.shape[:-1])])
    found = found.reshape(lines.shape[:-1] + found.shape[1:])
    first = axis % arr.ndim
    added = range(found.ndim - arr.ndim + 1)
    return np.moveaxis(found, [arr.ndim - 1 + k for k in added], [first + k for k in added])


def _vectorize(pyfunc: Any) -> Any:
    return lambda *operands: on_each(pyfunc, *operands)


def on_each(function: Any, *operands: Any) -> Any:
    return _map_elements(function, *operands)


def _partial(function: Any, /, *first: Any, **named: Any) -> Any:
    return lambda *rest: function(*first, *rest, **named)


def _copy(x: Any) -> Any:
    """Implements `copy.copy` and `copy.deepcopy`, which agree on arrays and numbers."""
    is_plain = isinstance(x, (int, float, complex, np.generic, np.ndarray))
    _require(is_plain, TypeError, "the module `copy` takes only arrays and numbers in a kernel")
    return x.copy()


def _is_scalar(element: Any) -> Any:
    return isinstance(element, (int, float, complex, str, np.generic))


_DEFINITIONS: dict[Any, Any] = {
    sorted: _sorted,
    map: _map,
    copy.copy: _copy,
    copy.deepcopy: _copy,
    filter: _filter,
    functools.reduce: _reduce,
    functools.partial: _partial,
    itertools.product: _product,
    itertools.combinations: _combinations,
    itertools.pairwise: _pairwise,
    itertools.accumulate: _accumulate,
    itertools.count: _count,
    itertools.chain: _chain,
    np.ndenumerate: _ndenumerate,
    np.apply_along_axis: _apply_along_axis,
    np.vectorize: _vectorize,
    np.isscalar: _is_scalar,
    operator.add: lambda a, b: a + b,
    operator.sub: lambda a, b: a - b,
    operator.mul: lambda a, b: a * b,
    operator.truediv: lambda a, b: a / b,
    operator.matmul: lambda a, b: a @ b,
    operator.neg: lambda a: -a,
}
for _function, _definition in _DEFINITIONS.items():
    define(_function, _definition)
