"""Traces calls of funcs, of functions defined in a kernel, and of the classes of structs.

Arguments are bound and checked against their annotations, and the body of a function is inlined.
"""

import ast
import dataclasses
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from undertow.frontend.arrays import access, struct_arrays, tensors
from undertow.frontend.definitions.annotations import (
    Annotation,
    ArrayOf,
    ConstOf,
    NumberOf,
    ValueOf,
    packed_size,
    struct_fields,
)
from undertow.frontend.definitions.func import Func, Transformed
from undertow.frontend.definitions.source import Definition, body_of, facts, returns_none, sums
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context, Frame
from undertow.frontend.values.traced import (
    DEAD,
    PARTIAL_SUM,
    UNASSIGNED,
    Cell,
    Dict,
    Kind,
    MaybeAssigned,
    Mutable,
    Optional,
    Scalar,
    Scoped,
    Struct,
    Tensor,
    Unusable,
    View,
    describe,
    freeze,
    kind_of,
    known,
    leaves,
    map_leaves,
    mutables,
)

Parameter = inspect.Parameter
# A matrix argument with more items stays in memory, so that its arithmetic becomes loops.
MOST_IN_REGISTERS = 144


@dataclass(eq=False)
class Closure(Scoped):
    """A `lambda` or `def` inside a kernel."""

    node: Definition
    frame: Frame
    signature: inspect.Signature
    description = "a function"

    @classmethod
    def define(cls, context: Context, node: Definition) -> "Closure":
        args = node.args
        if args.kwarg:
            raise Unsupported(f"a function inside a kernel cannot take `**{args.kwarg.arg}`")
        names = [arg.arg for arg in args.posonlyargs + args.args]
        defaults = [Parameter.empty] * (len(names) - len(args.defaults))
        defaults += [context.evaluate(default) for default in args.defaults]
        parameters = [
            Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)
            for name, default in zip(names, defaults, strict=True)
        ]
        if args.vararg:
            parameters.append(Parameter(args.vararg.arg, Parameter.VAR_POSITIONAL))
        for arg, given in zip(args.kwonlyargs, args.kw_defaults, strict=True):
            default = context.evaluate(given) if given else Parameter.empty
            parameters.append(Parameter(arg.arg, Parameter.KEYWORD_ONLY, default=default))
        # The copy of the frame shares its variables, so the closure sees later assignments. It also
        # keeps the variables of a comprehension after that has ended.
        return cls(node, replace(context.frame), inspect.Signature(parameters))


def bind(
    signature: inspect.Signature, name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise mistyped(f"wrong arguments to `{name}`: {error}") from None


def written_name(context: Context, function: Any) -> str:
    """Returns the name by which the user's code calls `function`, such as `np.fft.fft`."""
    node = context.path[-1] if context.path else None
    if isinstance(node, ast.Call) and not context.frame.is_library:
        return ast.unparse(node.func)
    return str(getattr(function, "__name__", function))


def bind_func(
    context: Context, func: Func, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Returns the value of each parameter, in order."""
    given = bind(func.signature, func.__name__, args, kwargs).arguments
    values = {}
    for name, parameter in func.signature.parameters.items():
        if parameter.kind is Parameter.VAR_KEYWORD:
            if not context.frames:
                raise Unsupported(
                    f"`{func.__name__}` cannot take `**{name}`", "name each parameter"
                )
            values[name] = Dict(given.get(name, {}))
            continue
        if parameter.kind is Parameter.VAR_POSITIONAL:
            values[name] = given.get(name, ())
            continue
        value = given[name] if name in given else context.captures.constant(parameter.default, name)
        if value is not None or parameter.default is not None:
            subject = f"argument `{name}` of `{func.__name__}`"
            value = conform(context, value, func.annotations.get(name), subject)
        values[name] = value
    return values


def conform(context: Context, value: Any, annotation: Annotation | None, subject: str) -> Any:
    """Returns `value` as `annotation` reads it, or refuses it. Errors call it `subject`."""
    b = context.b
    if annotation is None or value is UNASSIGNED:
        return value
    if isinstance(annotation, NumberOf):
        if isinstance(value, View) and not value.extents:
            value = access.load(b, value)
        if isinstance(value, Scalar) and annotation.accepts(*kind_of(value)):
            return numbers.as_kind(b, value, Kind(annotation.dtype)) if annotation.dtype else value
    elif isinstance(annotation, ArrayOf):
        if isinstance(value, View) and annotation.accepts(value.dtype, value.extents):
            view = _with_element(context, value, annotation.element)
            return struct_arrays.unpacked(b, view, annotation.struct) if annotation.struct else view
        if struct_arrays.is_array(value) and value.kind.__element__ is annotation.struct:
            if annotation.rank in (None, len(struct_arrays.shape_of(b, value))):
                return value
    elif isinstance(annotation, ValueOf):
        if isinstance(value, View) and math.prod(annotation.shape) > MOST_IN_REGISTERS:
            access.require_shape(b, value, annotation.shape)
            return value
        if isinstance(value, View) and value.small_shape is None and value.extents:
            loaded = tensors.operand(b, value, annotation.shape)
            return Tensor(annotation.shape, tensors.items_of(loaded), [value.memory])
        if isinstance(value, View) and value.small_shape == annotation.shape:
            return value
        if isinstance(value, Tensor) and value.shape == annotation.shape:
            return value
    elif isinstance(annotation, ConstOf):
        fixed = value if isinstance(value, str | tuple) else known(value)
        kinds = (int, float) if annotation.kind is float else annotation.kind
        if isinstance(fixed, kinds) and all(known(x) is not None for x in leaves(value)):
            return fixed
        if isinstance(value, Scalar) and fixed is None:
            raise mistyped(f"{subject} must be known when compiling, as it is a {annotation!r}")
    elif isinstance(value, Struct) and issubclass(value.kind, annotation.kind):
        return value
    elif isinstance(value, Tensor | View) and (size := packed_size(annotation.kind)):
        packed = conform(context, value, ValueOf((size,)), subject)
        made = struct_arrays.from_numbers(
            iter(tensors.items_of(tensors.operand(b, packed))), annotation.kind
        )
        return freeze(made, "is a copy of the numbers of a vector", "change a `.copy()` of it")
    raise mistyped(f"{subject} must be {annotation!r}, not {describe(value)}")


def _with_element(context: Context, view: View, element: tuple[int, ...]) -> View:
    """Returns `view` as an array of vectors or matrices of the shape `element`."""
    if not element:
        return view
    if view.extents[-len(element) :] != element:
        raise mistyped(
            f"the last extents of {view.label} must be known when compiling to be {element}",
            "annotate the kernel's own parameter in the same way",
        )
    return replace(view, element=len(element))


def construct(context: Context, kind: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Struct:
    """Traces a call of a struct class, a dataclass or an ordinary class."""
    if _has_own_initialiser(kind):
        if kind.__new__ is not object.__new__ or kind.__setattr__ is not object.__setattr__:
            raise Unsupported(f"a kernel cannot make a `{kind.__name__}`", "make it on the host")
        made = _initialised(context, Struct(kind, {}), kind.__init__, *args, **kwargs)
        declared = struct_fields(kind) if hasattr(kind, "__dataclass_fields__") else {}
        made.fields = {k: made.fields[k] for k in declared if k in made.fields} | made.fields
        made.cells = tuple(made.fields.values())
        return made
    values = bind(inspect.signature(kind), kind.__name__, args, kwargs).arguments
    for field in dataclasses.fields(kind):
        if field.name not in values and inspect.isfunction(field.default_factory):
            values[field.name] = context.call(field.default_factory, (), {})
        elif field.name not in values:
            factory = field.default_factory
            default = field.default if factory is dataclasses.MISSING else factory()
            default = UNASSIGNED if default is dataclasses.MISSING else default
            values[field.name] = map_leaves(
                context.captures.constant(default, field.name), _identity
            )
    made = make_struct(context, kind, values)
    return (
        _initialised(context, made, kind.__post_init__) if hasattr(kind, "__post_init__") else made
    )


def _has_own_initialiser(kind: Any) -> bool:
    """Returns whether a class has an `__init__` in Python, other than the one of a dataclass."""
    code = getattr(getattr(kind.__init__, "py_func", kind.__init__), "__code__", None)
    return code is not None and code.co_filename != "<string>"


def _initialised(
    context: Context, made: Struct, method: Any, /, *args: Any, **kwargs: Any
) -> Struct:
    made.is_being_made = True
    context.call(method, (made, *args), kwargs)
    made.is_being_made = False
    for cell in made.cells:
        if isinstance(cell.value, MaybeAssigned):
            hint = "assign it on every path"
            context.write(cell, Unusable(f"may not be set by `{method.__name__}`", hint))
    return made


def named_tuple(context: Context, kind: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Traces a call of the named tuple class `kind`."""
    given = bind(inspect.signature(kind), kind.__name__, args, kwargs).arguments
    return kind._make(
        given[name]
        if name in given
        else context.captures.constant(kind._field_defaults[name], name)
        for name in kind._fields
    )


def replace_fields(context: Context, struct: Any, /, **changes: Any) -> Struct:
    """Traces `dataclasses.replace`."""
    if not (isinstance(struct, Struct) and dataclasses.is_dataclass(struct.kind)):
        raise mistyped(f"`replace` takes a struct, not {describe(struct)}")
    kept = {f.name: struct.fields[f.name].read() for f in dataclasses.fields(struct.kind) if f.init}
    return construct(context, struct.kind, (), kept | changes)


def _identity(value: Any) -> Any:
    return value


def make_struct(context: Context, kind: Any, values: dict[str, Any]) -> Struct:
    """Returns a struct with these fields, each checked against its annotation."""
    fields = {
        name: conform(context, values[name], annotation, f"field `{name}` of `{kind.__name__}`")
        for name, annotation in struct_fields(kind).items()
    }
    for part in mutables(tuple(fields.values())):
        part.is_element = False
    return Struct(kind, fields)


def inline(
    context: Context,
    function: Func | Closure,
    values: dict[str, Any],
    rewritten: Definition | None = None,
    consumer: ast.For | None = None,
) -> Any:
    """Traces the body of `function` here, and returns its result, which may be `Unusable`.

    A generator comes with its `rewritten` definition, and with the loop that is its `consumer`.
    """
    if isinstance(function, Func):
        func, node, enclosing = function, function.definition, None
    else:
        func, node, enclosing = function.frame.func, function.node, function.frame
    # Entering a func again with other functions as its arguments is not recursion.
    given = [id(x) for x in values.values() if isinstance(x, Func | Transformed | Closure)]
    identity = (func, node, *given)
    if any(frame.identity == identity and not frame.is_library for frame in context.frames):
        raise Unsupported(f"`{func.__name__}` is recursive, and kernels cannot be", "write a loop")

    node = rewritten or node
    body_facts = facts(node)
    variables = {name: Cell(UNASSIGNED, name) for name in (*body_facts.bound, *body_facts.updated)}
    for name in variables.keys() & {PARTIAL_SUM, *sums(node)}:
        variables[name].is_sum = True
    variables |= {name: Cell(value, name) for name, value in values.items()}
    loaded = tuple(x for x in values.values() if isinstance(x, Mutable) and x.is_element)
    elements = {part: part.frozen for part in mutables(loaded)}
    for element in elements:
        freeze(
            element,
            "is an element of an array, `a[i]`, passed as an inout argument",
            "write `p = a[i]`, pass `p`, and store it back with `a[i] = p`; "
            "only if the array should not change, pass `a[i].copy()`",
        )
    loc, checked = context.b.loc, context.checked
    frame = Frame(
        func, node, variables, loc if context.frames else context.site, enclosing, identity
    )
    frame.result.may_be_none = returns_none(node) and not frame.is_library
    frame.consumer = (context.frame, consumer) if consumer else None
    context.frames.append(frame)
    context.checked = checked and func.checked
    context.run([*body_of(node), ast.Return(None, lineno=node.end_lineno or node.lineno)])
    context.frames.pop()
    context.b.loc, context.checked = loc, checked
    for element, frozen in elements.items():
        element.frozen = frozen
    if frame.returned.value is False and context.frames:
        return Unusable("does not exist, since it always raises for arguments such as these")
    result = frame.result.value
    if isinstance(result, MaybeAssigned):
        return Optional(result.assigned, result.value)
    return None if result is DEAD else result
