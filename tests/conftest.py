import gc
import os

import pytest

# The IR is verified after every pass, here and in the processes that tests start.
os.environ["UNDERTOW_VERIFY_IR"] = "1"

# Tests run side by side, so the idle threads of PyTorch and BLAS would spin on each other's cores.
os.environ["OMP_NUM_THREADS"] = "1"

# With PyTorch and JAX loaded, full collections at the default rate take a tenth of the run.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="module")
def _leave_old_objects_alone():
    """Many tests force a collection, which would visit all that earlier modules have left."""
    gc.collect()
    gc.freeze()
