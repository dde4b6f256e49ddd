"""`ut.sparse.cg`.

One function, `_iterate`, holds the method. For a matrix it is compiled as a whole, and for a linear
function Python runs it, and launches its kernels.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import undertow as ut
from undertow.errors import DifferentiationError, users_line
from undertow.library.inputs import as_array, as_floats
from undertow.library.sparse.matrices import as_matrix, is_sparse
from undertow.library.sparse.slices import Slices, multiply
from undertow.runtime.array.host_array import deliver, kind_among
from undertow.runtime.launch.dispatch import in_force
from undertow.runtime.memory.storage import ValueNeeded
from undertow.transforms.late_binding import bound_now
from undertow.transforms.linear_systems import Operands, System, require_constant, solve_system

LinAlgError = np.linalg.LinAlgError


def cg(a: Any, b: Any, x0: Any = None, rtol: float = 1e-8, maxiter: int | None = None) -> Any:
    """Solves `a @ x == b` by conjugate gradients, until the residual is `rtol` times `b` in length.

    `a` is symmetric and positive definite: a sparse or dense matrix, or a linear function of arrays
    like `b`. It raises `LinAlgError` after `maxiter` steps, by default ten times the size of `b`.
    A derivative takes one more solve, and reaches all that the function captures.
    """
    side = as_floats(b, "b")
    start = None if x0 is None else as_floats(x0, "x0").to(side.device)
    if start is not None and start.shape != side.shape:
        raise ValueError(f"`x0` has shape {start.shape}, but `b` has {side.shape}")
    most = 10 * side.size if maxiter is None else operator.index(maxiter)
    if most < 0:
        raise ValueError(f"`maxiter` cannot be negative: {most}")
    system: _Solver
    operands: Operands
    if is_sparse(a):
        a = as_matrix(a)
        fits = side.shape in ((a.shape[1],), (a.shape[1], 1)) or a._is_in_blocks(side.shape)
        if a.shape[0] != a.shape[1] or not fits:
            raise ValueError(f"cannot solve with `a` of shape {a.shape} and `b` of {side.shape}")
        side = side if side.dtype.itemsize >= a.dtype.itemsize else side.astype(a.dtype)
        system, operands = _MatrixSolver(side, most), (a._values, *vars(a._slices).values())
    else:
        function = a if callable(a) else _dense_product(as_floats(a, "a"), side)
        system, operands = _for_function(function, side, most, kind_among([b]))
    x = solve_system(system, False, side.reshape(-1), (rtol, *operands), (start,))
    return deliver(x.reshape(side.shape)._span, kind_among([b]))


def _dense_product(a: ut.Array, b: ut.Array) -> Callable[[Any], Any]:
    if a.shape != b.shape[:1] * 2:
        raise ValueError(f"cannot solve with `a` of shape {a.shape} and `b` of {b.shape}")
    return lambda x: a @ x


def _for_function(f: Any, b: ut.Array, most: int, kind: Any) -> tuple["_Solver", Operands]:
    """Under a transform, the arrays that `f` captures become operands, which have derivatives."""
    if in_force():
        from undertow.transforms.tracing.closures import without_captures

        try:
            converted, captured = without_captures(f, b)
            return _FunctionSolver(b, most, ut.jit(converted), captured), captured
        except ValueNeeded:
            [f] = bound_now(f)
    solver = _OpaqueSolver(b, most, lambda x: f(deliver(x.copy()._span, kind)), ())
    if in_force():
        require_constant(
            lambda: f(np.zeros(b.shape, b.dtype)),
            "the function given to ut.sparse.cg",
            "write it with kernels, `ut.Array`s and `ut.sparse.matrix` only, and read no values",
        )
    return solver, ()


class _Solver(System):
    """Its first operand is `rtol`, and its vectors are flat."""

    def __init__(self, like: ut.Array, most_steps: int) -> None:
        self._shape, self._device, self._most_steps = like.shape, like.device, most_steps

    def _run(self, operands: Operands, *state: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def solve(self, b: Any, operands: Operands, transposed: bool, hints: Operands) -> Any:
        """Only the user's own solve has a hint, which is `x0`. The others are for derivatives."""
        b, rtol = as_array(b, "b").to(self._device), float(operands[0])
        if not 0 <= rtol < math.inf:
            raise ValueError(f"`rtol` cannot be {rtol}")
        scale = float(ut.norm(b))  # Dividing by it keeps the squares in range.
        if not math.isfinite(scale) and hints:
            raise ValueError("`b` holds NaN or infinity")
        if not 0 < scale < math.inf:
            return ut.full_like(b, 0 * scale)
        x, residual = ut.zeros_like(b), b / scale
        if hints and hints[0] is not None:
            x[...] = as_array(hints[0], "x0").reshape(-1).to(self._device) / scale
            residual -= self.apply(x, operands)
        most = self._most_steps if hints else max(self._most_steps, 10 * b.size)
        vectors = x, residual, residual.copy()
        steps, square, is_definite = self._run(operands, *vectors, rtol**2, most)
        if not square <= rtol**2:
            raise LinAlgError(_failure(int(steps), float(square), bool(is_definite), rtol, hints))
        self._verify(x, b / scale, operands, rtol, transposed)
        return x * scale

    def _verify(self, x: Any, b: Any, operands: Operands, rtol: float, transposed: bool) -> None:
        """Computes the residual afresh, since rounding can part it from the one that steps update.

        Reverse mode needs the transposed system, so there `x` must solve that one too.
        """
        eps, error = float(np.finfo(b.dtype).eps), float(ut.norm(b - self.apply(x, operands)))
        if not error <= 2 * rtol + eps**0.25:
            raise LinAlgError(
                f"ut.sparse.cg did not converge: the residual is still {error:.3g} of `b`, so `a` "
                f"is singular, is not linear, or is too ill-conditioned for {b.dtype}"
            )
        allowed = 10 * (error + rtol + eps**0.5)
        if transposed and ut.norm(b - self.product(x, operands, transposed)) > allowed:
            raise LinAlgError("ut.sparse.cg has no derivative here, since `a` is not symmetric")


class _MatrixSolver(_Solver):
    def _matrix(self, operands: Operands) -> tuple[Slices, ut.Array]:
        values, *layout = (as_array(x, "a").to(self._device) for x in operands[1:])
        return Slices(*layout), values

    def apply(self, x: Any, operands: Operands) -> Any:
        x = as_array(x, "x").to(self._device)
        multiply(*self._matrix(operands), x, out := ut.empty_like(x))
        return out

    def _run(self, operands: Operands, *state: Any) -> Any:
        return _iterate_with_matrix(*self._matrix(operands), *state)


class _FunctionSolver(_Solver):
    def __init__(self, like: ut.Array, most_steps: int, function: Any, captured: Operands) -> None:
        super().__init__(like, most_steps)
        self._function, self._devices = function, [x.device for x in captured]

    def _on_devices(self, operands: Operands) -> Operands:
        """Rules get arrays on the host, so this returns each to where it was captured."""
        pairs = zip(operands[1:], self._devices, strict=True)
        return operands[0], *[ut.asarray(x, device=device) for x, device in pairs]

    def apply(self, x: Any, operands: Operands) -> Any:
        x = as_array(x, "x").to(self._device).reshape(self._shape)
        product = as_array(self._function(x, *self._on_devices(operands)[1:]), "a(x)")
        if product.shape != self._shape:
            raise ValueError(f"`a` must return the shape {self._shape}, not {product.shape}")
        return product.reshape(-1)

    def _run(self, operands: Operands, *state: Any) -> Any:
        operands = self._on_devices(operands)
        return _iterate(lambda x: self.apply(x, operands), *state)


class _OpaqueSolver(_FunctionSolver):
    """Its function cannot be differentiated, so it is taken to be its own transpose."""

    _solved: tuple[ut.Array, ut.Array] | None = None  # The user's solution, and its product.

    def solve(self, b: Any, operands: Operands, transposed: bool, hints: Operands) -> Any:
        if self._solved and not hints:
            x, product = self._solved
            change = ut.norm(self.apply(x, operands) - product)
            if not change <= np.finfo(x.dtype).eps ** 0.5 * ut.norm(product):
                raise DifferentiationError(
                    "the function given to ut.sparse.cg changed before its derivative was taken",
                    users_line(),
                    "give each solve a matrix of its own, and do not change that in place",
                )
        x = super().solve(b, operands, transposed, hints)
        if hints:
            self._solved = x.copy(), self.apply(x, operands).copy()
        return x

    def product(self, x: Any, operands: Operands, transposed: bool) -> Any:
        return self.apply(x, operands)

    def varies_with(self, operands: Operands) -> list[int]:
        return []


def _failure(steps: int, square: float, is_definite: bool, rtol: float, hints: Operands) -> str:
    task = "ut.sparse.cg" if hints else "the derivative of ut.sparse.cg"
    if not is_definite:
        cause = "`a` is singular or is not positive definite"
    elif not math.isfinite(square):
        cause = "`a` or `x0` holds NaN or infinity"
    else:
        cause = "raise `maxiter` or `rtol`, or check that `a` is symmetric"
    return (
        f"{task} did not converge: after {steps} steps the residual is {math.sqrt(square):.3g} of "
        f"`b`, and `rtol` is {rtol:.3g}; {cause}"
    )


def _iterate(times: Any, x: Any, residual: Any, direction: Any, goal: Any, most: Any) -> Any:
    """Returns the steps taken, the squared residual, and whether all curvatures were positive."""
    steps, square, is_definite = 0, _dot(residual, residual), True
    while goal < square < math.inf and steps < most:
        product = times(direction)
        curvature = _dot(direction, product)
        is_definite = is_definite and not curvature <= 0
        if curvature == 0:
            break
        step = square / curvature
        previous, square = square, _advance(residual, product, step)
        _turn(x, direction, residual, step, square / previous)
        steps += 1
    return steps, square, is_definite


@ut.kernel(checked=False)
def _advance(residual: Any, product: Any, step: Any) -> Any:
    square = np.float64(0)
    for i in ut.parallel(len(residual)):
        residual[i] -= residual.dtype.type(step) * product[i]
        square += np.float64(residual[i]) ** 2
    return square


@ut.kernel(checked=False)
def _turn(x: Any, direction: Any, residual: Any, step: Any, memory: Any) -> None:
    for i in ut.parallel(len(x)):
        x[i] += x.dtype.type(step) * direction[i]
        direction[i] = residual[i] + x.dtype.type(memory) * direction[i]


@ut.kernel(checked=False)
def _dot(a: Any, b: Any) -> Any:
    total = np.float64(0)
    for i in ut.parallel(len(a)):
        total += np.float64(a[i]) * b[i]
    return total


@ut.kernel(checked=False)
def _iterate_with_matrix(
    slices: Slices, values: Any, x: Any, residual: Any, direction: Any, goal: Any, most: Any
) -> Any:
    out = np.empty_like(x)

    def times(v: Any) -> Any:
        multiply(slices, values, v, out)
        return out

    return _iterate(times, x, residual, direction, goal, most)
