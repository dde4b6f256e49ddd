"""Takes the arguments of a jitted call apart, and says what kind of call it is."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from undertow.ir.types import U8
from undertow.runtime.array.host_array import Array, as_span
from undertow.runtime.launch.dispatch import is_differentiating
from undertow.runtime.memory import foreign
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import UNCLAIMED, Span
from undertow.runtime.options import settings
from undertow.transforms import trees
from undertow.transforms.arguments import name_of, parameter_name
from undertow.transforms.trees import Template


def is_array(x: Any) -> bool:
    return type(x) is Array or foreign.kind_of(x) is not None


def is_variable(x: Any) -> bool:
    """Whether `x` is an array or a float, whose value may change between calls of one kind."""
    if type(x) is Array or type(x) is np.ndarray:
        return True
    if isinstance(x, np.generic):
        return x.dtype.kind in "fcV" and not x.dtype.names
    return isinstance(x, float | complex) or is_array(x)


class Group(NamedTuple):
    """Arguments whose bytes, from first to last, overlap. `members` are their positions."""

    members: list[int]
    low: int  # This is counted from the first element of the first member.
    nbytes: int


class Call:
    """The arguments of one call. Each of `variables` has one of `spans`, and is in one group."""

    def __init__(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.variables: list[Any] = []
        self.template = Template((args, kwargs), is_variable, self.variables)
        key = [settings.options, is_differentiating(), *self.template.key]
        try:
            self.spans = [_span_of(x) for x in self.variables]
            hash(tuple(key))
        except TypeError:
            _blame_argument(f, args, kwargs)
            raise
        self.groups = _groups(self.spans)
        for span in self.spans:
            layout = span.layout
            key += (
                layout.dtype,
                layout.shape,
                layout.strides,
                layout.role,
                span.writeable,
                span.storage.device,
            )
        if len(self.groups) < len(self.spans):
            key += [(tuple(g.members), tuple(self.offsets(g))) for g in self.groups]
        self.key: Hashable = tuple(key)

    def find_storages(self) -> None:
        """Call this after a recording, which may have given storages to plain arrays."""
        pairs = zip(self.spans, self.variables, strict=True)
        self.spans = [_span_of(x) if span.storage is UNCLAIMED else span for span, x in pairs]

    def address(self, group: Group) -> int:
        return self.spans[group.members[0]].address + group.low

    def offsets(self, group: Group) -> list[int]:
        return [self.spans[k].address - self.address(group) for k in group.members]

    def bytes_of(self, group: Group) -> Span:
        """Returns a span of all the group's bytes, which is volatile if any member is."""
        like = self.spans[group.members[0]]
        for k in group.members[1:]:
            like = self.spans[k] if self.spans[k].is_volatile else like
        layout = dense(U8, (group.nbytes,))
        return Span(like.storage, self.address(group), layout, True, like.source, like.is_promised)


def _span_of(x: Any, name: str = "an argument") -> Span:
    is_float_subclass = isinstance(x, float) and not isinstance(x, np.generic)
    return as_span(float(x) if is_float_subclass else x, name)


def _groups(spans: Sequence[Span]) -> list[Group]:
    if len({span.storage for span in spans}) == len(spans):
        return [Group([k], x.layout.low, x.layout.high - x.layout.low) for k, x in enumerate(spans)]
    bounds = sorted(
        (span.storage.serial, span.address + span.layout.low, span.address + span.layout.high, k)
        for k, span in enumerate(spans)
    )
    runs: list[list[Any]] = []
    for serial, low, high, k in bounds:
        if runs and runs[-1][1] == serial and low < runs[-1][3]:
            runs[-1][0] = sorted([*runs[-1][0], k])
            runs[-1][3] = max(runs[-1][3], high)
        else:
            runs.append([[k], serial, low, high])
    return [
        Group(members, low - spans[members[0]].address, high - low)
        for members, _, low, high in sorted(runs)
    ]


def _blame_argument(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises an error that names the first argument which a jitted function cannot take."""
    named = [*((parameter_name(f, k), x) for k, x in enumerate(args)), *kwargs.items()]
    for path, leaf in (pair for name, x in named for pair in trees.named_leaves(x, name)):
        label = f"argument `{path}` of `{name_of(f)}`"
        variables: list[Any] = []
        for constant in Template(leaf, is_variable, variables).constants:
            try:
                hash(constant)
            except TypeError:
                raise TypeError(
                    f"{label} has a {type(constant).__name__}, which is not hashable; ut.jit "
                    "records once for each value of all that is neither an array nor a float"
                ) from None
        for variable in variables:
            _span_of(variable, label)
