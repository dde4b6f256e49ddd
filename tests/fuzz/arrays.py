"""Random NumPy programs: slices, overlap, rolls, gathers, broadcasting, rebinding and swaps.

All matrices are `n` by `n`. Each axis of an expression has a length class, such as "n - 2", and any
two slices of one class have equal extents, so shapes always match.
"""

from hypothesis import strategies as st

from tests.fuzz.programs import trial_options
from tests.fuzz.scope import Choices
from tests.fuzz.statements import indented

# `n` is at least 5, and `k` is 1 or 2.
_SLICES = {
    "n": (":", "::-1", "0:n + k", "-99:"),
    "n - 2": ("1:-1", "2:", ":-2", "-2:0:-1", "k:n - 2 + k", "-3::-1"),
    "half": ("::2", "::-2", "::2 * k // k"),
    "3": (":3", "-3:", "k:k + 3", "2::-1"),
}
_POSITIONS = ("0", "-1", "k", "n - 2")
_UNIT_SLICES = ("1:2", "k:k + 1", "-1:")
_OPERATIONS = ("({} + {})", "({} - 0.5 * {})", "np.sin({} * {})", "np.tanh({})", "({} * s)")
_MOVES = ("np.roll({}, 1, 0)", "np.roll({}, -k, -1)", "np.roll({}, 7, 0)")
_INPUTS = """
def inputs(rng, n, k):
    a, b = rng.uniform(-1, 1, (2, n, n))
    return dict(a=a, b=b, x=rng.uniform(-1, 1, n), one=np.array([0.4]), s=0.7, k=k, steps={steps})

def run(**arguments):
    return [*kernel(*arguments.values()), arguments["a"], arguments["b"], arguments["x"]]
"""


class _Generator:
    def __init__(self, choose):
        self.choose, self.pick = choose, choose.pick
        # Only the two copies are rebound, since a kernel refuses to write what may be an argument.
        self.matrices = ["a", "b", "u", "v"]

    def shape(self):
        return [self.pick(["n", *_SLICES]) for _ in range(self.pick([2, 2, 1]))]

    def matrix(self):
        name = self.pick(self.matrices)
        return self.pick([name, name, f"{name}.T"])

    def view(self, shape):
        """A view of this shape that can be written."""
        keys = [self.pick(_SLICES[length]) for length in shape]
        if len(keys) == 1:
            if self.choose.chance(30):
                return f"{self.pick(['x', 'u.reshape(-1)[::n + 1]'])}[{keys[0]}]"
            keys.insert(self.pick([0, 1]), self.pick(_POSITIONS))
        if self.choose.chance(20) and len(shape) == 2:
            return f"{self.matrix()}[{keys[0]}][..., {keys[1]}]"
        return f"{self.matrix()}[{', '.join(keys)}]"

    def broadcast(self, shape):
        """An operand that broadcasts to this shape."""
        if len(shape) == 1 or self.choose.chance(20):
            return self.pick(["one", "s", f"x[{self.pick(_UNIT_SLICES)}]"])
        column = f"{self.matrix()}[{self.pick(_SLICES[shape[0]])}, {self.pick(_UNIT_SLICES)}]"
        return self.pick([self.view(shape[1:]), f"{self.view(shape[:1])}[:, None]", column])

    def expression(self, shape, depth=2):
        if depth == 0 or self.choose.chance(25):
            return self.view(shape)
        if self.choose.chance(10):  # These gather rows, or sum along the last axis.
            inner = self.expression(shape, depth - 1)
            gathered = f"{inner}[np.arange(len({self.view(shape)})) // k]"
            return self.pick([gathered, f"({inner} - 0.1 * {inner}.sum(-1, keepdims=True))"])
        other = (
            self.broadcast(shape) if self.choose.chance(35) else self.expression(shape, depth - 1)
        )
        operands, operation = [self.expression(shape, depth - 1), other], self.pick(_OPERATIONS)
        if self.choose.chance(15):
            operation = self.pick(_MOVES).format(operation)
        if operation.count("{}") == 2 and self.choose.chance(50):
            operands.reverse()
        return operation.format(*operands)

    def assignment(self, depth):
        shape = self.shape()
        value = self.broadcast(shape) if self.choose.chance(15) else self.expression(shape)
        return [f"{self.view(shape)} {self.pick(['=', '=', '+=', '-=', '*='])} {value}"]

    def through_a_variable(self, depth):
        shape, name = self.shape(), f"part{depth}"
        return [
            f"{name} = {self.view(shape)}",
            *self.assignment(depth),
            f"{name} += {self.view(shape)}",
        ]

    def reduction(self, depth):
        return [f"total += 0.1 * {self.expression(self.shape(), 1)}.sum()"]

    def rebinding(self, depth):
        return [f"{self.pick('uv')} = np.sin({self.expression(['n', 'n'])}).copy()"]

    def swap(self, depth):
        return ["u, v = v, u"]

    def region(self, depth):
        if depth == 2:
            return None
        heads = ["for _ in range(steps):", "for _ in range(2):", "if k == 1:", "if x[0] > 0:"]
        head, body = self.pick(heads), self.block(depth + 1)
        if head.startswith("for") and self.choose.chance(20):
            body.insert(0, "if u[0, 0] > 0.5: break")
        return [head, *indented(body)]

    def block(self, depth):
        weights = {self.assignment: 6, self.through_a_variable: 1, self.reduction: 1}
        weights |= {self.rebinding: 2, self.swap: 2, self.region: 3}
        count = self.pick([2, 1, 3] if depth else [3, 2, 5])
        return [line for _ in range(count) for line in self.choose.first(weights, depth)]


@st.composite
def array_programs(draw):
    choose = Choices(draw)
    options = trial_options(choose, ["a", "b", "x", "one", "s"])
    options["sizes"] = [(choose.pick([7, 5, 12, 19]), choose.pick([1, 2]))]
    body = ["n, total, u, v = len(x), 0.0, 0.5 * a, b.copy()", *_Generator(choose).block(0)]
    lines = [f"TRIAL = {options}", "@ut.kernel", "def kernel(a, b, x, one, s, k, steps):"]
    lines += indented([*body, "return u, v[1:].T, total + s"])
    return "\n".join(lines) + _INPUTS.format(steps=choose.pick([3, 2, 0, 1]))
