"""However the inversion is split, its misfit and gradient are those of one process."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import undertow as ut
from examples import split_shots
from undertow.demo import maps
from undertow.demo.waves import Survey

TRUTH, GUESS = maps.whirlpool(24), np.full((24, 24), 0.5, np.float32)

RANK = """
import sys
import numpy as np
from examples import split_domain
from undertow.demo import maps

found = split_domain.objective(maps.whirlpool(24))(np.full((24, 24), 0.5, np.float32))
np.savez(f"{sys.argv[1]}/{split_domain.WORLD.rank}", *found)
"""


def assert_as_in_one_process(value, gradient):
    survey = Survey(len(TRUTH))
    recorded = survey.record(TRUTH.astype(np.float32))
    whole = ut.value_and_grad(lambda x: ut.sum((survey.record(x) - recorded) ** 2))(GUESS)
    np.testing.assert_allclose(value, whole[0], rtol=1e-3)
    np.testing.assert_allclose(gradient, whole[1], atol=1e-3 * np.abs(whole[1]).max())


@pytest.mark.skipif(sys.platform == "win32", reason="MPICH has no wheel for Windows")
def test_by_domain(tmp_path):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    command = [mpiexec, "-n", "3", sys.executable, "-c", RANK, tmp_path]
    subprocess.run(command, check=True, timeout=200, cwd=Path(__file__).parents[2])
    for rank in range(3):
        assert_as_in_one_process(*np.load(tmp_path / f"{rank}.npz").values())


def test_by_shots():
    with split_shots.cluster() as client:
        assert_as_in_one_process(*split_shots.objective(client, TRUTH)(GUESS))
