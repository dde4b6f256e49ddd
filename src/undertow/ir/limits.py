"""Turns a kernel that is too deep for the compiler into an error that says so."""

from collections.abc import Iterator
from contextlib import contextmanager

from undertow.errors import CompileError
from undertow.ir.nodes import Function


@contextmanager
def depth_limit(function: Function) -> Iterator[None]:
    """Several analyses recurse through operands and blocks, and may reach Python's limit."""
    try:
        yield
    except RecursionError:
        raise CompileError(
            f"`{function.name}` has too long a chain of operations that each need the one before",
            next((op.loc for op in function.body.ops if op.loc), None),
            "write the repeated lines as a loop",
        ) from None
