"""Functions from a list of spans to a list of spans, and their derivatives, which are such too.

A flat function may write its arguments, so its caller passes copies, each alone in its storage.
Those of floats are dense.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

from undertow.interop.forms import Form, is_float
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import Array, wrap
from undertow.runtime.launch.dispatch import require_reach
from undertow.runtime.memory.storage import Span
from undertow.transforms import trees
from undertow.transforms.arguments import Outputs, name_of, zeros_like
from undertow.transforms.forward import Forward
from undertow.transforms.reverse import Reverse

Flat = Callable[[Sequence[Span]], list[Span]]

HOLE = Ellipsis  # where an array goes, among the arguments of a call
_NUMBERS = (float, int, bool, str, type(None))


def split(
    args: tuple[Any, ...], kwargs: dict[str, Any], is_array: Callable[[Any], bool]
) -> tuple[Any, list[Any]]:
    """`(args, kwargs)` with a `HOLE` in place of each array, and the arrays."""
    arrays: list[Any] = []
    positional = [_take(is_array, arrays, x) for x in args]
    return (positional, {key: _take(is_array, arrays, x) for key, x in kwargs.items()}), arrays


# Not closures: one that calls itself is a cycle, and would hold the arrays until a collection.
def _take(is_array: Callable[[Any], bool], arrays: list[Any], x: Any) -> Any:
    if is_array(x):
        arrays.append(x)
        return HOLE
    if type(x) in _NUMBERS:
        return x
    leaves = [leaf for _, leaf in trees.leaves(x)]
    if not any(map(is_array, leaves)):
        return x
    return trees.rebuild(x, (_take(is_array, arrays, leaf) for leaf in leaves))


def _put(arrays: Iterator[Any], x: Any) -> Any:
    if x is HOLE:
        return next(arrays)
    if type(x) in _NUMBERS:
        return x
    leaves = [leaf for _, leaf in trees.leaves(x)]
    if not any(leaf is HOLE for leaf in leaves):
        return x
    return trees.rebuild(x, (_put(arrays, leaf) for leaf in leaves))


def fill(template: Any, arrays: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The reverse of `split`."""
    (args, kwargs), rest = template, iter(arrays)
    return [_put(rest, x) for x in args], {key: _put(rest, x) for key, x in kwargs.items()}


class Call:
    """`f` as a flat function of the arrays among its arguments.

    After a run, `structure` is the tree that it returned, with a number for each array.
    """

    __slots__ = ("f", "structure", "template")

    def __init__(self, f: Callable[..., Any], template: Any) -> None:
        self.f, self.template = f, template
        self.structure: Any = None

    def __call__(self, spans: Sequence[Span]) -> list[Span]:
        args, kwargs = fill(self.template, map(wrap, spans))
        result = self.f(*args, **kwargs)
        if type(result) is Array:
            self.structure, found = 0, [result._span]
        elif result is None:
            raise TypeError(
                f"`{name_of(self.f)}` returns nothing, and what it writes to its arguments is not "
                "seen outside; wrap a function that makes the output array and returns it"
            )
        else:
            outputs = Outputs(self.f, result)
            self.structure, found = outputs.tree, outputs.spans
        return [copying.copy(span) if span.source is not None else span for span in found]

    def arrange(self, arrays: Sequence[Any]) -> Any:
        return arrays[0] if type(self.structure) is int else trees.rebuild(self.structure, arrays)


class Tape:
    """One run of a flat function, which cotangents can be pulled back through."""

    __slots__ = ("__weakref__", "_inputs", "_level", "_outputs")

    def __init__(self, memory: int | None = None) -> None:
        self._level = Reverse() if memory is None else Reverse(memory)

    def record(self, f: Flat, spans: Sequence[Span], active: Sequence[int]) -> list[Span]:
        with self._level as level:
            self._inputs = [level.seed(spans[k]) for k in active]
            outputs = f(spans)
            require_reach(outputs)
            self._outputs = [level.place(span) for span in outputs]
        return outputs

    def pull(self, seeded: Sequence[int], cotangents: Sequence[Span], last: bool) -> list[Span]:
        pairs = zip([self._outputs[k] for k in seeded], cotangents, strict=True)
        return self._level.pull([pair for pair in pairs if pair[0]], self._inputs, last)  # type: ignore[misc]

    def __del__(self) -> None:
        self._level.release()


class Step(NamedTuple):
    """A derivative with respect to the arguments at `active`.

    A "jvp" takes the function's arguments and a tangent for each of `active`, and gives one for
    each float result. A "vjp" takes them and a cotangent for each result at `seeded`, and gives
    one for each of `active`.
    """

    mode: Literal["jvp", "vjp"]
    active: tuple[int, ...]
    seeded: tuple[int, ...] = ()

    @property
    def extra(self) -> int:
        return len(self.active if self.mode == "jvp" else self.seeded)


def derive(f: Flat, steps: Iterable[Step], memory: int | None = None) -> Flat:
    def once(f: Flat, step: Step) -> Flat:
        return partial(_push, f, step) if step.mode == "jvp" else partial(_pull, f, step, memory)

    return reduce(once, steps, f)


def _push(f: Flat, step: Step, spans: Sequence[Span]) -> list[Span]:
    with Forward() as level:
        for k, tangent in zip(step.active, spans[-step.extra :], strict=True):
            level.seed(spans[k], tangent)
        outputs = [span for span in f(spans[: -step.extra]) if span.layout.dtype.is_float]
        require_reach(outputs)
        return [level.tangent(span) or zeros_like(span.layout) for span in outputs]


def _pull(f: Flat, step: Step, memory: int | None, spans: Sequence[Span]) -> list[Span]:
    tape = Tape(memory)
    tape.record(f, spans[: -step.extra], step.active)
    return tape.pull(step.seeded, spans[-step.extra :], last=True)


def derived_forms(
    steps: Sequence[Step], inputs: Sequence[Form], results: Callable[[], list[Form]]
) -> list[Form]:
    """The forms of what `derive(f, steps)` gives, where `results` finds those of `f`."""
    if not steps:
        return results()
    if steps[-1].mode == "vjp":
        return [inputs[k] for k in steps[-1].active]
    return [form for form in derived_forms(steps[:-1], inputs, results) if is_float(form)]


def separate(spans: Sequence[Span]) -> list[Span]:
    """Dense results that share no memory, as a framework expects of a function."""
    found: list[Span] = []
    for span in spans:
        is_shared = any(span.storage is other.storage for other in found)
        is_own = span.layout.dense and span.writeable and not span.storage.is_exclusive
        found.append(span if is_own and not is_shared else copying.copy(span))
    return found
