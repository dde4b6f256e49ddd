"""Prepares the arguments that a transform passes to its function, and the results it returns."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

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
    return isinstance(x, Array | int | float | np.number | np.bool_) or bool(foreign.kind_of(x))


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
    """Independent copies of the arguments at `argnums`. Each leaf has one of `spans`."""

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], argnums: Argnums) -> None:
        self._f, self._args = f, args
        self._is_single = isinstance(argnums, int)
        self._positions = self._resolve((argnums,) if isinstance(argnums, int) else argnums)
        self.tree = tuple([args[k] for k in self._positions])
        self.leaves = [leaf for _, leaf in trees.leaves(self.tree)]
        self._given = [self._span_of(k, leaf) for k, leaf in enumerate(self.leaves)]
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

    def label(self, index: int) -> str:
        """Names a leaf of the arguments in a message."""
        paths = [
            (k, path)
            for k in self._positions
            for path, _ in trees.leaves(self._args[k], parameter_name(self._f, k))
        ]
        position, path = paths[index]
        return f"argument {position} (`{path}`) of `{name_of(self._f)}`"

    def _span_of(self, index: int, leaf: Any) -> Span:
        if is_numeric(leaf) and not isinstance(leaf, int):
            try:
                span = as_span(leaf)
            except (TypeError, DifferentiationError):
                span = as_span(leaf, self.label(index))  # Finding the name is slow.
            if span.layout.dtype.is_float:
                return span
        found = getattr(leaf, "dtype", type(leaf).__name__)
        raise TypeError(
            f"cannot differentiate with respect to {self.label(index)}, of type {found}: "
            "only floats have derivatives; convert it, or leave it out of `argnums`"
        )

    def call(self, transform: Transform, kwargs: dict[str, Any]) -> Any:
        """Calls the function on the copies, under `transform`, which is running."""
        if transform.promises:
            for k, span in enumerate(self._given):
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
        copies = trees.rebuild(self.tree, map(wrap, self.spans))
        for position, copy in zip(self._positions, copies, strict=True):
            args[position] = copy
        return args

    def like_arguments(self, values: Sequence[Any]) -> Any:
        """Arranges one value for each leaf as the arguments at `argnums` are arranged."""
        tree = trees.rebuild(self.tree, values)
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
        found = trees.leaves(result)
        for path, leaf in found:
            if not is_numeric(leaf):
                raise TypeError(
                    f"`{name_of(f)}` must return arrays and numbers, or tuples, lists, dicts or "
                    f"structs of them, but it returned a {type(leaf).__name__}"
                    + (path and f" at `{path}`")
                )
        self.spans = [as_span(leaf, f"the result{path}") for path, leaf in found]
        self.tree = trees.rebuild(result, [0] * len(found))

    def deliver(self, spans: Sequence[Span], kind: foreign.Kind | None) -> Any:
        return trees.rebuild(self.tree, [deliver(span, kind) for span in spans])


def deliver_arrays(tree: Any, kind: foreign.Kind | None) -> Any:
    """Returns `tree` with each `ut.Array` in it converted to an array of `kind`."""
    items = [x for _, x in trees.leaves(tree)]
    return trees.rebuild(tree, [deliver(x._span, kind) if type(x) is Array else x for x in items])


def zeros_like(layout: Layout, device: str = "cpu") -> Span:
    return copying.zeros(layout.packed(), device)


def require_callable(f: object, transform: str) -> None:
    if not callable(f):
        raise TypeError(f"ut.{transform} takes a function, not {type(f).__name__}")
