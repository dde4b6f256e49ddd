"""Gives every array that a parallel loop allocates or grows a size that the host knows.

Where possible, a tape's size is bounded by the counts of the loops around it. Otherwise the host
guesses a capacity, and repeats the launch with a larger one whenever an iteration runs out:

    for i in parallel(n):               save what the loop updates
        t = tape()                      while True:
        while ...:              ->          for i in parallel(n):
            reserve(t, k + 1)                   t = empty(capacity)
                                                while ...:
                                                    need = max(need, k + 1)
                                                    give up unless k + 1 <= capacity
                                            if fetch(need) <= capacity: break
                                            restore it; capacity = 4 * fetch(need)

To give up, a thread runs a `check` that has no failure to report. `recall` and `remember` keep the
guess from one call to the next. Whatever a loop prints goes to a log that grows in the same way,
and `print_log` shows it afterwards.

In a graph the host cannot wait after each launch. There a thread that runs out fails with
`OutOfRoom`, every later launch does nothing, and the caller repeats the whole graph.
"""

from functools import partial, reduce

from undertow.analysis.nest import Nest, counters, extents
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.backends.cuda.guesses import FIRST_GUESS, OF_MODULE, OutOfRoom
from undertow.backends.llvm.sites import reported
from undertow.ir.attributes import Failure
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import ONE, TRUE, ZERO, Function, Op, Value, const
from undertow.ir.operations import ACCESSES, WRITES
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import BOOL, F64, I16, I32, I64, ArrayType
from undertow.ir.verify import compiler_pass

_TOO_MANY = 1 << 50  # This is more than any device holds, and far from overflow.
_WHILE_LIMITS = (15, 63, 255, 1023)  # These bounds are tried on the counter of a `while`.


@compiler_pass
def fix_capacities(
    function: Function, shape_facts: ShapeFacts, deterministic: bool, is_in_graph: bool
) -> Function:
    """Removes `tape`, `reserve`, `print` and arrays of varying shape from parallel loops."""
    return _Host(Ranges(Nest(function.body), shape_facts), deterministic, is_in_graph).function(
        function
    )


def element_count(b: Builder, shape: Values, limit: int = _TOO_MANY) -> Value:
    """Returns the size of an array of this shape, but at most `limit`, without overflowing."""
    shape = [b("max", n, 0) for n in shape]
    count = reduce(partial(b, "mul"), shape, ONE)
    approximate = reduce(partial(b, "mul"), [b.cast(n, F64) for n in shape], const(1, F64))
    return b("select", b("lt", approximate, limit), count, limit)


def flatten(b: Builder, index: Values, shape: Values) -> Value:
    flat = ZERO
    for i, n in zip(index, shape, strict=True):
        flat = b("add", b("mul", flat, n), i)
    return flat


class _Host(Rewriter):
    def __init__(self, ranges: Ranges, deterministic: bool, is_in_graph: bool) -> None:
        super().__init__()
        self.ranges, self.nest, self.deterministic = ranges, ranges.nest, deterministic
        self.is_in_graph, self.guesses = is_in_graph, 0

    def visit(self, op: Op) -> Values:
        if op.code != "parallel":
            return self.copy(op)
        loop = _Loop(self, op)
        for reserve in (inner for inner in op.body.walk() if inner.code == "reserve"):
            loop.bound(reserve.args[0], self.upper_bound(reserve.args[1], op))
        if not loop.is_open_ended():
            loop.launch()
        elif self.is_in_graph and not (loop.prints or self.deterministic):
            loop.capacity = self.b.emit("recall", (), (I64,), attr=OF_MODULE).result
            loop.launch()
        else:
            self.retry(loop)
        return ()

    def upper_bound(self, value: Value, loop: Op) -> Value | None:
        """Returns a host value that `value` never exceeds in `loop`, or None if none is known."""
        b, op = self.b, value.op
        if not self.nest.is_defined_in(value, loop):
            return self[value]
        if op is None:
            return self.last_count(value, loop)
        if op.code not in ("add", "sub", "mul", "min", "max"):
            return None
        first, second = (self.upper_bound(arg, loop) for arg in op.args)
        signs = [self.ranges.nonnegative(self.ranges[arg]) for arg in op.args]
        if op.code == "sub":
            return first if signs[1] else None
        if not (first and second):
            return (first or second) if op.code == "min" else None
        if op.code == "mul":
            return element_count(b, [first, second]) if any(signs) else None
        return b(op.code, first, second)

    def last_count(self, counter: Value, loop: Op) -> Value | None:
        """Returns an upper bound on a loop's counter, or None if none is known."""
        owner = self.nest.owner[counter]
        if counter not in counters(owner):
            return None
        if owner.code != "while":
            count = self.upper_bound(extents(owner)[counters(owner).index(counter)], loop)
            return count and self.b("add", self.b("min", count, _TOO_MANY), -1)
        limits = (n for n in _WHILE_LIMITS if self.ranges.nonnegative(-self.ranges[counter] + n))
        return next(map(const, limits), None)

    def retry(self, loop: "_Loop") -> None:
        """Emits the loop that repeats a launch until its capacity suffices."""
        b, guess = self.b, self.guesses
        self.guesses += 1
        updated = [self[array] for array in loop.updated()]
        saved = [b.alloc(a.dtype, b.dims(a), zeroed=False) for a in updated]
        self.transfer(saved, updated)
        need = loop.need = b.alloc(I64, zeroed=False)
        if loop.prints:
            loop.log = b.emit("tape", (), [ArrayType(I64, (None,))]).result
            loop.logged = b.alloc(I64, zeroed=False)
        # The guess decides how many threads run, and so the order of sums.
        first = None if self.deterministic else b.emit("recall", (), (I64,), attr=guess).result
        with b.block([Value(I64), Value(I64)], is_loop=True) as body:
            capacity = loop.capacity = body.params[1]

            def reset(_: object) -> None:
                for counter in filter(None, (need, loop.logged)):
                    b.store(counter, ZERO)

            b.parallel([ONE], reset)
            loop.launch()
            needed = b.emit("fetch", (need,), (I64,), attr=False).result
            again = b("lt", capacity, needed)
            b.branch(again, lambda: self.transfer(updated, saved))
            more = b("mul", b("min", needed, _TOO_MANY), b("select", again, const(4), 2))
            body.yields = (again, b("max", more, FIRST_GUESS))
        _, last = b.emit("while", (TRUE, first or const(FIRST_GUESS)), (I64, I64), (body,)).results
        b.emit("remember", (last,), attr=guess)
        if loop.log and loop.logged:
            count = b.emit("fetch", (loop.logged,), (I64,), attr=False).result
            b.emit("print_log", (loop.log, count), attr=loop.prints)
        b.emit("settle", ())

    def transfer(self, targets: Values, sources: Values) -> None:
        b = self.b

        def move(target: Value, source: Value, index: Values) -> None:
            b.store(target, b.load(source, index), index[: len(target.shape)])

        for target, source in zip(targets, sources, strict=True):
            if target.shape:
                b.parallel(b.dims(target), partial(move, target, source))
        cells = [pair for pair in zip(targets, sources, strict=True) if not pair[0].shape]

        def move_cells(_: object) -> None:
            for target, source in cells:
                move(target, source, ())

        if cells:
            b.parallel([ONE], move_cells)


class _Loop(Rewriter):
    """Rewrites one parallel loop. Only an open-ended one has a `capacity`."""

    capacity: Value

    def __init__(self, host: _Host, loop: Op) -> None:
        super().__init__(host.b)
        self.env, self.nest, self.loop = host.env, host.nest, loop
        ops = list(loop.body.walk())
        self.prints = tuple(op for op in ops if op.code == "print")
        self.varying_arrays = {
            op.result
            for op in ops
            if op.code == "alloc" and any(self.nest.is_defined_in(n, loop) for n in op.args)
        }
        # Each tape has a bound, or None if it is unknown.
        self.sizes: dict[Value, Value | None] = {}
        self.need: Value | None = None  # Only a loop that the host retries has this and a log.
        self.log: Value | None = None
        self.logged: Value | None = None

    def bound(self, tape: Value, size: Value | None) -> None:
        known = self.sizes.get(tape, size)
        self.sizes[tape] = size and known and self.b("max", size, known)

    def is_open_ended(self) -> bool:
        return bool(self.prints or self.varying_arrays) or None in self.sizes.values()

    def updated(self) -> list[Value]:
        """Returns the outside arrays that must be restored before the loop is run again."""
        writes = [op for op in self.loop.body.walk() if op.code in WRITES]
        # Atomics would give other results next time.
        is_repeatable = not any(op.results for op in writes)

        def needs_restoring(array: Value) -> bool:
            if self.nest.is_defined_in(array, self.loop) or (array.op and array.op.code == "tape"):
                return False
            uses = self.nest.uses_in(array, self.loop)
            return not (is_repeatable and all(use.code == "store" for use in uses))

        return list(filter(needs_restoring, dict.fromkeys(op.args[0] for op in writes)))

    def launch(self) -> None:
        for tape, size in self.sizes.items():
            if not self.nest.is_defined_in(tape, self.loop):
                self.b.emit("reserve", (self[tape], size or self.capacity))
        if self.log:
            self.b.emit("reserve", (self.log, self.capacity))
        self.copy(self.loop)

    def visit(self, op: Op) -> Values:
        b, args = self.b, self.all(op.args)
        if op.code == "tape":
            size = self.sizes.get(op.result, ZERO) or self.capacity
            return (b.alloc(op.result.dtype, [size], zeroed=False),)
        if op.code == "reserve":
            if not self.sizes[op.args[0]]:
                self.require(args[1])
            return ()
        if op.code == "print":
            self.write_log(op)
            return ()
        if op.code == "alloc" and op.result in self.varying_arrays:
            self.require(element_count(b, args))
            return (b.alloc(op.result.dtype, [self.capacity], zeroed=False),)
        if op.code in ACCESSES and op.args[0] in self.varying_arrays and op.args[0].op:
            flat = flatten(b, self.all(op.indices), self.all(op.args[0].op.args))
            return self.copy(op, [*args[: len(args) - len(op.indices)], flat])
        return self.copy(op)

    def require(self, size: Value) -> None:
        b, fits = self.b, self.b("le", size, self.capacity)
        if self.need:
            b.accumulate(self.need, size, (), "max")
            b.emit("check", (fits,))
        else:
            b.emit("check", (fits, b("min", size, _TOO_MANY)), attr=Failure(OutOfRoom, ""))

    def write_log(self, op: Op) -> None:
        """Appends the number of the print to the log, followed by the bits of each value."""
        assert self.log and self.logged
        b, words = self.b, [const(self.prints.index(op))]
        for value in self.all(reported(op)):
            if value.dtype.is_float:
                value = b("bitcast", value, attr={2: I16, 4: I32, 8: I64}[value.dtype.size])
            words.append(
                b("select", value, ONE, ZERO) if value.dtype is BOOL else b.cast(value, I64)
            )
        start = b.emit("accumulate", (self.logged, const(len(words))), (I64,), attr="add").result
        self.require(b("add", start, len(words)))
        for k, word in enumerate(words):
            b.store(self.log, word, [b("add", start, k)])
