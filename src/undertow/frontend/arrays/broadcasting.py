"""NumPy's broadcasting, for extents that may be known only at run time.

An extent is stretched only if it is known to be 1 when tracing: see `UnitExtents`. Any other must
equal the extents that it meets, which a check ensures. Loops therefore never choose between
strides of 0 and 1, and the checks tell fusion which extents are equal. If one fails, the launch
may ask for a trace that does choose.
"""

from collections.abc import Sequence

from undertow.frontend.arrays import access, views
from undertow.frontend.unsupported import BroadcastError
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import View
from undertow.frontend.values.windows import Axis
from undertow.ir.nodes import ONE, Const, Value

Extents = Sequence[Value]

_COMPUTED_ONE = (
    " (an extent of 1 that a kernel computes does not broadcast under `ut.jit`, or if the kernel "
    "writes an argument; index with `None`)"
)


def common_extents(
    context: Context, shapes: Sequence[Extents], error: type[Exception] = ValueError
) -> list[Value]:
    """Returns the shape to which all of `shapes` broadcast."""
    message = f"operands could not be broadcast together with shapes {' '.join(_templates(shapes))}"
    b, units, common = context.b, context.unit_extents, []

    def precedence(n: Value) -> tuple[bool, ...]:
        return n in units, n not in units.of_slices and n in units, not isinstance(n, Const)

    for axis in range(-max(map(len, shapes)), 0):
        extents = list(dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis))
        first, *others = sorted(extents, key=precedence) if len(extents) > 1 else extents
        for n in others:
            if units.may_be_any:
                first = b("select", b("eq", first, 1), n, first)
            _require_fit(context, n, first, message, shapes, error)
        common.append(first)
    return common


def broadcast_to(context: Context, view: View, extents: Extents) -> View:
    """Returns `view` with these extents. As in an assignment, it may have extra leading 1s."""
    shapes = own, _ = access.dims(context.b, view), extents
    message = "could not broadcast an array from shape {} into shape {}".format(*_templates(shapes))
    padded = [ONE] * (len(own) - len(extents)) + list(extents)
    for n, m in zip(reversed(own), reversed(padded), strict=False):
        if n is not m:
            _require_fit(context, n, m, message, shapes)
    return stretch(context, view, extents)


def stretch(context: Context, view: View, extents: Extents) -> View:
    """Does what `broadcast_to` does, for extents that are known to suit."""
    b = context.b
    if access.dims(b, view) == list(extents):
        return view
    own = views.window_of(b, view).axes[::-1]
    axes = [Axis(n) for n in reversed(extents)]
    for k, (axis, n) in enumerate(zip(own, reversed(extents), strict=False)):
        if axis.extent is n or axis.extent not in context.unit_extents:
            may_repeat = context.unit_extents.may_be_any and axis.extent is not n
            step = b("select", b("eq", axis.extent, 1), 0, axis.step) if may_repeat else axis.step
            axes[k] = Axis(n, axis.source, step)
    return views.with_axes(b, view, axes[::-1])


def _templates(shapes: Sequence[Extents]) -> list[str]:
    firsts = [sum(map(len, shapes[:k])) for k in range(len(shapes))]
    return [access.shape_template(k, len(shape)) for k, shape in zip(firsts, shapes, strict=True)]


def _require_fit(
    context: Context,
    n: Value,
    wanted: Value,
    message: str,
    shapes: Sequence[Extents],
    error: type[Exception] = ValueError,
) -> None:
    """Checks that the extent `n` broadcasts to `wanted`."""
    b, shown = context.b, [extent for shape in shapes for extent in shape]
    if n in context.unit_extents.of_slices:
        n, wanted = b("select", b("eq", wanted, 0), 1, n), ONE
    elif n in context.unit_extents:
        return
    elif context.unit_extents.may_be_any:
        n = b("select", b("eq", n, 1), wanted, n)
    elif not all(isinstance(x, Const) or (x.op and x.op.code == "dim") for x in (n, wanted)):
        message += _COMPUTED_ONE
        error = BroadcastError if error is ValueError else error
    numbers.check(b, b("eq", wanted, n), error, message, *shown)
