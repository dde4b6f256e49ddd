"""Random integer kernels, with extreme values and mixed widths, and the check of one.

Each variable holds Python ints and values of one dtype, so CPython gives the exact answer once its
own ints wrap at 64 bits. The answer may be an `IndexError`, since indices are left free to wrap.
"""

import ast

import numpy as np
from hypothesis import strategies as st

import undertow as ut
from tests.fuzz.checks import Mismatch, Unsuitable, load
from tests.fuzz.scope import Choices
from tests.fuzz.statements import indented

_DTYPES = ("int8", "uint8", "int16", "int32", "uint32", "int64", "uint64")
_EXTREMES = (2**63 - 1, -(2**63), 2**63 - 3, 2 - 2**63, 2**62, -(2**62), 0x5851F42D4C957F2D)
_ORDINARY = (0, 1, 2, 3, 5, -1, -2, 7, 127, 128, 300, -200, 2**16, 2**31, -(2**31) - 1, 2**32 + 1)
_OPERATIONS = (
    *("({} + {})", "({} - {})", "({} * {})", "min({}, {})", "max({}, {})") * 2,
    *("({} + 1)", "({} - 2)", "({} * 4)", "({} // 3)", "({} % 5)", "({} >> 2)", "({} & 7)"),
    *("({} ^ {})", "(-{})", "abs({})"),
)
_WIDE_OPERATIONS = ("({} >> 61)", "({} * 2**62)", "({} + (2**63 - 2))", "({} // 2**61)")
_INDICES = ("{}", "min({}, n - 1)", "max({}, 0)", "min(max({}, 0), n - 1)", "{} % n")
_LAUNCHES = 25  # of each program


class _Generator:
    def __init__(self, choose):
        self.choose, self.names = choose, 0
        self.dtypes = ["int64", choose.pick(_DTYPES[:-1]), choose.pick(_DTYPES[:-1])]

    def fresh(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def value(self, dtype, scope, depth=2):
        """Returns an expression whose value is a Python int or has `dtype`."""
        choose = self.choose
        if depth and choose.chance(70):
            forms = _OPERATIONS + _WIDE_OPERATIONS * (dtype == "int64")
            form = choose.pick([*forms, "({} if ? else {})", "int(~)"])
            text = form.format(*(self.value(dtype, scope, depth - 1) for _ in range(2)))
            if "?" in form:
                return text.replace("?", self.condition(scope, 0))
            other = choose.pick(self.dtypes)
            return text.replace("~", self.value(other, scope, depth - 1)) if "~" in form else text
        variables = [name for name, own in scope.items() if own in (dtype, "counter")]
        return choose.pick([*variables * 2, f"{dtype}[i]", f"{dtype}[0]", "a", "b", "n"])

    def any_value(self, scope, depth=2):
        return self.value(self.choose.pick(self.dtypes), scope, depth)

    def condition(self, scope, depth=1):
        other = self.choose.pick([self.any_value(scope, depth), "n", "0", "uint64[i]"])
        return f"{self.any_value(scope, depth)} {self.choose.pick(['<', '<=', '>'])} {other}"

    def block(self, scope, depth):
        scope, count = dict(scope), self.choose.pick([1, 2, 3])
        return [line for _ in range(count) for line in self.statement(scope, depth)]

    def statement(self, scope, depth):
        choose, nests = self.choose, int(depth > 0)
        variables = [name for name, dtype in scope.items() if dtype != "counter"]
        kinds = {"assign": 4, "record": 3, "index": 2, "tested index": 3, "unsigned": 1}
        match choose.weighted(kinds | {"if": 3 * nests, "for": 4 * nests}):
            case "assign":
                name = choose.pick(variables)
                return [f"{name} = {self.value(scope[name], scope)}"]
            case "record":
                return [_record(self.any_value(scope))]
            case "unsigned":
                signed = f"int64[i] + {self.value('int64', scope, 1)}"
                return [_record(f"(uint64[i] if {self.condition(scope)} else {signed}) % 1001")]
            case "index":
                index = choose.pick(_INDICES).format(f"int({self.any_value(scope)})")
                return [_record(f"table[{index}]")]
            case "tested index":
                k = self.fresh("k")
                test = choose.pick(["0 <= ? < n - 1", "? >= 0 and ? + 1 < n", "? < n", "? > 0"])
                index = choose.pick(["?", "? + 1", "? - 1", "min(?, n - 1)"])
                lines = [f"? = int({self.any_value(scope)})", f"if {test}:"]
                return [x.replace("?", k) for x in (*lines, f"    {_record(f'table[{index}]')}")]
            case "if":
                return [f"if {self.condition(scope)}:", *indented(self.block(scope, depth - 1))]
        return self.loop(scope, depth)

    def loop(self, scope, depth):
        """Returns a loop that breaks after a few turns, or whose bounds keep it short."""
        choose, k, turns = self.choose, self.fresh("k"), self.fresh("turns")
        start, stop = (f"int({self.any_value(scope, 1)})" for _ in range(2))
        body = [_record(k), *self.block(scope | {k: "counter"}, depth - 1)]
        if choose.chance(40):
            header = f"for {k} in range(max({start}, 0), min({stop}, n)):"
            return [header, *indented([_record(f"table[{k}]"), *body])]
        step = choose.pick(["1", "1", "-1", "2", "-3", "2**62", "b | 1"])
        body += [f"{turns} += 1", f"if {turns} == 3:", "    break"]
        header = f"for {k} in range({start}, {stop} ^ 1, {step}):"
        return [f"{turns} = 0", header, *indented(body)]


def _record(value):
    return f"out[i] = out[i] * 31 + int({value})"


@st.composite
def integer_programs(draw):
    choose = Choices(draw)
    generator, scope, body = _Generator(choose), {}, []
    for dtype in generator.dtypes:
        start = choose.pick([generator.value(dtype, scope, 1), "a", "n", "2**63 - 1"])
        body.append(f"{(name := generator.fresh('v'))} = {start}")
        if start == "2**63 - 1":  # Arithmetic on a constant would be exact, and would not wrap.
            body += [f"if {dtype}[i] < b:", f"    {name} = {dtype}[i]"]
        scope[name] = dtype
    body += [*generator.block(scope | {"i": "counter"}, 2), *map(_record, scope)]
    loop = choose.pick(["ut.parallel", "range"])
    return "\n".join(
        [
            f"TRIAL = {{'is_integer': True, 'lanes': {choose.pick([8, 1, 4])}}}",
            "@ut.kernel",
            f"def kernel(out, table, a, b, {', '.join(_DTYPES)}):",
            *indented(["n = len(table)", f"for i in {loop}(len(out)):", *indented(body)]),
            "",
        ]
    )


class _Wrapping(ast.NodeTransformer):
    """Makes the arithmetic of Python's ints wrap at 64 bits, as it does in a kernel."""

    def visit_BinOp(self, node):
        return ast.Call(ast.Name("wrap", ast.Load()), [self.generic_visit(node)], [])

    visit_UnaryOp = visit_BinOp

    def visit_Call(self, node):
        return self.visit_BinOp(node)


def _in_cpython(text):
    def wrap(x):
        return (x + 2**63) % 2**64 - 2**63 if type(x) is int else x

    function = _Wrapping().visit(ast.parse(text.replace("ut.parallel", "range")).body[1])
    function.decorator_list, names = [], {"wrap": wrap}
    exec(ast.unparse(function), names)
    return names["kernel"]


def _arguments(rng):
    def draw(count):
        pool = _ORDINARY[: rng.choice([8, 99])] + _EXTREMES * int(rng.integers(2))
        return [pool[k] for k in rng.integers(len(pool), size=count)]

    size = int(rng.choice([1, 3, 11]))
    return [np.arange(9) ** 2, *draw(2), *(np.array(draw(size)).astype(d) for d in _DTYPES)]


def _outcome(kernel, arguments):
    out = np.zeros(len(arguments[-1]), np.int64)
    try:
        with np.errstate(all="ignore"):
            kernel(out, *arguments)
    except (IndexError, OverflowError) as error:
        return type(error)
    return out.tolist()


def check_integers(text, backend):
    """Compares compiled code with the interpreter, and both with CPython."""
    module, rng, agreed = load(text, ut), np.random.default_rng(0), 0
    reference = _in_cpython(text)
    for arguments in (_arguments(rng) for _ in range(_LAUNCHES)):
        try:
            with ut.config(backend="python"):
                interpreted = _outcome(module.kernel, arguments)
        except ut.CompileError as error:
            if "does not fit in" not in str(error):
                raise
            raise Unsuitable("a literal does not fit") from error
        with ut.config(backend=backend, _lanes=module.TRIAL["lanes"]):
            compiled = _outcome(module.kernel, arguments)
        expected = _outcome(reference, arguments)
        both_raise = isinstance(compiled, type) and isinstance(interpreted, type)
        if compiled != interpreted and not both_raise:  # Iterations may raise in any order.
            raise Mismatch(f"against the interpreter\n{compiled}, not {interpreted}: {arguments}")
        if OverflowError not in (expected, interpreted):
            if interpreted != expected:
                raise Mismatch(f"against CPython\n{interpreted}, not {expected}: {arguments}")
            agreed += 1
    if not agreed:
        raise Unsuitable("always overflows")
