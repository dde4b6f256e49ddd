"""About a minute of the campaign that `python -m tests.fuzz` runs."""

from pathlib import Path

import pytest

from tests.fuzz.arrays import array_programs
from tests.fuzz.integers import integer_programs
from tests.fuzz.programs import program
from tests.fuzz.worker import attempt

FOUND = Path(__file__).with_name("found")


@pytest.mark.parametrize("first", range(0, 30, 10))
def test_random_kernels(first):
    outcomes = {k: attempt(program(0, k), "cpu") for k in range(first, first + 10)}
    assert not {k: found.detail for k, found in outcomes.items() if found.verdict == "failed"}
    assert sum(found.verdict == "passed" for found in outcomes.values()) >= 7


@pytest.mark.parametrize("first", range(0, 20, 10))
def test_random_integer_kernels(first):
    outcomes = [attempt(program(0, first + k, integer_programs), "cpu") for k in range(10)]
    assert not [found.detail for found in outcomes if found.verdict == "failed"]
    assert sum(found.verdict == "passed" for found in outcomes) >= 7


@pytest.mark.parametrize("first", range(10, 20, 5))
def test_random_numpy_programs(first):
    outcomes = [attempt(program(0, first + k, array_programs), "cpu") for k in range(5)]
    assert not [found.detail for found in outcomes if found.verdict == "failed"]
    assert sum(found.verdict == "passed" for found in outcomes) >= 3


@pytest.mark.parametrize("path", sorted(FOUND.glob("*.txt")), ids=lambda path: path.stem)
def test_shrunk_programs_that_once_failed(path):
    outcome = attempt(path.read_text(), "cpu")
    assert outcome.verdict == "passed", outcome.detail
