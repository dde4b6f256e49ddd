"""A child can use the simulator, whatever other threads were doing when it was forked."""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

SCRIPT = """
import os, signal, threading, warnings
import numpy as np
import undertow as ut
from undertow.backends.cuda import device as devices

warnings.simplefilter("ignore", DeprecationWarning)

@ut.kernel
def pick(x, index, out):
    for i in ut.parallel(out.shape[0]):
        out[i] = x[index[i]]

def picked(*index):
    out = ut.zeros(len(index), ut.f64, "cuda-sim")
    pick(*(ut.asarray(a, device="cuda-sim") for a in (np.arange(4.0), np.array(index))), out)
    return out

def other_thread():
{}
        is_held.set()
        threading.Event().wait()

is_held = threading.Event()
threading.Thread(target=other_thread, daemon=True).start()
is_held.wait()
if (child := os.fork()) == 0:
    signal.alarm(100)
    assert picked(3, 1).tolist() == [3, 1]
    try:
        picked(7).tolist()
    except IndexError as error:
        os._exit("7" not in str(error))
    os._exit(2)
os._exit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.parametrize(
    "activity",
    [
        "with devices._opening.lock:",
        "with devices.open_device('cuda-sim:0'):",
        "picked(9)\nwith devices.open_device('cuda-sim:0').lock:",
    ],
    ids=["opening", "in a driver call", "with an unreported failure"],
)
def test_a_child_is_not_held_up(activity, tmp_path):
    script = tmp_path / "forks.py"
    script.write_text(SCRIPT.format(textwrap.indent(activity, "    ")))
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
