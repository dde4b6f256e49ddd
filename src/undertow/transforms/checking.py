"""`check_grads`, which compares derivatives with finite differences."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from undertow.runtime.array.host_array import as_span, asarray
from undertow.runtime.memory import host_memory
from undertow.runtime.numpy import functions
from undertow.transforms import trees
from undertow.transforms.arguments import Outputs, is_complex, is_numeric, name_of, parameter_name
from undertow.transforms.custom import MissingRuleError
from undertow.transforms.derivatives import Function, grad, jvp

# A larger array is checked along a random direction that moves all its entries, and at a few alone.
_EVERY_ENTRY = 128
_FEW_ENTRIES = 16


def check_grads(f: Function, args: Sequence[Any], order: int = 1) -> None:
    """Compares both modes with central differences, up to `order`, for every float in `args`.

    Raises an `AssertionError` that names the entry that is off.
    """
    if not isinstance(args, tuple | list):
        raise TypeError("`args` must be a tuple with one entry for each argument of `f`")
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"`order` must be a positive integer, not {order!r}")
    found = [
        leaf
        for k, x in enumerate(args)
        for leaf in trees.named_leaves(x, parameter_name(f, k), deep=True)
    ]
    if any(is_complex(x) for _, x in found):
        return _check_by_parts(f, args, order)
    varied = [k for k, (_, x) in enumerate(found) if _is_float(x)]
    if not varied:
        raise TypeError(f"none of the arguments of `{name_of(f)}` holds floats")

    def of_floats(*floats: Any) -> Any:
        values = [x.copy() if hasattr(x, "copy") and is_numeric(x) else x for _, x in found]
        for k, x in zip(varied, floats, strict=True):
            values[k] = x
        result = f(*trees.rebuild(tuple(args), values, deep=True))
        return trees.rebuild(result, _split_leaves(result), deep=True)

    of_floats.__name__ = name_of(f)
    point = [found[k][1] for k in varied]
    point = [x if type(x) is float else host_memory.peek(as_span(x)).copy() for x in point]
    checker = _Checker(point, [found[k][0] for k in varied])
    checker.check(of_floats, order, f"`{name_of(f)}`")


@dataclass
class _Parts:
    real: Any
    imag: Any


def _split_leaves(tree: Any) -> list[Any]:
    """Returns the leaves of `tree`, each complex one as its two parts."""
    return [_Parts(x.real, x.imag) if is_complex(x) else x for x in trees.leaves(tree, deep=True)]


def _check_by_parts(f: Function, args: Sequence[Any], order: int) -> None:
    """Checks `f` as a function of the real and imaginary parts of its arguments."""
    leaves = _split_leaves(tuple(args))

    @functools.wraps(f, ("__name__",), ())
    def of_parts(*split: Any) -> Any:
        rest = iter(trees.leaves(split, deep=True))
        joined = [next(rest) + 1j * next(rest) if type(x) is _Parts else next(rest) for x in leaves]
        return f(*trees.rebuild(tuple(args), joined, deep=True))

    check_grads(of_parts, trees.rebuild(tuple(args), leaves, deep=True), order)


def _is_float(x: Any) -> bool:
    return is_numeric(x) and as_span(x).layout.dtype.is_float


class _Checker:
    """Checks a weighted sum of a function's outputs at one point."""

    def __init__(self, point: list[Any], names: list[str]) -> None:
        self._point, self._names = point, names
        self._random = np.random.default_rng(0)

    def check(self, f: Function, order: int, what: str) -> None:
        outputs = self._outputs(f, self._point)
        weights = [self._direction(y.shape) for y in outputs]
        dtypes = [np.asarray(x).dtype for x in (*self._point, *outputs)]
        epsilon = max(float(np.spacing(dtype.type(1))) for dtype in dtypes)

        def total(*args: Any) -> Any:
            leaves = [x for x in trees.leaves(f(*args), deep=True) if _is_float(x)]
            terms = [
                functions.sum(x * w) for x, w in zip(map(asarray, leaves), weights, strict=True)
            ]
            return sum(terms, 0.0)

        def values(point: list[Any]) -> np.ndarray:
            terms = [y * w for y, w in zip(self._outputs(f, point), weights, strict=True)]
            return np.concatenate([np.zeros(0), *map(np.ravel, terms)])

        total.__name__ = name_of(f)
        gradient = grad(total, tuple(range(len(self._point))))
        slopes = gradient(*self._point)
        for k, slope in enumerate(slopes):
            compare = _Comparison(self._point, k, values, epsilon)
            for mode, claim, entries in self._claims(total, k, np.asarray(slope, float)):
                if fault := compare.find_fault(claim, self._direction(np.shape(slope)), entries):
                    raise AssertionError(
                        f"the {mode}-mode derivative of {what} with respect to "
                        f"`{self._names[k]}{fault}"
                    )
        if order > 1:
            self.check(gradient, order - 1, f"the gradient of {what}")

    def _claims(
        self, total: Function, k: int, slope: np.ndarray
    ) -> Iterator[tuple[str, Callable[[np.ndarray], float], Sequence[int]]]:
        """Yields each mode, its derivative along a direction, and the entries to try one by one."""
        entries: Any = range(slope.size)
        if slope.size > _EVERY_ENTRY:
            entries = self._random.choice(slope.size, _FEW_ENTRIES, replace=False)
        yield "reverse", lambda d: float(np.sum(slope[d != 0] * d[d != 0])), entries

        def along(direction: np.ndarray) -> float:
            tangents = [direction if n == k else None for n in range(len(self._point))]
            return float(jvp(total, self._point, tangents)[1])

        try:
            along(np.zeros(slope.shape))
        except MissingRuleError:  # A custom function has only reverse mode.
            return
        yield "forward", along, ()

    def _direction(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.asarray(self._random.uniform(0.5, 1, shape) * self._random.choice([-1, 1], shape))

    @staticmethod
    def _outputs(f: Function, point: list[Any]) -> list[np.ndarray]:
        result = f(*(x if type(x) is float else asarray(x.copy()) for x in point))
        spans = Outputs(f, result).spans
        return [host_memory.peek(span).copy() for span in spans if span.layout.dtype.is_float]


class _Comparison:
    """Takes finite differences of `values` with respect to leaf `k` of the point."""

    def __init__(
        self, point: list[Any], k: int, values: Callable[[list[Any]], np.ndarray], epsilon: float
    ) -> None:
        self._point, self._k, self._values, self._epsilon = point, k, values, epsilon
        self._x = np.asarray(point[k])

    def find_fault(
        self, claim: Callable[[np.ndarray], float], weights: np.ndarray, entries: Sequence[int]
    ) -> str | None:
        """Returns the end of a message about a wrong entry, found by bisection, or None."""

        def excess(run: range) -> tuple[float, float, float]:
            """Returns how far a run of entries is beyond the tolerance, and both its slopes."""
            direction, part = np.zeros(self._x.shape), slice(run.start, run.stop)
            direction.flat[part] = 1 if len(run) == 1 else weights.flat[part]
            claimed, (measured, tolerance) = claim(direction), self._difference(direction)
            miss = 0.0 if claimed == measured else abs(claimed - measured) - tolerance
            return np.inf if np.isnan(miss) else miss, claimed, measured

        for run in (*(range(i, i + 1) for i in entries), range(self._x.size)):
            if not run or excess(run)[0] <= 0:
                continue
            while len(run) > 1:
                run = max(run[: len(run) // 2], run[len(run) // 2 :], key=excess)
            _, claimed, measured = excess(run)
            index = [int(i) for i in np.unravel_index(run.start, self._x.shape)]
            return f"{index or ''}` is {claimed:.8g}, but finite differences give {measured:.8g}"
        return None

    def _difference(self, direction: np.ndarray) -> tuple[float, float]:
        """Returns the slope, and a bound on its error from two step sizes and from rounding."""
        scale = float(np.abs(self._x[direction != 0]).max()) or 1.0
        step = self._epsilon ** (1 / 3) * (scale if scale > 1 else np.sqrt(scale))
        slopes, noise = [], 0.0
        for h in (step, step / 2):
            ahead, behind = self._at(h * direction), self._at(-h * direction)
            slopes.append(float(np.sum(ahead - behind)) / (2 * h))
            noise = 16 * self._epsilon * float(np.abs(ahead[ahead != behind]).sum()) / h
        coarse, fine = slopes
        floor = self._epsilon**0.5
        return fine, 2 * abs(coarse - fine) + noise + 8 * floor * abs(fine) + floor

    def _at(self, shift: np.ndarray) -> np.ndarray:
        moved = np.asarray(self._x + shift).astype(self._x.dtype)
        point = list(self._point)
        point[self._k] = float(moved) if type(point[self._k]) is float else moved
        return self._values(point)
