"""Random statements, as lists of lines."""

import itertools
from dataclasses import replace

from tests.fuzz.expressions import BOUNDED, Expressions
from tests.fuzz.scope import TYPICAL, UPDATES, Counter, Scope, Window, narrowed

_MOST_WORK = 700  # runs of one statement, which bounds the time that CPython takes
_MOST_DEPTH = 5


def indented(lines):
    return [f"    {line}" for line in lines]


class Statements:
    """Each kind of statement is a method, which returns None where it cannot be used."""

    def __init__(self, choose):
        self.choose, self.expressions = choose, Expressions(choose)
        self.numbers = itertools.count()
        self.budget = 0  # statements left
        self.has_queue = False
        self.has_inout = False

    def fresh(self, prefix):
        return f"{prefix}{next(self.numbers)}"

    def block(self, scope: Scope, most=3):
        lines = []
        for _ in range(self.choose.pick(range(1, most + 1))):
            if self.budget > 0 or not lines:
                self.budget -= 1
                lines += self.choose.first(self.choose.to_taste(self.kinds(scope)), scope)
        return lines

    def kinds(self, scope):
        if self.expressions.is_regular and self.choose.chance(85):
            kinds = {self.define: 3, self.assign: 4, self.update: 8, self.scratch: 1}
            if self.budget <= 0 or scope.depth >= 3:
                return kinds
            eager = 40 if scope.depth == 0 else 6
            loops = {self.counted: eager, self.parallel: 2 * eager * (not scope.is_parallel)}
            return kinds | loops | {self.timed: 15 * (scope.depth == 0), self.clear: 2}
        kinds = {self.define: 4, self.assign: 8, self.update: 8, self.swap: 1, self.leave: 3}
        kinds |= {self.scratch: 2, self.enqueue: 2, self.count: 1, self.component: 2}
        kinds |= {self.either: 1, self.clear: 1, self.insist: self.expressions.strays}
        if self.budget <= 0 or scope.depth >= _MOST_DEPTH:
            return kinds
        eager = 7 if scope.work < 5 and not scope.is_parallel else 1
        loops = {self.counted: 4 + 2 * eager, self.conditional: 2, self.parallel: 2 * eager**2}
        return kinds | loops | {self.branch: 4, self.guarded: 1, self.timed: 4 * (eager - 1)}

    def value(self, element, scope):
        """Most are squashed, so that they do not grow without bound in a loop."""
        choose = self.choose
        text = self.expressions.of(element, scope, choose.pick([1, 1, 2, 2, 0]))
        if element == "int":
            return f"{text} % 7"
        if element != "float":  # never a bare name, which would be a second name for one vector
            return f"ut.sin({text})" if element == "vec" and choose.chance(40) else f"0.5 * {text}"
        return choose.pick(BOUNDED).format(text) if choose.chance(25) else text

    def target(self, scope, modes):
        windows = [window for window in scope.windows if window.mode in modes]
        floats = [window for window in windows if window.element != "int"]
        return self.choose.pick(windows + floats + scope.swept(floats)) if windows else None

    def define(self, scope):
        vectors = self.expressions.has_vectors
        element = self.choose.weighted({"float": 6, "int": 1, "vec": 3 * vectors, "mat": vectors})
        name, value = self.fresh(element[0]), self.value(element, scope)
        scope.windows.append(Window((name,), element))
        return [f"{name} = {value}"]

    def assign(self, scope):
        if window := self.target(scope, ["own"]):
            place = self.expressions.element(window, scope)
            value = self.value(window.element, scope)
            if window.element != "int" and self.choose.chance(35):
                value = self.choose.pick(["0.6 * {} + {}", "ut.sin({}) * {}"]).format(place, value)
            return [f"{place} = {value}"]

    def update(self, scope):
        choose, window = self.choose, self.target(scope, ["own", *UPDATES])
        if not window:
            return None
        kind, element = window.mode, window.element
        if kind == "own":
            is_number = element in ("float", "int")
            kinds = {"add": 6, "mul": 2 * (element != "int"), "min": is_number, "max": is_number}
            kind = choose.weighted(choose.to_taste(kinds))
        name, index = self.expressions.place(window, scope)
        value = self.value(element, scope)
        if kind == "mul":
            value = f"1.0 + 0.2 * ut.sin({value})"
            if element == "float" and choose.chance(15):
                value = f"0.0 if {self.expressions.condition(scope, 0)} else {value}"
        elif kind == "add" and element != "int" and scope.work > 30:
            value = f"0.1 * ({value})"
        joined, is_extremum = ", ".join(index), kind in ("min", "max")
        if index and (is_extremum or (element in ("float", "int") and choose.chance(20))):
            return [f"ut.atomic_{kind}({name}, ({joined}), {value})"]
        if is_extremum:
            return [f"{name} = {kind}({name}, {value})"]
        operator = "*=" if kind == "mul" else choose.pick(["+=", "+=", "-="])
        if not index and choose.chance(25):
            return [f"{name} = {name} {operator[0]} ({value})"]
        return [f"{name}[{joined}] {operator} {value}" if index else f"{name} {operator} {value}"]

    def either(self, scope):
        """Both arms of a branch write one element."""
        if windows := scope.matching("float", "own", "add"):
            window = self.choose.pick(windows)
            place = self.expressions.element(window, scope)
            operators = ["+=", "=", "="] if window.mode == "own" else ["+="]
            first, second = (
                f"    {place} {self.choose.pick(operators)} {self.value('float', scope)}"
                for _ in range(2)
            )
            return [f"if {self.expressions.condition(scope)}:", first, "else:", second]

    def clear(self, scope):
        """Fills a whole array with a constant."""
        windows = [w for w in scope.matching("float", "own") if w.shape and not w.fixed]
        if not windows or scope.work > 5:
            return None
        window = self.choose.pick(windows)
        index = ", ".join(self.fresh("k") for _ in window.shape)
        store = f"    {window.names[0]}[{index}] = {self.choose.pick(['0.0', '0.5'])}"
        return [f"for {index} in ut.parallel({', '.join(window.shape)}):", store]

    def insist(self, scope):
        return [f"assert {self.expressions.real(scope, 1)} < 1.137"]

    def swap(self, scope):
        if windows := scope.matching("float", "own"):
            a, b = (self.expressions.element(self.choose.pick(windows), scope) for _ in range(2))
            return [f"{a}, {b} = {b}, {a}"]

    def component(self, scope):
        vectors = [window.names[0] for window in scope.matching("vec", "own") if not window.shape]
        if not vectors:
            return None
        name, value = self.choose.pick(vectors), self.value("float", scope)
        if self.choose.chance(30):
            self.has_inout = True
            return [f"nudge({name}, {value})"]
        which = self.choose.pick(["0", "-1", f"{self.expressions.integer(scope)} % 3"])
        return [f"{name}[{which}] {self.choose.pick(['=', '+='])} {value}"]

    def count(self, scope):
        """Uses the result of an atomic where no other iteration can have changed it."""
        if windows := [window for window in scope.matching("int", "own") if window.shape]:
            array, index = self.expressions.place(self.choose.pick(windows), scope)
            kind, name = self.choose.pick(["add", "min", "max"]), self.fresh("i")
            call = f"ut.atomic_{kind}({array}, ({', '.join(index)}), {self.value('int', scope)})"
            scope.windows.append(Window((name,), "int"))
            return [f"{name} = int({call})"]

    def enqueue(self, scope):
        """The order of a queue is open, so the host only sums over it."""
        if self.has_queue and scope.work <= 100:
            return [f"queue[ut.atomic_add(length, 0, 1)] = {self.value('float', scope)}"]

    def scratch(self, scope):
        if self.budget < 2 or scope.work > 150:
            return None
        shapes = [("3",), ("m",), ("n",), ("3", "m")] + [("n",), ("n", "m")] * 2 * (scope.work < 5)
        name, shape = self.fresh("scratch"), self.choose.pick(shapes)
        element = "int" if self.choose.chance(10) else "float"
        window = Window((name,), element, shape)
        lines = [f"{name} = ut.zeros(({', '.join(shape)},), ut.{element[0]}64)"]
        if self.choose.chance(60):
            lines += self._fill(window, scope)
        scope.windows.append(window)
        return lines

    def _fill(self, window, scope):
        """A sweep that may leave part of the array at zero."""
        lines, counters = [], []
        kind = "ut.parallel({})" if self.choose.chance(40) else "{}"
        for extent in window.shape:
            counter, values = self.span(extent)
            lines.append(f"{'    ' * len(lines)}for {counter.name} in {kind.format(values)}:")
            counters.append(counter)
        inner = scope.nested(counters=(*scope.counters, *counters))
        place = f"{window.names[0]}[{', '.join(counter.name for counter in counters)}]"
        return [*lines, f"{'    ' * len(lines)}{place} = {self.value(window.element, inner)}"]

    def leave(self, scope):
        exits = [*scope.exits, *["return"] * scope.returns]
        if not exits:
            return None
        jump = self.choose.pick(exits)
        if jump == "return":
            jump = f"return {self.value('float', scope)}"
        last = self.block(scope.nested(), 1) if self.choose.chance(30) else []
        return [f"if {self.expressions.condition(scope)}:", *indented([*last, jump])]

    def branch(self, scope):
        lines = []
        for keyword in ["if", *self.choose.pick([[], [], ["else"], ["else"], ["elif", "else"]])]:
            test = "" if keyword == "else" else f" {self.expressions.condition(scope)}"
            lines += [f"{keyword}{test}:", *indented(self.block(scope.nested(), 2))]
        return lines

    def guarded(self, scope):
        """A branch that keeps the neighbours of a counter in bounds."""
        if not scope.counters:
            return None
        counter = self.choose.pick(scope.counters)
        i, n = counter.name, counter.extent
        test = self.choose.pick([f"{i} + 1 < {n}", f"0 < {i} < {n} - 1", f"not {i} >= {n} - 1"])
        known = tuple(replace(c, margin=1) if c is counter else c for c in scope.counters)
        return [f"if {test}:", *indented(self.block(scope.nested(counters=known), 2))]

    def span(self, extent):
        """A new counter, and a `range` for it."""
        name = self.fresh("k")
        ways = {
            (f"range({extent})", 0, 0): 12,
            (f"range(1, {extent} - 1)", 1, 1): 3 + 6 * self.expressions.is_regular,
            (f"range(1, {extent})", 1, 0): 1,
            (f"range({extent} - 2)", 0, 2): 1,
            (f"range({extent} - 1, -1, -1)", 0, 0): 1,
            (f"range(0, {extent}, 2)", 0, 0): 1,
        }
        values, low, margin = self.choose.weighted(ways)
        return Counter(name, extent, low, margin), values

    def extent(self, scope, weights):
        """None if even the shortest loop would be too much work."""
        weights = {n: w for n, w in weights.items() if scope.work * _trips(n) <= _MOST_WORK}
        return self.choose.weighted(weights) if weights else None

    def looping(self, scope, counter, exits=("break", "continue")):
        work = scope.work * _trips(counter.extent)
        return scope.nested(counters=(*scope.counters, counter), exits=exits, work=work)

    def uneven(self, counter, values, scope):
        """Sometimes, a range whose length differs from one outer iteration to the next."""
        if not self.choose.chance(5 if self.expressions.is_regular else 25):
            return counter, values
        n = counter.extent
        bounds = [c.name for c in scope.counters if c.extent == n]
        bound = self.choose.pick([*bounds * 2, f"{self.expressions.integer(scope)} % {n}"])
        ranges = [f"range({bound})", f"range({bound} + 1, {n})", f"range({bound}, -1, -1)"]
        return Counter(counter.name, n), self.choose.pick(ranges)

    def counted(self, scope):
        if extent := self.extent(scope, {"n": 3, "m": 4, "3": 2}):
            counter, values = self.uneven(*self.span(extent), scope)
            body = self.block(self.looping(scope, counter))
            return [f"for {counter.name} in {values}:", *indented(body)]

    def timed(self, scope):
        counter, values = self.span("steps")
        body = self.block(self.looping(scope, counter))
        return [f"for {counter.name} in {values}:", *indented(body)]

    def conditional(self, scope):
        if not (extent := self.extent(scope, {"n": 1, "m": 3, "3": 2})):
            return None
        counter = Counter(self.fresh("turn"), extent)
        name, test = counter.name, self.expressions.condition(scope, 0)
        if self.choose.chance(50):
            body = [f"{name} += 1", *self.block(self.looping(scope, counter))]
            return [f"{name} = -1", f"while {test} and {name} + 1 < {extent}:", *indented(body)]
        body = [*self.block(self.looping(scope, counter, ("break",))), f"{name} += 1"]
        return [f"{name} = 0", f"while {name} < {extent} and {test}:", *indented(body)]

    def parallel(self, scope):
        if not (first := self.extent(scope, {"n": 4, "m": 1 + 6 * scope.is_parallel})):
            return None
        extents, second = [first], "m" if first == "n" else "n"
        if scope.work * _trips(first) * _trips(second) <= _MOST_WORK and self.choose.chance(25):
            extents.append(second)
        spans = [self.span(extent) for extent in extents]
        if scope.counters:
            spans = [self.uneven(*span, scope) for span in spans]
        counters, inner = [counter for counter, _ in spans], scope
        for counter in counters:
            inner = self.looping(inner, counter, ("continue",))
        windows = narrowed(self.choose, scope, counters)
        inner = replace(inner, windows=windows, returns=False, is_parallel=True)
        names = ", ".join(counter.name for counter in counters)
        header = f"for {names} in ut.parallel({', '.join(values for _, values in spans)}):"
        return [header, *indented(self.block(inner, 4))]


def _trips(extent):
    return TYPICAL.get(extent) or int(extent)
