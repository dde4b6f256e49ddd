"""A Hypothesis strategy for whole programs: funcs, a kernel, its host code and its inputs.

A program is the text of a module that needs only `ut` and `np`. It defines `inputs(rng, n, m)`,
`run(**inputs)` and `TRIAL`, which says what to differentiate and under which options.
"""

from dataclasses import dataclass

from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from tests.fuzz.scope import Choices, Scope, Window
from tests.fuzz.statements import Statements, indented

_SHAPES = {
    ("n",): 8,
    ("n", "m"): 5,
    ("m", "n"): 1,
    ("m",): 2,
    ("n", "3"): 2,
    ("2 * n",): 1,
    ("n * m",): 1,
    ("steps + 1", "n"): 2,
}
_TRAILING = {"vec": ("3",), "mat": ("3", "3")}
_ANNOTATIONS = {"vec": ": ut.Array[ut.vec3]", "mat": ": ut.Array[ut.mat33]"}
_NUDGE = """
@ut.func
def nudge(v, t):
    if v[1] < 0.137:
        v[1] = v[0] * t
        return
    v[2] -= t
"""
_BLEND = """
@ut.func
def blend(x, y):
    return ut.sin(x) * y
"""
_RULES = (
    """
@ut.jvp_of(blend)
def _(x, y, dx, dy):
    return blend(x, y), ut.cos(x) * y * dx + ut.sin(x) * dy
""",
    """
@ut.vjp_of(blend)
def _(x, y, g):
    return g * ut.cos(x) * y, blend(x, g)
""",
)


@dataclass
class _Argument:
    window: Window
    creation: str  # the expression in `inputs`
    view: str = ""  # what the host appends to the name when it passes the array

    @property
    def name(self):
        return self.window.names[0]


def _array(choose, name, element, dtype):
    shape = ("n",) if element in _TRAILING else choose.weighted(_SHAPES)
    stored, view = [*shape, *_TRAILING.get(element, ())], ""
    match choose.weighted({"dense": 12, "reversed": 1, "spaced": 1, "inner": 1, "transposed": 2}):
        case "reversed":
            view = "[::-1]"
        case "spaced":
            stored[0], view = f"2 * ({stored[0]})", "[1::2]"
        case "inner":
            stored[-1], view = f"{stored[-1]} + 2", "[..., 1:-1]"
        case "transposed" if len(stored) > 1:
            stored, view = stored[::-1], ".T"
    draw = "integers(0, 7" if element == "int" else "uniform(-1, 1"
    creation = f"rng.{draw}, ({', '.join(stored)},)).astype(np.{dtype})"
    names = (name, f"{name}_too") if choose.chance(15) else (name,)
    return _Argument(Window(names, element, shape), creation, view)


def _arguments(choose, has_vectors):
    dtypes = choose.weighted({("float64",): 7, ("float32",): 1, ("float32", "float64"): 1})
    elements = ["float"] * choose.pick([2, 3, 4]) + ["int"] * choose.chance(35)
    elements += choose.pick([["vec"], ["vec", "vec"], ["vec", "mat"]]) if has_vectors else []
    integers = ["int64", "int32", "int16"]
    arguments = [
        _array(choose, name, element, choose.pick(integers if element == "int" else dtypes))
        for name, element in zip("abcdefg", elements, strict=False)
    ]
    if choose.chance(40):
        arguments.append(_Argument(Window(("s",), "float", mode="read"), "rng.uniform(-1, 1)"))
    return arguments


def _func(statements):
    """The text of a func, which later expressions may call."""
    choose, name = statements.choose, statements.fresh("func")
    is_smooth = choose.chance(30)
    windows = [Window(("source",), "float", ("n",), "read"), Window(("k",), "int")]
    windows += [Window((parameter,), "float") for parameter in "xy"]
    scope = Scope(windows, returns=True, is_smooth=is_smooth, work=120, is_parallel=True)
    statements.budget = 3
    body = [*statements.block(scope), f"return {statements.value('float', scope)} + 0.3 * x"]
    callee = f"ut.grad({name})" if is_smooth else name
    x = "ut.sin(ut.f64({float}))" if is_smooth else "{float}"
    shared = "order, links, table, n, m, steps"
    statements.expressions.calls.append(f"{callee}({x}, {{float}}, {{int}}, {{array}}, {shared})")
    return ["", "@ut.func", f"def {name}(x, y, k, source, {shared}):", *indented(body)]


def _helpers(statements):
    choose, lines = statements.choose, []
    if choose.chance(20):
        lines += _func(statements)
    if choose.chance(12):
        rules = choose.pick([_RULES[:1], _RULES[1:], _RULES])
        lines += "".join([_BLEND, *rules]).splitlines()
        statements.expressions.calls.append("blend({float}, {float})")
    return lines


def _kernel(statements, arguments, extras):
    choose = statements.choose
    scope = Scope([argument.window for argument in arguments], returns=choose.chance(25))
    statements.budget = choose.pick([3, 5, 7, 10])
    lines = ["n, m = order.shape[0], table.shape[0] - order.shape[0]"] * choose.chance(10)
    lines = lines or choose.pick([[], ["n = order.shape[0]"]])
    if choose.chance(50):
        lines.append(f"total = {statements.expressions.real(scope, 0)}")
        scope.windows.append(Window(("total",), "float"))
    lines += statements.block(scope)
    while statements.budget > 0:
        lines += statements.block(scope)
    lines.append(f"return {statements.value('float', scope)}")
    parameters = [
        name + _ANNOTATIONS.get(argument.window.element, "")
        for argument in arguments
        for name in argument.window.names
    ]
    header = f"def kernel({', '.join(parameters + extras)}):"
    return ["", "@ut.kernel", header, *indented(lines)]


def _host(choose, arguments, extras):
    """Launches the kernel, on some arrays that start at zero, and drops some of the results."""
    arrays = [a.name for a in arguments if a.window.shape and a.window.element != "int"]
    passed = [a.name + a.view for a in arguments for _ in a.window.names]
    lines = [f"{name} = ut.zeros_like({name})" for name in arrays[1:] if choose.chance(15)]
    outputs = [name for name in arrays if choose.chance(80)]
    if "queue" in extras:
        lines += ["queue, length = ut.zeros(8192, ut.f64), np.zeros(1, np.int32)"]
        outputs += ["ut.sum(queue * queue)"]
    launch = f"kernel({', '.join(passed + extras)})"
    lines += [launch] * choose.weighted({0: 15, 1: 4, 4: 1})
    lines += [f"result = {launch}", f"return [{', '.join([*outputs, 'result'])}]"]
    names = [a.name for a in arguments] + [x for x in extras if x not in ("queue", "length")]
    return ["", f"def run({', '.join(names)}):", *indented(lines)]


def _loss(statements, extras):
    """A kernel that fills the rows of a new array, and host code that reduces that to a number."""
    choose = statements.choose
    windows = [Window(("a",), "float", ("n", "m"), "read"), Window(("b",), "float", ("n",), "read")]
    windows += [Window(("row",), "float", ("m",)), Window(("x",), "float")]
    scope = Scope(windows, work=20, is_parallel=True)
    statements.budget = choose.pick([2, 4, 6])
    body = ["row, x = out[i], b[i]", "for j in range(m):", "    row[j] += a[i, j] * x"]
    body += [*statements.block(scope), *statements.block(scope), "row[0] += x"]
    lines = ["", "@ut.kernel", f"def kernel(a, b, out, {', '.join(extras)}):"]
    lines += indented(["for i in ut.parallel(n):", *indented(body)])
    terms = choose.pick(["out * a", "(out - a) ** 2", "out * out[0]", "ut.tanh(out) * out", "out"])
    host = ["out = ut.zeros_like(a)", f"kernel(a, b, out, {', '.join(extras)})"]
    host.append(f"return [({terms}).{choose.pick(['sum()', 'mean()', 'sum() * 0.3'])}]")
    lines += ["", f"def run(a, b, {', '.join(extras)}):", *indented(host)]
    creations = "rng.uniform(-1, 1, (n, m))", "rng.uniform(-1, 1, n)"
    return lines, [_Argument(*pair) for pair in zip(windows, creations, strict=False)]


def _inputs(choose, arguments):
    entries = {argument.name: argument.creation for argument in arguments} | {
        "order": f"rng.permutation(n).astype(np.{choose.pick(['int64', 'int32', 'uint8'])})",
        "links": f"rng.integers({choose.pick(['0', '-n'])}, n, n).astype(np.int32)",
        "table": "rng.uniform(-1, 1, n + m)",
        "n": "n",
        "m": "m",
        "steps": "steps",
    }
    lines = ["return {", *(f"    '{name}': {value}," for name, value in entries.items()), "}"]
    return ["", f"def inputs(rng, n, m, steps={choose.pick([3, 2, 4])}):", *indented(lines)]


def trial_options(choose, floats):
    """How a program is checked. `floats` are the names of the arguments that may be active."""
    sizes = [
        (choose.pick([19, 37, 16, 33, 8, 5, 21, 2, 67]), choose.pick([5, 3, 4, 9, 2, 1, 8, 17]))
    ]
    if choose.chance(10):  # compiled code is specialised on sizes, and then used for others
        sizes.append((choose.pick([3, 17, 40]), choose.pick([2, 6, 17])))
    return {
        "active": floats[:1] + [name for name in floats[1:] if choose.chance(80)],
        "sizes": sizes,
        "lanes": choose.pick([8, 1, 4, 16]),
        "threads": choose.pick([2, 1, 3, 4]),
        "deterministic": choose.chance(20),
        "grain": choose.pick([1, 1, None, 20, 200]),
        "memory": choose.pick([1, 20_000]) if choose.chance(6) else None,
        "order": 1 + choose.chance(6),
        "compile_forward": choose.chance(25),  # `debug=True` is quicker, and looks for races
        "debug_reverse": choose.chance(30),
        "is_batched": choose.chance(10),
    }


@st.composite
def programs(draw):
    choose = Choices(draw)
    statements = Statements(choose)
    helpers = _helpers(statements)
    extras = ["order", "links", "table", "n", "m", "steps"]
    if is_loss := choose.chance(12):
        code, arguments = _loss(statements, extras)
    else:
        arguments = _arguments(choose, statements.expressions.has_vectors)
        statements.has_queue = choose.chance(8)
        extras += ["queue", "length"] * statements.has_queue
        code = _kernel(statements, arguments, extras) + _host(choose, arguments, extras)
    floats = [argument.name for argument in arguments if argument.window.element != "int"]
    lines = [f"TRIAL = {trial_options(choose, floats) | {'is_loss': is_loss}}"]
    lines += (
        _NUDGE.splitlines() * statements.has_inout + helpers + code + _inputs(choose, arguments)
    )
    return "\n".join(lines) + "\n"


def program(series, number, strategy=programs):
    """One program of a series. Each has a run of Hypothesis to itself, so none is a near copy."""
    drawn = []

    @seed(f"{series}/{number}")
    @settings(max_examples=2, database=None, deadline=None, phases=[Phase.generate])
    @given(strategy())
    def collect(text):
        drawn.append(text)

    collect()
    return drawn[-1]  # the first is always the simplest
