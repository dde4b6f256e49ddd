"""The LLVM module of one CPU kernel."""

from collections.abc import Callable, Sequence

from undertow.backends.interface import Contiguity
from undertow.backends.llvm.jit import Machine
from undertow.backends.llvm.sites import Sites
from undertow.backends.llvm.text import FunctionBuilder, Module, Operand
from undertow.ir.nodes import Function, Value


class KernelUnit(Module):
    """A module, together with what the emitters of its functions share."""

    def __init__(
        self,
        machine: Machine,
        contiguities: dict[Value, Contiguity],
        callees: list[Function],
        loaded_indices: set[Value],
        passed_to_callees: set[Value],
    ) -> None:
        super().__init__()
        self.machine, self.contiguities, self.callees = machine, contiguities, callees
        self.loaded_indices, self.passed_to_callees = loaded_indices, passed_to_callees
        # The module imports item `k` of these lists as `@callee{k}` and `@external{k}`.
        self.calls: list[tuple[int, list[Contiguity | None]]] = []
        self.externals: list[str] = []
        self.sites = Sites()
        self.helpers: dict[tuple[Function, int], str] = {}  # A key also has the number of lanes.
        self.task_count = 0
        # It imports each of these functions from a module of its own, which all kernels share.
        self.routines: dict[str, str] = {}

    def add_routine(
        self, name: str, params: Sequence[Operand], define: Callable[[FunctionBuilder], None]
    ) -> None:
        if name not in self.routines:
            out = FunctionBuilder(Module(), f"void @{name}({', '.join(map(str, params))}) nounwind")
            define(out)
            out.append("ret void")
            out.finish()
            self.routines[name] = out.module.text()
