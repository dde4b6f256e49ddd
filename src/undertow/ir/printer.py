"""IR as text that reads like Python. Equal text means equal code, so caches key on it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from undertow.ir.nodes import Block, Const, Function, Op, Value, carried
from undertow.ir.types import BOOL, F64, I64

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
    "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
}  # fmt: skip


def show(function: Function, exact: bool = False) -> str:
    """Returns the function as text. `exact` adds source lines and the messages of errors."""
    printer = _Printer(exact)
    printer.function(function)
    return "\n".join(printer.lines) + "\n"


class _Printer:
    def __init__(self, exact: bool) -> None:
        self.exact = exact
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.taken: Counter[str] = Counter()
        self.callees: dict[Function, str] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self.taken or name == "t":
            self.taken[stem] += 1
            name = f"{stem}{self.taken[stem]}"
        self.taken[name] += 0
        return name

    def name(self, value: Value) -> str:
        if isinstance(value, Const):
            is_plain = value.dtype in (BOOL, I64, F64) and not math.isnan(value.value)
            return repr(value.value) if is_plain else repr(value)
        if value not in self.names:
            self.names[value] = self.fresh(value.name or "t")
        return self.names[value]

    def join(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.name, values))

    def function(self, function: Function) -> None:
        params = ", ".join(f"{self.name(p)}: {p.type}" for p in function.params)
        self.lines.append(f"def {self.callees.get(function, function.name)}({params}):")
        known = len(self.callees)
        results = function.body.yields
        self.block(function.body, 1, lambda: f"return {self.join(results)}" if results else "")
        for callee in list(self.callees)[known:]:
            self.lines.append("")
            self.function(callee)

    def block(self, block: Block, depth: int, last: Callable[[], str]) -> None:
        start = len(self.lines)
        for op in block.ops:
            if op.blocks:
                self.region(op, depth)
            else:
                self.line(depth, self.statement(op), op)
        if (text := last()) or len(self.lines) == start:
            self.line(depth, text or "pass")

    def line(self, depth: int, text: str, op: Op | None = None) -> None:
        if op and self.exact and op.code not in _INFIX:
            attr = op.attr
            if op.code == "call":
                attr = attr.outline, attr.separate
            elif op.code in ("jvp", "vjp", "linear_call"):
                attr = ""
            text += f"  # {attr!r} {[r.type for r in op.results]} {op.loc!r}"
        if text:
            self.lines.append("    " * depth + text)

    def assign(self, targets: Sequence[Value], values: Sequence[Value]) -> str:
        return f"{self.join(targets)} = {self.join(values)}" if targets else ""

    def region(self, op: Op, depth: int) -> None:
        if op.code == "if":
            then, otherwise = op.blocks
            self.line(depth, f"if {self.name(op.args[0])}:", op)
            self.block(then, depth + 1, lambda: self.assign(op.results, then.yields))
            if otherwise.ops or op.results:
                self.line(depth, "else:")
                self.block(otherwise, depth + 1, lambda: self.assign(op.results, otherwise.yields))
            return
        body = op.body
        if op.code not in ("for", "while"):
            self.line(
                depth, f"for {self.join(body.params)} in {op.code}({self.join(op.args)}):", op
            )
            self.block(body, depth + 1, str)
            return
        counter, *state = body.params
        self.names.update((result, self.name(param)) for _, param, _, result in carried(op))
        if op.code == "for":
            span = f"range({self.name(op.args[0])})"
            span = f"reversed({span})" if op.attr.reverse else span
            note = f"  # {op.attr.lanes} lanes" if op.attr.lanes else ""
            self.line(depth, self.assign(state, op.args[1:]))
            self.line(depth, f"for {self.name(counter)} in {span}:{note}", op)
            self.block(body, depth + 1, lambda: self.assign(state, body.yields))
            return
        go = Value(BOOL, "go")
        k = self.names[op.results[0]] = self.name(counter)
        self.line(depth, f"{k}, {self.join([go, *state])} = 0, {self.join(op.args)}")
        self.line(depth, f"while {self.name(go)}:", op)
        targets = self.join([counter, go, *state])
        self.block(body, depth + 1, lambda: f"{targets} = {k} + 1, {self.join(body.yields)}")

    def statement(self, op: Op) -> str:
        if op.code in ("store", "accumulate"):
            element = f"{self.name(op.args[0])}[{self.join(op.indices) or '()'}]"
            sign = {None: "=", "add": "+=", "mul": "*="}.get(op.attr)
            if sign and not op.results:
                return f"{element} {sign} {self.name(op.args[1])}"
            text = f"atomic_{op.attr}({element}, {self.join(op.operands[::-1])})"
        else:
            text = self.expression(op)
        return f"{self.join(op.results)} = {text}" if op.results else text

    def expression(self, op: Op) -> str:
        code, args = op.code, [self.name(a) for a in op.args]
        match code:
            case _ if code in _INFIX:
                return f"{args[0]} {_INFIX[code]} {args[1]}"
            case "neg" | "not":
                return f"{'-' if code == 'neg' else '~'}{args[0]}"
            case "select":
                return f"{args[1]} if {args[0]} else {args[2]}"
            case "cast":
                return f"{op.attr}({args[0]})"
            case "bitcast":
                return f"{args[0]}.view({op.attr})"
            case "dim":
                return f"{args[0]}.shape[{op.attr}]"
            case "index":
                args = args if self.exact else args[:2]
            case "load" if len(op.results) == 1:
                return f"{args[0]}[{', '.join(args[1:]) or '()'}]"
            case "alloc":
                return f"{'zeros' if op.attr else 'empty'}([{', '.join(args)}], {op.result.dtype})"
            case "access":
                code = f"{op.attr.action}_{op.attr.width}"
            case "external":
                code = f"external {op.attr.symbol}"
            case "tape":
                args = [op.result.dtype.name]
            case "call" | "jvp" | "vjp" | "linear_call":
                function = op.attr.function
                if function not in self.callees:
                    self.callees[function] = self.fresh(function.name)
                name = self.callees[function]
                wrt = f", {op.attr.wrt}" if code in ("jvp", "vjp") else ""
                code = name if code == "call" else f"{code}({name}{wrt})"
        return f"{code}({', '.join(args)})"
