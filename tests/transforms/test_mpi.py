"""Real ranks, started with mpiexec. The checks themselves are in `ranks`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="MPICH has no wheel for Windows")


def mpiexec(count, *checks):
    launcher, script = (
        Path(sys.executable).with_name("mpiexec"),
        Path(__file__).with_name("ranks.py"),
    )
    command = [launcher, "-n", str(count), sys.executable, script, *checks]
    environment = {k: v for k, v in os.environ.items() if k != "UNDERTOW_THREADS"}
    return subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment)


def test_three_ranks_agree_with_one_process():
    checks = "plain_values collectives lopsided halos other_messages jitted threads"
    done = mpiexec(3, *checks.split())
    assert done.returncode == 0, done.stderr


def test_an_error_on_one_rank_ends_the_job():
    done = mpiexec(2, "failing")
    assert done.returncode != 0
    assert "RuntimeError: the mesh is torn" in done.stderr
