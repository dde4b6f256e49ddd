"""Forwards stored values to later loads, and removes carried variables that never change.

    a[i] = x                    y = x
    y = a[i]            ->      a[i] = x + z
    a[i] += z

An iteration that loads or stores an element owns it, or the loop has a race, so an accumulate
into an element whose value is known can be an ordinary update.
"""

from dataclasses import dataclass, field

from undertow.analysis.aliasing import Element, ElementMap
from undertow.ir.builder import Values
from undertow.ir.nodes import Block, Const, Function, Op, Value, carried, const
from undertow.ir.operations import SWAPS, WRITES
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR
from undertow.ir.types import BOOL
from undertow.ir.verify import compiler_pass


@compiler_pass
def forward_values(function: Function) -> Function:
    return _Forwarder().function(function)


@dataclass
class _Memory:
    """What is known of memory at one point of a block."""

    known: ElementMap[Value] = field(default_factory=ElementMap)
    # These writes of the open block may still be removed.
    unread: ElementMap[Op] = field(default_factory=ElementMap)
    # This is the value that each of those replaced, if it is known.
    before: dict[Op, Value | None] = field(default_factory=dict)


class _Forwarder(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.memory = _Memory()
        # These carried variables keep their first value throughout.
        self.unchanged: dict[Value, Value] = {}

    def visit(self, op: Op) -> Values:
        if op.code == "load":
            return (self.load((self[op.args[0]], tuple(self.all(op.indices)))),)
        if op.code in WRITES and op.attr not in SWAPS:
            return self.write(op)
        if op.blocks:
            return self.region(op)
        if op.reads or op.writes:
            self.forget({self[array] for array in op.writes})
        results = self.copy(op)
        if op.code == "alloc" and op.attr and not op.args:
            self.memory.known[results[0], ()] = const(0, op.result.dtype)
        return results

    def forget(self, written: set[Value]) -> None:
        """Accounts for an operation that may read any element, and may change these arrays."""
        self.memory = _Memory(self.memory.known.without(written))

    def load(self, element: Element) -> Value:
        memory = self.memory
        if value := memory.known.get(element):
            return value
        for other, _ in memory.unread.aliases(element):
            del memory.unread[other]
        value = memory.known[element] = self.b.load(*element)
        return value

    def write(self, op: Op) -> Values:
        b, memory = self.b, self.memory
        array, value, *index = self.all(op.args)
        element, kind = (array, tuple(index)), op.attr
        old, earlier = memory.known.get(element), memory.unread.get(element)
        # A float min or max is not combined, since its derivative is shared among all tied
        # operands.
        combines = not op.results and (kind in ("add", "mul") or not value.dtype.is_float)
        if kind and combines and old:
            is_zero = kind == "add" and isinstance(old, Const) and old.value == 0
            value, kind = value if is_zero else b(kind, old, value), None
        elif kind == "add" and combines and earlier and earlier.attr == kind:
            value = b(kind, earlier.args[1], value)
        elif kind:
            earlier = None
        if earlier:
            b.retract(earlier)
            old = memory.before[earlier]
        # An earlier write stays removable only if this one cannot touch its element, or commutes
        # with it.
        for other, pending in memory.unread.aliases(element):
            if other != element and pending.attr == kind and not op.results:
                memory.before[pending] = None
            else:
                del memory.unread[other]
        for other, _ in memory.known.aliases(element):
            del memory.known[other]
        if not kind:
            memory.known[element] = value
            if value is old:
                return ()
        types = [r.type for r in op.results]
        new = b.emit("accumulate" if kind else "store", (array, value, *index), types, attr=kind)
        if not op.results:
            memory.unread[element], memory.before[new] = new, old
        return new.results

    def region(self, op: Op) -> Values:
        if op.code == "if" and all(result.dtype is BOOL for result in op.results):
            if op.results and not any(arm.ops for arm in op.blocks):  # It is an `and` or an `or`.
                arms = [self.all(arm.yields) for arm in op.blocks]
                return [
                    self.b("select", self[op.args[0]], *pair) for pair in zip(*arms, strict=True)
                ]
        outer = self.memory
        survivors = self.survivors(op, outer)
        self.memory = _Memory(outer.known.without() if op.code == "if" else survivors)
        unchanged = [c for c in carried(op) if c[2] is c[1] or c[2] is c[0]]
        self.unchanged.update((param, self[init]) for init, param, _, _ in unchanged)
        results = list(self.copy(op))
        is_arithmetic = all(inner.code in SCALAR for arm in op.blocks for inner in arm.ops)
        self.memory = outer if op.code == "if" and is_arithmetic else _Memory(survivors)
        for init, _, _, result in unchanged:
            results[op.results.index(result)] = self[init]
        if op.code == "if":
            for k, (first, second) in enumerate(zip(*(a.yields for a in op.blocks), strict=True)):
                if first is second:
                    results[k] = self[first]
        return results

    def survivors(self, region: Op, memory: _Memory) -> ElementMap[Value]:
        """Returns the known elements of the arrays that `region` does not write."""
        ops = (op for block in region.blocks for op in block.walk())
        written = {self[array] for op in ops for array in op.writes} if memory.known else ()
        return memory.known.without(written)

    def inline(self, block: Block, args: Values = ()) -> list[Value]:
        outer, self.memory = self.memory, _Memory(self.memory.known.without())
        args = [
            self.unchanged.get(param, arg) for param, arg in zip(block.params, args, strict=True)
        ]
        results = super().inline(block, args)
        self.memory = outer
        return results
