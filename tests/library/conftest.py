import pytest

import undertow as ut


@pytest.fixture
def interpreted():
    """Tiny cases would each compile a variant for their size, which takes far longer than this."""
    with ut.config(backend="python"):
        yield
