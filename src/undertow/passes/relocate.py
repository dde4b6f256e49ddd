"""Gives the operations of one of undertow's own kernels the line of the user's call."""

from undertow.errors import Location, is_library_file
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op
from undertow.ir.rewrite import Rewriter


def relocate(function: Function, call_site: Location) -> Function:
    """Returns a copy whose operations are all at `call_site`, or `function` if it is a user's."""
    if any(op.loc and _has_users_line(op.loc) for op in function.body.walk()):
        return function
    return _Relocator(call_site).function(function)


def _has_users_line(loc: Location) -> bool:
    return not is_library_file(loc.file) or bool(loc.caller and _has_users_line(loc.caller))


class _Relocator(Rewriter):
    def __init__(self, call_site: Location) -> None:
        super().__init__()
        self._call_site = call_site

    def visit(self, op: Op) -> Values:
        self.b.loc = self._call_site
        return self.copy(op)
