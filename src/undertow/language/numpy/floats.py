"""Functions that depend on how floats are stored."""

import math
from typing import Any

import numpy as np

from undertow.language.elementwise import detach, where
from undertow.language.intrinsics import bitcast, copysign, graft, require
from undertow.language.numpy import implements
from undertow.language.numpy.elementwise import as_float
from undertow.language.numpy.primitives import as_array, item, map_elements, put

_MOST_PARTIALS = 2100  # No two of them share a bit, and float64 spans fewer than this.


def _power_of_two(exponent: Any) -> Any:
    return bitcast(np.int64(exponent + 1023) << 52, np.float64)


@implements("np.ldexp")
def _ldexp(x: Any, exponent: Any) -> Any:
    """It scales in three steps, of which only the last can round."""
    require(exponent.dtype.kind in "biu", TypeError, "the exponent of `ldexp` must be an integer")
    last = np.clip(np.int64(exponent), -1022, 1023)
    middle = np.clip(np.int64(exponent) - last, -1022, 1023)
    first = np.clip(np.int64(exponent) - last - middle, -1022, 1023)
    scaled = np.float64(x) * _power_of_two(first) * _power_of_two(middle) * _power_of_two(last)
    return as_float(x).dtype(scaled)


def _exponent(x: Any) -> Any:
    size = abs(np.float64(x))
    shift = where(size < 1e-300, 64, 0)  # This makes a subnormal number normal.
    found = (bitcast(size * _power_of_two(shift), np.int64) >> 52) - 1022 - shift
    return np.int32(where((size > 0) & np.isfinite(size), found, 0))


@implements("np.frexp")
def frexp(x: Any, /) -> Any:
    exponents = map_elements(_exponent, x)
    return np.ldexp(x, -exponents), exponents


@implements("np.modf")
def modf(x: Any, /) -> Any:
    x = map_elements(as_float, x)
    whole = np.trunc(x)
    return graft(np.copysign(np.where(np.isinf(x), 0, x - whole), x), x), whole


@implements("np.nextafter")
def _nextafter(x: Any, y: Any) -> Any:
    dtype = as_float(x + y).dtype
    x, y = dtype(x), dtype(y)
    integer = np.int64 if dtype.itemsize == 8 else np.int32 if dtype.itemsize == 4 else np.int16
    start = where(x == 0, copysign(x, y), x)
    step = integer(where((x == 0) | ((x < y) == (x > 0)), 1, -1))
    moved = bitcast(bitcast(start, integer) + step, dtype)
    return graft(where(x == y, y, where((x != x) | (y != y), dtype(math.nan), moved)), x)


@implements("np.spacing")
def _spacing(x: Any) -> Any:
    x = detach(as_float(x))
    return _nextafter(x, where(x < 0, -math.inf, math.inf)) - x


@implements("math.ldexp")
def ldexp_of_number(x: Any, i: Any, /) -> Any:
    return float(_ldexp(np.float64(x), i))


@implements("math.frexp")
def frexp_of_number(x: Any, /) -> Any:
    mantissa, exponent = frexp(np.float64(x))
    return float(mantissa), int(exponent)


@implements("math.modf")
def modf_of_number(x: Any, /) -> Any:
    fraction, whole = modf(np.float64(x))
    return float(fraction), float(whole)


@implements("math.nextafter")
def nextafter(x: Any, y: Any, /) -> Any:
    return float(_nextafter(np.float64(x), np.float64(y)))


@implements("math.ulp")
def ulp(x: Any, /) -> Any:
    size = abs(np.float64(x))
    return float(where(np.isinf(size), math.inf, min(_spacing(size), 2.0**971)))


@implements("math.remainder")
def remainder(x: Any, y: Any, /) -> Any:
    """It subtracts the nearest multiple of `y`, and of two the even one."""
    x, period = float(x), abs(float(y))
    down = math.fmod(x, period)
    is_odd = abs(math.fmod(x, 2 * period)) >= period
    gap = period - abs(down)
    goes_up = (gap < abs(down)) | ((gap == abs(down)) & is_odd)
    sign = copysign(1.0, detach(x))
    return where(goes_up, down - sign * period, graft(copysign(down, sign), down))


def _sum_and_error(x: Any, y: Any) -> Any:
    large, small = where(abs(x) < abs(y), y, x), where(abs(x) < abs(y), x, y)
    total = large + small
    return total, small - (total - large)


@implements("math.fsum")
def fsum(seq: Any, /) -> Any:
    """It keeps the exact sum as floats that rise in size, by Shewchuk's method."""
    values = as_array(seq)
    require(values.ndim == 1, TypeError, "`math.fsum` takes a sequence of numbers")
    rough = np.sum(values, dtype=np.float64)
    if not np.isfinite(rough):
        return float(rough)
    partials, count = np.zeros(min(len(values), _MOST_PARTIALS) + 1), 0
    for k in range(len(values)):
        carry, kept = np.float64(detach(item(values, (k,)))), 0
        for n in range(count):
            carry, error = _sum_and_error(carry, item(partials, (n,)))
            put(partials, (kept,), error)
            kept += int(error != 0)
        put(partials, (kept,), carry)
        count = kept + 1
    total, error = np.float64(0), np.float64(0)
    while count > 0 and error == 0:
        count -= 1
        total, error = _sum_and_error(total, item(partials, (count,)))
    # If that was a tie, the next partial breaks it.
    leans = (count > 0) & (np.sign(error) == np.sign(item(partials, (max(count - 1, 0),))))
    other = total + 2 * error
    return float(graft(where(leans & (other - total == 2 * error), other, total), rough))
