"""Copies an array of small rows into one plane for each component, if it is read many times.

    for i in parallel(n):                   planes[c, j] = x[j, c]   # for each j and c
        for j in range(m):          ->      for i in parallel(n):
            use(x[j, 0], x[j, 1])               for j in range(m):
                                                    use(planes[0, j], planes[1, j])

A vector loop over `j` can then load each component directly, with no shuffles.
"""

from math import prod

from undertow.analysis.dependence import Dependence
from undertow.analysis.independence import is_independent
from undertow.analysis.nest import extents
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import ShapeFacts
from undertow.backends.cpu.layout.rows import row_axes
from undertow.backends.interface import Contiguity
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Function, Op, Value, const
from undertow.ir.verify import compiler_pass

_LEAST_SWEEPS = 256
_LEAST_ROWS = 64
_PADDING = 16  # This many extra elements keep the planes out of each other's cache sets.


@compiler_pass
def split_planes(
    function: Function, contiguities: dict[Value, Contiguity], shape_facts: ShapeFacts
) -> None:
    """Changes `function` in place."""
    candidates = [a for a in contiguities if len(a.shape) == 2 and (a.shape[1] or 0) > 1]
    if not candidates:
        return
    dependence, front = Dependence(function.body, shape_facts), Builder()
    for array in candidates:
        uses = dependence.nest.uses.get(array, [])
        if all(op.code == "load" for op in uses):
            repeated = [
                op
                for op in uses
                if row_axes(op, contiguities[array]) and _is_read_repeatedly(dependence, op)
            ]
            planes = _copy(front, array) if repeated else array
            for op in repeated:
                op.args = (planes, *op.indices[::-1])
    function.body.ops[:0] = front.root.ops


def _is_read_repeatedly(dependence: Dependence, load: Op) -> bool:
    """Returns whether an inner loop reads the array row after row, many times over."""
    nest, ranges = dependence.nest, dependence.ranges
    loops = nest.loops(load)
    if len(loops) < 2 or loops[-1].code != "for" or any(op.code == "while" for op in loops):
        return False
    start = ranges[load.indices[0]] - ranges[loops[-1].body.params[0]]
    if any(nest.is_defined_in(v, loops[-1]) for v in start.atoms()):
        return False
    runs = prod((ranges[n] for op in loops for n in extents(op)), start=Polynomial.of(1))
    if not all(map(ranges.is_launch_constant, runs.atoms())):
        return False
    is_long = ranges.nonnegative(ranges[loops[-1].args[0]] - _LEAST_ROWS)
    is_often = is_long and ranges.nonnegative(runs - ranges.extent(load.args[0], 0) * _LEAST_SWEEPS)
    return is_often and is_independent(dependence, loops[-1])


def _copy(b: Builder, array: Value) -> Value:
    rows, width = b.dims(array)
    planes = b.alloc(
        array.dtype, [width, b("add", b("or", rows, _PADDING - 1), _PADDING + 1)], False
    )

    def row(index: Values) -> None:
        components = [const(c) for c in range(array.shape[1] or 0)]
        values = [b.load(array, [*index, c]) for c in components]
        for c, value in zip(components, values, strict=True):
            b.store(planes, value, [c, *index])

    b.parallel([rows], row)
    return planes
