"""Control flow that depends on the data."""

import undertow as ut
from tests.programs.corpus import case, loss

N = ("n",)


def mapped(kernel, x):
    y = ut.zeros_like(x)
    kernel(x, y)
    return loss(y)


@ut.kernel
def _running_product(x, y):
    for i in ut.parallel(x.shape[0]):
        p = 1.0
        for k in range(i % 7):
            p *= x[(i + k) % x.shape[0]]
        y[i] = p


@case(N)
def dynamic_product(x):
    return mapped(_running_product, x)


@ut.kernel
def _newton(x, y):
    for i in ut.parallel(x.shape[0]):
        r = x[i] + 1.0
        while abs(r * r - x[i]) > 1e-5:
            r = 0.5 * (r + x[i] / r)
        y[i] = r


@case(N)
def newton(x):
    return mapped(_newton, x)


@ut.kernel
def _skip_and_stop(x, y):
    for i in ut.parallel(x.shape[0]):
        if i % 5 == 4:
            continue
        s = x[i]
        for k in range(40):
            if k % 3 == 1:
                continue
            s = s * 1.1 + ut.sin(s) * 0.1
            if s > 3.0:
                break
            s += 0.01 * x[i]
        y[i] = s


@case(N)
def break_and_continue(x):
    return mapped(_skip_and_stop, x)


@ut.func
def _first_above(a, limit):
    if a < 0.7:
        return a * a
    for k in range(1, 20):
        a = a * ut.sqrt(a + k)
        if a > limit:
            return ut.log(a)
    return a


@ut.kernel
def _early(x, y):
    for i in ut.parallel(x.shape[0]):
        y[i] = _first_above(x[i], 30.0) * x[i]


@case(N)
def early_return(x):
    return mapped(_early, x)


@ut.kernel
def _nested(x, y):
    for i in ut.parallel(x.shape[0]):
        before = ut.cos(x[i])
        s = before
        for a in range(i % 4 + 1):
            for b in range(a + 2, 0, -1):
                s = ut.tanh(s * x[i] + b * 0.1)
            s *= before + 1.0
        y[i] = s * before


@case(N)
def nested_loops(x):
    return mapped(_nested, x)


@ut.kernel
def _long(x, y):
    for i in ut.parallel(x.shape[0]):
        s = 0.3
        for _ in range(3000):
            s += 0.001 * ut.sin(s * x[i])
        y[i] = s


@case((3,), scales=False)
def long_loop(x):
    return mapped(_long, x)


@ut.kernel
def _rotate(x, y):
    for i in ut.parallel(x.shape[0]):
        a, b = x[i], 1.0
        for _ in range(i % 6):
            a, b = b, ut.sin(a) * b + a
        y[i] = a - 2.0 * b if 0.8 < x[i] <= 1.2 else a * b


@case(N)
def swapped_variables(x):
    return mapped(_rotate, x)


@ut.kernel
def _guarded(x, y):
    n = x.shape[0]
    for i in ut.parallel(n):
        if i + 1 < n and x[i + 1] > x[i]:
            y[i] = x[i + 1] * x[i - 1]
        elif i == 0 or x[i // 2] > 1.0:
            y[i] = x[-1] ** x[i]


@case(N)
def short_circuit_and_negative_index(x):
    return mapped(_guarded, x)


@ut.kernel
def _standardise(x, y):
    total = 0.0
    peak = 0.0
    for i in ut.parallel(x.shape[0]):
        total += x[i]
        peak = max(peak, x[i])
    centre = total / x.shape[0]
    for i in ut.parallel(x.shape[0]):
        y[i] = ut.exp(x[i] - peak) * (x[i] - centre)


@case(N)
def serial_code_between_parallel_loops(x):
    return mapped(_standardise, x)


@ut.kernel
def _every_function(x, y):
    for i in ut.parallel(x.shape[0]):
        a = x[i]
        s = (
            ut.tan(a * 0.5)
            + ut.asin(a * 0.5) * ut.acos(a * 0.4)
            + ut.atan(a)
            + ut.atan2(a, 2.0 - a)
        )
        s += ut.sinh(a) / ut.cosh(a * a) + ut.exp2(a) * ut.expm1(a) + ut.log2(a) * ut.log10(a)
        s += ut.log1p(a) + ut.rsqrt(a) + ut.cbrt(a) + ut.hypot(a, a * a) + ut.erf(a) + ut.lgamma(a)
        s += (
            ut.sigmoid(a)
            + ut.clamp(a, 0.8, 1.2)
            + ut.lerp(a, a * a, a)
            + ut.smoothstep(0.6, 1.4, a)
        )
        y[i] = s + ut.pow(a, a) + (a % 0.3) * ut.floor(a * 3.0) + ut.abs(a - 1.0) * ut.min(a, 1.1)


@case(N)
def every_function(x):
    return mapped(_every_function, x)
