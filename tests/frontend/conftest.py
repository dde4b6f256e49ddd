import os

import pytest

import undertow as ut


@pytest.fixture(autouse=True)
def _without_llvm():
    """The frontend's work is the same for every backend, so use the one that starts soonest."""
    with ut.config(backend=os.environ.get("UNDERTOW_BACKEND", "python")):
        yield
