"""The rules of well-formed IR, as a check that names the pass which broke them."""

from collections.abc import Sequence

from undertow.errors import InternalError
from undertow.ir.nodes import ACCESSES, Block, Const, Function, Op, Value, carried
from undertow.ir.printer import show
from undertow.ir.scalar import SCALAR
from undertow.ir.types import BOOL, I64, Type


def verify(function: Function, after: str) -> Function:
    def visit(block: Block, outer: set[Value]) -> None:
        scope = outer | set(block.params)
        for op in block.ops:
            require(_defined(op.args, scope), "uses a value that is out of scope", op)
            require(_well_typed(op), "is ill-typed", op)
            for nested in op.blocks:
                visit(nested, scope)
            scope.update(op.results)
        require(_defined(block.yields, scope), "yields a value that is out of scope", None)

    def require(ok: bool, fault: str, op: Op | None) -> None:
        if not ok:
            message = f"after {after}, {op or 'a block'} {fault}:\n{show(function)}"
            raise InternalError(message, op.loc if op else None)

    visit(function.body, set())
    return function


def _defined(values: Sequence[Value], scope: set[Value]) -> bool:
    return all(v in scope or isinstance(v, Const) for v in values)


def _types(values: Sequence[Value]) -> list[Type]:
    return [v.type for v in values]


def _well_typed(op: Op) -> bool:
    code, types = op.code, _types(op.args)
    if code in SCALAR:
        operands = op.args[code == "select" :]
        return (
            len(types) == SCALAR[code].arity
            and (code != "select" or types[0] is BOOL)
            and all(v.type is operands[0].dtype for v in operands)
            and operands[0].dtype.kind in SCALAR[code].kinds
        )
    if code in ACCESSES:
        array = op.args[0]
        element = op.result if code == "load" else op.args[1]
        shaped = array.is_array and _types(op.indices) == [I64] * len(array.shape)
        return shaped and element.type is array.dtype
    if code == "if":
        return types == [BOOL] and all(_types(b.yields) == _types(op.results) for b in op.blocks)
    if code in ("for", "while"):
        agree = all(len(set(_types(column))) == 1 for column in carried(op))
        return agree and types[0] is (I64 if code == "for" else BOOL)
    if code in ("parallel", "alloc", "index"):
        return all(type is I64 for type in types)
    if code == "call":
        return [v.dtype for v in op.args] == [p.dtype for p in op.attr.function.params]
    return code != "check" or types[0] is BOOL
