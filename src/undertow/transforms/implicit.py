"""`ut.implicit`, which differentiates a root by the implicit function theorem.

If `r(x, p) = 0`, then `J dx = -dr`, where `J` is the Jacobian of `r` in `x`, and `dr` is the change
of `r` with `p`. The unknowns are packed into one flat vector.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from undertow.frontend.definitions.func import jvp_of, vjp_of
from undertow.language.elementwise import detach
from undertow.runtime.array.host_array import Array, as_span, deliver, kind_among, wrap
from undertow.runtime.devices import device_among
from undertow.runtime.launch.dispatch import in_force
from undertow.runtime.memory import foreign
from undertow.runtime.numpy.functions import empty
from undertow.transforms import trees
from undertow.transforms.arguments import is_numeric, require_callable
from undertow.transforms.custom import custom
from undertow.transforms.derivatives import Function, jvp, vjp
from undertow.transforms.jacobians import jacobian
from undertow.transforms.late_binding import bound_now
from undertow.transforms.linear_systems import (
    Operands,
    System,
    float_positions,
    pull,
    push,
    require_constant,
    solve_system,
)

_leaves = partial(trees.leaves, deep=True)


class implicit:
    """Returns `solve(x0, *parameters)`, which is the root of `residual(x, *parameters)`.

    `solver(x0, *parameters)` finds it. That may be any Python, and is given plain values. The
    derivatives come from `residual` alone. They solve systems with its Jacobian in `x`, by a sparse
    LU factorisation, or else by `linear_solver(product, b)`, such as `ut.sparse.cg`.
    """

    def __init__(
        self, residual: Function, solver: Function, linear_solver: Function | None = None
    ) -> None:
        for function in residual, solver, linear_solver or solver:
            require_callable(function, "implicit")
        self._functions = residual, solver, linear_solver

    def __call__(self, x0: Any, /, *parameters: Any) -> Any:
        if isinstance(x0, list) and all(map(np.isscalar, x0)):  # SciPy takes it for a vector too.
            x0 = np.array(x0)
        operands = tuple(_leaves(parameters))
        problem = _Problem(x0, parameters, *bound_now(*filter(None, self._functions)))
        start = _pack(x0)
        x = _find_root(problem, detach(start), operands)
        if in_force():
            constants = [detach(p) if type(p) is Array else p for p in operands]
            require_constant(
                lambda: problem.residual(detach(x), constants),
                "the residual of ut.implicit",
                "pass that value as a parameter",
            )
        kind = kind_among([*_leaves(x0), *operands])
        return problem.unpack(x, lambda part: deliver(part._span, kind))


def _in_order_of(like: Any, tree: Any) -> Any:
    """Returns the leaves of `tree` in the order of `like`, if the two have the same keys."""
    ours, theirs = (dict(trees.named_leaves(x, deep=True)) for x in (like, tree))
    return [theirs[path] for path in ours] if ours.keys() == theirs.keys() else tree


def _pack(tree: Any) -> Array:
    """Returns a new vector with all the numbers of a tree, in float64 unless all are float32."""
    parts = [wrap(as_span(x)).reshape(-1) for x in _leaves(tree)]
    dtype = np.float32 if all(part.dtype == np.float32 for part in parts) else np.float64
    flat, start = empty(sum(part.size for part in parts), dtype, parts[0].device), 0
    for part in parts:
        flat[start : (start := start + part.size)] = part
    return flat


class _Problem(System):
    """One call. As a system its matrix is `J`, and its operands are `x` and then the parameters."""

    def __init__(
        self,
        x0: Any,
        parameters: Operands,
        residual: Function,
        solver: Function,
        linear_solver: Function | None = None,
    ) -> None:
        self._residual, self._solver, self._linear_solver = residual, solver, linear_solver
        self._unknowns, self._parameters = trees.structure(x0), trees.structure(parameters)
        self._shapes = [as_span(x, "`x0`").shape for x in _leaves(x0)]
        self._size = sum(map(math.prod, self._shapes))
        arrays = [x._span for x in _leaves((x0, parameters)) if type(x) is Array]
        self._device = device_among(arrays)
        self._factors: tuple[Operands, Any] | None = None
        # The others are constants, which the residual may pass to any library.
        leaves = _leaves(parameters)
        self.varying = [
            k
            for k in float_positions(leaves)
            if type(leaves[k]) is Array or as_span(leaves[k]).is_active
        ]

    def varies_with(self, operands: Operands) -> list[int]:
        return [0, *[k + 1 for k in self.varying]]

    def unpack(self, flat: Array, convert: Callable[[Array], Any] = lambda x: x) -> Any:
        parts, start = [], 0
        for shape in self._shapes:
            parts.append(convert(flat[start : (start := start + math.prod(shape))].reshape(shape)))
        return trees.rebuild(self._unknowns, parts, deep=True)

    def _packed(self, result: Any, source: str) -> Array:
        if result is None:
            raise TypeError(f"the {source} of ut.implicit returned None")
        flat = _pack(_in_order_of(self._unknowns, result))
        if flat.size != self._size:
            raise ValueError(f"the {source} returned {flat.size} numbers for {self._size} unknowns")
        return flat

    def _on_device(self, x: Any) -> Any:
        """Rules get arrays on the host, but the user's functions get them where they were."""
        is_moved = self._device != "cpu" and is_numeric(x) and np.ndim(x)
        return wrap(as_span(x)).to(self._device) if is_moved else x

    def _arguments(self, operands: Operands) -> Any:
        return trees.rebuild(self._parameters, map(self._on_device, operands), deep=True)

    def root(self, start: Any, operands: Operands) -> Array:
        x0 = self.unpack(
            wrap(as_span(start)), lambda x: self._on_device(deliver(x.copy()._span, foreign.NUMPY))
        )
        x = self._packed(self._solver(x0, *self._arguments(operands)), "solver")
        if not np.isfinite(np.array(x)).all():
            raise np.linalg.LinAlgError("the solver of ut.implicit returned NaN or infinity")
        return x

    def residual(self, x: Any, operands: Operands) -> Array:
        x = wrap(as_span(x)).to(self._device)
        return self._packed(self._residual(self.unpack(x), *self._arguments(operands)), "residual")

    def apply(self, x: Any, operands: Operands) -> Any:
        return jvp(lambda root: self.residual(root, operands[1:]), operands[:1], (x,))[1]

    def product(self, x: Any, operands: Operands, transposed: bool) -> Any:
        if not transposed:
            return self.apply(x, operands)
        return vjp(lambda root: self.residual(root, operands[1:]), operands[0])[1](x)[0]

    def solve(self, b: Any, operands: Operands, transposed: bool, hints: Operands) -> Any:
        if self._linear_solver:
            return self._linear_solver(lambda x: self.product(x, operands, transposed), b)
        solution = self._factorised(operands).solve(np.array(b, float), "T" if transposed else "N")
        return solution.astype(b.dtype)

    def _factorised(self, operands: Operands) -> Any:
        """The last factors are kept, since a Jacobian or a Hessian solves with them many times."""
        from scipy.sparse.linalg import splu

        numbers, known = [np.array(x) for x in operands if is_numeric(x)], self._factors
        if known is None or not all(map(np.array_equal, numbers, known[0])):
            matrix = jacobian(self.residual, sparse=True)(operands[0], operands[1:])
            try:
                known = self._factors = numbers, splu(matrix.tocsc().astype(float))
            except RuntimeError:
                raise np.linalg.LinAlgError(
                    "the root of ut.implicit has no derivative, since the Jacobian of the residual "
                    "is singular there"
                ) from None
        return known[1]


@custom
def _find_root(problem: _Problem, start: Any, operands: Operands) -> Any:
    return problem.root(start, operands)


@jvp_of(_find_root)
def _(problem: _Problem, start: Any, operands: Operands, _: Any, __: Any, tangents: Any) -> Any:
    x = _find_root(problem, start, operands)
    change = push(partial(problem.residual, x), operands, tangents, problem.varying)
    return x, solve_system(problem, False, -change, (x, *operands))


@vjp_of(_find_root, output=True)
def _(problem: _Problem, start: Any, operands: Operands, x: Any, g: Any) -> Any:
    w = solve_system(problem, True, g, (x, *operands))
    return None, None, pull(partial(problem.residual, x), operands, -w, problem.varying)
