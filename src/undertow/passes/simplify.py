"""Forwards values through memory, removes dead code and shrinks scratch, until nothing changes."""

from undertow.ir.nodes import Function
from undertow.ir.verify import compiler_pass
from undertow.passes.dead_code import remove_dead_code
from undertow.passes.memory.forwarding import forward_values
from undertow.passes.memory.scratch import shrink_scratch


@compiler_pass
def simplify(function: Function) -> Function:
    """Returns an equivalent function, which shares only its parameters with `function`."""
    while True:
        function = forward_values(function)
        remove_dead_code(function.body)
        smaller = shrink_scratch(function)
        if smaller is None:
            return function
        function = smaller
