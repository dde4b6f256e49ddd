"""Funcs, their custom derivative rules, and transforms of them."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

from undertow.caching import cached_property
from undertow.frontend.definitions.annotations import (
    Annotation,
    NumberOf,
    defining_scope,
    parse_all,
)
from undertow.frontend.definitions.loading import (
    find_definition,
    may_have_changed,
    read_lines,
    with_private_names,
)
from undertow.frontend.definitions.matching import without_matches
from undertow.frontend.definitions.pickling import PicklesAsFunction
from undertow.frontend.definitions.source import Definition
from undertow.frontend.hooks import hooks

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Rules(NamedTuple):
    """The functions given to `jvp_of` and `vjp_of`."""

    jvp: Callable[..., Any] | None = None
    vjp: Callable[..., Any] | None = None
    vjp_takes_output: bool = False


class HasRules:
    """A function that `jvp_of` and `vjp_of` accept. Adding a rule replaces its `rules` object."""

    rules = Rules()


class Func(HasRules, PicklesAsFunction):
    """A Python function in the kernel language.

    If `checked` is false, neither it nor the funcs that it calls test their indices, or their casts
    of floats to integers. If `outline` is true, it stays a call in compiled code, and takes only
    numbers.
    """

    __name__: str
    __qualname__: str

    def __init__(
        self, py_func: Callable[..., Any], checked: bool = True, outline: bool = False
    ) -> None:
        py_func = without_numba(py_func)
        if not isinstance(py_func, types.FunctionType):
            raise TypeError(f"a kernel or func is made from a Python function, not {py_func!r}")
        functools.update_wrapper(self, py_func, updated=())
        self.py_func = py_func
        self.checked = checked
        self.outline = outline
        self.is_generator = inspect.isgeneratorfunction(py_func)
        self.rules = Rules()
        # The source is read now, because the file may be edited before the first call.
        self.lines = read_lines(py_func)
        self._lines_may_differ = may_have_changed(py_func)
        self._scope = defining_scope(py_func, py_func.__annotations__)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.py_func, follow_wrapped=False)

    @cached_property
    def definition(self) -> Definition:
        code = self.py_func.__code__
        found = find_definition(code, self.lines, self._lines_may_differ)
        return without_matches(with_private_names(found, code))

    @cached_property
    def annotations(self) -> dict[str, Annotation]:
        """The annotations that undertow understands, by parameter name."""
        return parse_all(self.py_func.__annotations__, self.py_func.__globals__, self._scope)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_generator:  # Its values are made one at a time, so Python runs it.
            return self.py_func(*args, **kwargs)
        return hooks.call_func(self, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _state(self) -> dict[str, Any]:
        names = "py_func", "checked", "outline", "rules", "lines", "_lines_may_differ", "_scope"
        return {name: getattr(self, name) for name in names}

    def _restore(self, **state: Any) -> None:
        type(self).__init__(self, state["py_func"])
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"<func {self.__qualname__}>"


class Helper(Func):
    """An undecorated function that a kernel calls. As in Python, `x: float` is only a comment."""

    @cached_property
    def annotations(self) -> dict[str, Annotation]:
        found = parse_all(self.py_func.__annotations__, self.py_func.__globals__, self._scope)
        return {name: each for name, each in found.items() if not isinstance(each, NumberOf)}


def without_numba(function: Any) -> Any:
    """Returns the Python function behind an `@njit` function, and anything else as it is."""
    is_numba = type(function).__module__.partition(".")[0] == "numba"
    return getattr(function, "py_func", function) if is_numba else function


class Transformed:
    """The result of applying a transform to `function`.

    `transform` is "grad", "value_and_grad", "jacobian" or "hessian". A kernel can call the result
    if `function` is a func, or is itself a `Transformed` that a kernel can call.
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
    """Gives `f` a forward rule, which maps `(*arguments, *tangents)` to `(value, tangent)`."""
    _require_rules(f, "jvp_of")

    def add(rule: Rule) -> Rule:
        f.rules = f.rules._replace(jvp=_prepare_rule(f, rule))
        return rule

    return add


def vjp_of(f: HasRules, output: bool = False) -> Callable[[Rule], Rule]:
    """Gives `f` a reverse rule, which maps `(*arguments, cotangent)` to each argument's cotangent.

    With `output`, the rule takes `(*arguments, value, cotangent)`.
    """
    _require_rules(f, "vjp_of")

    def add(rule: Rule) -> Rule:
        f.rules = f.rules._replace(vjp=_prepare_rule(f, rule), vjp_takes_output=output)
        return rule

    return add


def _prepare_rule(f: HasRules, rule: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the rule of a func a func too, so that its source is read now."""
    return Func(rule) if isinstance(f, Func) and isinstance(rule, types.FunctionType) else rule


def _require_rules(f: object, decorator: str) -> None:
    if not isinstance(f, HasRules):
        raise TypeError(
            f"{decorator} takes a function marked @ut.func or @ut.custom, not {f!r}; "
            "wrap it in one, and give the rule to that"
        )
