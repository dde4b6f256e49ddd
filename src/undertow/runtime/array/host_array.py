"""`ut.Array`, and conversions between spans and the arrays that users hold."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from undertow.errors import DifferentiationError, users_line
from undertow.frontend.definitions.annotations import ArrayOf, array_of
from undertow.frontend.definitions.builtin import as_dtype
from undertow.frontend.definitions.vector import vector
from undertow.ir.types import FROM_NUMPY, DType
from undertow.runtime.array import copying, indexing, kernels, operations
from undertow.runtime.devices import device_among, require_device
from undertow.runtime.launch.dispatch import for_python, inspect_values, is_recording, outermost
from undertow.runtime.memory import dlpack, foreign, host_memory
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Borrowed, Span, allocate


def _operator(f: Any, reflected: bool = False) -> Callable[["Array", Any], Any]:
    def method(self: "Array", other: Any) -> Any:
        if type(other) is Array:
            operands = [self._span, other._span]
        elif type(other) is float or is_operand(other):
            operands = [self._span, as_operand(other)]
        else:
            return NotImplemented
        return wrap(operations.combine(f, operands[::-1] if reflected else operands))

    return method


def _in_place(f: Any) -> Callable[["Array", Any], Any]:
    def method(self: "Array", other: Any) -> Any:
        if not self.shape or not is_operand(other):  # A number is rebound, as in Python.
            return NotImplemented
        operations.combine(f, [self._span, as_operand(other)], self._span)
        return self

    return method


def _arithmetic(f: Any) -> tuple[Callable[["Array", Any], Any], ...]:
    """Returns the plain, reflected and in-place methods of an operator."""
    return _operator(f), _operator(f, reflected=True), _in_place(f)


def _comparison(f: Any, python: Callable[[Any, Any], Any]) -> Callable[["Array", Any], Any]:
    whole = _operator(f)

    def method(self: "Array", other: Any) -> Any:
        is_number = not (self.shape or self._span.storage.is_traced)
        if is_number and isinstance(other, int | float | complex | np.generic):
            return python(host_memory.read_number(self._inspected()), other)
        return whole(self, other)

    return method


class Array:
    """A view of memory that can be differentiated. One of rank 0 acts as a number.

    Make one with `ut.asarray`, `ut.zeros` and the like. `ut.Array[ut.f32, 2]` is an annotation.
    """

    __slots__ = ("__weakref__", "_span")
    __annotation__ = ArrayOf()
    _span: Span
    # `runtime/numpy` supplies these, and the other methods that NumPy also has as functions.
    __array_ufunc__: ClassVar[Callable[..., Any]]
    __array_function__: ClassVar[Callable[..., Any]]
    __getitem__: ClassVar[Callable[["Array", Any], "Array"]]
    __setitem__: ClassVar[Callable[["Array", Any, Any], None]]
    __matmul__: ClassVar[Callable[["Array", Any], "Array"]]
    __rmatmul__: ClassVar[Callable[["Array", Any], "Array"]]
    sum: ClassVar[Callable[..., "Array"]]
    mean: ClassVar[Callable[..., "Array"]]
    min: ClassVar[Callable[..., "Array"]]
    max: ClassVar[Callable[..., "Array"]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a ut.Array with ut.asarray, ut.zeros, ut.ones, ut.full or ut.empty")

    def __class_getitem__(cls, key: Any) -> ArrayOf:
        return array_of(key)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._span.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._span.layout.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._span.layout.size

    @property
    def device(self) -> str:
        return self._span.storage.device

    @property
    def real(self) -> "Array":
        """A view of the real parts."""
        return wrap(self._span.part(0)) if self.dtype.kind == "c" else self

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> "Array":
        """A view of the imaginary parts. For a real array, it is read-only zeros."""
        if self.dtype.kind == "c":
            return wrap(self._span.part(1))
        zeros = copying.zeros(self._span.layout.packed(), self.device)
        zeros.writeable = False
        return wrap(zeros)

    @imag.setter
    def imag(self, value: Any) -> None:
        self.imag[...] = value

    def conjugate(self) -> "Array":
        return wrap(kernels.elementwise(np.conjugate, [self._span]))

    conj = conjugate

    @property
    def T(self) -> "Array":
        return self.transpose()

    def transpose(self, *axes: Any) -> "Array":
        """Returns a view with the axes in this order, which by default is reversed."""
        given = range(self.ndim)[::-1] if axes in ((), (None,)) else _extents(axes)
        order = normalize_axis_tuple(given, self.ndim)
        if len(order) != self.ndim:
            raise ValueError(f"axes {order} are not all those of an array of shape {self.shape}")
        return wrap(indexing.transpose(self._span, order))

    def reshape(self, *shape: Any) -> "Array":
        """Returns a view if the strides allow one, and otherwise a copy. One extent may be -1."""
        return wrap(indexing.reshape(self._span, _extents(shape)))

    def ravel(self) -> "Array":
        return self.reshape(-1)

    def flatten(self) -> "Array":
        return self.copy().reshape(-1)

    def copy(self) -> "Array":
        return wrap(copying.copy(self._span))

    def astype(self, dtype: Any) -> "Array":
        out = allocate(dense(require_dtype(dtype), self.shape), self.device)
        copying.assign(out, self._span)
        return wrap(out)

    def to(self, device: str) -> "Array":
        """Returns a copy on `device`, or the array itself if it is there already."""
        span = copying.moved(self._span, require_device(device))
        return self if span is self._span else wrap(span)

    def any(self, axis: Any = None) -> Any:
        return host_memory.peek(self._inspected()).any(axis)

    def all(self, axis: Any = None) -> Any:
        return host_memory.peek(self._inspected()).all(axis)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Array"]:
        return map(self.__getitem__, range(len(self)))

    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder)
    __pow__, __rpow__, __ipow__ = _arithmetic(np.power)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift)
    __lt__ = _comparison(np.less, operator.lt)
    __le__ = _comparison(np.less_equal, operator.le)
    __gt__ = _comparison(np.greater, operator.gt)
    __ge__ = _comparison(np.greater_equal, operator.ge)
    __eq__ = _comparison(np.equal, operator.eq)
    __ne__ = _comparison(np.not_equal, operator.ne)

    def __neg__(self) -> "Array":
        return wrap(kernels.elementwise(np.negative, [self._span]))

    def __pos__(self) -> "Array":
        return self.copy()

    def __abs__(self) -> "Array":
        return wrap(kernels.elementwise(np.absolute, [self._span]))

    def __invert__(self) -> "Array":
        return wrap(kernels.elementwise(np.invert, [self._span]))

    def __imatmul__(self, other: Any) -> "Array":
        self[...] = self @ other
        return self

    def __bool__(self) -> bool:
        return bool(host_memory.peek(self._inspected()))

    def __repr__(self) -> str:
        return "Array" + repr(host_memory.peek(self._span)).removeprefix("array")

    def __str__(self) -> str:
        return str(host_memory.peek(self._span))

    def __format__(self, spec: str) -> str:
        return format(host_memory.peek(self._span), spec)

    def __copy__(self) -> "Array":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "Array":
        return self.copy()

    def _inspected(self) -> Span:
        """Returns the span, for a test of its contents that has no derivative."""
        return for_python(inspect_values(self._span))

    def _require_constant(self, route: str) -> Span:
        """Returns the span, unless it is active. Every conversion of the contents calls this."""
        if self._span.known().is_active:
            raise DifferentiationError(
                f"{route} would lose the derivative of a value that is being differentiated",
                users_line(),
                "a @ut.kernel compiles NumPy code as it is; outside one, make the array with "
                "ut.zeros, or write a @ut.custom function with a rule; if its derivative is meant "
                "to be 0, call ut.detach first",
            )
        return self._span

    def _number(self, route: str) -> Any:
        if self.size != 1:
            raise TypeError(f"{route} takes an array of one element, not of shape {self.shape}")
        return host_memory.read_number(for_python(self._require_constant(route)))

    def __float__(self) -> float:
        return float(self._number("conversion to a Python float").item())

    def __complex__(self) -> complex:
        return complex(self._number("conversion to a Python complex"))

    def __int__(self) -> int:
        return int(self._number("int()"))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._number("round()").item(), digits)

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"an array of {self.dtype} and shape {self.shape} is not an integer")
        return int(self)

    def item(self) -> Any:
        return self._number(".item()").item()

    def tolist(self) -> Any:
        return host_memory.peek(for_python(self._require_constant(".tolist()"))).tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        span = self._require_constant("conversion to a NumPy array")
        if copy is False and self.device != "cpu":
            raise ValueError(
                f"an array on {self.device} cannot become a NumPy array without a copy"
            )
        contents = host_memory.peek(span) if copy else host_memory.export(span)
        return np.array(contents, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        span = self._require_constant("DLPack")
        if self.device == "cpu":
            return foreign.to_dlpack(host_memory.export(span), **options)
        if (wanted := options.get("dl_device")) and tuple(wanted) != self.__dlpack_device__():
            if options.get("copy") is False:
                raise BufferError(f"an array on {self.device} cannot leave it without a copy")
            return self.to("cpu").__dlpack__(**options | {"stream": None})
        span = copying.copy(span) if options.get("copy") else span
        return dlpack.export(span, options.get("stream"), options.get("max_version"))

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return asarray, (
            host_memory.peek(self._require_constant("pickling")).copy(),
            None,
            self.device,
        )


def wrap(span: Span) -> Array:
    array = object.__new__(Array)
    array._span = span
    if type(storage := span.storage) is Borrowed:
        storage.arrays[id(array)] = array
    return array


def _extents(given: Sequence[Any]) -> tuple[int, ...]:
    """Returns the integers of a call such as `f(2, 3)` or `f((2, 3))`."""
    if len(given) == 1 and isinstance(given[0], tuple | list | np.ndarray):
        given = list(given[0])
    return tuple(map(operator.index, given))


def require_dtype(dtype: Any) -> DType:
    if found := as_dtype(dtype):
        return found
    raise TypeError(
        f"`dtype` must be a bool, integer, float or complex dtype such as ut.f32, not {dtype!r}"
    )


def is_operand(x: object) -> bool:
    numeric = (Array, int, float, complex, np.generic, list, tuple, range)
    return isinstance(x, numeric) or foreign.kind_of(x) is not None


def as_operand(x: Any, name: str = "an operand") -> Any:
    """Returns a Python or NumPy number as it is, and anything else as a span."""
    kind = type(x)
    if kind in (float, bool, complex) or (isinstance(x, np.generic) and x.dtype in FROM_NUMPY):
        return x
    if isinstance(x, int):
        if not -(1 << 63) <= x < 1 << 63:
            raise OverflowError(f"{name} is {x}, which does not fit in 64 bits")
        return int(x)
    return float(x) if isinstance(x, float) else as_span(x, name)


def as_span(x: Any, name: str = "an operand") -> Span:
    """Returns a span of any kind of array, or of a copy of a number or of nested lists."""
    if type(x) is Array:
        return x._span
    if type(x) is np.ndarray:
        return foreign.plain_span(x, name)
    if type(x) in kernels.PYTHON_NUMBERS:
        span = allocate(dense(kernels.PYTHON_NUMBERS[type(x)], (), "weak"))
        host_memory.write_number(span, x)
        return span
    if kind := foreign.kind_of(x):
        return kind.device_span(x, name) or foreign.plain_span(kind.to_numpy(x, name), name)
    if isinstance(x, list | tuple) and any(
        item.is_active or is_recording() for item in _spans_in(x)
    ):
        return stack([as_span(item, name) for item in x])
    array = np.array(x)
    if array.dtype not in FROM_NUMPY:
        raise TypeError(f"{name} must be an array or a number, not {type(x).__name__}")
    return copying.copy(foreign.plain_span(array, name))


def _spans_in(items: Iterable[Any]) -> Iterator[Span]:
    for item in items:
        if type(item) is Array:
            yield item._span
        elif isinstance(item, list | tuple):
            yield from _spans_in(item)


def stack(spans: Sequence[Span]) -> Span:
    shapes = {span.shape for span in spans}
    if len(shapes) != 1:
        raise ValueError(f"arrays to stack must have one shape, not {sorted(shapes)}")
    layout = dense(operations.promote(spans), (len(spans), *shapes.pop()))
    out = allocate(layout, device_among(spans))
    for k, span in enumerate(spans):
        copying.assign(indexing.view(out, (k,)), span)
    return out


def asarray(x: Any, dtype: Any = None, device: str | None = None) -> Array:
    """Returns a `ut.Array` over the memory of `x`, or over a copy if `x` is no array of that dtype.

    You promise not to change that memory by any other route while a derivative may need it: from
    its first use under a transform until the last pullback. `debug=True` checks the promise.
    """
    if type(x) is Array:
        array = x
    elif kind := foreign.kind_of(x):
        array = wrap(foreign.adopt(x, kind, "the argument of ut.asarray"))
    else:
        span = as_span(x, "the argument of ut.asarray")
        array = wrap(span.seen_as(dense(span.layout.dtype, span.shape)))
    if dtype is not None and require_dtype(dtype) is not array._span.layout.dtype:
        array = array.astype(dtype)
    return array if device is None else array.to(device)


def kind_among(values: Iterable[Any]) -> foreign.Kind | None:
    """Returns the kind of array that a result of these values has, or None for `ut.Array`."""
    found: foreign.Kind = foreign.NUMPY
    for value in values:
        if type(value) is Array:
            return None
        if (kind := foreign.kind_of(value)) and kind is not foreign.NUMPY:
            if (hook := foreign.interception.hook) and hook(value):
                return None
            found = kind if found is foreign.NUMPY else found
    return found


def deliver(span: Span, kind: foreign.Kind | None) -> Any:
    """Returns a result as an array of `kind`, or as a `ut.Array` if it is active."""
    if span.source is not None:
        span = copying.copy(span)
    if span.storage.is_traced and kind is foreign.NUMPY and not span.shape and is_recording():
        # It stands for a NumPy number, which is not weak, unless a derivative may follow it.
        around = (*span.storage.shadows, *getattr(outermost(), "hidden", ()))
        if not span.layout.dtype.is_inexact or all(each.is_recorder for each in around):
            span = span.seen_as(dense(span.layout.dtype, ()))
    if kind is None or span.is_active or span.storage.is_traced:
        copying.settle(span)
        return wrap(span)
    layout = span.layout
    if kind is foreign.NUMPY and not layout.shape:
        return host_memory.read_number(span)
    if kind is foreign.NUMPY and layout.role != "array":
        return vector(host_memory.peek(span), layout.role == "weak")
    if span.storage.device != "cpu":
        is_usual = span.writeable and min(layout.strides, default=0) >= 0
        return kind.from_device(wrap(span if is_usual else copying.copy(span)))
    return kind.from_numpy(host_memory.export(span))
