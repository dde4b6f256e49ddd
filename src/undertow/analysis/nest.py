"""Where each operation and value stands in a block: its order, and the regions around it."""

from collections import defaultdict
from collections.abc import Iterator

from undertow.ir.nodes import Block, Op, Value, carried
from undertow.ir.operations import LOOPS
from undertow.ir.scalar import SCALAR

# A path lists the regions around something, outermost first, each with the block that holds it.
Path = tuple[tuple[Op, Block], ...]


class Nest:
    """The position of every operation and value in a block, and the uses of every array.

    A value from outside the block has the empty path, like one at its top level.
    """

    def __init__(self, root: Block) -> None:
        self.root = root
        self.order: dict[Op, int] = {}
        self.path: dict[Op, Path] = {}
        self.owner: dict[Value, Op] = {}  # This is the loop that each block parameter belongs to.
        self.uses: dict[Value, list[Op]] = defaultdict(list)  # A `dim` does not count as a use.
        self._visit(root, ())

    def _visit(self, block: Block, path: Path) -> None:
        for op in block.ops:
            self.order[op] = len(self.order)
            self.path[op] = path
            if op.code not in SCALAR and op.code != "dim":
                for arg in op.args:
                    if arg.is_array:
                        self.uses[arg].append(op)
            for nested in op.blocks:
                self.owner.update(dict.fromkeys(nested.params, op))
                self._visit(nested, (*path, (op, nested)))

    def home(self, value: Value) -> Path:
        """Returns the path of the block in which `value` is defined."""
        if value.op:
            return self.path.get(value.op, ())
        loop = self.owner.get(value)
        return (*self.path[loop], (loop, loop.body)) if loop else ()

    def is_outside_loops(self, value: Value) -> bool:
        """Whether `value` is defined outside every loop, and so never changes."""
        return not any(region.code in LOOPS for region, _ in self.home(value))

    def is_inside(self, op: Op, region: Op) -> bool:
        path, depth = self.path[op], len(self.path[region])
        return len(path) > depth and path[depth][0] is region

    def is_defined_in(self, value: Value, region: Op) -> bool:
        home, depth = self.home(value), len(self.path[region])
        return len(home) > depth and home[depth][0] is region

    def is_invariant(self, value: Value, loop: Op) -> bool:
        """Whether `value` is the same in all iterations that compute it."""
        if not self.is_defined_in(value, loop):
            return True
        op = value.op
        # The builder has hoisted every other invariant operation out of the loop.
        if op is None or op.code not in ("index", "dim", "cast"):
            return False
        return all(self.is_invariant(arg, loop) for arg in op.args[:2])

    def loops(self, op: Op, array: Value | None = None) -> list[Op]:
        """Returns the loops around `op`, outermost first.

        Given `array`, it returns only the loops whose iterations all see the same copy of it.
        """
        start = len(self.home(array)) if array else 0
        return [region for region, _ in self.path[op][start:] if region.code in LOOPS]

    def can_precede(self, a: Op, b: Op) -> bool:
        """Whether `a` comes before `b`, or shares with it a region that may repeat."""
        first, second = self.path[a], self.path[b]
        return self.order[a] < self.order[b] or bool(
            first and second and first[0][0] is second[0][0]
        )

    def uses_in(self, array: Value, region: Op) -> list[Op]:
        return [op for op in self.uses[array] if self.is_inside(op, region)]

    def is_unconditional(self, op: Op, region: Op) -> bool:
        """Whether only counted loops stand between `region` and `op`."""
        between = self.path[op][len(self.path[region]) + 1 :]
        return all(r.code in ("for", "parallel") for r, _ in between)


def outside_loops(block: Block) -> Iterator[Op]:
    """Yields the operations of a block and of its branches."""
    for op in block.ops:
        yield op
        for arm in op.blocks if op.code == "if" else ():
            yield from outside_loops(arm)


def is_from_memory(value: Value, depth: int = 4) -> bool:
    """Whether an integer is loaded, or is computed in a few steps from one that is."""
    op = value.op
    if op is None or op.code == "dim" or op.blocks or not depth:
        return False
    return op.code == "load" or any(is_from_memory(arg, depth - 1) for arg in op.args[:2])


def counters(loop: Op) -> tuple[Value, ...]:
    return loop.body.params if loop.code == "parallel" else loop.body.params[:1]


def extents(loop: Op) -> tuple[Value, ...]:
    """Returns the trip counts of a `for` or `parallel`, one for each of its counters."""
    return loop.args if loop.code == "parallel" else loop.args[:1]


def region_flows(region: Op) -> Iterator[tuple[Value, Value]]:
    """Yields each value that a branch or loop passes on, with the value that receives it."""
    for block in region.blocks if region.code == "if" else ():
        yield from zip(block.yields, region.results, strict=True)
    for initial, param, following, result in carried(region):
        yield from ((initial, param), (following, param), (param, result))
