"""The base of most passes: it copies a function through the builder, and changes it on the way."""

from collections.abc import Sequence
from typing import Any

from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import FALSE, TRUE, ZERO, Block, Const, Function, Op, Value
from undertow.ir.scalar import SCALAR


class Rewriter:
    """Copies IR into a builder. Override `visit` to change some operations on the way.

    `self[old]` is the new value for an old one. A value that was never bound stands for itself,
    so a block can be copied where the values that it uses from outside stay as they are.
    """

    def __init__(self, builder: Builder | None = None) -> None:
        self.b = builder or Builder()
        self.env: dict[Value, Value] = {}

    def __getitem__(self, old: Value) -> Value:
        return self.env.get(old, old)

    def all(self, olds: Values) -> list[Value]:
        env = self.env
        return [env.get(v, v) for v in olds]

    def function(self, function: Function) -> Function:
        """Returns the rewritten function, which shares the parameters of the old one."""
        root = self.b.root
        root.params = function.params
        root.yields = tuple(self.inline(function.body, function.params))
        return Function(function.name, root)

    def inline(self, block: Block, args: Values = ()) -> list[Value]:
        """Rewrites `block` into the open block for these arguments, and returns what it yields."""
        self.env.update(zip(block.params, args, strict=True))
        self.run(block.ops)
        return self.all(block.yields)

    def run(self, ops: Sequence[Op]) -> None:
        env, builder = self.env, self.b
        for op in ops:
            builder.loc = op.loc or builder.loc
            for old, new in zip(op.results, self.visit(op), strict=True):
                env[old] = new
                if old.name and not new.name and new.op:
                    new.name = old.name

    def visit(self, op: Op) -> Values:
        """Builds what replaces `op`, and returns the new results."""
        return self.copy(op)

    def copy(self, op: Op, args: Values | None = None, attr: Any = None) -> Values:
        """Builds `op` again, on its rewritten arguments. `args` and `attr` replace its own."""
        b, code = self.b, op.code
        args = self.all(op.args) if args is None else args
        attr = op.attr if attr is None else attr
        if code in SCALAR:
            return (b(code, *args, attr=attr),)
        if code == "dim":
            return (b.dim(args[0], attr),)
        if code == "index":
            return (b.index(args[0], args[1], args[2:], attr),)
        if code == "alloc":
            return (b.alloc(op.result.dtype, args, attr),)
        if code == "clone":
            return (b.clone(args[0]),)
        if code == "check" and args[0] is TRUE:
            return ()
        if code == "if":
            then, otherwise = op.blocks
            return b.branch(args[0], lambda: self.inline(then), lambda: self.inline(otherwise))
        if code == "for" and isinstance(args[0], Const) and args[0].value <= 0:
            return args[1:]
        if code == "while" and args[0] is FALSE:
            return (ZERO, *args[1:])
        loc = b.loc
        blocks = [self.loop_body(block) for block in op.blocks]
        b.loc = loc
        return b.emit(code, args, [r.type for r in op.results], blocks, attr).results

    def loop_body(self, block: Block) -> Block:
        with self.b.block([Value(p.type, p.name) for p in block.params], is_loop=True) as new:
            new.yields = tuple(self.inline(block, new.params))
        return new
