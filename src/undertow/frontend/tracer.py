"""The tracer, and its two entries: for a kernel, and for a function of scalars."""

import ast
import math
from collections.abc import Sequence
from typing import Any, cast

from undertow.errors import Location
from undertow.frontend.arrays import access, struct_arrays
from undertow.frontend.definitions.annotations import is_struct, struct_fields
from undertow.frontend.definitions.func import Func
from undertow.frontend.functions import calls, flattening, separate, specialising
from undertow.frontend.functions.results import Results
from undertow.frontend.functions.signature import (
    Arg,
    ArrayArg,
    ConstantArg,
    GroupArg,
    Input,
    NamedArg,
    NumberArg,
    Path,
    Signature,
    Traced,
)
from undertow.frontend.syntax import dispatch, expressions, statements
from undertow.frontend.unsupported import TraceAgain, Unsupported, located_errors
from undertow.frontend.values.captures import Captures
from undertow.frontend.values.context import Context, Lessons
from undertow.frontend.values.traced import (
    Dict,
    List,
    Number,
    Struct,
    Tensor,
    View,
    leaves,
    number,
)
from undertow.frontend.values.windows import StridedArrays, UnitExtents
from undertow.ir.builder import Builder
from undertow.ir.nodes import Function, Value, const
from undertow.ir.types import I64, DType


class Tracer(Context):
    sites: separate.CallSites
    is_callee = False

    def spawn(self, builder: Builder, site: Location | None, checked: bool) -> "Tracer":
        other = cast(Tracer, super().spawn(builder, site, checked))
        other.sites, other.is_callee = self.sites, True
        return other

    def evaluate(self, node: ast.expr) -> Any:
        value = expressions.evaluate(self, node)
        if self.is_callee and self.captures.arrays:
            self._refuse_captured_arrays(value)
        return value

    def _refuse_captured_arrays(self, value: Any) -> None:
        """A callee cannot reach the kernel's parameters. A separate one is then inlined instead."""
        captured = (self.captures.arrays or {}).values()
        if isinstance(value, View | Number) and any(value is x for x in captured):
            raise Unsupported(
                "a func with a custom rule cannot read an array that is captured from outside it",
                "pass it as an argument",
            )
        parts = [cell.value for cell in value.cells] if isinstance(value, Struct) else value
        for part in parts if isinstance(parts, list | tuple) else ():
            self._refuse_captured_arrays(part)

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


def trace(func: Func, signature: Signature, captured: Sequence[Any] | None = None) -> Traced:
    """Traces `func` as a kernel, for the arguments that `signature` describes.

    `captured` are the arrays that `signature.captured` describes. With None, none may be captured.
    """
    sites, lessons, may_keep_nests = separate.CallSites(), Lessons(), True
    while True:
        tracer = _open(func, [Value(slot) for slot in specialising.slot_types(signature)])
        # A separate callee would not know which of its arrays are strided or have extents of 1.
        inlines_all = signature.unit_axes or signature.strided
        builders: dict[Builder, Func | None] = {} if inlines_all else {tracer.b: None}
        tracer.sites = separate.CallSites(sites.repeated, builders=builders)
        tracer.lessons, tracer.may_keep_nests = lessons, may_keep_nests
        try:
            traced = _trace(tracer, func, signature, captured)
            if not (tracer.has_kept_nest and _has_integer_power(traced.function)):
                return traced
        except TraceAgain:
            continue
        except Exception:
            if not tracer.has_kept_nest:
                raise
        may_keep_nests = False


def _has_integer_power(function: Function) -> bool:
    """Such powers as `2**-i` and `1 << 8 * i` have Python's value only if `i` is a constant."""
    return any(op.code in ("ipow", "shl") and op.result.dtype is I64 for op in function.body.walk())


def _trace(
    tracer: Tracer, func: Func, signature: Signature, captured: Sequence[Any] | None
) -> Traced:
    b, arguments = tracer.b, _Arguments(tracer, dict(signature.fixed))
    units = frozenset((b.root.params[slot], axis) for slot, axis in signature.unit_axes)
    tracer.unit_extents = UnitExtents(units, signature.any_extent_broadcasts)
    tracer.strided_arrays = StridedArrays(frozenset(b.root.params[k] for k in signature.strided))
    with located_errors(b), specialising.asking_for_values(tracer):
        args, kwargs = [], {}
        for k, (name, parameter) in enumerate(func.signature.parameters.items()):
            value = arguments.read(signature.args[k], name, (k,))
            if parameter.kind is parameter.KEYWORD_ONLY:
                kwargs[name] = value
            elif parameter.kind is parameter.VAR_POSITIONAL:
                args += value
            elif parameter.kind is not parameter.VAR_KEYWORD:
                args.append(value)
        if captured is not None:
            pairs = zip(captured, signature.captured, strict=True)
            tracer.captures.arrays = {
                id(x): arguments.read(arg, name, ()) for x, (name, arg) in pairs
            }
        results = Results(tracer, func.__name__)
        result = results.check(tracer.call(func, args, kwargs))
        if assigned := arguments.assigned():
            result = results.check((result, *assigned.values()))
        arguments.write_back()
        returned, arrays = results.store(result), results.finish()
    tracer.captures.arrays = None  # Rules are traced later, when nothing more can be passed.
    consulted = tracer.unit_extents.was_consulted, tracer.strided_arrays.was_consulted
    function = Function(_name(func), b.root)
    return Traced(function, returned, tracer.captures, tuple(assigned), arrays, *consulted)


class _Arguments:
    """The values of a kernel's parameters."""

    def __init__(self, context: Context, fixed: dict[Input, int]) -> None:
        self.context, self.fixed = context, fixed
        # Each vector has its items on entry, and the array that it was read from.
        self.tensors: dict[int, tuple[Tensor, Any, View]] = {}
        # Each struct has the values of its fields on entry.
        self.structs: dict[Path, tuple[Struct, dict[str, Any]]] = {}

    def read(self, arg: Arg, name: str, path: Path) -> Any:
        context, b = self.context, self.context.b
        if isinstance(arg, ConstantArg):
            return context.captures.constant(arg.value, name)
        if isinstance(arg, GroupArg):
            return self._read_group(arg, name, path)
        if isinstance(arg, NamedArg):
            return self._read_named(arg, name, path)
        slot = b.root.params[arg.slot]
        slot.name = slot.name or "".join(c if c.isalnum() else "_" for c in name).rstrip("_") or "_"
        if isinstance(arg, NumberArg) and (arg.slot, None) in self.fixed:
            return number(const(self.fixed[arg.slot, None], slot.dtype), arg.weak)
        if isinstance(arg, NumberArg):
            return Number(b.load(slot) if slot.is_array else slot, arg.weak)
        view = context.view(slot, name)
        if isinstance(arg, ArrayArg):
            context.is_matrix[view.memory] = arg.is_matrix
            view.memory.must_not_be_copied = arg.slot in context.lessons.uncopied
            return view
        shape = tuple(n or 0 for n in slot.shape)
        if math.prod(shape) > calls.MOST_IN_REGISTERS and not arg.weak:
            return view
        if arg.slot not in self.tensors:
            items = tuple(Number(x.value, arg.weak) for x in leaves(access.load(b, view, shape)))  # type: ignore[union-attr]
            self.tensors[arg.slot] = Tensor(shape, items), items, view
        return self.tensors[arg.slot][0]

    def _read_group(self, arg: GroupArg, name: str, path: Path) -> Any:
        if not is_struct(arg.kind):
            items = [
                self.read(item, f"{name}[{k}]", (*path, k)) for k, item in enumerate(arg.items)
            ]
            return List(items) if arg.kind is list else getattr(arg.kind, "_make", tuple)(items)
        pairs = zip(struct_fields(arg.kind), arg.items, strict=True)
        values = {key: self.read(item, f"{name}.{key}", (*path, key)) for key, item in pairs}
        struct = calls.make_struct(self.context, arg.kind, values)
        if struct_arrays.is_array(struct) and len(path) == 1:  # It may be one element.
            return struct_arrays.read(self.context, struct)
        return self._watched(struct, path)

    def _read_named(self, arg: NamedArg, name: str, path: Path) -> Dict | Struct:
        if arg.kind is dict:
            return Dict({k: self.read(item, f"{name}[{k!r}]", (*path, k)) for k, item in arg.items})
        values = {str(k): self.read(item, f"{name}.{k}", (*path, k)) for k, item in arg.items}
        self.context.captures.unbound.update((arg.kind, key) for key in arg.unbound)
        return self._watched(Struct(arg.kind, values), path)

    def _watched(self, struct: Struct, path: Path) -> Struct:
        self.structs[path] = struct, {key: cell.value for key, cell in struct.fields.items()}
        return struct

    def assigned(self) -> dict[Path, Any]:
        """Returns the new value of each field that was assigned."""
        return {
            (*path, key): cell.read()
            for path, (struct, before) in self.structs.items()
            for key, cell in struct.fields.items()
            if key not in before or cell.value is not before[key]
        }

    def write_back(self) -> None:
        """Stores each vector or matrix that was changed in place, so that the caller sees it."""
        for tensor, before, view in self.tensors.values():
            if tensor.cells[0].value is not before:
                access.write(self.context, view, tensor)
