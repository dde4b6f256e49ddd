"""Has a kernel copy some of its inputs for a tape, a piece before each row of its own work.

Such a copy waits on memory and the kernel on arithmetic, so together they take little longer than
either. `stream(array, address, start, stop)` copies those bytes of a dense array to as far past
`address`, which is on a cache line, and leaves them out of the caches.
"""

from collections.abc import Sequence

from undertow.backends.cpu.layout.caches import LINE
from undertow.backends.cpu.schedule.tasks import product_of
from undertow.ir.builder import Builder
from undertow.ir.nodes import ZERO, Function, Op, Value, const
from undertow.ir.types import I64
from undertow.ir.verify import compiler_pass


@compiler_pass
def save_inputs(function: Function, positions: Sequence[int]) -> None:
    """Works in place, on scheduled IR. Adds a parameter for the address of each copy."""
    block = function.body
    tasks = next((op for op in block.ops if op.code == "parallel" and _rows(op)), None)
    for array in [function.params[k] for k in positions]:
        block.params += (address := Value(I64, "copy"),)
        front = Builder()
        nbytes = product_of(front, [*front.dims(array), const(array.dtype.size)])
        if tasks and (rows := _rows(tasks)):
            _spread(tasks, rows, array, address, nbytes)
        else:
            front.emit("stream", (array, address, ZERO, nbytes))
        block.ops[:0] = front.root.ops


def _rows(tasks: Op) -> Op | None:
    return next((op for op in tasks.body.ops if op.code == "for" and not op.attr.lanes), None)


def _spread(tasks: Op, rows: Op, array: Value, address: Value, nbytes: Value) -> None:
    before, each = Builder(), Builder()

    def part(total: Value, count: Value) -> Value:
        lines = before("floordiv", total, before("mul", before("max", count, 1), LINE))
        return before("mul", before("add", lines, 1), LINE)

    share = part(nbytes, tasks.args[0])
    first = before("mul", tasks.body.params[0], share)
    end, piece = before("min", before("add", first, share), nbytes), part(share, rows.args[0])
    start = each("add", first, each("mul", rows.body.params[0], piece))
    each.emit("stream", (array, address, start, each("min", each("add", start, piece), end)))
    before.branch(
        before("le", rows.args[0], 0),
        lambda: before.emit("stream", (array, address, first, end)).results,
    )
    rows.body.ops[:0] = each.root.ops
    position = tasks.body.ops.index(rows)
    tasks.body.ops[position:position] = before.root.ops
