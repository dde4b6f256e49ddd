"""Checks IR against the table of operations, and names the pass that broke it."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from undertow.errors import InternalError
from undertow.ir.nodes import Block, Const, Function, Op, Value, carried
from undertow.ir.operations import ACCESSES, OPERATIONS, SWAPS, Operand, Signature
from undertow.ir.printer import show
from undertow.ir.scalar import COMPARISONS, SCALAR
from undertow.ir.types import BOOL, I64, ArrayType, Type

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Pass = Callable[Concatenate[Function, Arguments], Result]

# The tests set this. Otherwise IR is verified only at the end of each stage, which is quicker.
_AFTER_EVERY_PASS = bool(os.environ.get("UNDERTOW_VERIFY_IR"))


def compiler_pass(run: Pass[Arguments, Result]) -> Pass[Arguments, Result]:
    """Marks a pass, which returns a new function or changes its first argument in place."""
    if not _AFTER_EVERY_PASS:
        return run

    @functools.wraps(run)
    def checked(function: Function, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result = run(function, *args, **kwargs)
        verify(result if isinstance(result, Function) else function, f"the pass `{run.__name__}`")
        return result

    return checked


def verify(function: Function, after: str) -> Function:
    """Returns `function`, or raises an error that says what ran last: `after`."""
    scope: set[Value] = set()

    def fail(fault: str, op: Op | None) -> InternalError:
        message = f"after {after}, {op or 'a block'} {fault}"
        try:
            message += f":\n{show(function)}"
        except (AttributeError, LookupError, ValueError):
            pass  # The printer takes the IR to be well formed.
        return InternalError(message, op.loc if op else None)

    def is_in_scope(values: Sequence[Value]) -> bool:
        return all(v in scope or isinstance(v, Const) for v in values)

    def visit(block: Block) -> None:
        defined = list(block.params)
        scope.update(defined)
        for op in block.ops:
            if not is_in_scope(op.args):
                raise fail("uses a value that is out of scope", op)
            if fault := _fault(op):
                raise fail(fault, op)
            for nested in op.blocks:
                visit(nested)
            scope.update(op.results)
            defined += op.results
        if not is_in_scope(block.yields):
            raise fail("yields a value that is out of scope", None)
        scope.difference_update(defined)

    visit(function.body)
    return function


def _fault(op: Op) -> str | None:
    operation = OPERATIONS.get(op.code)
    if operation is None:
        return "is not in the table of operations"
    if not isinstance(op.attr, operation.attr):
        return f"has the attribute {op.attr!r}, which is of the wrong type"
    if op.code in SCALAR:
        return None if _is_well_typed_scalar(op) else "is ill-typed"
    if len(op.blocks) != operation.blocks:
        return f"has {len(op.blocks)} blocks, not {operation.blocks}"
    if not _matches(op, op.args, operation.operands):
        return "has the wrong operands"
    if not _matches(op, op.results, operation.results):
        return "has the wrong results"
    return None if _is_consistent(op) else "is ill-typed"


def _is_well_typed_scalar(op: Op) -> bool:
    scalar, is_select = SCALAR[op.code], op.code == "select"
    if len(op.args) != scalar.arity or len(op.results) != 1 or op.blocks:
        return False
    dtype = op.args[-1].dtype
    result = BOOL if op.code in COMPARISONS else op.attr if op.code.endswith("cast") else dtype
    return (
        (not is_select or op.args[0].type is BOOL)
        and all(v.type is dtype for v in op.args[is_select:])
        and dtype.kind in scalar.kinds
        and op.result.type is result
    )


def _matches(op: Op, values: Sequence[Value], signature: Signature) -> bool:
    extra = len(values) - len(signature.first)
    if extra < 0 or (extra and not signature.rest):
        return False
    kinds = [*signature.first, *[signature.rest] * extra]
    return all(_is_kind(op, value, kind) for value, kind in zip(values, kinds, strict=True))


def _is_kind(op: Op, value: Value, kind: Operand | None) -> bool:
    match kind:
        case Operand.INDEX:
            return value.type is I64
        case Operand.ARRAY:
            return value.is_array
        case Operand.ELEMENT:
            return value.type is op.args[0].dtype
        case Operand.FLAG:
            return value.type is BOOL
        case Operand.NUMBER:
            return not value.is_array
    return True


def _types(values: Sequence[Value]) -> list[Type]:
    return [v.type for v in values]


def _is_consistent(op: Op) -> bool:
    """Whether the parts of an operation agree with one another."""
    if op.code in ACCESSES:
        is_known_kind = op.attr in (None, "add", "mul", "min", "max", *SWAPS)
        has_results = (op.attr in SWAPS) <= len(op.results) < 2
        return is_known_kind and has_results and _types(op.indices) == [I64] * len(op.args[0].shape)
    match op.code:
        case "dim":
            return bool(0 <= op.attr < len(op.args[0].shape))
        case "alloc":
            return len(op.args) == len(op.result.shape)
        case "if":
            return all(not b.params and _types(b.yields) == _types(op.results) for b in op.blocks)
        case "for" | "while":
            state = len(op.args) - (op.code == "for")
            if (len(op.body.params), len(op.body.yields), len(op.results)) != (
                len(op.args),
                state,
                state,
            ):
                return False
            return all(len(set(_types(column))) == 1 for column in carried(op))
        case "parallel":
            return _types(op.body.params) == _types(op.args) and not op.body.yields
        case "call":
            return _is_valid_call(op)
    return True


def _is_valid_call(op: Op) -> bool:
    def outline(type: Type) -> object:
        return (type.dtype, type.rank) if isinstance(type, ArrayType) else type

    function = op.attr.function
    return (
        [outline(v.type) for v in op.args] == [outline(p.type) for p in function.params]
        and _types(op.results) == _types(function.body.yields)
        and all(op.args.count(array) == 1 for array in op.writes)
    )
