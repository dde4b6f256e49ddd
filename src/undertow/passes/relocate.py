"""Changes the source lines that operations are blamed on."""

from collections.abc import Callable

from undertow.errors import Location, is_library_file
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass


@compiler_pass
def relocate(function: Function, call_site: Location) -> Function:
    """Puts one of undertow's own kernels at the user's call. It leaves a user's kernel alone."""
    if any(op.loc and _has_users_line(op.loc) for op in function.body.walk()):
        return function
    # The user has never seen its variables, and reports leave out those that start with "_".
    b = Builder([Value(param.type, f"_{param.name}") for param in function.params])
    b.root.yields = tuple(Relocator(b, lambda _: call_site).inline(function.body, b.root.params))
    return Function(function.name, b.root)


def _has_users_line(loc: Location) -> bool:
    return not is_library_file(loc.file) or bool(loc.caller and _has_users_line(loc.caller))


class Relocator(Rewriter):
    """Copies IR, and gives each operation the location that `move` makes of its own."""

    def __init__(
        self, builder: Builder, move: Callable[[Location | None], Location | None]
    ) -> None:
        super().__init__(builder)
        self._move = move

    def visit(self, op: Op) -> Values:
        self.b.loc = self._move(op.loc)
        return self.copy(op)
