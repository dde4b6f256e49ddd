"""Passes arrays to separately compiled functions.

A kernel may make hundreds of such calls, and LLVM's time grows with the text. So each call, and
each scratch array for one, takes only a few instructions, and the rest is in shared functions. An
array is passed by its descriptor, which is its address, shape and strides as words in memory.
"""

from collections.abc import Sequence

from undertow.backends.cpu.emit.frame import CONTEXT, Frame
from undertow.backends.cpu.emit.memory.access import Array
from undertow.backends.cpu.emit.scratch import size_in_bytes
from undertow.backends.llvm.arguments import block_size
from undertow.backends.llvm.prologue import dense_strides
from undertow.backends.llvm.text import Operand, i32, i64
from undertow.ir.nodes import Value
from undertow.ir.types import DType


def describe(out: Frame, array: Array) -> Operand:
    """Returns the address of the array's descriptor."""
    if array.descriptor:
        return array.descriptor
    descriptor = out.alloca(f"[{1 + 2 * len(array.strides)} x i64]")
    _fill(out, descriptor, array)
    return descriptor


def _fill(out: Frame, descriptor: Operand, array: Array) -> None:
    shape = [i64(0)] if array.is_tape else array.shape  # No callee asks for the length of a tape.
    for k, word in enumerate((array.pointer, *shape, *array.strides)):
        out.store(word, out.offset("i64", descriptor, i64(k)))


def allocate_described(out: Frame, dtype: DType, shape: Sequence[Operand], zeroed: bool) -> Array:
    """Allocates a scratch array on the heap, together with its descriptor."""
    return _allocate(out, dtype, shape, "zeroed" if zeroed else "undefined", Operand("ptr", "null"))


def clone(out: Frame, source: Array) -> Array:
    """Returns a copy of a dense array, which the pool's threads make."""
    return _allocate(out, source.dtype, source.shape, "copied", source.pointer)


def _allocate(
    out: Frame, dtype: DType, shape: Sequence[Operand], contents: str, source: Operand
) -> Array:
    slot, descriptor, original = (
        Operand("ptr", name) for name in ("%slot", "%descriptor", "%source")
    )
    extents = [Operand("i64", f"%extent{axis}") for axis in range(len(shape))]
    name = f"allocate_{dtype}_{len(shape)}_{contents}"
    if shared := out.define(name, [CONTEXT, slot, descriptor, original, *extents]):
        size = size_in_bytes(shared, extents, dtype.size)
        pointer = shared.grow(slot, size, keep=False)
        if contents != "undefined":
            shared.require_success(
                shared.call("i32", "ut_copy_bytes", CONTEXT, pointer, original, size)
            )
        _fill(shared, descriptor, Array(dtype, pointer, extents, dense_strides(shared, extents)))
        shared.finish()
    descriptor = out.alloca(f"[{1 + 2 * len(shape)} x i64]")
    out.require_success(out.call("i32", name, CONTEXT, out.slot(), descriptor, source, *shape))
    pointer = out.load("ptr", descriptor)
    return Array(dtype, pointer, shape, dense_strides(out, shape), descriptor=descriptor)


def call_separate(
    out: Frame, number: int, args: Sequence[Value], operands: Sequence[Operand], site: int
) -> None:
    """Calls the callee with this number, on a descriptor or a word for each argument."""
    params = [Operand(operand.type, f"%arg{k}") for k, operand in enumerate(operands)]
    table, own_site = f"callee{number}", Operand("i32", "%site")
    if shared := out.define(f"call{number}", [CONTEXT, own_site, *params]):
        out.module.declarations[table] = f"@{table} = external global i8"
        words = [word for pair in zip(args, params, strict=True) for word in _words(shared, *pair)]
        block = shared.alloca(f"[{block_size(args)} x i64]")
        for k, word in enumerate(words):
            shared.store(word, shared.offset("i64", block, i64(k)))
        shared.require_success(
            shared.call("i32", "ut_call", CONTEXT, own_site, Operand("ptr", f"@{table}"), block)
        )
        shared.finish()
    out.require_success(out.call("i32", f"call{number}", CONTEXT, i32(site), *operands))


def _words(out: Frame, arg: Value, param: Operand) -> list[Operand]:
    if not arg.is_array:
        return [param]
    places = (out.offset("i64", param, i64(k)) for k in range(1 + 2 * len(arg.shape)))
    return [out.load("i64", place) for place in places]
