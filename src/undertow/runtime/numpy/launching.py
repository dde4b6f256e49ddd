"""Launches a definition from `language/numpy` on spans, as one kernel."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from undertow.backends.locks import compiler_lock
from undertow.errors import CompileError
from undertow.frontend.definitions.annotations import Const
from undertow.frontend.definitions.builtin import Builtin
from undertow.frontend.definitions.func import Func
from undertow.frontend.functions.signature import ArrayOutputs, Group, Output, Returned
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import wrap
from undertow.runtime.array.kernels import position_of
from undertow.runtime.calling import results
from undertow.runtime.calling.kernel import Launcher
from undertow.runtime.devices import device_among
from undertow.runtime.launch.dispatch import launch
from undertow.runtime.launch.program import Program
from undertow.runtime.memory.layout import Layout, dense, strided
from undertow.runtime.memory.storage import Span, allocate, split_complex

Definition = Callable[..., Any]

# A kernel is compiled for the values of these parameters.
OPTIONS = frozenset(
    """axes axis axis1 axis2 compute_uv destination flips full_matrices indices_or_sections keepdims
    edge_order increasing lower n ord retstep return_counts return_index return_inverse rowvar
    source trans upper""".split()
)
_MOST_PLANS = 4096

_call_by_name = Builtin("call_by_name", id)


@Func
def _call(definition: Any, variables: Any, options: Const[tuple]) -> Any:  # type: ignore[type-arg]
    return _call_by_name(definition, variables + options)


_launcher = Launcher(_call, small_vectors=False)


class _Plan(NamedTuple):
    """A call with certain layouts and numbers, which fix the shapes of its results."""

    program: Program
    slots: list[Any]  # It has the numbers, and None for each span.
    sources: list[tuple[int, int]]  # Each is a slot, and the position of its span in the call.
    writes: tuple[int, ...]
    outputs: list[Layout]
    returned: Returned
    arrays: ArrayOutputs | None
    value_count: int  # This many outputs come before those of the `arrays`.


_plans: dict[tuple[Any, ...], _Plan] = {}


def run(definition: Definition, /, *args: Any, **kwargs: Any) -> Any:
    """Returns a span for each result. An argument is a span, a constant, or a tuple of them.

    It raises `CompileError` if the definition does not take these arguments.
    """
    key: list[Any] = [definition, *kwargs]
    spans: list[Span] = []
    _describe((*args, *kwargs.values()), key, spans)
    if (plan := _plans.get(hashable_key := tuple(key))) is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[hashable_key] = _plan(definition, args, kwargs, spans)
    slots = plan.slots.copy()
    for k, position in plan.sources:
        slots[k] = spans[position]
    for k in plan.writes:
        copying.require_writeable(target := slots[k])
        slots = [copying.copy(x) if _overlaps(x, target) else x for x in slots]
    device = device_among(spans)
    outputs = [allocate(layout, device) for layout in plan.outputs]
    if plan.arrays and plan.arrays.needs_two_runs:
        del outputs[plan.value_count :]
        outputs += results.allocate_arrays(plan.program, plan.arrays, slots + outputs, device)
    everything = slots + outputs
    launch(plan.program, split_complex(everything) if plan.program.takes_complex else everything)
    arrays = plan.arrays and results.ReturnedArrays(plan.arrays, slots, outputs[plan.value_count :])
    return _results(plan.returned, iter(outputs), arrays)


def _describe(values: Sequence[Any], key: list[Any], spans: list[Span]) -> None:
    """Adds to `key` all that tells calls apart, and lists the spans."""
    for x in values:
        kind = type(x)
        if kind is Span:
            key += x.layout, position_of(x, spans)
            spans.append(x)
        elif kind is tuple:
            key += kind, len(x)
            _describe(x, key, spans)
        elif isinstance(x, float | complex | np.generic):  # The bits tell 0.0 from -0.0.
            key += kind, np.asarray(x).tobytes()
        else:
            key += kind, x


def _overlaps(x: Any, target: Span) -> bool:
    return type(x) is Span and x is not target and x.overlaps(target)


def _plan(
    definition: Definition, args: Sequence[Any], kwargs: dict[str, Any], spans: list[Span]
) -> _Plan:
    originals: dict[Span, Span] = {}
    given = inspect.signature(definition).bind(*args, **kwargs).arguments
    pairs = [(name, _as_argument(x, originals)) for name, x in given.items()]
    variables = tuple(pair for pair in pairs if pair[0] not in OPTIONS)
    options = tuple(pair for pair in pairs if pair[0] in OPTIONS)
    try:
        binding, plan = _launcher.bind((definition, variables, options))
    except (CompileError, TypeError, ValueError, IndexError) as error:
        error.args = (str(error).partition("\n")[0],)  # The rest shows lines of the library.
        raise
    program = plan.program
    with compiler_lock:
        program.name, program.is_builtin = definition.__name__.strip("_"), True
        for op in program.function.body.walk():  # An error shows the user's traceback instead.
            op.loc = None
    values = [dense(layout.dtype, layout.shape) for layout in plan.outputs]
    return _Plan(
        program,
        [None if type(x) is Span else x for x in binding.slots],
        [(k, spans.index(originals[x])) for k, x in enumerate(binding.slots) if type(x) is Span],
        plan.writes,
        values + results.array_layouts(plan.arrays, binding.slots),
        plan.returned,
        plan.arrays,
        len(values),
    )


def _as_argument(x: Any, originals: dict[Span, Span]) -> Any:
    """Even a vector is passed as an array, which the kernel can write."""
    if type(x) is not Span:
        return tuple([_as_argument(item, originals) for item in x]) if type(x) is tuple else x
    plain = x.seen_as(strided(x.layout.dtype, x.shape, x.layout.strides)) if x.shape else x
    originals[plain] = x
    return wrap(plain)


def _results(returned: Returned, values: Any, arrays: Any) -> Any:
    if isinstance(returned, Output):
        return next(values)
    if isinstance(returned, Group):
        items = [_results(item, values, arrays) for item in returned.items]
        return getattr(returned.kind, "_make", tuple)(items)
    return returned and arrays.span(returned)
