"""Funcs, their custom derivative rules, and transforms of them."""

import functools
import inspect
import linecache
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

from undertow.frontend.definitions.annotations import Annotation, defining_scope, parse_all
from undertow.frontend.definitions.pickling import PicklesAsFunction
from undertow.frontend.definitions.source import Definition, find_definition
from undertow.frontend.hooks import hooks

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Rules(NamedTuple):
    """The functions given to `jvp_of` and `vjp_of`."""

    jvp: Callable[..., Any] | None = None
    vjp: Callable[..., Any] | None = None
    vjp_takes_output: bool = False


class HasRules:
    """Something that `jvp_of` and `vjp_of` apply to. Adding a rule replaces `rules`."""

    rules = Rules()


class Func(HasRules, PicklesAsFunction):
    """A Python function in the kernel language.

    Without `checked`, neither it nor what it calls tests indices or casts of floats to integers.
    With `outline`, it stays a call in compiled code, and takes only numbers.
    """

    __name__: str
    __qualname__: str

    def __init__(
        self, py_func: Callable[..., Any], checked: bool = True, outline: bool = False
    ) -> None:
        if not isinstance(py_func, types.FunctionType):
            raise TypeError(f"a kernel or func is made from a Python function, not {py_func!r}")
        functools.update_wrapper(self, py_func, updated=())
        self.py_func = py_func
        self.checked = checked
        self.outline = outline
        self.rules = Rules()
        # Read now: by the first call, the file may have been edited.
        linecache.checkcache(py_func.__code__.co_filename)
        self.lines = linecache.getlines(py_func.__code__.co_filename, py_func.__globals__)
        self._scope = defining_scope(py_func, py_func.__annotations__)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.py_func, follow_wrapped=False)

    @functools.cached_property
    def definition(self) -> Definition:
        return find_definition(self.py_func.__code__, self.lines)

    @functools.cached_property
    def annotations(self) -> dict[str, Annotation]:
        """The annotations that undertow understands, by parameter name."""
        return parse_all(self.py_func.__annotations__, self.py_func.__globals__, self._scope)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return hooks.call_func(self, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _state(self) -> dict[str, Any]:
        names = "py_func", "checked", "outline", "rules", "lines", "_scope"
        return {name: getattr(self, name) for name in names}

    def _restore(self, **state: Any) -> None:
        type(self).__init__(self, state["py_func"])
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"<func {self.__qualname__}>"


class Transformed:
    """`transform` of `function`. A kernel can call it if `function` is a func or another of these.

    `transform` is "grad", "value_and_grad", "jacobian" or "hessian".
    """

    def __init__(
        self,
        transform: str,
        function: Any,
        argnums: int | tuple[int, ...] = 0,
        has_aux: bool = False,
    ) -> None:
        self.transform = transform
        self.function = function
        self.argnums = argnums
        self.has_aux = has_aux


@overload
def func(f: Callable[..., Any], /) -> Func: ...
@overload
def func(
    *, checked: bool = True, outline: bool = False
) -> Callable[[Callable[..., Any]], Func]: ...
def func(
    f: Callable[..., Any] | None = None, /, *, checked: bool = True, outline: bool = False
) -> Func | Callable[[Callable[..., Any]], Func]:
    """Marks a function that kernels call. It can be called from Python too."""
    if f is None:
        return lambda f: Func(f, checked, outline)
    return Func(f, checked, outline)


def jvp_of(f: HasRules) -> Callable[[Rule], Rule]:
    """Gives `f` a forward rule: `(*arguments, *tangents)` to `(value, tangent)`."""
    _require_rules(f, "jvp_of")

    def add(rule: Rule) -> Rule:
        f.rules = f.rules._replace(jvp=_stored(f, rule))
        return rule

    return add


def vjp_of(f: HasRules, output: bool = False) -> Callable[[Rule], Rule]:
    """Gives `f` a reverse rule: `(*arguments, cotangent)` to one cotangent for each argument.

    With `output`, the rule takes `(*arguments, value, cotangent)`.
    """
    _require_rules(f, "vjp_of")

    def add(rule: Rule) -> Rule:
        f.rules = f.rules._replace(vjp=_stored(f, rule), vjp_takes_output=output)
        return rule

    return add


def _stored(f: HasRules, rule: Callable[..., Any]) -> Callable[..., Any]:
    """The rule of a func is a func, which keeps its source."""
    return Func(rule) if isinstance(f, Func) and isinstance(rule, types.FunctionType) else rule


def _require_rules(f: object, decorator: str) -> None:
    if not isinstance(f, HasRules):
        raise TypeError(
            f"{decorator} takes a function marked @ut.func or @ut.custom, not {f!r}; "
            "wrap it in one, and give the rule to that"
        )
