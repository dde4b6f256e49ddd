"""What a binary operator means for each kind of operand."""

from typing import Any

from undertow.frontend.arrays import whole_arrays
from undertow.frontend.control import lists
from undertow.frontend.definitions.builtin import Builtin, ScalarType
from undertow.frontend.syntax import formatting, methods, standard_library
from undertow.frontend.unsupported import mistyped
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    GrowingList,
    List,
    LocalList,
    Scalar,
    Tensor,
    View,
    known,
)


def combine(context: Context, code: str, x: Any, y: Any) -> Any:
    """Applies a binary operator to any operands, tuples included."""
    if (result := methods.binary(context, code, x, y)) is not NotImplemented:
        return result
    if isinstance(x, str | formatting.Text):
        return formatting.combine(context, code, x, y)
    if isinstance(x, View) or isinstance(y, View):
        x, y = lists.arrays_for_sequences(context, (x, y))
    if code == "add" and all(isinstance(z, List | GrowingList) for z in (x, y)):
        if isinstance(x, GrowingList) or isinstance(y, GrowingList):
            return context.call(standard_library.joined, (x, y), {})
    if code == "or" and isinstance(y, type | ScalarType):  # `isinstance` takes a tuple too.
        return x, y
    if isinstance(x, tuple) and isinstance(y, tuple) and code == "add":
        return LocalList(x + y) if isinstance(x, List) else x + y
    items, times = (x, y) if isinstance(x, tuple) else (y, x)
    if isinstance(items, tuple) and not isinstance(times, Tensor | View):
        if code == "mul" and isinstance(known(times), int) and known(times) <= 1024:
            return (LocalList if isinstance(items, List) else tuple)(items * known(times))
        if (
            code == "mul"
            and isinstance(items, List)
            and len(items) == 1
            and isinstance(items[0], Scalar)
        ):
            return lists.repeated(context, items[0], times)
        raise mistyped(
            "tuples have no arithmetic",
            "make a vector with `ut.vec(*numbers)`",
            (times,) if code == "mul" else (),
        )
    refuse_numpy_matrices(context, code, x, y)
    if code == "matmul":
        return context.call(Builtin("matmul", id), (x, y), {})
    return whole_arrays.binary(context, code, x, y)


def refuse_numpy_matrices(context: Context, code: str, x: Any, y: Any) -> None:
    """Refuses a `*` or `**` that may be a matrix product, if an argument is an `np.matrix`."""
    if code not in ("mul", "pow") or context.frame.is_library:
        return
    arrays = [z for z in (x, y) if isinstance(z, Tensor) or (isinstance(z, View) and z.extents)]

    def may_be_matrix(z: Tensor | View) -> bool:
        if isinstance(z, Tensor):
            return len(z.shape) == 2
        return context.is_matrix.get(z.memory, len(z.extents) == 2)

    is_product = len(arrays) == 2 or (code == "pow" and arrays and arrays[0] is x)
    if is_product and any(context.is_matrix.values()) and any(map(may_be_matrix, arrays)):
        raise mistyped(
            "an operand may be an `np.matrix`, whose `*` and `**` kernels do not have",
            "pass `np.asarray(m)`, and write `@` for a matrix product",
        )
