"""The tracer, and its two entries: for a kernel, and for a function of scalars."""

import ast
import contextlib
from collections.abc import Sequence
from typing import Any, cast

from undertow.errors import Location
from undertow.frontend.arrays import access
from undertow.frontend.definitions.annotations import is_struct, struct_fields
from undertow.frontend.definitions.func import Func
from undertow.frontend.functions import calls, flattening, separate
from undertow.frontend.functions.results import Results
from undertow.frontend.functions.signature import (
    Arg,
    ArrayArg,
    ConstantArg,
    GroupArg,
    NumberArg,
    Path,
    Signature,
    Traced,
)
from undertow.frontend.syntax import dispatch, expressions, statements
from undertow.frontend.unsupported import located_errors
from undertow.frontend.values.captures import Captures
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Cell,
    Number,
    Tensor,
    View,
    leaves,
)
from undertow.frontend.values.windows import UnitExtents
from undertow.ir.builder import Builder
from undertow.ir.nodes import Function, Value
from undertow.ir.types import DType


class Tracer(Context):
    sites: separate.CallSites

    def spawn(self, builder: Builder, site: Location | None, checked: bool) -> "Tracer":
        other = cast(Tracer, super().spawn(builder, site, checked))
        other.sites = self.sites
        return other

    def evaluate(self, node: ast.expr) -> Any:
        return expressions.evaluate(self, node)

    def run(self, body: Sequence[ast.stmt]) -> None:
        statements.run(self, body)

    def assign(self, target: ast.expr, value: Any) -> None:
        statements.assign(self, target, value)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return dispatch.call(self, self.sites, function, args, kwargs)


def _open(func: Func, params: Sequence[Value]) -> Tracer:
    code = func.py_func.__code__
    tracer = Tracer(Builder(params, Location(code.co_filename, code.co_firstlineno)), Captures())
    tracer.sites = separate.CallSites()
    return tracer


def _name(func: Func) -> str:
    return func.__name__ if func.__name__.isidentifier() else "kernel"


def trace_scalars(func: Func, dtypes: Sequence[DType]) -> Function:
    """Traces `func` on numbers of these dtypes, as a function that yields what it returns."""
    params = [Value(dtype) for dtype in dtypes]
    for param, name in zip(params, func.signature.parameters, strict=False):
        param.name = name
    tracer = _open(func, params)
    with located_errors(tracer.b):
        result = tracer.call(func, [Number(param) for param in params], {})
        tracer.b.root.yields = tuple(flattening.result_values(tracer.b, result, func.__name__)[1])
    return Function(_name(func), tracer.b.root)


def trace(func: Func, signature: Signature) -> Traced:
    """Traces `func` as a kernel, for the arguments that `signature` describes."""
    sites = separate.CallSites()
    while True:
        tracer = _open(func, [Value(slot) for slot in signature.slots])
        # A separate callee would not know which of its extents are 1, so those traces have none.
        builders: dict[Builder, Func | None] = {} if signature.unit_axes else {tracer.b: None}
        tracer.sites = separate.CallSites(sites.repeated, builders=builders)
        with contextlib.suppress(separate.TraceAgain):
            return _trace(tracer, func, signature)


def _trace(tracer: Tracer, func: Func, signature: Signature) -> Traced:
    b, arguments = tracer.b, _Arguments(tracer)
    units = frozenset((b.root.params[slot], axis) for slot, axis in signature.unit_axes)
    tracer.unit_extents = UnitExtents(units)
    with located_errors(b):
        args, kwargs = [], {}
        for k, (name, parameter) in enumerate(func.signature.parameters.items()):
            value = arguments.read(signature.args[k], name, (k,))
            if parameter.kind is parameter.KEYWORD_ONLY:
                kwargs[name] = value
            elif parameter.kind is parameter.VAR_POSITIONAL:
                args += value
            elif parameter.kind is not parameter.VAR_KEYWORD:
                args.append(value)
        results = Results(tracer, func.__name__)
        result = results.check(tracer.call(func, args, kwargs))
        if assigned := arguments.assigned():
            result = results.check((result, *assigned.values()))
        arguments.write_back()
        returned, arrays = results.store(result), results.finish()
    function, broadcasts = Function(_name(func), b.root), tracer.unit_extents.was_consulted
    return Traced(function, returned, tracer.captures, tuple(assigned), arrays, broadcasts)


class _Arguments:
    """The values of a kernel's parameters."""

    def __init__(self, context: Context) -> None:
        self.context = context
        # Each vector has its items on entry, and the array that it was read from.
        self.tensors: dict[int, tuple[Tensor, Any, View]] = {}
        # Each field of a struct has its value on entry.
        self.fields: dict[Path, tuple[Cell, Any]] = {}

    def read(self, arg: Arg, name: str, path: Path) -> Any:
        context, b = self.context, self.context.b
        if isinstance(arg, ConstantArg):
            return context.captures.constant(arg.value, name)
        if isinstance(arg, GroupArg):
            return self._read_group(arg, name, path)
        slot = b.root.params[arg.slot]
        slot.name = slot.name or "".join(c if c.isalnum() else "_" for c in name).rstrip("_") or "_"
        if isinstance(arg, NumberArg):
            return Number(b.load(slot) if slot.is_array else slot, arg.weak)
        view = context.view(slot, name)
        if isinstance(arg, ArrayArg):
            return view
        if arg.slot not in self.tensors:
            shape = tuple(n or 0 for n in slot.shape)
            items = tuple(Number(x.value, arg.weak) for x in leaves(access.load(b, view, shape)))  # type: ignore[union-attr]
            self.tensors[arg.slot] = Tensor(shape, items), items, view
        return self.tensors[arg.slot][0]

    def _read_group(self, arg: GroupArg, name: str, path: Path) -> Any:
        if not is_struct(arg.kind):
            items = [
                self.read(item, f"{name}[{k}]", (*path, k)) for k, item in enumerate(arg.items)
            ]
            return getattr(arg.kind, "_make", tuple)(items)
        pairs = zip(struct_fields(arg.kind), arg.items, strict=True)
        values = {key: self.read(item, f"{name}.{key}", (*path, key)) for key, item in pairs}
        struct = calls.make_struct(self.context, arg.kind, values)
        self.fields |= {(*path, key): (cell, cell.value) for key, cell in struct.fields.items()}
        return struct

    def assigned(self) -> dict[Path, Any]:
        """Returns the new value of each field that was assigned."""
        fields = self.fields.items()
        return {path: cell.read() for path, (cell, before) in fields if cell.value is not before}

    def write_back(self) -> None:
        """Stores each vector or matrix that was changed in place, so that the caller sees it."""
        for tensor, before, view in self.tensors.values():
            if tensor.cells[0].value is not before:
                access.write(self.context, view, tensor)
