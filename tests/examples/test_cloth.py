import numpy as np

import undertow as ut
from examples import cloth


def test_newton_lowers_the_energy_until_the_forces_balance():
    x = cloth.sheet(9)
    previous = x + np.array([0, 0, 0.1])  # fast enough to hit the ball in this step
    after, energies = cloth.step(x, previous)
    assert len(energies) > 2 and np.all(np.diff(energies) <= 0)
    before, left = (ut.grad(cloth.energy)(y, 2 * x - previous) for y in (x, after))
    assert np.linalg.norm(left) < 1e-3 * np.linalg.norm(before)


def test_free_fall():
    x = cloth.sheet(9) + np.array([0, 0, 1])
    after, _ = cloth.step(x, x)
    np.testing.assert_allclose(after, x - [0, 0, cloth.GRAVITY * cloth.DT**2], atol=1e-6)


def test_forces_and_stiffness_agree_with_differences():
    x = cloth.sheet(5) + np.random.default_rng(0).normal(-0.05, 0.03, (5, 5, 3))
    ut.check_grads(lambda moved: cloth.energy(moved, x + 0.01), (x,), order=2)


def test_drawing():
    assert cloth.draw(cloth.sheet(5), pixels=40).std() > 0.1
