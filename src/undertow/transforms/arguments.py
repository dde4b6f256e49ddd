"""Prepares the arguments that a transform passes to its function, and the results it returns."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from undertow.errors import DifferentiationError
from undertow.frontend.definitions.func import Transformed
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import Array, as_operand, as_span, deliver, kind_among, wrap
from undertow.runtime.devices import device_among
from undertow.runtime.launch.dispatch import Transform, is_recording, require_reach
from undertow.runtime.memory import foreign
from undertow.runtime.memory.layout import Layout
from undertow.runtime.memory.storage import Span, allocate
from undertow.transforms import trees

T = TypeVar("T")
Argnums = int | tuple[int, ...]


def name_of(f: Any) -> str:
    if isinstance(f, Transformed):
        return f"{f.transform}({name_of(f.function)})"
    return str(getattr(f, "__name__", type(f).__name__))


def parameter_name(f: Any, position: int) -> str:
    while isinstance(f, Transformed):
        f = f.function
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return named[position] if position < len(named) else f"args[{position}]"


def is_numeric(x: object) -> bool:
    return isinstance(x, Array | int | float | complex | np.number | np.bool_) or bool(
        foreign.kind_of(x)
    )


def is_complex(x: Any) -> bool:
    return is_numeric(x) and as_span(x).layout.dtype.is_complex


def _is_integer(x: Any) -> bool:
    """Returns whether `x` is an integer or a bool, or an array of them."""
    if isinstance(x, Array | np.ndarray | np.generic):
        return x.dtype.kind in "biu"
    if isinstance(x, int | float) or not foreign.kind_of(x):
        return isinstance(x, int)
    return any(word in str(getattr(x, "dtype", "")) for word in ("int", "bool"))


def _carried(x: Any) -> Any:
    """Returns an independent copy of an integer array, and any other leaf as it is."""
    return wrap(independent(as_span(x))) if _is_integer(x) and not np.isscalar(x) else x


def _needs_launch(span: Span) -> bool:
    return bool(span.storage.shadows) or is_recording()


def independent(span: Span) -> Span:
    """Returns a dense copy in a storage of its own, which is active wherever `span` is."""
    return copying.copy(span) if _needs_launch(span) else copying.snapshot(span)


def for_one_call(span: Span) -> Span:
    """As `independent`, but promised memory may be borrowed. See `copying.lazy_copy`."""
    return copying.copy(span) if _needs_launch(span) else copying.lazy_copy(span)


def conform(x: Any, like: Layout, name: str) -> Span:
    """Returns a tangent or cotangent as a span with the shape and dtype of its value."""
    if not (is_numeric(x) or isinstance(x, list | tuple)):
        raise TypeError(f"{name} must be an array or a number, not {type(x).__name__}")
    value = as_operand(x, name)
    shape = value.shape if type(value) is Span else ()
    if shape != like.shape:
        raise ValueError(f"{name} has shape {shape}, but its value has shape {like.shape}")
    if type(value) is Span and value.layout.dtype is like.dtype:
        return value
    span = allocate(like.packed(), device_among([value]))
    copying.assign(span, value)
    return span


class Inputs:
    """Independent copies of the arguments at `argnums`.

    Each float leaf is in `leaves`, and has one of `spans`. Integers inside containers are passed
    on to the function, and their derivative is None.
    """

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], argnums: Argnums) -> None:
        self._f, self._args = f, args
        self._is_single = isinstance(argnums, int)
        self._positions = self._resolve((argnums,) if isinstance(argnums, int) else argnums)
        self.tree = tuple([args[k] for k in self._positions])
        self._all = trees.leaves(self.tree, deep=True)
        self._varied = [k for k, leaf in enumerate(self._all) if not _is_integer(leaf)]
        if len(self._varied) < len(self._all):
            self._refuse_lone_integers()
        self.leaves = self.varied(self._all)
        self._given = [self._span_of(k) for k in self._varied]
        require_reach(self._given)
        self.spans = [for_one_call(span) for span in self._given]
        self.kind = kind_among(self.leaves)

    def _resolve(self, argnums: tuple[int, ...]) -> list[int]:
        count = len(self._args)
        if not all(-count <= k < count for k in argnums):
            raise TypeError(
                f"`argnums` names positions {argnums}, but `{name_of(self._f)}` was given "
                f"{count} positional argument{'s' * (count != 1)}"
            )
        positions = [k % count for k in argnums]
        if len(set(positions)) < len(positions):
            raise ValueError(f"`argnums` names an argument twice: {argnums}")
        return positions

    def _refuse_lone_integers(self) -> None:
        """Raises for an argument that is itself an integer, and if there is no float at all."""
        bare = [k for k in self._positions if _is_integer(self._args[k])]
        if bare or not self._varied:
            before = self.tree[: self._positions.index(bare[0])] if bare else ()
            raise self._not_float(len(trees.leaves(before, deep=True)))

    def varied(self, values: Sequence[T]) -> list[T]:
        """Takes one value for each leaf, and returns those of the float leaves."""
        return [values[k] for k in self._varied]

    def _arranged(self, values: Iterable[Any], others: list[Any]) -> Any:
        """Returns a tree like the arguments, with `values` for the floats and else `others`."""
        for k, value in zip(self._varied, values, strict=True):
            others[k] = value
        return trees.rebuild(self.tree, others, deep=True)

    def label(self, index: int) -> str:
        """Names a leaf in a message. `index` counts the integer leaves too."""
        paths = [
            (k, path)
            for k in self._positions
            for path, _ in trees.named_leaves(self._args[k], parameter_name(self._f, k), True)
        ]
        position, path = paths[index]
        return f"argument {position} (`{path}`) of `{name_of(self._f)}`"

    def _span_of(self, index: int) -> Span:
        leaf = self._all[index]
        if is_numeric(leaf) and not isinstance(leaf, int):
            try:
                span = as_span(leaf)
            except (TypeError, DifferentiationError):
                span = as_span(leaf, self.label(index))  # Finding the name is slow.
            if span.layout.dtype.is_inexact:
                return span
        raise self._not_float(index)

    def _not_float(self, index: int) -> TypeError:
        leaf = self._all[index]
        found = getattr(leaf, "dtype", type(leaf).__name__)
        return TypeError(
            f"cannot differentiate with respect to {self.label(index)}, of type {found}: "
            "only floats have derivatives; convert it, or leave it out of `argnums`"
        )

    def call(self, transform: Transform, kwargs: dict[str, Any]) -> Any:
        """Calls the function on the copies, under `transform`, which is running."""
        if transform.promises:
            for k, span in zip(self._varied, self._given, strict=True):
                transform.promises.watch(span, self.label(k))
        self._given = []
        try:
            result = self._f(*self._with_copies(), **kwargs)
        except ValueError as error:
            # NumPy hides what `__float__` raises, when it is assigning an element of an array.
            if isinstance(error.__cause__, DifferentiationError) and "sequence" in str(error):
                raise error.__cause__.with_traceback(error.__traceback__) from None
            raise
        finally:
            for span in self.spans:  # The function may have kept an argument, or a view of one.
                copying.settle_if_visible(span)
        if transform.promises:
            transform.promises.verify()
        return result

    def _with_copies(self) -> list[Any]:
        args = list(self._args)
        copies = self._arranged(map(wrap, self.spans), [*map(_carried, self._all)])
        for position, copy in zip(self._positions, copies, strict=True):
            args[position] = copy
        return args

    def like_arguments(self, values: Sequence[Any]) -> Any:
        """Arranges one value for each leaf as the arguments at `argnums` are arranged."""
        tree = self._arranged(values, [None] * len(self._all))
        return tree[0] if self._is_single else tree

    def deliver(self, index: int, span: Span) -> Any:
        """Returns a derivative with respect to one leaf, as the kind of array that the leaf was."""
        leaf = self.leaves[index]
        result = deliver(span, kind_among([leaf]))
        is_array_of_rank_0 = type(leaf) is np.ndarray and isinstance(result, np.generic)
        return np.asarray(result) if is_array_of_rank_0 else result

    def gradients(self, spans: Sequence[Span]) -> Any:
        return self.like_arguments([self.deliver(k, span) for k, span in enumerate(spans)])


class Outputs:
    """The result of a function. Each leaf has one of `spans`."""

    def __init__(self, f: Any, result: Any) -> None:
        found = trees.named_leaves(result, deep=True)
        for path, leaf in found:
            if not is_numeric(leaf):
                raise TypeError(
                    f"`{name_of(f)}` must return arrays and numbers, or tuples, lists, dicts, "
                    f"dataclasses or structs of them, but it returned a {type(leaf).__name__}"
                    + (path and f" at `{path}`")
                )
        self.spans = [as_span(leaf, f"the result{path}") for path, leaf in found]
        self.tree = trees.structure(result)

    def deliver(self, spans: Sequence[Span], kind: foreign.Kind | None) -> Any:
        return trees.rebuild(self.tree, [deliver(span, kind) for span in spans], deep=True)


def deliver_arrays(tree: Any, kind: foreign.Kind | None) -> Any:
    """Returns `tree` with each `ut.Array` in it converted to an array of `kind`."""
    return trees.map_leaves(lambda x: deliver(x._span, kind) if type(x) is Array else x, tree)


def zeros_like(layout: Layout, device: str = "cpu") -> Span:
    return copying.zeros(layout.packed(), device)


def require_callable(f: object, transform: str) -> None:
    if not callable(f):
        raise TypeError(f"ut.{transform} takes a function, not {type(f).__name__}")
