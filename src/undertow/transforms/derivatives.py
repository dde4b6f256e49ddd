"""`grad`, `value_and_grad`, `vjp`, `jvp` and `hvp`."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from undertow.frontend.definitions.builtin import define
from undertow.frontend.definitions.func import Transformed
from undertow.runtime.array.host_array import as_span, wrap
from undertow.runtime.launch.dispatch import require_reach
from undertow.runtime.memory.storage import Span
from undertow.transforms import trees
from undertow.transforms.arguments import (
    Argnums,
    Inputs,
    Outputs,
    conform,
    deliver_arrays,
    for_one_call,
    is_numeric,
    name_of,
    require_callable,
    zeros_like,
)
from undertow.transforms.checkpoint import budget
from undertow.transforms.forward import Forward
from undertow.transforms.reverse import Reverse

Function = Callable[..., Any]


class Recording:
    """One run of a function, through which cotangents can be pulled back until `release`."""

    def __init__(
        self,
        transform: Reverse,
        f: Function,
        inputs: Inputs,
        kwargs: dict[str, Any],
        has_aux: bool = False,
    ) -> None:
        self.transform, self.pull = transform, transform.pull
        self._finalizer = weakref.finalize(self, transform.release)
        try:
            transform.record(lambda: self._call(f, inputs, kwargs, has_aux), inputs.spans)
        except BaseException:
            self.release()
            raise

    def _call(self, f: Function, inputs: Inputs, kwargs: dict[str, Any], has_aux: bool) -> Any:
        result = inputs.call(self.transform, kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"with has_aux, `{name_of(f)}` must return (value, aux)")
        self.result: Any = result[0] if has_aux else result
        self.aux: Any = result[1] if has_aux else None
        self.outputs = Outputs(f, self.result)
        return self.outputs.spans

    def release(self) -> None:
        self.transform.release()
        self._finalizer.detach()  # It finishes the job if Ctrl-C stopped the line above.

    def pull_loss(self, loss: Span) -> tuple[Span, list[Span]]:
        """Returns the one output, which is a scalar, and its gradient. It is the last sweep."""
        adjoints = self.pull([conform(1.0, loss.layout, "")], last=True)
        if self.transform.has_loss_scale:
            total = adjoints.pop()
            if self.transform.outputs[0]:  # Otherwise the value is a constant, and the sum is aux.
                loss = conform(wrap(total), loss.layout, "")
        return loss, adjoints


class Derived(Transformed):
    """What `grad` and the like return. Kernels can call it if they can call `function`."""

    public_name = ""  # Errors give this name if another transform made it for its own use.

    def __init__(
        self,
        transform: str,
        f: Function,
        argnums: Any,
        has_aux: bool = False,
        memory: int | None = None,
        progress: bool = False,
    ) -> None:
        require_callable(f, transform)
        self.memory, self.progress = budget.validated(memory), progress
        try:
            many = isinstance(argnums, tuple | list | range)
            argnums = tuple(map(operator.index, argnums)) if many else operator.index(argnums)
        except TypeError:
            raise TypeError(
                f"`argnums` must be an integer or a tuple of them: {argnums!r}"
            ) from None
        super().__init__(transform, f, argnums, bool(has_aux))
        functools.update_wrapper(self, f, ("__name__", "__doc__"), ())  # type: ignore[arg-type]

    def record(self, f: Function, inputs: Inputs, kwargs: dict[str, Any]) -> Recording:
        return Recording(Reverse(self.memory, self.progress), f, inputs, kwargs, self.has_aux)

    def _key(self) -> tuple[Any, ...]:
        return self.transform, id(self.function), self.argnums, self.has_aux

    def __eq__(self, other: object) -> bool:
        """Compares by content, so that a new `ut.grad(f)` argument does not recompile a kernel."""
        return isinstance(other, Derived) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"<{name_of(self)}>"


class Gradient(Derived):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = Inputs(self.function, args, self.argnums)
        recording = self.record(self.function, inputs, kwargs)
        try:
            value = self._scalar(recording)
            value, adjoints = recording.pull_loss(value)
        finally:
            recording.release()
        gradients = inputs.gradients(adjoints)
        aux = deliver_arrays(recording.aux, inputs.kind) if self.has_aux else None
        if self.transform == "grad":
            return (gradients, aux) if self.has_aux else gradients
        result = recording.outputs.deliver([value], inputs.kind)
        return ((result, aux) if self.has_aux else result), gradients

    def __reduce__(self) -> Any:
        make = grad if self.transform == "grad" else value_and_grad
        return make, (self.function, self.argnums, self.has_aux, self.memory, self.progress)

    def of(self, f: Function) -> "Gradient":
        """Returns the same transform of another function."""
        return Gradient(self.transform, f, self.argnums, self.has_aux, self.memory, self.progress)

    def _scalar(self, recording: Recording) -> Span:
        result = recording.result
        span = as_span(result) if is_numeric(result) else None
        if span and not span.shape and span.layout.dtype.is_float:
            return span
        found = f"{span.layout.dtype.numpy} of shape {span.shape}" if span else None
        raise TypeError(
            f"ut.{self.public_name or self.transform} needs a function that returns a float "
            f"scalar, but `{name_of(self.function)}` returned "
            f"{found or type(result).__name__}; reduce it with ut.sum, or use has_aux, ut.vjp or "
            "ut.jacobian"
        )


_Gradient = Gradient  # Older pickles name this class.


def grad(
    f: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    memory: int | None = None,
    progress: bool = False,
) -> Function:
    """Returns a function for the gradient of scalar `f` with respect to the arguments at `argnums`.

    With `has_aux`, `f` returns `(value, aux)` and the result is `(gradient, aux)`. `memory` is a
    budget in bytes for what is saved for the backward sweep, past which states are recomputed; the
    default is half of the memory that the process can use. `progress` shows a bar over that sweep.
    """
    return Gradient("grad", f, argnums, has_aux, memory, progress)


def value_and_grad(
    f: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    memory: int | None = None,
    progress: bool = False,
) -> Function:
    """As `grad`, but the result is `(value, gradient)`, or `((value, aux), gradient)`."""
    return Gradient("value_and_grad", f, argnums, has_aux, memory, progress)


def vjp(
    f: Function, *primals: Any, memory: int | None = None, progress: bool = False
) -> tuple[Any, Function]:
    """Returns `(value, pullback)`. The pullback maps a cotangent to one for each primal."""
    require_callable(f, "vjp")
    inputs = Inputs(f, primals, tuple(range(len(primals))))
    recording = Recording(Reverse(budget.validated(memory), progress), f, inputs, {})
    outputs = recording.outputs
    layouts = [span.layout for span in outputs.spans]
    value = outputs.deliver(outputs.spans, inputs.kind)
    # The pullback keeps only what the launch tape needs.
    recording.result, outputs.spans, inputs.spans = None, [], []

    def pullback(cotangent: Any) -> Any:
        given = trees.matching(outputs.tree, cotangent, "the cotangent", deep=True)
        cotangents = [
            conform(x, layout, name) if x is not None and layout.dtype.is_inexact else None
            for (name, x), layout in zip(given, layouts, strict=True)
        ]
        return inputs.gradients(recording.pull(cotangents))

    return value, pullback


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Returns `(value, tangent)`: `f` at `primals`, and its derivative along `tangents`."""
    require_callable(f, "jvp")
    for name, entries in (("primals", primals), ("tangents", tangents)):
        if not isinstance(entries, tuple | list):
            raise TypeError(f"`{name}` must be a tuple with one entry for each argument of `f`")
    inputs = Inputs(f, primals, tuple(range(len(primals))))
    named = inputs.varied(trees.matching(inputs.tree, tangents, "tangents", deep=True))
    pairs = zip(named, inputs.spans, strict=True)
    given = [
        (span, conform(x, span.layout, name), name) for (name, x), span in pairs if x is not None
    ]
    seeds = [(span, for_one_call(tangent)) for span, tangent, _ in given]
    transform = Forward()

    def push() -> tuple[Outputs, list[Span]]:
        if transform.promises:
            for _, tangent, name in given:
                transform.promises.watch(tangent, f"`{name}`")
        for span, tangent in seeds:
            transform.seed(span, tangent)
        outputs = Outputs(f, inputs.call(transform, {}))
        require_reach(outputs.spans)
        return outputs, [
            transform.tangent(span) or zeros_like(span.layout, span.storage.device)
            for span in outputs.spans
        ]

    outputs, found = transform.run(push)
    return outputs.deliver(outputs.spans, inputs.kind), outputs.deliver(found, inputs.kind)


def hvp(
    f: Function,
    primals: Sequence[Any],
    tangents: Sequence[Any],
    memory: int | None = None,
    progress: bool = False,
) -> tuple[Any, ...]:
    """Returns the Hessian of a scalar function times `tangents`, with one entry for each primal."""
    count = len(primals) if isinstance(primals, tuple | list) else 0
    require_callable(f, "hvp")
    gradient = Gradient("grad", f, tuple(range(count)), memory=memory, progress=progress)
    gradient.public_name = "hvp"
    product: tuple[Any, ...] = jvp(gradient, primals, tangents)[1]
    return product


for _transform in (grad, value_and_grad, vjp, jvp, hvp):
    define(_transform, _transform.__name__)
