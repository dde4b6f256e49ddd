"""Random expressions, as text. Float ones are finite, and differentiable almost everywhere."""

from tests.fuzz.scope import Scope

BOUNDED = ("ut.sin({})", "ut.cos({})", "ut.tanh({})", "ut.atan({})", "ut.sigmoid({})")
_SMOOTH = (
    *("({} + {})", "({} - {})", "({} * {})") * 8,
    *BOUNDED,
    "({} * {} + {})",
    "(-{})",
    "({} / (1.5 + {} ** 2))",
    "({} ** 2)",
    "ut.sqrt(0.5 + {} ** 2)",
    "ut.lerp({}, {}, 0.3)",
)
_RARE = (
    "ut.exp(-({} ** 2))",
    "ut.log(1.0 + {} ** 2)",
    "ut.rsqrt(1.0 + {} ** 2)",
    "ut.hypot({}, 0.7)",
    "ut.atan2({}, 2.0 + ut.sin({}))",
    "ut.erf({})",
    "ut.cbrt(1.0 + {} ** 2)",
    "ut.asin(0.8 * ut.tanh({}))",
    "ut.pow(1.5 + ut.sin({}), ut.cos({}))",
    "ut.log1p({} ** 2)",
    "ut.expm1(ut.sin({}))",
    "ut.f64({})",
    "ut.lgamma(2.0 + ut.sin({}))",
    "ut.tan(ut.sin({}))",
)
_KINKED = (
    "abs({})",
    "min({}, {})",
    "max({}, {})",
    "ut.max({}, 0.0)",
    "ut.clamp({}, -0.6, 0.7)",
    "ut.smoothstep(-0.5, 0.8, {})",
    "(({} + 0.0137) % 0.731)",
    "ut.floor({} * 1.37 + 0.0137)",
)
# The arm that is not taken is NaN, and so is its derivative.
_HIDDEN_NAN = (
    "ut.where({0} > 0.137, ut.sqrt({0}), 0.3)",
    "ut.where({0} < 0.137, {0}, ut.log({0}))",
)
_INTEGER = (
    "({} + {})",
    "({} - {})",
    "({} * 3)",
    "({} // 2)",
    "({} // 3)",
    "({} % 3)",
    "({} % -4)",
    "({} & 3)",
    "({} >> 1)",
    "({} ^ {})",
    "min({}, {})",
    "max({}, {})",
    "abs({})",
    "(-{})",
)
# These wrap around in i64, and are then brought back to a small number.
_WRAPPING = (
    "int((np.int64({}) * 0x5851F42D4C957F2D) >> 61)",
    "int(np.int64({}) * 2**62 * 4 + {})",
    "int(np.int64({}) * 2**62 // 2**62)",
    "int(min(max(np.int64({}) + (2**63 - 3), -2), 4))",
    "int(np.int64({}) * 2**62 < {})",
    "int(np.int8(np.int64({}) * 100) // 32)",
)
_COMPOUND = {
    "vec": (
        "({vec} + {vec})",
        "({vec} - {vec})",
        "({vec} * {vec})",
        "({vec} * {float})",
        "ut.cross({vec}, {vec})",
        "ut.sin({vec})",
        "ut.normalize({vec} + ut.vec(0.3, 1.7, 0.1))",
        "({mat} @ {vec})",
        "({vec} @ {mat})",
    ),
    "mat": ("({mat} * {float})", "({mat} + {mat}.T)", "({mat} @ {mat})", "ut.outer({vec}, {vec})"),
    "float": ("ut.dot({vec}, {vec})", "ut.trace({mat})", "ut.det({mat})", "{vec}[{int} % 3]"),
}


class _Operands(dict):
    """Fills the fields of a template, each with a fresh expression of the type that it names."""

    def __init__(self, expressions, scope, depth):
        self.make = lambda element: expressions.of(element, scope, depth)

    def __missing__(self, element):
        return self.make(element)


class Expressions:
    def __init__(self, choose):
        self.choose = choose
        self.calls = []  # templates for the funcs that give a float
        self.has_vectors = choose.chance(25)
        self.rounds = choose.chance(15)  # some values pass through f32
        self.strays = choose.chance(6)  # some indices may be out of bounds
        self.is_regular = choose.chance(35)  # plain nests and stencils, which backends work on most
        self.wraps = choose.chance(15)  # some integers overflow
        self.is_indexing = False  # indices within an index stay simple

    def of(self, element, scope: Scope, depth=2):
        if element == "float":
            return self.real(scope, depth)
        if element == "int":
            return self.integer(scope, min(depth, 1))
        return self.tensor(element, scope, depth)

    def place(self, window, scope):
        """An element of `window`, as a name and a list of indices."""
        index = []
        for axis, extent in enumerate(window.shape):
            if axis not in window.fixed:
                index.append(self.index(extent, scope))
                continue
            form = self.choose.pick(window.fixed[axis])
            index.append(form.format(self.index("n", scope)) if "{}" in form else form)
        return self.choose.pick(window.names), index

    def element(self, window, scope):
        name, index = self.place(window, scope)
        if len(index) > 1 and window.element == "float" and self.choose.chance(10):
            return name + "".join(f"[{i}]" for i in index)
        return f"{name}[{', '.join(index)}]" if index else name

    def index(self, extent, scope):
        choose = self.choose
        fitting = [counter for counter in scope.counters if counter.extent in extent.split()]
        names = {counter.extent: counter.name for counter in scope.counters}
        if extent == "n * m" and names.keys() >= {"n", "m"} and choose.chance(70):
            return f"{names['n']} * m + {names['m']}"
        if fitting and (self.is_regular or choose.chance(88)):
            return self._near(choose.pick([*fitting, fitting[-1]]), extent, scope)
        if self.is_indexing or self.is_regular or choose.chance(50 if scope.counters else 85):
            return choose.pick(["0", "-1", f"{extent} - 1", f"({extent}) // 2"])
        if extent == "n" and choose.chance(30):
            return f"links[{self.index('n', scope)}]"
        self.is_indexing = True
        value = self.integer(scope, 1)
        self.is_indexing = False
        if self.strays and choose.chance(20):
            return value
        return choose.pick([f"{value} % ({extent})", f"min(max({value}, 0), {extent} - 1)"])

    def _near(self, counter, extent, scope):
        i = counter.name
        if self.is_regular:
            ahead = counter.margin > 0 or extent == "steps + 1"
            return self.choose.weighted({i: 1, f"{i} - 1": counter.low > 0, f"{i} + 1": ahead})
        ways = {
            i: 12,
            f"{i} - 1": 3,
            f"{i} - 2": counter.low > 0,
            f"{i} + 1": 6 * (counter.margin > 0 or extent == "steps + 1") + 2 * self.strays,
            f"{i} + 2": 3 * (counter.margin > 1) + self.strays,
            f"({i} + 1) % ({extent})": 2,
            f"min({i} + 1, {extent} - 1)": 1,
            f"max({i} - 1, 0)": 1,
            f"{extent} - 1 - {i}": 1,
            f"-{i}": 1,
            f"{i} // 2": 1,
            f"links[{i}]": 3 * (extent == "n"),
        }
        for other in scope.counters:
            if other is not counter and other.extent in (counter.extent, "3"):
                ways[f"{i} - {other.name}"] = 2
        return self.choose.weighted(ways)

    def read(self, element, scope):
        """None if there is nothing of the type to read. Recent variables are favoured."""
        windows = scope.matching(element, "own", "read")
        if not windows:
            return None
        swept = scope.swept(windows) * (4 if self.is_regular else 1)
        return self.element(self.choose.pick(windows + windows[-2:] + swept), scope)

    def constant(self):
        return self.choose.pick(["0.5", "0.3", "(-0.7)", "1.0", "1.25", "2.0", "0.0", "(-1.0)"])

    def real(self, scope, depth=2):
        choose = self.choose
        if depth <= 0 or choose.chance(15):
            return (choose.chance(88) and self.read("float", scope)) or self.constant()
        kinked = not scope.is_smooth
        kinds = {"smooth": 28, "rare": 1, "kinked": 4 * kinked, "nan": kinked, "choice": 2}
        kinds |= {"count": 1, "round": 3 * (self.rounds and kinked), "vector": 6 * self.has_vectors}
        kinds["call"] = 6 * bool(self.calls and kinked)
        operands = _Operands(self, scope, depth - 1)
        match choose.weighted(choose.to_taste(kinds)):
            case "nan":
                return choose.pick(_HIDDEN_NAN).format(self.real(scope, 0))
            case "choice":
                form = choose.pick(["({float} if ? else {float})", "ut.where(?, {float}, {float})"])
                return form.format_map(operands).replace("?", self.condition(scope, 0))
            case "count":
                return "(0.1 * {int})".format_map(operands)
            case "round":
                return "ut.f32({float})".format_map(operands)
            case "vector":
                return choose.pick(_COMPOUND["float"]).format_map(operands)
            case "call":
                return self._call(scope, operands)
            case kind:
                form = choose.pick({"smooth": _SMOOTH, "rare": _RARE, "kinked": _KINKED}[kind])
                return form.replace("{}", "{float}").format_map(operands)

    def _call(self, scope, operands):
        whole = [
            name
            for window in scope.matching("float", "own", "read")
            if window.shape == ("n",) and not window.fixed
            for name in window.names
        ]
        operands["array"] = self.choose.pick(whole or ["table"])
        return self.choose.pick(self.calls).format_map(operands)

    def integer(self, scope, depth=1):
        choose = self.choose
        if depth > 0 and choose.chance(65):
            form = choose.pick(_INTEGER + _WRAPPING * 2 * self.wraps).replace("{}", "{int}")
            return form.format_map(_Operands(self, scope, depth - 1))
        kinds = {"counter": 8 * bool(scope.counters), "size": 1, "literal": 2, "stored": 2}
        match choose.weighted(kinds | {"rounded": not scope.is_smooth}):
            case "counter":
                return choose.pick(scope.counters).name
            case "size":
                return choose.pick(["n", "m"])
            case "stored" if stored := self.read("int", scope):
                return f"int({stored})"
            case "rounded":
                return f"int(ut.tanh({self.real(scope, 0)}) * 3.7 + 0.0137)"
        return choose.pick(["1", "2", "0", "5", "(-3)"])

    def tensor(self, element, scope, depth):
        choose = self.choose
        if depth > 0 and choose.chance(70):
            return choose.pick(_COMPOUND[element]).format_map(_Operands(self, scope, depth - 1))
        if choose.chance(80) and (stored := self.read(element, scope)):
            return stored
        if element == "mat":
            return f"(ut.eye(3) * {self.real(scope, 0)})"
        return f"ut.vec({', '.join(self.real(scope, 0) for _ in range(3))})"

    def condition(self, scope, depth=1):
        """Floats are compared at odd thresholds, where rounding will hardly decide the answer."""
        choose = self.choose
        if depth > 0 and choose.chance(25):
            form = choose.pick(["({} and {})", "({} or {})", "(not {})"])
            return form.format(*(self.condition(scope, 0) for _ in range(form.count("{}"))))
        if scope.is_smooth or choose.chance(35):
            test = choose.pick(["< {int}", ">= {int}", "== {int}", "% 2 == 0", "% 3 != 1"])
            return ("{int} " + test).format_map(_Operands(self, scope, depth))
        forms = ["{float} > 0.137", "{float} < -0.213", "{float} <= {float} + 0.0731"]
        form = choose.pick([*forms, "-0.413 < {float} < 0.617"])
        return form.format_map(_Operands(self, scope, depth))
