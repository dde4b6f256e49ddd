"""The log-posterior of a Gaussian mixture under a Wishart prior."""

import math
from typing import Any

import undertow as ut
from benchmarks.gradbench.common import log_sum_exp, reals


@ut.func
def _log_likelihood(point: Any, weights: Any, means: Any, factors: Any) -> Any:
    k, d = means.shape
    scores, offset = ut.zeros(k, point.dtype), ut.zeros(d, point.dtype)
    for c in range(k):
        distance = 0.0
        for row in range(d):
            offset[row] = point[row] - means[c, row]
        for row in range(d):
            z = 0.0
            for column in range(row + 1):
                z += factors[c, row, column] * offset[column]
            distance += z * z
        scores[c] = weights[c] - distance / 2
    return log_sum_exp(scores)


@ut.kernel
def _posterior(alpha: Any, mu: Any, q: Any, lower: Any, x: Any, gamma: float, m: int) -> Any:
    """All but the constant terms."""
    k, d = mu.shape
    factors, weights = ut.zeros((k, d, d), x.dtype), ut.zeros(k, x.dtype)
    total = -len(x) * log_sum_exp(alpha)
    for c in ut.parallel(k):
        log_determinant, squares, position = 0.0, 0.0, 0
        for column in range(d):
            log_determinant += q[c, column]
            factors[c, column, column] = ut.exp(q[c, column])
            squares += ut.exp(2 * q[c, column])
            for row in range(column + 1, d):
                factors[c, row, column] = lower[c, position]
                squares += lower[c, position] ** 2
                position += 1
        weights[c] = alpha[c] + log_determinant
        total += m * log_determinant - gamma**2 / 2 * squares
    for i in ut.parallel(len(x)):
        total += _log_likelihood(x[i], weights, mu, factors)
    return total


def constant_terms(n: int, k: int, d: int, gamma: float, m: int) -> Any:
    nu = d + m + 1
    log_gamma = d * (d - 1) / 4 * math.log(math.pi)
    log_gamma += sum(math.lgamma((nu - j) / 2) for j in range(d))
    prior = nu * d * ut.log(gamma / math.sqrt(2)) - log_gamma
    return k * prior - n * d / 2 * math.log(2 * math.pi)


def objective(model: dict[str, Any], x: Any, gamma: float, m: int) -> Any:
    k, d = model["mu"].shape
    varying = _posterior(model["alpha"], model["mu"], model["q"], model["l"], x, gamma, m)
    return varying + constant_terms(len(x), k, d, gamma, m)


def arguments(given: Any) -> tuple[Any, ...]:
    model = {name: reals(given[name]) for name in ("alpha", "mu", "q", "l")}
    return model, reals(given["x"]), float(given["gamma"]), given["m"]


FUNCTIONS = {"objective": objective, "jacobian": ut.jit(ut.grad(objective))}
