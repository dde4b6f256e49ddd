"""Fits the polynomials of the transcendental functions, and writes them to `coefficients.py`.

Run `python tools/fit_coefficients.py`; it needs mpmath. Each fit is minimax in the relative error
of the whole function, which its weight expresses, and is found by Remez exchange on a grid.
"""

import itertools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 70
TARGET = Path(__file__).parents[1] / "src/undertow/language/math/coefficients.py"
LIMB_BITS, LIMBS = 48, 25
Real = Callable[[mp.mpf], mp.mpf]


class Fit(NamedTuple):
    meaning: str
    target: Real
    weight: Real  # an error in the polynomial is multiplied by this in the result
    interval: tuple[float, float]
    terms: tuple[int, int]  # these are the numbers of terms in f32 and in f64


def odd(name: str, f: Real, limit: float, terms: tuple[int, int]) -> Fit:
    """Returns the fit of an odd function whose slope at 0 is 1."""
    return Fit(
        f"{name}(x) = x + x^3 P(x^2)",
        lambda z: (f(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / f(mp.sqrt(z)),
        (0, limit**2),
        terms,
    )


def expm1_tail(x: mp.mpf) -> mp.mpf:
    return (mp.expm1(x) - x) / x**2


def atanh_tail(z: mp.mpf) -> mp.mpf:
    return 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def stirling_remainder(x: mp.mpf) -> mp.mpf:
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def about_root(meaning: str, f: Real, root: mp.mpf, span: tuple[float, float], terms: int) -> Fit:
    """Returns the fit of f(root + t) = t P(t). It is for f64 only, which serves f32 too."""
    return Fit(meaning, lambda t: f(root + t) / t, lambda t: t / f(root + t), span, (0, terms))


HALF_OCTAVE, QUARTER_TURN, ATANH_SPAN = (-0.3467, 0.3467), 0.81, (0, 0.1716**2)
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)
FITS = {
    "EXP": Fit(
        "exp(x) = 1 + x P(x)",
        lambda x: mp.expm1(x) / x,
        lambda x: abs(x) / mp.exp(x),
        HALF_OCTAVE,
        (5, 11),
    ),
    "EXPM1": Fit(
        "expm1(x) = x + x^2 P(x)", expm1_tail, lambda x: x**2 / mp.expm1(x), HALF_OCTAVE, (5, 10)
    ),
    "LOG1P": Fit(
        "log1p(x) = x + x^2 P(x)",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / mp.log1p(x),
        (-0.293, 0.4143),
        (8, 0),
    ),
    "ATANH": Fit("2 atanh(x) = 2 x + x^3 P(x^2)", atanh_tail, lambda z: z, ATANH_SPAN, (0, 7)),
    "ATANH_FINE": Fit(
        "2 atanh(x) = 2 x + 2 x^3 / 3 + x^5 P(x^2)",
        lambda z: (atanh_tail(z) - mp.mpf(2) / 3) / z,
        lambda z: z**2,
        ATANH_SPAN,
        (3, 7),
    ),
    "SIN": odd("sin", mp.sin, QUARTER_TURN, (3, 6)),
    "COS": Fit(
        "cos(x) = 1 + x^2 P(x^2)",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        (0, QUARTER_TURN**2),
        (4, 7),
    ),
    "TAN": odd("tan", mp.tan, QUARTER_TURN, (7, 15)),
    "ASIN": odd("asin", mp.asin, 0.5, (5, 12)),
    "ATAN": odd("atan", mp.atan, 1, (8, 20)),
    "SINH": odd("sinh", mp.sinh, 1, (3, 7)),
    "CBRT": Fit("cbrt(x) = P(x), roughly", mp.cbrt, lambda x: 1 / mp.cbrt(x), (0.35, 2.83), (5, 5)),
    "ERF": Fit(
        "erf(x) = x + x P(x^2)",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        (0, 1),
        (7, 12),
    ),
    "ERFC": Fit(
        "erfc(1 + t) = exp(P(t))",
        lambda t: mp.log(mp.erfc(1 + t)),
        lambda t: max(mp.erfc(1 + t), mp.exp(-5 * t - 2)),
        (0, 5),
        (7, 18),
    ),
    "LGAMMA_1": about_root("lgamma(1 + t) = t P(t)", mp.loggamma, 1, (-0.25, 0.5), 22),
    "LGAMMA_2": about_root("lgamma(2 + t) = t P(t)", mp.loggamma, 2, (-0.5, 1), 22),
    "DIGAMMA": about_root("psi(root + t) = t P(t)", mp.digamma, DIGAMMA_ROOT, (-0.47, 0.54), 22),
    "STIRLING": Fit(
        "lgamma(x) = (x - 1/2) (log(x) - 1) + (log(2 pi) - 1) / 2 + P(1 / x^2) / x",
        lambda z: stirling_remainder(1 / mp.sqrt(z)) / mp.sqrt(z),
        mp.sqrt,
        (0, 1 / 9),
        (0, 12),
    ),
}
CONSTANTS = {
    "HALF_PI": mp.pi / 2,
    "LN2": mp.ln2,
    "LOG2_E": 1 / mp.ln2,
    "LOG10_E": 1 / mp.ln10,
    "LOG10_2": mp.log10(2),
    "TWO_THIRDS": mp.mpf(2) / 3,
    "DIGAMMA_ROOT": DIGAMMA_ROOT,
}


def remez(fit: Fit, terms: int) -> tuple[list[mp.mpf], mp.mpf]:
    """Returns the coefficients, lowest first, and the greatest weighted error."""
    low, high = map(mp.mpf, fit.interval)
    count = 24 * terms
    grid = [low + (high - low) * mp.sinpi((k + 0.5) / (2 * count)) ** 2 for k in range(count)]
    values, weights = [fit.target(x) for x in grid], [abs(fit.weight(x)) for x in grid]
    nodes = [int((k + 0.4) * count / (terms + 1)) for k in range(terms + 1)]
    for _ in range(30):
        rows = [
            [*(grid[i] ** p for p in range(terms)), (-1) ** k / weights[i]]
            for k, i in enumerate(nodes)
        ]
        *coefficients, level = mp.lu_solve(rows, [values[i] for i in nodes])
        points = zip(grid, values, weights, strict=True)
        errors = [(y - mp.polyval(coefficients[::-1], x)) * w for x, y, w in points]
        worst = max(map(abs, errors))
        if worst < 1.01 * abs(level):
            break
        nodes = alternating_peaks(errors, terms + 1)
    return coefficients, worst


def alternating_peaks(errors: list[mp.mpf], count: int) -> list[int]:
    runs = itertools.groupby(range(len(errors)), lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def split(value: mp.mpf, dtype: type) -> tuple[float, ...]:
    """Returns three numbers of this type whose sum is `value`."""
    parts: list[float] = []
    for _ in range(3):
        parts.append(float(dtype(float(value - mp.fsum(parts)))))
    return tuple(parts)


def limbs() -> tuple[float, ...]:
    """Returns the binary digits of 2 / pi, in groups of LIMB_BITS."""
    with mp.workprec(LIMB_BITS * (LIMBS + 2)):
        digits = (mp.floor(mp.ldexp(2 / mp.pi, LIMB_BITS * (k + 1))) for k in range(LIMBS))
        return tuple(int(digit) % 2**LIMB_BITS / 2**LIMB_BITS for digit in digits)


def table(name: str, rows: dict[str, tuple[float, ...]]) -> str:
    return f"{name}: Table = {{{', '.join(f'{key}: {row}' for key, row in rows.items())}}}"


def main() -> None:
    types = {"F32": np.float32, "F64": np.float64}
    lines = [
        '"""tools/fit_coefficients.py writes this. Polynomials start at their constant term."""',
        "from undertow.ir.types import F32, F64, DType\n",
        "Table = dict[DType, tuple[float, ...]]\n",
        "# Each constant is given as a sum of three floats.",
    ]
    for name, value in CONSTANTS.items():
        lines.append(table(name, {key: split(value, dtype) for key, dtype in types.items()}))
    lines += ["\n# 2 / pi is the sum of TWO_OVER_PI[k] / 2 ** (k * LIMB_BITS).", f"{LIMB_BITS=}"]
    lines.append(f"TWO_OVER_PI = {limbs()}")
    series = mp.taylor(mp.rgamma, 1, 30)
    lines.append(
        "\n# This is the Taylor series of 1 / gamma(1 + t). Each term is a sum of two floats."
    )
    lines.append(f"RECIPROCAL_GAMMA = {tuple(split(c, np.float64)[:2] for c in series)}")
    for name, fit in FITS.items():
        rows = {}
        for (key, dtype), terms in zip(types.items(), fit.terms, strict=True):
            if terms:
                coefficients, error = remez(fit, terms)
                rows[key] = tuple(float(str(dtype(float(c)))) for c in coefficients)
                print(f"{name:12} {key} {float(error / np.finfo(dtype).eps):8.3f} eps")
        lines += [f"\n# {fit.meaning}", table(name, rows)]
    TARGET.write_text("\n".join(lines))
    subprocess.run([sys.executable, "-m", "ruff", "format", TARGET], check=True)


if __name__ == "__main__":
    main()
