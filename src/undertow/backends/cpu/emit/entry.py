"""A kernel's entry point: it unpacks what `arguments` packed, and tests its guards."""

from collections.abc import Sequence

from undertow.backends.calls import passed_to_callees
from undertow.backends.cpu.emit.emitter import Emitter, Unit
from undertow.backends.cpu.emit.indices import loaded_indices
from undertow.backends.cpu.emit.memory import Array
from undertow.backends.cpu.emit.scratch import dense_strides
from undertow.backends.guards import Guard
from undertow.backends.interface import Contiguity
from undertow.backends.llvm.jit import Machine
from undertow.backends.llvm.text import V, i32, i64, type_of
from undertow.ir.nodes import Function, Value


def emit_kernel(
    function: Function,
    contiguities: dict[Value, Contiguity],
    callees: list[Function],
    guards: Sequence[Guard],
    machine: Machine,
    is_optimised: bool = True,
) -> Unit:
    unit = Unit(machine, loaded_indices(function.body), contiguities, callees)
    unit.passed = passed_to_callees(function)
    attributes = "" if is_optimised else " noinline optnone"
    emitter = Emitter(unit, f"i32 @kernel(ptr %ctx, ptr %args){attributes}")
    out, position = emitter.out, 0

    def word(type: str = "i64") -> V:
        nonlocal position
        position += 1
        return out.load(type, out.offset("i64", V("ptr", "%args"), i64(position - 1)))

    for param in function.params:
        if not param.is_array:
            emitter.registers[param] = word(type_of(param.dtype))
            continue
        descriptor = out.offset("i64", V("ptr", "%args"), i64(position))
        pointer, given, strides = word("ptr"), *([word() for _ in param.shape] for _ in range(2))
        shape = [v if n is None else i64(n) for v, n in zip(given, param.shape, strict=True)]
        if contiguities[param] == "dense":
            strides = dense_strides(out, shape)
        elif contiguities[param] == "rows" and strides:
            strides[-1] = i64(1)
        emitter.arrays[param] = Array(param.dtype, pointer, shape, strides, descriptor=descriptor)
    for guard in guards:
        out.branch(_holds(emitter, function.params, guard), tuple, lambda: out.leave(i32(-1)), True)
    emitter.run(function.body)
    out.finish()
    return unit


def _holds(emitter: Emitter, params: Sequence[Value], guard: Guard) -> V:
    """Evaluated in 128 bits, so that no argument makes it true by overflowing."""
    out, total = emitter.out, V("i128", "0")
    for coefficient, factors in guard:
        term = V("i128", str(coefficient))
        for position, axis in factors:
            param = params[position]
            value = (
                emitter.array(param).shape[axis]
                if axis >= 0
                else emitter.simd.whole(emitter[param])
            )
            extend = "zext" if axis < 0 and param.dtype.kind == "u" else "sext"
            term = out.binary("mul", term, out.convert(extend, value, "i128"))
        total = out.binary("add", total, term)
    return out.compare("icmp sge", total, V("i128", "0"))
