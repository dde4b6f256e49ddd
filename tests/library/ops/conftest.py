import pytest

import undertow as ut


@pytest.fixture
def interpreted():
    """For tests of many small cases, each of which would be compiled apart."""
    with ut.config(backend="python"):
        yield


@pytest.fixture(params=["python", "cpu"])
def backend(request):
    with ut.config(backend=request.param):
        yield
