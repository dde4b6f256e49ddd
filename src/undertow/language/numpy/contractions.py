"""`tensordot` and `einsum`, which become products of matrices where they can."""

import itertools
import math
import string
from typing import Any

import numpy as np

from undertow.frontend.definitions.routine import CompileTime
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    as_view,
    broadcast_shapes,
    common_dtype,
    copied,
    delivered,
    fold,
    generate,
    in_parallel,
    is_inexact,
    is_short,
    item,
    merge_axes,
    require_equal,
    some_axes,
    stretch,
    whole_array,
)

Term = tuple[int, ...]  # It has the number of the letter on each axis of an operand.


@CompileTime
def _contracted_axes(axes: Any, rank_a: int, rank_b: int) -> Any:
    if isinstance(axes, int):
        axes = tuple(range(-axes, 0)), tuple(range(axes))
    return some_axes(axes[0], rank_a), some_axes(axes[1], rank_b)


@implements("np.tensordot")
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(a), as_array(b)
    axes_a, axes_b = _contracted_axes(axes, a.ndim, b.ndim)
    free_a = [k for k in range(a.ndim) if k not in axes_a]
    free_b = [k for k in range(b.ndim) if k not in axes_b]
    left, right = a.transpose((*free_a, *axes_a)), b.transpose((*axes_b, *free_b))
    rows, columns = left.shape[: len(free_a)], right.shape[len(axes_b) :]
    summed = left.shape[len(free_a) :]
    message = f"cannot contract shapes {a.shape} and {b.shape} over these axes"
    require_equal(summed, right.shape[: len(axes_b)], message)
    left = copied(left, a.dtype).reshape(math.prod(rows), math.prod(summed))
    right = copied(right, b.dtype).reshape(math.prod(summed), math.prod(columns))
    result = np.matmul(left, right)
    return result.reshape(rows + columns) if rows + columns else result[0, 0]


@CompileTime
def _plan_einsum(subscripts: Any, ranks: tuple[int, ...]) -> Any:
    """Numbers the letters, with those of the result first.

    Returns each operand's term, the rank of the result, and for each number the operands and axes
    that have it.
    """
    if not isinstance(subscripts, str):
        raise TypeError("`np.einsum` in a kernel takes its subscripts as a string")
    text, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = text.split(",")
    if len(terms) != len(ranks) or set(text + result) - set(string.ascii_letters + ".,"):
        raise ValueError(f"the subscripts {subscripts!r} do not suit {len(ranks)} operands")
    if not arrow:
        result = "..." + "".join(sorted(c for c in text if c.isalpha() and text.count(c) == 1))
    # Digits stand for the axes of an ellipsis, which are aligned at their end.
    spare = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    digits = string.digits[: max(0, *spare)]
    terms = [t.replace("...", digits[len(digits) - n :]) for t, n in zip(terms, spare, strict=True)]
    result, given = result.replace("...", digits), "".join(terms)
    fits = tuple(map(len, terms)) == ranks and "." not in given
    if not fits or len(set(result)) < len(result) or not set(digits) <= set(result) <= set(given):
        raise ValueError(f"the subscripts {subscripts!r} do not suit operands of ranks {ranks}")
    letters = list(dict.fromkeys(result + given))
    sources = [tuple((k, t.index(c)) for k, t in enumerate(terms) if c in t) for c in letters]
    return tuple(tuple(map(letters.index, term)) for term in terms), len(result), tuple(sources)


def _by_loops(arrays: Any, terms: Any, kept: Term, extents: Shape, dtype: Any) -> Any:
    """Sums the product of the arrays over every letter that is not `kept`."""
    summed = tuple([k for k in range(len(extents)) if k not in kept and _is_in_any(k, terms)])
    places = _places(terms, kept + summed)

    def product(index: Shape) -> Any:
        pairs = tuple(zip(arrays, places, strict=True))
        factors = [dtype(item(a, tuple([index[k] for k in place]))) for a, place in pairs]
        return math.prod(factors[1:], start=factors[0])

    def element(outer: Shape) -> Any:
        return fold("add", _shape(summed, extents), lambda inner: product(outer + inner), dtype)

    return generate(_shape(kept, extents), element)


def _shape(term: Term, extents: Shape) -> Shape:
    return tuple([extents[k] for k in term])


@CompileTime
def _is_in_any(letter: int, terms: tuple[Term, ...]) -> bool:
    return any(letter in term for term in terms)


@CompileTime
def _places(terms: tuple[Term, ...], order: Term) -> tuple[Term, ...]:
    return tuple(tuple(map(order.index, term)) for term in terms)


@CompileTime
def _best_pair(terms: tuple[Term, ...], rank: int, is_long: tuple[bool, ...]) -> Any:
    """Chooses two operands to contract first, or returns None if loops over all would be better.

    It returns their positions, and the letters that they share and keep, that each keeps alone,
    and that they sum. It takes the pair with the smallest result, which must have no more long
    axes than the largest operand or the final result.
    """

    def size(letters: Any) -> int:
        return sum(is_long[k] for k in letters)

    choices = []
    for (i, first), (j, second) in itertools.combinations(enumerate(terms), 2):
        needed = set(range(rank)).union(*(t for k, t in enumerate(terms) if k not in (i, j)))
        shared = [k for k in dict.fromkeys(first) if k in second]
        own = [[k for k in dict.fromkeys(t) if k not in shared] for t in (first, second)]
        stack, rows, columns = (tuple(k for k in x if k in needed) for x in (shared, *own))
        summed = tuple(k for k in shared if k not in needed)
        is_matrix_product = all(map(size, (rows, columns, summed)))
        if is_matrix_product or (len(terms) > 2 and size(summed)):
            plan = i, j, stack, rows, columns, summed, is_matrix_product
            choices.append((size(stack + rows + columns), plan))
    limit = max(map(size, (*terms, range(rank))))
    return min(choices)[1] if choices and min(choices)[0] <= limit else None


def _as_matrices(a: Any, term: Term, groups: Any, extents: Shape, dtype: Any) -> Any:
    """Returns a stack of matrices, whose three axes are these groups of letters."""
    stack, rows, columns = groups
    if not stack and whole_array(a) is not None and term in (rows + columns, columns + rows):
        if a.ndim == 2:  # BLAS can read it in place.
            return a if term == rows + columns else a.T
    shape = [math.prod(_shape(group, extents)) for group in groups]
    arranged = as_array(_by_loops((a,), (term,), stack + rows + columns, extents, dtype))
    return arranged.reshape(tuple(shape if stack else shape[1:]))


def _contracted(arrays: Any, terms: Any, rank: int, extents: Shape, dtype: Any) -> Any:
    is_long = tuple([not is_short(n) for n in extents])
    plan = _best_pair(terms, rank, is_long) if is_inexact(dtype) and not in_parallel() else None
    if plan is None:
        return _by_loops(arrays, terms, tuple(range(rank)), extents, dtype)
    i, j, stack, rows, columns, summed, is_matrix_product = plan
    kept, others = stack + rows + columns, [k for k in range(len(terms)) if k not in (i, j)]
    if is_matrix_product:
        left = _as_matrices(arrays[i], terms[i], (stack, rows, summed), extents, dtype)
        right = _as_matrices(arrays[j], terms[j], (stack, summed, columns), extents, dtype)
        product = np.matmul(left, right).reshape(_shape(kept, extents))
    else:
        product = _by_loops((arrays[i], arrays[j]), (terms[i], terms[j]), kept, extents, dtype)
    arrays, terms = (
        (as_array(product), *[arrays[k] for k in others]),
        (kept, *[terms[k] for k in others]),
    )
    return _contracted(arrays, terms, rank, extents, dtype)


@implements("np.einsum")
def einsum(subscripts: Any, *operands: Any, out: Any = None, optimize: Any = False) -> Any:
    arrays = [as_array(x) for x in operands]
    terms, rank, sources = _plan_einsum(subscripts, tuple([a.ndim for a in arrays]))
    shapes = [[arrays[k].shape[axis : axis + 1] for k, axis in uses] for uses in sources]
    extents = tuple([broadcast_shapes(*uses)[0] for uses in shapes])
    for a, term in zip(arrays, terms, strict=True):
        diagonal = tuple([a.shape[axis] for axis in _places((term,), term)[0]])
        require_equal(a.shape, diagonal, f"shape {a.shape} has no such diagonal in `np.einsum`")
    if len(arrays) == 1 and len(extents) == rank > 0:
        return delivered(merge_axes(as_view(operands[0]), terms[0]), out)
    stretched = [stretch(a, _shape(term, extents)) for a, term in zip(arrays, terms, strict=True)]
    return delivered(_contracted(stretched, terms, rank, extents, common_dtype(*arrays)), out)
