"""Compares one generated program, compiled, with the same text run by CPython."""

import linecache
import pkgutil
import re
import types
import warnings
from contextlib import ExitStack
from unittest import mock

import numpy as np

import undertow as ut
from tests.programs import plain

_STEP = 1e-6
# Sizes past which a launch counts as large. A trial lowers them to its `grain`, so that arrays
# which CPython can still get through are split among threads, copied privately, and so on.
_THRESHOLDS = (
    "autodiff.saving_plan._LEAST_GAIN",
    "autodiff.saving_plan._ARRAY_PRICE",
    "backends.cpu.emit.control._MOST_UNROLLED_ACCESSES",
    "backends.cpu.schedule.copies.GRAIN",
    "backends.cpu.schedule.parallel_loops.GRAIN",
    "backends.cpu.schedule.sharing.GRAIN",
    "backends.cpu.emit.scratch._MOST_ON_STACK",
    "backends.cpu.schedule.unroll_and_jam._LEAST_TRIPS",
    "backends.cpu.emit.software_pipeline._LEAST_WAITING",
    "backends.cpu.layout.aos_to_soa._LEAST_SWEEPS",
    "backends.cpu.layout.aos_to_soa._LEAST_ROWS",
    "backends.cpu.layout.alignment._LEAST_VECTORS",
    "backends.cpu.layout.caches._WORTH_READING_AHEAD",
    "backends.cpu.layout.caches._WORTH_STREAMING",
    "passes.loops.parallelise._LEAST_TRIPS",
    "passes.loops.parallelise._LEAST_WORK",
    "passes.loops.parallelise._LITTLE_WORK",
    "runtime.array.copying._WORTH_THREADS",
    "runtime.array.copying._BEYOND_CACHES",
    "transforms.tape.tallies._SEARCH_COST",
    "transforms.tape.tallies._WORTH_OMITTING_TESTS",
    "transforms.tape.sweep._WORTH_SPECIALISING",
)


class Unsuitable(Exception):
    """The program proves nothing at these inputs: it overflows, or they lie on a jump."""


class Mismatch(AssertionError):
    """The first line of its message says which comparison failed."""


def _grad(f):
    def gradient(*args):
        coarse, fine = (plain.grad(f, h=h)(*args) for h in (2e-3, 1e-3))
        if not abs(coarse - fine) <= 1e-7 * max(1.0, abs(fine)):
            raise Unsuitable("too curved for differences")
        return fine

    return gradient


def _plain(**changes):
    rules = dict.fromkeys(["jvp_of", "vjp_of"], lambda f: lambda rule: rule)
    numbers = {"where": lambda *args: np.where(*args)[()], "grad": _grad}
    return types.SimpleNamespace(**vars(plain) | rules | numbers | changes)


def load(text, library):
    """The names that `text` defines when `ut` is `library`."""
    path = f"<program {hash(text):x}>"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    names = {"ut": library, "np": np, "__name__": "program"}
    exec(compile(text, path, "exec"), names)
    return types.SimpleNamespace(**names)


def _arrays(values):
    return [np.array(value, np.float64) for value in values]


def _largest(arrays):
    return max((float(np.max(np.abs(a), initial=0)) for a in arrays), default=0.0)


def _gap(first, second):
    return float(np.max([_largest([a - b]) for a, b in zip(first, second, strict=True)], initial=0))


def _dot(first, second):
    return sum(np.vdot(a, b) for a, b in zip(first, second, strict=True))


def _require(what, actual, expected, tolerance):
    if not (gap := _gap(actual, expected)) <= tolerance:
        raise Mismatch(f"{what}\noff by {gap:.3g}, where {tolerance:.3g} is allowed")


def _differences(f, point, direction, step, middle):
    """The slope of `f` along `direction`, and by how much its two one-sided estimates differ."""
    ahead, behind = (
        f([x + h * v for x, v in zip(point, direction, strict=True)]) for h in (step, -step)
    )
    slope = [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]
    doubt = 2 * _gap([(a + b) / 2 for a, b in zip(ahead, behind, strict=True)], middle) / step
    if not doubt <= 1e-3 * max(1.0, _largest(slope)):
        raise Unsuitable("not smooth")
    return slope, doubt


class _Trial:
    def __init__(self, text, module, sizes):
        self.text, self.module, self.options = text, module, module.TRIAL
        self.rng = np.random.default_rng(sizes)
        self.inputs = module.inputs(self.rng, *sizes)
        self.point = [self.inputs[name] for name in self.options["active"]]
        self.direction = self.random_like(self.point)
        self.is_single = "float32" in text or "f32" in text
        self.precision = 2e-5 if self.is_single else 1e-8 if "ut.grad" in text else 1e-11
        self.integers = []  # the integer arrays, as the last run left them
        self.weights = []  # a cotangent for each result

    def random_like(self, values):
        draws = [self.rng.uniform(-1, 1, np.shape(x)).astype(np.float32) for x in values]
        return [
            draw.astype(x.dtype) if hasattr(x, "dtype") else float(draw)
            for draw, x in zip(draws, values, strict=True)
        ]

    def call(self, module, point, convert):
        """`run` on fresh arrays; those of floats pass through `convert`."""
        given = dict(zip(self.options["active"], point, strict=True))
        arguments, self.integers = {}, []
        for name, value in (self.inputs | given).items():
            if isinstance(value, np.ndarray):
                value = convert(value.copy()) if value.dtype.kind == "f" else value.copy()
                self.integers += [value] * (value.dtype.kind != "f")
            arguments[name] = value
        return module.run(**arguments)

    def compiled(self, *point):
        return self.call(self.module, point, ut.asarray)

    def gradient(self, *point):
        return ut.vjp(self.compiled, *point)[1](self.weights)

    def recorded(self, memory):
        """`ut.vjp` under this budget, or else under the least that it says will do."""
        try:
            return ut.vjp(self.compiled, *self.point, memory=memory)
        except MemoryError as error:
            least = int(re.search(r"memory=(\d+)", str(error))[1])
        return ut.vjp(self.compiled, *self.point, memory=least)

    def consult_python(self):
        """Finds the right value, and the slope along `direction`, which is always in f64."""
        double = load(self.text, _plain(f32=np.float64))

        def in_double(point):
            return _arrays(self.call(double, point, lambda a: a.astype(np.float64)))

        self.value = middle = in_double(self.point)
        if not _largest(middle) < 1e6 or not all(np.isfinite(a).all() for a in middle):
            raise Unsuitable("overflows")
        point = [np.float64(x) for x in self.point]
        step = _STEP * (10 if self.is_single else 1)  # sees any jump that rounding could cross
        self.slope, self.doubt = _differences(in_double, point, self.direction, step, middle)
        self.scale = max(1.0, _largest(middle), _largest(self.slope))
        if self.is_single:
            self.value = _arrays(self.call(load(self.text, _plain()), self.point, np.asarray))
            if not _gap(self.value, middle) <= 0.1 * self.precision * self.scale:
                raise Unsuitable("sensitive to rounding")
        self.counts = _arrays(self.integers)

    def first_order(self):
        """Returns all that it computed."""
        tolerance = self.precision * self.scale
        value, pullback = self.recorded(self.options["memory"])
        _require("value", _arrays(value), self.value, tolerance)
        _require("integers", _arrays(self.integers), self.counts, 0)
        with ut.config(debug=not self.options["compile_forward"]):
            again, slope = ut.jvp(self.compiled, tuple(self.point), tuple(self.direction))
        _require("value in forward mode", _arrays(again), self.value, tolerance)
        allowed = self.doubt + 1e-6 * self.scale + 100 * tolerance
        _require("forward mode against differences", _arrays(slope), self.slope, allowed)
        self.weights = self.weights or self.random_like(value)
        gradient, weights = _arrays(pullback(self.weights)), _arrays(self.weights)
        size = self.scale + _largest(gradient)
        spread = np.sqrt(sum(a.size for a in (*gradient, *weights)))
        pulled = [_dot(gradient, _arrays(self.direction))]
        pushed = [_dot(weights, _arrays(slope))]
        _require("reverse against forward mode", pulled, pushed, self.precision * size * spread)
        return [*_arrays(value), *_arrays(slope), *gradient]

    def in_one_pass(self):
        """A jitted `value_and_grad` may compose the kernels of a loss, which `vjp` never does."""
        positions = tuple(range(len(self.point)))
        loss = ut.value_and_grad(lambda *point: self.compiled(*point)[0], positions)
        value, gradient = ut.jit(loss)(*self.point)
        _require(
            "value with its gradient", _arrays([value]), self.value, self.precision * self.scale
        )
        expected = _arrays(ut.vjp(self.compiled, *self.point)[1]([1.0]))
        tolerance = self.precision * (self.scale + _largest(expected))
        _require("gradient with its value", _arrays(gradient), expected, tolerance)

    def second_order(self):
        point, direction = tuple(self.point), tuple(self.direction)
        gradient, pushed = map(_arrays, ut.jvp(self.gradient, point, direction))
        pulled = _arrays(ut.vjp(self.gradient, *point)[1](direction))
        size = max(self.scale, _largest(gradient), _largest(pushed))
        _require("the two second derivatives", pulled, pushed, 100 * self.precision * size)
        if not self.is_single:
            at = lambda moved: _arrays(self.gradient(*moved))  # noqa: E731
            slope, doubt = _differences(at, point, direction, _STEP, gradient)
            _require("second derivative against differences", pushed, slope, doubt + 1e-6 * size)

    def in_a_batch(self):
        """`vmap`, inside and outside the pullback, on three samples that take different paths."""

        def f(*point):
            given = self.inputs | dict(zip(self.options["active"], point, strict=True))
            arrays = {
                k: ut.asarray(x).copy() for k, x in given.items() if isinstance(x, np.ndarray)
            }
            return self.module.run(**given | arrays)

        def both(*point):
            value, pullback = ut.vjp(f, *point)
            return [*value, *pullback(self.weights)]

        batch = [np.stack([x, 0.75 * x, x]) for x in self.point]
        try:
            rows = [_arrays(both(*(x[k] for x in batch))) for k in range(3)]
        except (IndexError, AssertionError):
            return
        expected = [np.stack(column) for column in zip(*rows, strict=True)]
        if not _largest(expected) < 1e6:
            return
        tolerance = 100 * self.precision * max(1.0, _largest(expected))
        try:
            found = ut.vmap(both)(*batch)
        except ValueError as refusal:
            if "may depend on data" not in str(refusal):
                raise
            return
        _require("vmap of a gradient", _arrays(found), expected, tolerance)
        value, pullback = ut.vjp(ut.vmap(f), *batch)
        found = [*value, *pullback([np.stack([w] * 3) for w in self.weights])]
        _require("gradient of vmap", _arrays(found), expected, tolerance)

    def jacobians(self, kind):
        """One kind of Jacobian, whose product with `direction` must be the forward derivative."""
        positions, point = tuple(range(len(self.point))), tuple(self.point)
        slope = np.concatenate(
            [np.ravel(x) for x in ut.jvp(self.compiled, point, self.direction)[1]]
        )
        direction = np.concatenate([np.ravel(x) for x in self.direction])
        if kind in ("few", "many"):
            shares = np.linspace(0.5, 1, 3 if kind == "few" else 11)

            def moved(steps):
                step = ut.sum(steps * shares)
                pairs = zip(point, self.direction, strict=True)
                return self.compiled(
                    *[x + (step * v).astype(np.asarray(x).dtype) for x, v in pairs]
                )

            blocks = ut.jacobian(moved, mode="forward")(np.zeros_like(shares))
            found = np.concatenate([np.reshape(x, (-1, len(shares))) for x in blocks]) / shares
        elif max(len(slope), len(direction)) > 2000:
            return
        else:
            found = (
                ut.jacobian(self.compiled, positions, mode=kind, sparse=True)(*point) @ direction
            )
        tolerance = 100 * self.precision * max(self.scale, _largest([slope]))
        _require(f"a Jacobian, {kind}", [found.T], [slope], tolerance)

    def same_error(self, error):
        try:
            self.compiled(*self.point)
        except (IndexError, AssertionError):  # iterations may run in any order
            return
        raise Mismatch(f"no {type(error).__name__}\nCPython says: {error}")

    def run(self):
        try:
            self.consult_python()
        except (IndexError, AssertionError) as error:
            return self.same_error(error)
        except (OverflowError, ValueError) as error:
            raise Unsuitable("overflows") from error
        results = self.first_order()
        if self.options.get("is_loss"):
            self.in_one_pass()
        if self.options["deterministic"]:
            with ut.config(threads=self.options["threads"] % 4 + 1):
                _require("bits under another thread count", self.first_order(), results, 0)
        if self.options["debug_reverse"]:
            with ut.config(debug=True):  # finds a race in the derivative, whatever the schedule
                self.gradient(*self.point)
        if self.options["order"] > 1:
            self.second_order()
        if self.options.get("is_batched"):
            self.in_a_batch()
            self.jacobians(["few", "many", "forward", "reverse"][sum(self.options["sizes"][0]) % 4])


def check(text, backend="cpu"):
    """Raises `Mismatch`, `Unsuitable`, or whatever the compiler did."""
    module = load(text, ut)
    options = module.TRIAL
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(
            warnings.catch_warnings(action="ignore", category=ut.SingularPointWarning)
        )
        for threshold in _THRESHOLDS if options["grain"] else ():
            lowered = min(options["grain"], pkgutil.resolve_name(f"undertow.{threshold}"))
            stack.enter_context(mock.patch(f"undertow.{threshold}", lowered))
        with ut.config(
            backend=backend,
            threads=options["threads"],
            deterministic=options["deterministic"],
            _lanes=options["lanes"],
        ):
            for sizes in options["sizes"]:
                _Trial(text, module, sizes).run()
