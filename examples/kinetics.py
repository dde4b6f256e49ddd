"""Rates of a stiff reaction are fitted. Run `python -m examples.kinetics`; it writes kinetics.png.

Robertson's three rates span nine orders of magnitude. A Rosenbrock method steps through them, with
a Jacobian that it takes inside the kernel and a step that follows its error. `least_squares` gets
the Jacobian of that whole loop, from one run that carries a direction for each rate.
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import least_squares

import undertow as ut

RATES = np.array([0.04, 3e7, 1e4])
TIMES = np.logspace(-4, 4, 33)
UNITS = np.array([1, 3.6e-5, 1])  # Each species reaches about this concentration.
TOLERANCE, NOISE = 1e-5, 0.01
GAMMA = 1 + 0.5**0.5  # With it, the method damps the fastest reactions completely.


@ut.func
def reaction(y, rates):
    decay, pairing, return_flow = rates[0] * y.x, rates[1] * y.y**2, rates[2] * y.y * y.z
    return ut.vec(return_flow - decay, decay - pairing - return_flow, pairing)


@ut.func
def step(y, h, rates):
    """Returns the state after a step of second order, and its gap from one of first order."""
    matrix = ut.eye(3) - GAMMA * h * ut.jacobian(reaction)(y, rates)
    first = ut.solve(matrix, reaction(y, rates))
    second = ut.solve(matrix, reaction(y + h * first, rates) - 2 * first)
    return y + h * (1.5 * first + 0.5 * second), 0.5 * h * (first + second)


@ut.kernel
def simulate(rates, times, units: ut.vec3):
    states = np.empty((len(times), 3))
    y, t, wanted = ut.vec(1.0, 0.0, 0.0), 0.0, 1e-7
    for n in range(len(times)):
        while t < times[n]:
            h = min(wanted, times[n] - t)
            ahead, gap = step(y, h, rates)
            # Without `detach`, the derivative would be that of the step controller too.
            error = ut.detach(ut.norm(gap / units)) / TOLERANCE
            if error <= 1:
                y, t = ahead, t + h
            wanted = h * ut.clamp(0.9 / ut.sqrt(error), 0.2, 4.0)
        states[n] = y / units
    return states


def residuals(log_rates, measured):
    return (simulate(np.exp(log_rates), TIMES, UNITS) - measured).ravel()


def experiment():
    """Returns a first guess at the logarithms of the rates, and the measurements."""
    noise = np.random.default_rng(0).normal(0, NOISE, (len(TIMES), 3))
    return np.log(RATES * [6, 0.2, 5]), simulate(RATES, TIMES, UNITS) + noise


def fit(start, measured):
    return least_squares(residuals, start, ut.jacobian(residuals), args=(measured,))


def main():
    start, measured = experiment()
    found = fit(start, measured)
    figure = Figure(figsize=(9.2, 2.5), layout="constrained")
    for k, panel in enumerate(figure.subplots(1, 3)):
        panel.semilogx(TIMES, measured[:, k], "k.", label="measured")
        for label, log_rates, style in ("first guess", start, ":"), ("fit", found.x, "-"):
            curves = simulate(np.exp(log_rates), TIMES, UNITS)
            panel.semilogx(TIMES, curves[:, k], style, label=label)
        panel.set(title=f"species {'ABC'[k]}, in units of {UNITS[k]:g}", xlabel="time")
    panel.legend()
    figure.savefig("kinetics.png", dpi=90)
    print(f"rates {np.exp(found.x)} after {found.njev} Jacobians; wrote kinetics.png")


if __name__ == "__main__":
    main()
