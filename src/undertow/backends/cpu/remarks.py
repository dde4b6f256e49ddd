"""Says which lines of a scheduled kernel keep it from running at full speed, for `ut.profile`."""

from collections.abc import Iterator

from undertow.analysis.independence import first_link
from undertow.analysis.nest import outside_loops
from undertow.backends.cpu.schedule.axes import Axes
from undertow.backends.interface import Remark
from undertow.ir.attributes import Atomic
from undertow.ir.nodes import Op, Value
from undertow.ir.operations import ACCESSES


def find_remarks(axes: Axes) -> Iterator[Remark]:
    nest = axes.dependence.nest
    for op in nest.order:
        if op.code == "load" and op.args[0].name.endswith("_tape"):
            name = op.args[0].name.removesuffix("_tape")
            yield op.loc, f"{_named('' if name == 'saved' else name, 'a value')} comes from a tape"
        elif isinstance(op.attr, Atomic):
            yield op.loc, f"the update of {_array(op)} is atomic, since iterations may collide"
        elif op.code == "accumulate" and _costs_threads(axes, op):
            yield op.loc, f"its loop has one thread, since iterations may collide in {_array(op)}"
        elif op.code == "for" and op.attr.lanes:
            for access in axes.scattered_accesses(op):
                kind = "gathered" if access.code == "load" else "scattered"
                yield access.loc, f"{_array(access)} is {kind} lane by lane"
        elif op.code in ("for", "while") and _is_scalar(axes, op):
            yield from _why_scalar(axes, op)


def _costs_threads(axes: Axes, update: Op) -> bool:
    """Whether it is in a parallel loop that has no tasks, and its iterations may collide."""
    loops = axes.dependence.nest.loops(update, update.args[0])
    axis = next((op for op in loops if op.code == "for" and op.attr.independent), None)
    if axis is None or any(op.code == "parallel" for op in axes.dependence.nest.loops(update)):
        return False
    return axes.dependence.collide(update, update, axis)


def _is_scalar(axes: Axes, loop: Op) -> bool:
    """Whether a loop does arithmetic on floats, and no loop around it runs across lanes."""
    around = axes.dependence.nest.loops(loop)
    if any(op.code == "for" and op.attr.lanes for op in around):
        return False
    ops = [op for op in outside_loops(loop.body) if not op.blocks and op.code not in ACCESSES]
    return any(op.results and op.result.dtype.is_float and not op.result.is_array for op in ops)


def _why_scalar(axes: Axes, loop: Op) -> Iterator[Remark]:
    link = first_link(axes.dependence, loop) if loop.code == "for" else None
    if loop.code == "while":
        yield loop.loc, "this loop is scalar, since its length is not known when it starts"
    elif isinstance(link, Value):
        carried = _named(link.name, "a value")
        yield loop.loc, f"this loop is scalar, since each iteration needs {carried} from the last"
    elif link and link.code in ACCESSES:
        yield link.loc, f"its loop is scalar, since iterations may share elements of {_array(link)}"
    elif link:
        yield link.loc, "its loop is scalar, since this must run in order"
    elif accesses := axes.scattered_accesses(loop):
        yield (
            accesses[0].loc,
            f"its loop is scalar, since lanes would scatter over {_array(accesses[0])}",
        )


def _array(access: Op) -> str:
    array = access.args[0]
    return _named(
        (array.op.args[0] if array.op and array.op.code == "share" else array).name, "an array"
    )


def _named(name: str, otherwise: str) -> str:
    if name.endswith("_adj"):
        return f"the adjoint of `{name.removesuffix('_adj')}`"
    return f"`{name}`" if name else otherwise
