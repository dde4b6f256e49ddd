import numpy as np
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import undertow as ut
from examples import kinetics, survey


def test_the_survey_finds_the_stations_and_the_scale():
    truth, start, data = survey.experiment(200)
    found = survey.fit(start, data)
    assert abs(found.x[0] - survey.SCALE) < 1e-3
    assert np.abs(found.x[1:] - truth.ravel()).max() < 2e-3
    assert found.jac.nnz == 5 * len(data[0]) + 2 * survey.KNOWN


def by_scipy(log_rates):
    a, b, c = np.exp(log_rates)

    def reaction(_, y):
        flows = np.array([a * y[0], b * y[1] ** 2, c * y[1] * y[2]])
        return np.array([[-1, 0, 1], [1, -1, -1], [0, 1, 0]]) @ flows

    times = kinetics.TIMES
    run = solve_ivp(reaction, (0, times[-1]), [1, 0, 0], "LSODA", times, rtol=1e-9, atol=1e-13)
    return (run.y.T / kinetics.UNITS).ravel()


def test_the_kinetics_have_the_sensitivities_of_the_equation_and_fit_the_rates():
    start, measured = kinetics.experiment()
    assert_allclose(kinetics.residuals(start, 0.0), by_scipy(start), atol=1e-4)
    slopes = [(by_scipy(start + h) - by_scipy(start - h)) / 2e-3 for h in 1e-3 * np.eye(3)]
    assert_allclose(ut.jacobian(kinetics.residuals)(start, measured).T, slopes, atol=1e-3)
    assert_allclose(np.exp(kinetics.fit(start, measured).x), kinetics.RATES, rtol=0.1)
