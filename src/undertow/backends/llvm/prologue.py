"""The start of a compiled kernel, which unpacks the block of arguments and tests the guards."""

from collections.abc import Sequence
from typing import NamedTuple

from undertow.backends.guards import Guard
from undertow.backends.interface import Contiguity
from undertow.backends.llvm.text import FunctionBuilder, Operand, i64, type_of
from undertow.ir.nodes import Value

ARGS = Operand("ptr", "%args")
_LARGEST_STRIDE = 1 << 62


class ArrayArgument(NamedTuple):
    descriptor: Operand  # It points at the array's words in the block.
    address: Operand
    shape: list[Operand]
    strides: list[Operand]


class Prologue:
    """Loads each parameter from `ARGS`, in the layout that `arguments` describes."""

    def __init__(
        self,
        out: FunctionBuilder,
        params: Sequence[Value],
        contiguities: dict[Value, Contiguity],
        address_type: str,
    ) -> None:
        self._out, self._params, self._position = out, params, 0
        self.scalars: dict[Value, Operand] = {}
        self.arrays: dict[Value, ArrayArgument] = {}
        for param in params:
            if param.is_array:
                self.arrays[param] = self._load_array(param, contiguities[param], address_type)
            else:
                self.scalars[param] = self._load_word(type_of(param.dtype))

    def _next_address(self) -> Operand:
        return self._out.offset("i64", ARGS, i64(self._position))

    def _load_word(self, type: str = "i64") -> Operand:
        word = self._out.load(type, self._next_address())
        self._position += 1
        return word

    def _load_array(self, param: Value, contiguity: Contiguity, address_type: str) -> ArrayArgument:
        descriptor = self._next_address()
        address = self._load_word(address_type)
        extents = [self._load_word() for _ in param.shape]
        strides = [self._load_word() for _ in param.shape]
        shape = [v if n is None else i64(n) for v, n in zip(extents, param.shape, strict=True)]
        if contiguity == "dense":
            strides = dense_strides(self._out, shape)
        elif contiguity == "rows" and strides:
            strides[-1] = i64(1)
        return ArrayArgument(descriptor, address, shape, strides)

    def holds(self, guard: Guard) -> Operand:
        """Evaluates a guard in 128 bits, so that no argument can make it true by overflowing."""
        out, total = self._out, Operand("i128", "0")
        for coefficient, factors in guard:
            term = Operand("i128", str(coefficient))
            for position, axis in factors:
                param = self._params[position]
                value = self.arrays[param].shape[axis] if axis >= 0 else self.scalars[param]
                extend = "zext" if axis < 0 and param.dtype.kind == "u" else "sext"
                term = out.binary("mul", term, out.convert(extend, value, "i128"))
            total = out.binary("add", total, term)
        return out.compare("icmp sge", total, Operand("i128", "0"))


def dense_strides(out: FunctionBuilder, shape: Sequence[Operand]) -> list[Operand]:
    """Returns the strides of a C-contiguous array, as constants where that is possible."""
    strides = [i64(1)]
    for extent in reversed(shape[1:]):
        if extent.is_constant and strides[0].is_constant:
            product = int(extent.text) * int(strides[0].text)
            strides.insert(0, i64(min(max(product, 0), _LARGEST_STRIDE)))
        else:
            strides.insert(0, out.binary("mul", extent, strides[0]))
    return strides[: len(shape)]
