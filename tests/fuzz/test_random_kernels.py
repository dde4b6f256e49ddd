"""About a minute of the campaign that `python -m tests.fuzz` runs."""

import pytest

from tests.fuzz.programs import program
from tests.fuzz.worker import attempt


@pytest.mark.parametrize("first", range(0, 160, 10))
def test_random_kernels(first):
    outcomes = {k: attempt(program(0, k), "cpu") for k in range(first, first + 10)}
    assert not {k: found.detail for k, found in outcomes.items() if found.verdict == "failed"}
    assert sum(found.verdict == "passed" for found in outcomes.values()) >= 7
