"""A user's call, as a function from a list of spans to a list of spans.

A span function may write its arguments, so its caller passes copies, each in a storage of its own.
The copies of float arrays are dense.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from undertow.runtime.array import copying
from undertow.runtime.array.host_array import Array, wrap
from undertow.runtime.launch.dispatch import without_transforms as without_transforms
from undertow.runtime.memory.storage import Span
from undertow.transforms import trees
from undertow.transforms.arguments import Outputs, name_of

SpanFunction = Callable[[Sequence[Span]], list[Span]]

# A template is a call's `(args, kwargs)` with this in place of each array.
PLACEHOLDER = Ellipsis
SCALAR_TYPES = (float, int, bool, complex, str, type(None))


def extract_arrays(
    args: tuple[Any, ...], kwargs: dict[str, Any], is_array: Callable[[Any], bool]
) -> tuple[Any, list[Any]]:
    """Returns the template of a call, and the arrays that were taken out of it."""
    arrays: list[Any] = []
    positional = [_extract(is_array, arrays, x) for x in args]
    named = {key: _extract(is_array, arrays, x) for key, x in kwargs.items()}
    return (positional, named), arrays


def insert_arrays(template: Any, arrays: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Returns the `args` and `kwargs` of a template, with `arrays` in place of its placeholders."""
    (args, kwargs), rest = template, iter(arrays)
    return [_insert(rest, x) for x in args], {key: _insert(rest, x) for key, x in kwargs.items()}


# These two are not nested functions, because a recursive closure is a reference cycle, and would
# keep the arrays alive until the next garbage collection.
def _extract(is_array: Callable[[Any], bool], arrays: list[Any], x: Any) -> Any:
    if is_array(x):
        arrays.append(x)
        return PLACEHOLDER
    if type(x) in SCALAR_TYPES:
        return x
    leaves = trees.leaves(x)
    if not any(map(is_array, leaves)):
        return x
    return trees.rebuild(x, (_extract(is_array, arrays, leaf) for leaf in leaves))


def _insert(arrays: Iterator[Any], x: Any) -> Any:
    if x is PLACEHOLDER:
        return next(arrays)
    if type(x) in SCALAR_TYPES:
        return x
    leaves = trees.leaves(x)
    if not any(leaf is PLACEHOLDER for leaf in leaves):
        return x
    return trees.rebuild(x, (_insert(arrays, leaf) for leaf in leaves))


class Call:
    """`f` as a span function of the arrays among its arguments.

    After a run, `structure` is the tree that `f` returned, with a 0 in place of each array.
    """

    __slots__ = ("f", "structure", "template")

    def __init__(self, f: Callable[..., Any], template: Any) -> None:
        self.f, self.template = f, template
        self.structure: Any = None

    def __call__(self, spans: Sequence[Span]) -> list[Span]:
        args, kwargs = insert_arrays(self.template, map(wrap, spans))
        try:
            result = self.f(*args, **kwargs)
        finally:
            # An argument may borrow a framework's memory, so one that `f` has kept is copied now.
            del args, kwargs
            for span in spans:
                copying.settle_if_visible(span)
        if type(result) is Array:
            self.structure, results = 0, [result._span]
        elif result is None:
            raise TypeError(
                f"`{name_of(self.f)}` returns nothing, and what it writes to its arguments is not "
                "seen outside; wrap a function that makes the output array and returns it"
            )
        else:
            outputs = Outputs(self.f, result)
            self.structure, results = outputs.tree, outputs.spans
        return [copying.copy(span) if span.source is not None else span for span in results]

    def unflatten(self, arrays: Sequence[Any]) -> Any:
        """Returns `arrays` in the structure of the result of `f`."""
        tree = self.structure
        return arrays[0] if type(tree) is int else trees.rebuild(tree, arrays, deep=True)


def unaliased(spans: Sequence[Span]) -> list[Span]:
    """Returns the spans dense, writeable and sharing no memory, as frameworks expect of results."""
    results: list[Span] = []
    for span in spans:
        is_shared = any(span.storage is other.storage for other in results)
        is_ours = span.layout.dense and span.writeable and not span.storage.is_foreign
        results.append(span if is_ours and not is_shared else copying.copy(span))
    return results


def read_only(span: Span) -> Span:
    return Span(span.storage, span.address, span.layout, writeable=False)
